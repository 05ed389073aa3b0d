"""The routed experts of a mixture, on packed weights."""
