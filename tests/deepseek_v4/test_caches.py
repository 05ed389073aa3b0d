from itertools import accumulate

import pytest
import torch
from deepseek_v4.cache_backends import backend, every_backend, guarded, ints, unchecked  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tailbite import InputError
from tailbite.compat import vllm
from tailbite.deepseek_v4 import IndexerCache, KeyCache, reference
from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.caches import cuda as cache_cuda
from tailbite.runtime.device import Card
from tailbite.runtime.nvrtc import compile_program

# ruff: noqa: F811

KINDS = [KeyCache, IndexerCache]


def random_rows(count, size):
    return (torch.randn(count, size) * 2.0 ** torch.randint(-20, 20, (count, 1))).bfloat16()


def test_bytes_are_those_of_vllm(every_backend, shared):
    golden = load_file(shared / "golden/vllm.safetensors", device=str(every_backend))
    storage = torch.full_like(golden["v4_cache"], 0xAB)
    vllm.quantize_and_insert_k_cache(golden["v4_k"], storage.flatten(1), golden["v4_slots"], 16)
    assert torch.equal(storage, golden["v4_cache"])
    for name in "ue8m0", "float":
        storage = torch.full_like(golden[f"indexer_cache_{name}"], 0xAB)
        vllm.indexer_k_quant_and_cache(golden["indexer_k"], storage, golden["indexer_slots"], 128, name)
        assert torch.equal(storage, golden[f"indexer_cache_{name}"])


def test_a_block_holds_its_values_and_then_its_scales(backend):
    storage = torch.zeros(1, 4, 132, dtype=torch.uint8, device=backend)
    rows = (2.0 ** torch.arange(4))[:, None].expand(4, 128).to(backend, torch.bfloat16)
    IndexerCache(storage).insert(rows, ints([0, 1, 2, 3], backend))
    assert storage.flatten()[:512].eq(0x78).all()
    assert storage.flatten()[512:].view(torch.float32).tolist() == [2.0**e for e in range(-8, -4)]

    storage = torch.ones(1, 2, 584, dtype=torch.uint8, device=backend)
    row = torch.tensor([0, 0.001, 1, 100, 448, 450, -1, 3]).repeat_interleave(64)[None].to(backend, torch.bfloat16)
    KeyCache(storage).insert(row, ints([1], backend))
    block = storage.flatten()
    assert block[576:1024:64].tolist() == [0, 0x78, 0x78, 0x7C, 0x7E, 0x76, 0xF8]
    assert block[1024:1152].view(torch.bfloat16).eq(3).all()
    assert block[1152:].tolist() == [1] * 8 + [105, 109, 119, 125, 127, 128, 119, 0]


