"""Giving sequences their statistics, at the moment when their rings hold the whole sample."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from tailbite.memory.centring import estimate
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.pools import Pools, copy_all
from tailbite.memory.state import PagedLayer

_SAMPLES = 256  # of (layer, sequence) at once. An estimate takes fifty launches however many there are


def centre(pools: Pools, ring: Ring, seats: Sequence[int], layers: Sequence[PagedLayer]) -> None:
    """Estimates the statistics of these seats, and only now writes their samples to the pages."""
    alike: dict[object, list[PagedLayer]] = defaultdict(list)
    for layer in layers:
        assert layer.exact is not None
        alike[layer.device, layer.exact.shape, layer.exact.dtype, layer.needs.key_size, id(layer.needs.drift)].append(
            layer
        )
    at_once = max(_SAMPLES // len(layers), 1)
    for start in range(0, len(seats), at_once):
        some = seats[start : start + at_once]
        owners, positions = np.repeat(some, ring.latest), np.tile(np.arange(ring.first, ring.kept), len(some))
        indices = pools.on_devices(
            np.stack([owners, *(t.slots(owners, positions) for t in pools.tables)]).astype(np.int32)
        )
        for group in alike.values():
            _centre_alike(group, ring, some, indices[group[0].device])


@torch.autocast("cpu", enabled=False)
def _centre_alike(layers: Sequence[PagedLayer], ring: Ring, seats: Sequence[int], indices: torch.Tensor) -> None:
    samples = torch.stack(
        [rings[seat, ring.first : ring.kept] for rings in (x.rings for x in layers) for seat in seats]
    )
    keys, values = layers[0].halves(samples)
    drift = layers[0].needs.drift
    found = estimate(keys, values, drift if drift is not None and drift.shape[1] == keys.shape[3] else None)
    for number, rows in enumerate(found):
        targets = (layer.centring.tensors[number][seat] for layer in layers if layer.centring for seat in seats)
        copy_all(zip(rows.unbind(), targets, strict=True))
    for layer, rows in zip(layers, samples.flatten(0, 1).chunk(len(layers)), strict=True):
        layer.pages.write(*layer.halves(rows), indices[1 + layer.table], centring=layer.centring, requests=indices[0])
