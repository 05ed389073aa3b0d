"""Attention of one query a request, in CUDA."""
