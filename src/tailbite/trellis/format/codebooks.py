"""The three functions from a 16-bit state to an fp16 value."""

import functools

import torch

from tailbite.errors import InputError

CODEBOOKS = ("3inst", "mcg", "mul1")

# The standard deviation of each codebook's values.
SPREAD = {"3inst": 1.24371088, "mcg": 1.24371088, "mul1": 1.0}

# Each codebook starts from (MULTIPLIER * state + INCREMENT) mod 2^32.
MULTIPLIER = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
INCREMENT = {"3inst": 64248484, "mcg": 0, "mul1": 0}

# 3inst and mcg: (product & HALVES_MASK) ^ HALVES_FLIP is two fp16 numbers, whose sum is the value.
HALVES_MASK, HALVES_FLIP = 0x8FFF8FFF, 0x3B603B60

# mul1: the value is MUL1_SLOPE * (the sum of the product's bytes) + MUL1_OFFSET.
MUL1_SLOPE = 887 / 131072
MUL1_OFFSET = 1024 * MUL1_SLOPE - 1329 / 128


def check_codebook(codebook: str) -> None:
    if codebook not in CODEBOOKS:
        raise InputError(f"there is no codebook {codebook!r}: use one of {', '.join(CODEBOOKS)}")


def codebook_values(codebook: str, device: torch.device | str = "cpu") -> torch.Tensor:
    """fp16 [65536]: the value of each state. The tensor is shared, so never write to it."""
    check_codebook(codebook)
    return _values(codebook, torch.device(device))


@functools.cache
@torch.inference_mode(False)
def _values(codebook: str, device: torch.device) -> torch.Tensor:
    product = (torch.arange(1 << 16, device="cpu") * MULTIPLIER[codebook] + INCREMENT[codebook]) & 0xFFFFFFFF
    # Both rules are exact in fp32, so the cast to fp16 is their one rounding.
    if codebook == "mul1":
        exact = product.view(torch.uint8).view(-1, 8).sum(1).float() * MUL1_SLOPE + MUL1_OFFSET
    else:
        exact = ((product & HALVES_MASK) ^ HALVES_FLIP).view(torch.float16).view(-1, 4).float().sum(1)
    return exact.half().to(device)


def decode_states(states: torch.Tensor, codebook: str) -> torch.Tensor:
    """The fp16 values of `states`, whose low 16 bits are read as unsigned."""
    values, places = codebook_values(codebook, states.device), states.int() & 0xFFFF
    if states.is_cpu:  # where indexing takes five times as long
        return values.index_select(0, places.flatten()).view(places.shape)
    return values[places]
