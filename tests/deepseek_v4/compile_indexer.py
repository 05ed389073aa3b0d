"""Compiles the indexer's kernels for sm_80 to sm_120. Triton must not be set to interpret."""

import torch

from tailbite.deepseek_v4 import IndexerCache
from tailbite.deepseek_v4.indexer import gpu as indexer_gpu
from tailbite.deepseek_v4.indexer.cpu import Queries
from tailbite.runtime.device import Card
from tailbite.runtime.nvrtc import compile_program

ints, cache = torch.zeros(1, 2, dtype=torch.int32), IndexerCache.allocate(2, device="cpu")
for capability, tokens, starts in ((8, 0), 9, ints[0]), ((9, 0), 1, None), ((10, 0), 1, None), ((12, 0), 9, ints[0]):
    card = Card("any", capability, 80, 99 << 10)
    queries = Queries(torch.zeros(tokens, 64, 128).byte(), torch.zeros(tokens, 64), cache, ints, ints[0], starts)
    kernel = indexer_gpu.plan_portable(queries, 4, torch.zeros(tokens, 128), 0, tokens, card).compile(card)
    assert kernel.metadata.shared <= card.shared_bytes
for capability in (8, 0), (9, 0):
    compile_program(indexer_gpu.select_kernel(False).program, capability)
    compile_program(
        indexer_gpu.quantize_kernel(torch.float16, Card("any", capability, 80, 99 << 10)).program, capability
    )
for tile in 1, 6:
    compile_program(indexer_gpu.hopper_kernel(tile).program, (9, 0))
