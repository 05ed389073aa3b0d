"""The tile search: the tail-biting path through the trellis that lies nearest to 256 values."""

import torch

from tailbite.errors import InputError
from tailbite.trellis.format.codebooks import decode_states
from tailbite.trellis.format.packing import POSITIONS, check_rate


def search_tiles(
    tiles: torch.Tensor, bits: float, codebook: str, *, prune: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 [N, 256] in ring order -> (their fp32 values, their int16 states), both [N, 256].

    A first Viterbi pass picks the node at the ring's seam, and a second finds the best path from that node back to
    it. `prune` gives up a little accuracy for speed. The states are a valid ring whatever the input.
    """
    check_rate(bits, codebook)
    if tiles.dim() != 2 or tiles.shape[1] != POSITIONS or tiles.dtype != torch.float32:
        raise InputError(f"tiles must be float32 [N, {POSITIONS}], not {tiles.dtype} {list(tiles.shape)}")
    if tiles.is_cuda:
        from tailbite.trellis.search.cuda import search
    else:
        from tailbite.trellis.search.cpu import search
    states = search(tiles.detach().contiguous(), float(bits), codebook, prune)
    return decode_states(states, codebook).float(), states
