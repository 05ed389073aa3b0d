"""Models that no family names, but that have the usual block."""
