"""FlashInfer's maths in terms of `attend`: its windows leave out the query, its LSE is in base 2, and so on."""

import math
from functools import cache
from numbers import Integral

import torch
from torch import Tensor

from tailbite.attention import Mask, PagedKV, RaggedKV, Rope, alibi_slopes, attend
from tailbite.attention.checks import KV
from tailbite.cache.formats import FP8_TYPES
from tailbite.compat.flashinfer._arguments import Result, Scale, choice, shown
from tailbite.errors import InputError

LOG2_E = math.log2(math.e)


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Variant:
    """The options that `plan` sets and `forward` overwrites."""

    causal: bool
    window_left: int
    scale: float | None
    soft_cap: float | None
    alibi: bool
    rope: Rope | None

    def __init__(
        self, causal: bool, pos_encoding_mode: str, window_left: int, logits_soft_cap: float | None,
        sm_scale: float | None, rope_scale: float | None, rope_theta: float | None,
    ) -> None:  # fmt: skip
        choice("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
        if not isinstance(window_left, Integral):
            raise InputError(f"window_left must be a whole number, or -1 for no window, not {window_left!r}")
        if logits_soft_cap is not None and not 0 <= logits_soft_cap < math.inf:
            raise InputError(f"logits_soft_cap must be positive, or 0 or None for no cap, not {logits_soft_cap}")
        self.causal, self.scale = bool(causal), None if sm_scale is None else float(sm_scale)
        self.soft_cap = float(logits_soft_cap) if logits_soft_cap else None
        self.window_left = max(int(window_left), -1)
        self.alibi, self.rope = pos_encoding_mode == "ALIBI", None
        if pos_encoding_mode == "ROPE_LLAMA":
            self.rope = Rope(
                theta=1e4 if rope_theta is None else float(rope_theta),
                scale=1.0 if rope_scale is None else float(rope_scale),
            )

    @property
    def key(self) -> tuple[object, ...]:
        return self.causal, self.window_left, self.scale, self.soft_cap, self.alibi, self.rope

    def attend(
        self, q: Tensor, kv: KV, out_type: torch.dtype, *, query_starts: Tensor | None = None, mask: Mask | None = None,
        split: bool = True, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
        sinks: Tensor | None = None, out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False,
        lse_base: str = "log2", lse_layout: str = "NH",
    ) -> Result:  # fmt: skip
        """Never waits for the device, and passes no length by value, so that a CUDA graph can hold it."""
        if q.dtype in FP8_TYPES:
            q = q.to(working_type(_keys_and_values(kv)[0]))
        if out is not None:
            if out.dtype != out_type:
                raise InputError(f"out must be {out_type}, as o_data_type says, not {out.dtype}")
        elif out_type != q.dtype:
            out = q.new_empty(*q.shape[:2], _keys_and_values(kv)[1].shape[-1], dtype=out_type)
        by_head = choice("lse_layout", lse_layout, ("NH", "HN")) == "HN"
        # FlashInfer measures ALiBi from the query's row, not its position, which lifts all of a row's scores alike.
        # Unless a cap bends them, that is added afterwards: in a long context it would cost the scores their precision.
        late_lift = self.alibi and not self.soft_cap
        late_sinks = sinks if late_lift else None
        if late_sinks is not None and (late_sinks.shape != q.shape[1:2] or late_sinks.device != q.device):
            raise InputError(f"sinks must be floats [{q.shape[1]}] on {q.device}, not {shown(late_sinks)}")
        if lse is not None or return_lse or late_sinks is not None:
            shape = (q.shape[1], q.shape[0]) if by_head else (q.shape[0], q.shape[1])
            if lse is None:
                lse = q.new_empty(shape, dtype=torch.float32)
            elif lse.shape != shape:
                raise InputError(f"lse must be fp32 {list(shape)}, not {shown(lse)}")
        by_row = lse.T if by_head and lse is not None else lse
        slopes = _slopes(q.shape[1], q.device) if self.alibi else None

        result = attend(
            q, kv, query_starts=query_starts, causal=self.causal and mask is None,
            window=self.window_left + 1 or None, scale=self.scale, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            soft_cap=self.soft_cap, sinks=None if late_lift else sinks, mask=mask, alibi=slopes,
            alibi_from_row=not late_lift, rope=self.rope, split=split, out=out, lse=by_row,
        )  # fmt: skip

        if lse is None or by_row is None:
            return result
        if slopes is not None and late_lift:  # it shows in the LSE and in the share of a sink
            by_row += _earlier_keys(len(q), kv, query_starts) * slopes
            if late_sinks is not None:
                result *= (by_row - late_sinks).sigmoid().masked_fill(by_row.isneginf(), 0)[..., None]
                by_row.copy_(torch.logaddexp(by_row, late_sinks))
        if lse_base == "log2":
            lse *= LOG2_E
        return (result, lse) if return_lse else result


def working_type(keys: Tensor) -> torch.dtype:
    """What FP8 queries are widened to. It holds them exactly."""
    return torch.float16 if keys.dtype in FP8_TYPES else keys.dtype


def _keys_and_values(kv: KV) -> tuple[Tensor, Tensor]:
    if isinstance(kv, PagedKV):
        return kv.pages.keys.data, kv.pages.values.data
    return (kv.keys, kv.values) if isinstance(kv, RaggedKV) else kv


def _earlier_keys(rows: int, kv: KV, query_starts: Tensor | None) -> Tensor | int:
    """For each row of q [rows, 1], the keys of its request less the queries."""
    if isinstance(kv, tuple):
        return len(kv[0]) - rows
    lengths = kv.lengths if isinstance(kv, PagedKV) else kv.starts.diff()
    if not len(lengths):
        return 0
    if query_starts is None:
        queries = rows // len(lengths)
        return (lengths - queries).repeat_interleave(queries)[:, None]
    row = torch.arange(rows, dtype=query_starts.dtype, device=query_starts.device)
    return (lengths - query_starts.diff())[torch.searchsorted(query_starts[1:-1], row, right=True), None]


def _slopes(heads: int, device: torch.device) -> Tensor:
    # A tensor made during a capture has no values until the graph runs, so it is not kept.
    return alibi_slopes(heads, device) if capturing(device) else _kept_slopes(heads, device)


@cache
def _kept_slopes(heads: int, device: torch.device) -> Tensor:
    return alibi_slopes(heads).to(device)
