"""Operators that work on each row alone: norms, activations and the choice of a token."""
