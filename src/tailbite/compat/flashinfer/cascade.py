"""Merging attention over separate sets of keys. A state is an output v and its LSE s, in base 2."""

import torch
from torch import Tensor

from tailbite import attention
from tailbite.compat.flashinfer._arguments import check_rank, shown
from tailbite.compat.flashinfer._variant import LOG2_E
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS

__all__ = ["merge_state", "merge_state_in_place", "merge_states"]


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Reduces axis 1 of v [rows, states, heads, size] and s [rows, states, heads]."""
    _check_state("", v, s, "rows", "states", "heads", "size")
    out, lse = attention.merge_states(v, s.float() / LOG2_E)
    return out, lse.mul_(LOG2_E)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merges two states, each v [rows, heads, size] and s [rows, heads]."""
    return _merge_pair("_a", v_a, s_a, "_b", v_b, s_b)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into v and s, except in the rows where the bool `mask` [rows] is False."""
    out, lse = _merge_pair("", v, s, "_other", v_other, s_other)
    if mask is not None:
        if mask.dtype != torch.bool or mask.shape != v.shape[:1] or mask.device != v.device:
            raise InputError(f"mask must be bool [{len(v)}] on {v.device}, not {shown(mask)}")
        out, lse = out.where(mask[:, None, None], v), lse.where(mask[:, None], s)
    v.copy_(out)
    s.copy_(lse)


def _merge_pair(a: str, v_a: Tensor, s_a: Tensor, b: str, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """`a` and `b` end the caller's names for the states."""
    _check_state(a, v_a, s_a, "rows", "heads", "size")
    _check_state(b, v_b, s_b, "rows", "heads", "size")
    if (v_a.shape, v_a.dtype, v_a.device) != (v_b.shape, v_b.dtype, v_b.device):
        raise InputError(f"v{b} must be {shown(v_a)} like v{a}, not {shown(v_b)}")
    with torch.autocast(v_a.device.type, enabled=False):  # under it, a CPU refuses to stack the other 16-bit type
        return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))


def _check_state(suffix: str, v: Tensor, s: Tensor, *axes: str) -> None:
    check_rank(f"v{suffix}", v, *axes)
    if v.dtype not in FLOATS:
        raise InputError(f"v{suffix} must be fp16, bf16 or fp32, not {v.dtype}")
    if not isinstance(s, Tensor) or s.shape != v.shape[:-1] or s.dtype not in FLOATS or s.device != v.device:
        raise InputError(f"s{suffix} must be floats {list(v.shape[:-1])} on {v.device}, not {shown(s)}")
