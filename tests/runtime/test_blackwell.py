"""One variant of each portable CUDA file builds for sm_100 and sm_120. The packages' own tests take sm_80 and sm_90."""

import pytest
import torch
from attention.batches import paged_batch

from tailbite.attention.checks import describe
from tailbite.attention.decode import launch as decode
from tailbite.convert.rounding import wavefront_cuda
from tailbite.deepseek_v4.caches import cuda as cache_cuda
from tailbite.deepseek_v4.indexer import gpu as indexer_gpu
from tailbite.deepseek_v4.sparse import gpu as sparse_gpu
from tailbite.engine import unread
from tailbite.recurrent import serial
from tailbite.recurrent.rule import Sizes
from tailbite.rowwise import drafts, inputs
from tailbite.rowwise import kernels as rowwise
from tailbite.rowwise.choice import cuda as choice_cuda
from tailbite.rowwise.reference import Activation
from tailbite.rowwise.streams import cuda as streams_cuda
from tailbite.runtime.device import Card
from tailbite.runtime.nvrtc import PACKAGE, compile_program
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import routing
from tailbite.trellis.experts.grouped.plan import Coding, Form, plan
from tailbite.trellis.experts.offload import bank as offload_bank
from tailbite.trellis.linear.int8 import plan as int8_plan
from tailbite.trellis.linear.plan import Format, dense_kernel, fused_plan, group_rows, update_kernels
from tailbite.trellis.linear.sliced import sliced_plan
from tailbite.trellis.search import cuda as search_cuda


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        (Card("B200", (10, 0), 148, 227 << 10), torch.bfloat16),
        (Card("RTX 5090", (12, 0), 170, 99 << 10), torch.float16),
    ],
    ids=["sm_100", "sm_120"],
)
def test_every_portable_kernel_compiles_and_fits(card, dtype):
    pytest.importorskip("cuda.bindings")
    form, capability = Format(4, "mul1", dtype == torch.bfloat16), card.capability
    q, kv, _ = paged_batch("cpu", [1], [9], bits=(4, 4), exact=(4, 32), centred=True, dtype=dtype, page_size=16)
    wide_q, wide_kv, _ = paged_batch("cpu", [4], [9], bits=(4, 4), size=512, dtype=dtype, page_size=16)
    sizes = Sizes(16, 2, 128, 128, 4)
    codings = (Coding(4, "mul1", False),) * 3
    grouped = plan(Form(8, 8, 2048, 768, 2, codings, Activation("silu"), form.bf16, True), 100, card)
    kernels = [
        *(fused_plan(group_rows(rows, card), 1, 1024, (4096,), form, card).product for rows in (1, 256)),
        fused_plan(1, 9, 2048, (512, 512), Format(4, "mul1", form.bf16, "norm", True, 256), card).product,
        sliced_plan(16, 4096, (4096,), form, card).product,
        dense_kernel(form, card),
        *update_kernels(form, 1, card),
        *int8_plan.kernels(256, 32, 1, form, int8_plan.Ending(True, True), card),
        search_cuda.kernels(4, "mul1")[0],
        experts_cuda.kernels(dtype, card).combine,
        *routing.kernels(dtype, False, 128, "softmax", False, card)[:2],
        routing.kernels(dtype, True, 256, "root", True, card).route,
        *(launch.kernel for launch in (grouped.sort, grouped.spread, grouped.down, grouped.collect)),
        decode.kernels(describe(q, kv), card)[0],
        decode.kernels(describe(wide_q, wide_kv), card)[0],
        cache_cuda.copy_kernel("insert", 512, 16, card),
        cache_cuda.compress_kernel(128, 4, dtype, 16, card),
        cache_cuda.compress_kernel(512, 4, dtype, 16, card, "settle"),
        cache_cuda.rotary_kernel(dtype),
        indexer_gpu.quantize_kernel(dtype, card),
        indexer_gpu.select_kernel(True),
        sparse_gpu.portable_kernels(True, True).attend,
        rowwise.kernel("gate", dtype, Activation("silu", limit=7.0), True),
        streams_cuda.kernels(dtype, card)["project"],
        *(
            serial.kernel(sizes, dtype, dtype, 4096 * (not prompts), False, prompts, prompts)
            for prompts in (False, True)
        ),
        *choice_cuda._kernels(card.overlaps),
        drafts.kernel("join", dtype, True),
        inputs.kernel("turn", True),
        unread.kernel(True),
        offload_bank._FETCH,
        wavefront_cuda.kernels()[0],
    ]
    files = {file.relative_to(PACKAGE).as_posix() for file in PACKAGE.rglob("*.cu")}
    files -= {"trellis/experts/whole/whole.cu", "trellis/experts/dealt/dealt.cu"}  # only sm_90 runs these
    assert {kernel.program.path for kernel in kernels} == {file for file in files if "hopper" not in file}
    for kernel in kernels:
        assert kernel.shared_bytes <= card.shared_bytes
        assert compile_program(kernel.program, capability).startswith(b"\x7fELF")
