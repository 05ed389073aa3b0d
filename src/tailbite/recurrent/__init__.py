"""Mixers that carry a state of fixed size from token to token: the gated delta rule, and Mamba-2."""
