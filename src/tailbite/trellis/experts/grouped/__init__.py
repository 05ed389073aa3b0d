"""Experts for many rows, which are sorted so that an expert is decoded once for hundreds of them."""
