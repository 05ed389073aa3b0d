"""Sparse attention in plain torch: the CPU's path and, with float64 queries, the oracle of the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailbite.deepseek_v4 import reference
from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.sparse.keys import Keys, key_slots

_HELD = 1 << 15  # keys decoded at a time; neighbouring tokens share most of theirs
_GATHERED = 1 << 10  # keys copied out for one product


def _decoded(sets: Sequence[Keys], rows: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens' distinct keys [n, 512], the place among them of each key [rows, keys], and which are missing."""
    vectors: list[Tensor] = []
    places, missing = [], []
    for keys in sets:
        slots = key_slots(keys, rows)
        distinct, place = slots.unique(return_inverse=True)
        places.append(place + sum(map(len, vectors)))
        missing.append(slots < 0)
        vectors.append(codes.decode_keys(*reference.records(keys.cache, distinct)))
    return torch.cat(vectors).to(dtype), torch.cat(places, 1), torch.cat(missing, 1)


@torch.autocast("cpu", enabled=False)
def attend(
    q: Tensor, sets: Sequence[Keys], sinks: Tensor | None, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    dtype = torch.promote_types(q.dtype, torch.float32)
    width = max(1, sum(keys.indices.shape[1] for keys in sets))
    held = max(1, _HELD // width)
    for start in range(0, len(q), held):
        vectors, places, missing = _decoded(sets, slice(start, start + held), dtype)
        step = max(1, _GATHERED // max(1, places.shape[1]))
        for first in range(0, len(places), step):
            place = places[first : first + step]
            rows = slice(start + first, start + first + len(place))
            keys = vectors.index_select(0, place.flatten()).view(*place.shape, codes.KEY_SIZE)
            scores = (q[rows].to(dtype) @ keys.mT).mul_(scale)
            total = scores.masked_fill_(missing[first : first + step, None], -torch.inf).logsumexp(2)
            if sinks is not None:
                total = torch.logaddexp(total, sinks.to(dtype))
            out[rows] = scores.sub_(total.clamp(min=torch.finfo(dtype).min)[..., None]).exp_() @ keys
            if lse is not None:
                lse[rows] = total
