"""A model's files: finding, checking, placing and loading them."""
