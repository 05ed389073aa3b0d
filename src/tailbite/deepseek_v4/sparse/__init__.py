"""Attention over a window and the chosen entries."""
