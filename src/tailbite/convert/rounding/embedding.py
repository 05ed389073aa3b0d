"""Packing the embedding. Each 256 channels of a row are one ring with its own scale, so that a row is read alone."""

from collections.abc import Callable

import torch
from torch.nn import functional

from tailbite.convert.rounding.scales import GAINS
from tailbite.errors import InputError
from tailbite.trellis.embedding import ring_words
from tailbite.trellis.format.packing import POSITIONS
from tailbite.trellis.format.rotation import BLOCK, rotate
from tailbite.trellis.search import search_tiles

_RINGS_AT_ONCE = {"cpu": 2**12, "cuda": 2**16}


def empty_embedding(key: str, shape: torch.Size, bits: int) -> dict[str, torch.Tensor]:
    """The meta tensors that stand for a table [vocabulary, hidden]."""
    groups = -(-shape[1] // POSITIONS)
    return {
        f"{key}.signs": torch.empty(groups, POSITIONS, dtype=torch.float16, device="meta"),
        f"{key}.trellis": torch.empty(shape[0], groups * ring_words(bits), dtype=torch.int16, device="meta"),
    }


def pack_embedding(
    key: str,
    table: torch.Tensor,
    bits: int,
    device: torch.device,
    *,
    seed: int,
    prune: bool,
    advance: Callable[[int], None],
) -> tuple[dict[str, torch.Tensor], float]:
    """The tensors of `empty_embedding`, and the squared error over the table's energy. `advance` gets rows done."""
    signs, trellis = (torch.empty_like(meta, device="cpu") for meta in empty_embedding(key, table.shape, bits).values())
    signs.copy_(torch.randint(2, signs.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1)
    step, lost, whole = max(1, _RINGS_AT_ONCE[device.type] // len(signs)), 0.0, 0.0
    for start in range(0, len(table), step):
        rows = functional.pad(table[start : start + step].to(device).float(), (0, signs.numel() - table.shape[1]))
        wanted = _rotate((rows * signs.flatten().to(device)).view(-1, POSITIONS))
        spread = wanted.square().mean(1, keepdim=True).sqrt().clamp_min(torch.finfo(torch.float32).tiny)
        values, states = search_tiles(wanted / spread * GAINS[bits], bits, "mul1", prune=prune)
        scales = ((wanted * values).sum(1, keepdim=True) / values.square().sum(1, keepdim=True)).half()
        if not scales.isfinite().all():
            raise InputError(f"the rows of {key} span more than fp16 scales can hold; leave out --embed-bits")
        rings = torch.cat([scales.view(torch.int16), _words(states, bits)], 1)
        trellis[start : start + step] = rings.view(len(rows), -1).cpu()
        lost += float((wanted - scales * values).square().sum())
        whole += float(wanted.square().sum())
        advance(start + len(rows))
    return {f"{key}.signs": signs, f"{key}.trellis": trellis}, lost / whole if whole else 0.0


def _rotate(rings: torch.Tensor) -> torch.Tensor:
    """The orthonormal Sylvester transform of 256 points, from that of 128."""
    first, second = rotate(rings).split(BLOCK, 1)
    return torch.cat([first + second, first - second], 1) * 0.5**0.5


def _words(states: torch.Tensor, bits: int) -> torch.Tensor:
    """[rings, 256] -> int16 [rings, 16 * bits]: each state's fresh bits, lowest first."""
    places = torch.arange(16, dtype=torch.int16, device=states.device)
    stream = (states[..., None] >> places[:bits] & 1).view(len(states), -1, 16)
    return (stream << places).sum(-1, dtype=torch.int16)
