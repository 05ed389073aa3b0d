"""Many requests on one model: scheduling, running, sampling, and their text."""