def test_every_bf16_value_and_every_code(every_backend):
    every = torch.arange(-32768, 32768).short().view(torch.bfloat16)
    small = every[every.abs() <= 448]
    beside_448 = torch.nn.functional.pad(small[: len(small) // 127 * 127].view(-1, 127), (0, 1), value=448)
    rows = torch.cat([every[every.isfinite()].view(-1, 128), beside_448])
    cache = IndexerCache.allocate(1, len(rows), device=every_backend)
    for form in codes.SCALE_FORMATS:
        cache.insert(rows.to(every_backend), torch.arange(len(rows), device=every_backend), scale_format=form)
        values, scales = codes.encode_indexer_keys(rows, form)
        assert torch.equal(cache.values[0].cpu(), values) and torch.equal(cache.scales[0].cpu(), scales)

    keys = KeyCache.allocate(1, 3, device=every_backend)
    keys.values[0] = torch.arange(576) % 256
    keys.scales[0] = torch.tensor([[105], [127], [246]])
    out = torch.empty(1, 3, 512, dtype=torch.bfloat16, device=every_backend)
    keys.gather(out, ints([[0]], every_backend), ints([3], every_backend))
    expected = codes.decode_keys(keys.values[0].cpu(), keys.scales[0].cpu())
    torch.testing.assert_close(out[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_nan_is_not_lost_and_spoils_one_group(every_backend):
    cache, rows = KeyCache.allocate(1, device=every_backend), torch.ones(1, 512, dtype=torch.bfloat16)
    rows[0, 70] = torch.nan
    cache.insert(rows.to(every_backend), ints([0], every_backend))
    restored = cache.read(ints(0, every_backend))
    assert restored[70].isnan() and restored[:64].eq(1).all() and restored[128:].eq(1).all()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(block_size=st.sampled_from([2, 3, 16, 64]), padding=st.sampled_from([0, 4, 560]), data=st.data())
def test_insert_then_gather(backend, kind, block_size, padding, data):
    lengths = data.draw(st.lists(st.integers(0, 70), min_size=1, max_size=4))
    padding += 4 * (block_size * (kind.VALUE_BYTES + kind.SCALE_BYTES) % 16 == 8 and padding != 4)
    requests, width = len(lengths), 70 // block_size + 1
    table = torch.randperm(requests * width).view(requests, width)
    (cache, buffer), (twin, expected) = (guarded(kind, table.numel(), block_size, d, padding) for d in (backend, "cpu"))
    slots = [reference.table_slots(twin, table, r, torch.arange(n)) for r, n in enumerate(lengths)]
    listed = torch.cat([torch.tensor([-1, -5]), *slots])
    rows = random_rows(len(listed) + 3, 2 * kind.SIZE + 8)
    columns = slice(start := data.draw(st.sampled_from([0, 1, 8])), start + kind.SIZE)
    cache.insert(
        rows.to(backend)[:, columns], listed.to(backend, data.draw(st.sampled_from([torch.int32, torch.int64])))
    )
    reference.insert(twin, rows[:, columns], listed, "ue8m0")
    assert torch.equal(buffer.cpu(), expected)
    assert (expected != 0xAB).sum() <= sum(lengths) * (kind.VALUE_BYTES + kind.SCALE_BYTES)
    stored = rows[2 : len(listed), columns].float()
    assert ((twin.read(listed[2:]) - stored).abs() <= stored.abs().amax(1, keepdim=True) / 14 + 1e-8).all()

    strided_table = table.to(backend).repeat_interleave(2, 1)[:, ::2]
    if kind is KeyCache:
        counts = [data.draw(st.integers(0, n)) for n in lengths]
        out = torch.full((requests + 1, 75, 520), 7, dtype=torch.bfloat16, device=backend)
        wanted = out.cpu().clone()
        cache.gather(out[..., :512], strided_table, ints(lengths, backend), counts=ints(counts, backend), offset=3)
        for r, count in enumerate(counts):
            wanted[r, 3 : 3 + count, :512] = twin.read(slots[r][lengths[r] - count :])
        assert torch.equal(out.cpu(), wanted)
    else:
        out = torch.full((sum(lengths) + 5, 144), 7, dtype=torch.uint8, device=backend)
        wanted = out.cpu().clone()
        cache.gather(out[:, :128], out[:, 128:132], strided_table, ints([*accumulate([2, *lengths])], backend))
        wanted[2:-3, :132] = torch.cat(reference.records(twin, listed[2:]), 1)
        assert torch.equal(out.cpu(), wanted)


def test_fp16_rows(backend):
    cache, rows = IndexerCache.allocate(1, 8, device=backend), (torch.randn(8, 128) * 1000).half()
    cache.insert(rows.to(backend), torch.arange(8, device=backend))
    assert torch.equal(cache.values[0].cpu(), codes.encode_indexer_keys(rows)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_past_4_gib(backend, kind):
    storage = torch.empty(2**32 + 2**16, dtype=torch.uint8, device=backend)  # on a CPU only touched pages are real
    cache = kind(storage.as_strided((3, 4096), (2**31 + 16, 1)), block_size=4)
    rows, table = torch.randint(-8, 8, (8, kind.SIZE)).to(backend, torch.bfloat16), ints([[1, 2]], backend)
    cache.insert(rows, torch.arange(4, 12, device=backend))
    assert torch.equal(cache.read(torch.arange(4, 12, device=backend)).bfloat16(), rows)
    if kind is KeyCache:
        cache.gather(out := torch.empty_like(rows)[None], table, ints([8], backend))
    else:
        cache.gather(
            raw := rows.to(torch.float8_e4m3fn),
            scales := rows.new_empty(1, 8, dtype=torch.float32).T,
            table,
            ints([0, 8], backend),
        )
        out = (raw.float() * scales).bfloat16()[None]
    assert torch.equal(out[0], rows)


WILD = [-(2**63), -(2**31), -2, 12, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**63 - 1]


@pytest.mark.parametrize("kind", KINDS)
def test_no_index_leads_outside_a_tensor(unchecked, kind):
    cache, buffer = guarded(kind, 3, 4, unchecked)
    cache.insert(random_rows(len(WILD), kind.SIZE).to(unchecked), ints(WILD, unchecked, torch.int64))
    assert buffer.eq(0xAB).all()
    table = ints([WILD], unchecked, torch.int64)
    for length in [*WILD, 5]:
        lengths = ints([0, length], unchecked, torch.int64)
        out = torch.full((24, 512), 7, dtype=torch.bfloat16 if kind is KeyCache else torch.uint8, device=unchecked)
        if kind is KeyCache:
            cache.gather(out[None, 8:16], table, lengths[1:])
        else:
            cache.gather(out[8:16, :128], out[8:16, 128:132], table, lengths)
        assert out[:8].eq(7).all() and out[16:].eq(7).all()
        assert out[8 : 8 + min(max(length, 0), 8), :132].eq(0).all()


def test_bad_input_names_its_cause_and_writes_nothing(device):
    def zeros(*shape, dtype=torch.uint8):
        return torch.zeros(shape, dtype=dtype, device=device)

    keys, index, table = zeros(2, 4, 584), zeros(2, 4, 132), ints([[0, 1]], device)
    k, slots, out = zeros(3, 512, dtype=torch.bfloat16) + 1, ints([0, 1, 2], device), zeros(1, 4, 512).bfloat16()
    insert, gather = vllm.quantize_and_insert_k_cache, vllm.dequantize_and_gather_k_cache
    index_insert, index_gather = vllm.indexer_k_quant_and_cache, vllm.cp_gather_indexer_k_quant_cache
    five, starts = ints([5], device), ints([0, 5], device)
    cases = [
        ("584 bytes a token", insert, k, zeros(2, 4, 512), slots, 4),
        ("584 a token", insert, k, zeros(2, 4 * 512), slots, 4),
        ("132 bytes a token", index_insert, k[:, :128], zeros(2, 4, 128), slots, 128, "ue8m0"),
        ("uint8", insert, k, keys.float(), slots, 4),
        ("block_size is 64", insert, k, keys, slots),
        ("in a row", insert, k, zeros(2, 8, 584)[:, ::2], slots, 4),
        ("k must have the dtype bfloat16", insert, k.float(), keys, slots, 4),
        ("k must have the shape .*512", insert, k[:, :448], keys, slots, 4),
        ("slot_mapping must have the dtype", insert, k, keys, slots.float(), 4),
        ("fewer rows", insert, k[:2], keys, slots, 4),
        ("fewer rows", index_insert, k[:2, :128], index, slots, 128, "ue8m0"),
        ("UE8M0", insert, k, keys, slots, 4, False),
        ("AMD", insert, k, keys, slots, 4, True, True),
        ("unknown scale format 'e8m0'", index_insert, k[:, :128], index, slots, 128, "e8m0"),
        ("quant_block_size", index_insert, k[:, :128], index, slots, 64, "ue8m0"),
        ("out is too small: request 0 needs 5", gather, out, keys, five, None, table, 4, 0),
        ("out is too small: request 0 needs 6", gather, out, keys, five, five - 2, table, 4, 3),
        ("out is too small: it has room for 0", gather, out[:0], keys, five, None, table, 4, 0),
        ("offset", gather, out, keys, five, None, table, 4, -1),
        ("cannot gather 3", gather, out, keys, five - 3, five - 2, table, 4, 0),
        ("block_table has room for 8", gather, out, keys, five + 4, five - 4, table, 4, 0),
        ("out must have the dtype", gather, out.half(), keys, five, None, table, 4, 0),
        ("dense", gather, zeros(1, 8, 1024).bfloat16()[..., ::2], keys, five, None, table, 4, 0),
        ("expanded", gather, out[:, :1].expand(1, 8, 512), keys, five, None, table, 4, 0),
        ("out is too small", index_gather, index, zeros(4, 128), zeros(5, 4), table, starts),
        ("scales is too small", index_gather, index, zeros(5, 128), zeros(4, 4), table, starts),
        ("scales must have the shape", index_gather, index, zeros(5, 128), zeros(5, 8), table, starts),
        ("never fall", index_gather, index, zeros(5, 128), zeros(5, 4), table, starts.flip(0)),
    ]
    if device.type == "cpu":
        cases.append(("slots holds 8", insert, k, keys, slots + 6, 4))
        cases.append(("lists block 2", gather, out, keys, five, five - 1, table + 1, 4, 0))
    for message, call, *arguments in cases:
        with pytest.raises(InputError, match=message):
            call(*arguments)
    assert not keys.any() and not index.any()


def test_insertion_is_one_operator_of_a_compiled_graph(device):
    caches = [KeyCache.allocate(2, 2, device=device) for _ in range(2)]
    rows, slots = random_rows(3, 512).to(device), ints([3, -1, 0], device)
    caches[0].insert(rows * 2, slots)
    torch.compile(lambda x: caches[1].insert(x * 2, slots), fullgraph=True, backend="aot_eager")(rows)
    assert caches[0].storage.any() and torch.equal(caches[0].storage, caches[1].storage)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_kernels_compile(capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TAILBITE_CACHE", str(tmp_path))
    native, card = capability == (9, 0), Card("any", capability, 80, 99 << 10)
    for kernel in (
        cache_cuda.copy_kernel("insert", 512, 16 if native else 4, card),
        cache_cuda.copy_kernel("insert", 128, 16, card, half=not native),
        cache_cuda.compress_kernel(*((512, 128, torch.float32) if native else (128, 4, torch.bfloat16)), 16, card),
        cache_cuda.compress_kernel(512, 4, torch.float16, 16, card, "settle"),
        cache_cuda.rotary_kernel(torch.bfloat16 if native else torch.float16),
    ):
        assert compile_program(kernel.program, capability).startswith(b"\x7fELF")
