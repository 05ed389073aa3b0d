"""Attention over contiguous, ragged and paged keys, read in the format in which they are stored."""

from tailbite.attention.api import append_and_attend, attend, merge_states, precompile
from tailbite.attention.options import Mask, Rope, alibi_slopes
from tailbite.attention.views import ExactTokens, PagedKV, RaggedKV

__all__ = [
    "ExactTokens",
    "Mask",
    "PagedKV",
    "RaggedKV",
    "Rope",
    "alibi_slopes",
    "append_and_attend",
    "attend",
    "merge_states",
    "precompile",
]
