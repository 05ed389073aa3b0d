"""Which linear layers on one input can share a launch."""

from collections.abc import Sequence

from tailbite.trellis.linear.module import TrellisLinear

MOST_MATRICES = 3  # in one launch


def shared_launches(layers: Sequence[object]) -> list[slice]:
    """Cuts `layers` into runs of up to three packed neighbours of one rate and codebook. Any other stands alone."""
    runs: list[slice] = []
    for index, layer in enumerate(layers):
        if runs and index - runs[-1].start < MOST_MATRICES and _alike(layers[index - 1], layer):
            runs[-1] = slice(runs[-1].start, index + 1)
        else:
            runs.append(slice(index, index + 1))
    return runs


def _alike(a: object, b: object) -> bool:
    if not (isinstance(a, TrellisLinear) and isinstance(b, TrellisLinear)):
        return False
    return (a.bits, a.codebook) == (b.bits, b.codebook)
