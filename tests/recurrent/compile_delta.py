"""Compiles the delta rule's kernels for sm_80 to sm_120. Triton must not be set to interpret."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from recurrent.delta_cases import random_case

from tailbite.recurrent import prompts, serial
from tailbite.recurrent.rule import Sizes
from tailbite.runtime.device import Card
from tailbite.runtime.nvrtc import compile_program

QWEN = Sizes(16, 2, 128, 128, 4)
for capability, shared, sizes, dtype in (
    ((8, 0), 99, Sizes(2, 3, 20, 34, 3), torch.float32),
    ((9, 0), 227, QWEN, torch.float16),
    ((10, 0), 227, QWEN, torch.float16),
    ((12, 0), 99, QWEN, torch.bfloat16),
):
    card, case = Card("any", capability, 80, shared << 10), random_case(sizes, dtype, "cpu", prompts=[2])
    out = torch.empty(2, sizes.heads * sizes.value, dtype=dtype)
    for launch in prompts.plan(*case, out, prompts.tiling(sizes, dtype, card), int(capability == (12, 0))):
        assert launch.compile(card).metadata.shared <= card.shared_bytes
    if capability < (10, 0):
        for logs, several in (False, False), (True, False), (True, True):
            kernel = serial.kernel(sizes, dtype, dtype, 4096 * card.is_hopper, card.is_hopper, logs, several)
            compile_program(kernel.program, capability)
