"""Spending a mean bit rate on layers, each of which must take a rate that the format has."""

import heapq
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tailbite.convert.source.layer import SourceLayer
from tailbite.errors import InputError
from tailbite.trellis.format.packing import WHOLE_RATES, allowed_rates

UNQUANTIZED = 16
# Runtimes compute these projections in one launch, which wants one rate.
_GATED = {"up_proj": "gate_proj", "w3": "w1"}
_PARTNERS = _GATED | {"k_proj": "q_proj", "v_proj": "q_proj"}
_CLOSE_PARTNERS = _GATED | {"v_proj": "k_proj"}  # a measured rate of their own is worth a launch: 9% of SmolLM2's KL
# By rate, the search's squared error over the variance of Gaussian tiles, as a multiple of the bound 4^-bits.
_EXCESS = {1: 1.08, 1.5: 1.09, 2: 1.09, 2.5: 1.1, 3: 1.1, 3.5: 1.11, 4: 1.12, 5: 1.15, 6: 1.25, 7: 1.38, 8: 1.47}
_MOST_BELOW = 1  # bits under the plain choice. Further down, errors are too large for a second-order estimate


def check_rates(bits: float, head_bits: float, codebook: str, embed_bits: int) -> None:
    rates = allowed_rates(codebook)
    if not isinstance(bits, int | float) or not rates[0] <= bits <= rates[-1]:
        raise InputError(f"weights cannot take {bits!r} bits; choose a mean from {rates[0]:g} to {rates[-1]:g}")
    if head_bits not in (*rates, UNQUANTIZED):
        listed = ", ".join(f"{rate:g}" for rate in rates)
        raise InputError(f"the head cannot take {head_bits!r} bits; choose from {listed}, or 16 to leave it as it is")
    if embed_bits not in (*WHOLE_RATES, UNQUANTIZED):
        raise InputError(
            f"the embedding cannot take {embed_bits!r} bits; choose a whole number to 8, or 16 to leave it as it is"
        )


def allocate(blocks: Sequence[Sequence[SourceLayer]], bits: float, codebook: str) -> dict[str, float]:
    """Each layer's rate, by key. Their mean over the padded weights is at most `bits`.

    All start at the highest rate that is not above `bits`. What is left buys the next rate: for attention before the
    MLPs, and from both ends of the model inwards, where errors do the most harm.
    """
    rates = allowed_rates(codebook)
    low = max(rate for rate in rates if rate <= bits)
    high = min(rate for rate in rates if rate >= bits)
    groups = _groups(blocks, _PARTNERS)

    def turn(group: tuple[int, str, str]) -> tuple[bool, int]:
        index, parent, _ = group
        return not parent.endswith(("attn", "attention")), min(index, len(blocks) - 1 - index)

    result: dict[str, float] = {}
    spare = (bits - low) * sum(layer.padded_weights for layers in blocks for layer in layers)
    for group in sorted(groups, key=turn):
        cost = (high - low) * sum(layer.padded_weights for layer in groups[group])
        affordable = cost <= spare
        spare -= cost * affordable
        result |= {layer.key: high if affordable else low for layer in groups[group]}
    return result


def allocate_by_cost(
    blocks: Sequence[Sequence[SourceLayer]], bits: float, codebook: str, costs: Mapping[str, float]
) -> dict[str, float]:
    """As `allocate`, but each bit goes where it saves the most. costs: by key, the KL of a unit of squared error."""
    lowest = max(rate for rate in allowed_rates(codebook) if rate <= bits) - _MOST_BELOW
    rates = [rate for rate in allowed_rates(codebook) if rate >= lowest]
    groups = list(_groups(blocks, _CLOSE_PARTNERS).values())
    sizes = [sum(layer.padded_weights for layer in group) for group in groups]
    per_weight = [sum(costs[layer.key] for layer in group) / size for group, size in zip(groups, sizes, strict=True)]
    errors = [_EXCESS[rate] * 4.0**-rate for rate in rates]

    def offer(group: int, level: int) -> tuple[float, int, int]:
        return per_weight[group] * (errors[level + 1] - errors[level]) / (rates[level + 1] - rates[level]), level, group

    levels, spare = [0] * len(groups), (bits - rates[0]) * sum(sizes)
    offers = sorted(offer(group, 0) for group in range(len(groups)) if len(rates) > 1)
    while offers:
        _, level, group = heapq.heappop(offers)
        if (price := (rates[level + 1] - rates[level]) * sizes[group]) <= spare:
            spare, levels[group] = spare - price, level + 1
            if level + 2 < len(rates):
                heapq.heappush(offers, offer(group, level + 1))
    return {layer.key: rates[level] for group, level in zip(groups, levels, strict=True) for layer in group}


def _groups(
    blocks: Sequence[Sequence[SourceLayer]], partners: Mapping[str, str]
) -> dict[tuple[int, str, str], list[SourceLayer]]:
    """Layers that take one rate, by block, parent and name. A block's experts count as one."""
    groups = defaultdict(list)
    for index, layers in enumerate(blocks):
        for layer in layers:
            parent, _, leaf = layer.key.rpartition(".")
            parent = re.sub(r"\.\d+$", "", parent) if layer.is_expert else parent
            groups[index, parent, partners.get(leaf, leaf)].append(layer)
    return groups
