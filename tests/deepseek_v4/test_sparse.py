import math

import pytest
import torch
from cuda_emulator import H100, RTX_3090
from deepseek_v4.attention_backends import attend_in_torch, backend, filled, gpu, ints, random_ints, use  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from tailbite.deepseek_v4 import IndexerCache, KeyCache
from tailbite.deepseek_v4.sparse import gpu as sparse_gpu
from tailbite.deepseek_v4.sparse.api import Keys, sparse_attend
from tailbite.errors import InputError
from tailbite.runtime.nvrtc import compile_program

# ruff: noqa: F811


def queries(tokens, heads, device):
    return torch.randn(tokens, heads, 512, dtype=torch.bfloat16, device=device)


def exact(q, sets, sinks=None, scale=512**-0.5):
    out, lse = torch.empty_like(q, dtype=torch.float64), q.new_empty(q.shape[:2], dtype=torch.float64)
    attend_in_torch(q.double(), sets, sinks, scale, out, lse)
    return out, lse


def check(q, *sets, out=None, **options):
    """The weights and the result are each rounded to bf16 once, by 2^-8 at worst and 0.0017 in the mean."""
    out = torch.full_like(q, math.nan) if out is None else out
    out, lse = sparse_attend(q, *sets, out=out, return_lse=True, **options)
    expected, expected_lse = exact(q, sets, **options)
    assert ((out - expected).norm(dim=2) <= 5e-3 * expected.norm(dim=2)).all()
    assert (out - expected).norm() <= 2.6e-3 * expected.norm()
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=1e-5)
    return out


def test_the_torch_path_is_the_formula():
    window, entries = filled(KeyCache, 3, 4, "cpu"), filled(KeyCache, 5, 2, "cpu")
    q, sinks = torch.randn(2, 3, 512), torch.randn(3)
    first = Keys(window, ints([[0, -1, 11, 12], [5, 5, 2, 3]], "cpu"), lengths=ints([4, 2], "cpu"))
    second = Keys(entries, ints([[0, 3, 4], [1, 2, -7]], "cpu"), block_table=ints([[4, 1], [9, 0]], "cpu"))
    out, lse = sparse_attend(q, first, second, sinks=sinks, return_lse=True)
    for token, slots in enumerate([([0, 11], [8, 3]), ([5, 5], [0])]):
        keys = torch.cat([window.read(torch.tensor(slots[0])), entries.read(torch.tensor(slots[1]))]).float()
        weights = (q[token] @ keys.T / 512**0.5).exp()
        total = weights.sum(1) + sinks.exp()
        torch.testing.assert_close(out[token], weights @ keys / total[:, None])
        torch.testing.assert_close(lse[token], total.log())


@pytest.mark.parametrize(("tokens", "heads", "widths"), [(1, 64, (40, 130)), (5, 7, (20, 140)), (2, 72, (3, 9))])
def test_two_sets_with_gaps_lengths_and_a_table(backend, tokens, heads, widths):
    window, entries = filled(KeyCache, 3, 64, backend, padding=64), filled(KeyCache, 90, 2, backend, padding=560)
    first = Keys(window, random_ints(-20, 210, (tokens, widths[0]), backend))
    lengths = ints([widths[1] + 9, 0, 70, -3, 129][:tokens], backend)
    table, requests = random_ints(-3, 95, (3, 50), backend), ints([2, 0, 1, 1, 3][:tokens], backend)
    second = Keys(
        entries,
        random_ints(-5, 105, (tokens, widths[1]), backend),
        lengths=lengths,
        block_table=table,
        requests=requests,
    )
    check(queries(tokens, heads, backend) * 3, first, second, sinks=torch.randn(heads, device=backend) + 3)


def test_views_and_a_cache_of_any_alignment(backend):
    cache = filled(KeyCache, 9, 3, backend, padding=4)
    indices = torch.arange(20, dtype=torch.int32, device=backend).expand(4, 20)
    keys = Keys(
        cache,
        indices,
        lengths=ints([1, 9, 7, 9, 20, 9, 0, 9], backend)[::2],
        block_table=random_ints(0, 9, (7, 2), backend).T,
    )
    buffer = torch.zeros(4, 5, 513, dtype=torch.bfloat16, device=backend)
    check(queries(5, 4, backend).transpose(0, 1), keys, out=buffer[:, :, 1:], scale=0.1)
    assert not buffer[:, :, 0].any()


def test_strided_rows_leave_their_gaps(backend):
    keys = Keys(filled(KeyCache, 4, 8, backend), random_ints(0, 32, (2, 40), backend)[:, ::4])
    buffer = torch.zeros(2, 8, 1024, dtype=torch.bfloat16, device=backend)
    check(queries(2, 9, backend)[:, ::3], keys, out=buffer[:, 1:4, 512:], sinks=torch.ones(3, device=backend).half())
    assert not buffer[:, 0].any() and not buffer[:, 4:].any() and not buffer[..., :512].any()


def test_one_query_serves_many_tokens(backend):
    keys = Keys(filled(KeyCache, 4, 8, backend), random_ints(0, 32, (4, 5), backend))
    q = queries(1, 2, backend).expand(4, 2, 512)
    assert torch.equal(sparse_attend(q, keys), sparse_attend(q.contiguous(), keys))


@pytest.mark.parametrize("tokens", [1, 2])
def test_no_keys_and_infinite_sinks(backend, tokens):
    cache = filled(KeyCache, 2, 8, backend)
    cache.values[0], cache.scales[0] = 255, 255  # NaN, where nothing may look
    indices = torch.full((tokens, 130), -1, dtype=torch.int32, device=backend)
    q, sinks = queries(tokens, 3, backend), torch.tensor([-math.inf, math.inf, 1.0], device=backend)
    for empty in indices, indices[:, :0]:
        out, lse = sparse_attend(q, Keys(cache, empty), sinks=sinks, out=torch.full_like(q, math.nan), return_lse=True)
        assert not out.any()
        torch.testing.assert_close(lse, sinks.expand(tokens, 3))
    indices[:, -1] = 9
    out = sparse_attend(q, Keys(cache, indices), sinks=sinks)
    assert torch.equal(out[:, 0], cache.read(indices[:, -1])) and not out[:, 1].any()


def test_every_code_and_scale_decodes_exactly(backend):
    cache = filled(KeyCache, 1, 4, backend)
    codes = torch.arange(448, device=backend) % 256
    cache.values[0, :, :448] = torch.where(codes % 128 == 127, 0, codes).byte()
    cache.scales[0, :, :7] = torch.linspace(105, 246, 28, device=backend).byte().view(4, 7)
    slots = ints([[0], [1], [2], [3]], backend)
    assert torch.equal(sparse_attend(queries(4, 1, backend) * 0, Keys(cache, slots)), cache.read(slots))


def test_scores_far_below_zero_still_count(backend):
    cache = KeyCache.allocate(1, 2, device=backend)
    rows = torch.full((2, 512), -512.0, dtype=torch.bfloat16, device=backend)
    rows[:, -1] = torch.tensor([1, 3])
    cache.insert(rows, ints([0, 1], backend))
    q = torch.ones_like(rows[:1, None])
    q[..., -1] = 0
    assert sparse_attend(q, Keys(cache, ints([[0, 1]], backend)))[0, 0, -1] == 2


def test_blocks_past_4_gib(backend):
    storage = torch.empty(2**32 + 2048, dtype=torch.uint8, device=backend)  # a CPU never touches most of it
    cache = KeyCache(storage.as_strided((5, 1168), (2**30, 1)), block_size=2)
    cache.insert(queries(1, 2, backend)[0], ints([4, 9], backend))
    slots = ints([[4], [9]], backend)
    assert torch.equal(sparse_attend(queries(2, 1, backend), Keys(cache, slots)), cache.read(slots))


def serving_case(tokens, heads, top_k, device):
    window, entries = filled(KeyCache, 40, 64, device, padding=64), filled(KeyCache, 300, 64, device)
    lengths, table = random_ints(0, 2 * top_k, (tokens,), device), random_ints(0, 300, (tokens, 100), device)
    first = Keys(window, random_ints(-1, window.slots, (tokens, 128), device))
    return (
        queries(tokens, heads, device),
        first,
        Keys(entries, random_ints(0, 6400, (tokens, top_k), device), lengths=lengths, block_table=table),
    )


@pytest.mark.parametrize(
    "shape", [(1, 64, 512), (32, 64, 512), (70, 128, 1024), (700, 64, 512), (140, 16, 3000)], ids=str
)
def test_serving_sizes_give_the_same_bits_each_time(gpu, shape):
    case, sinks = serving_case(*shape, gpu), torch.randn(shape[1], device=gpu)
    first = check(*case, sinks=sinks)
    assert all(torch.equal(sparse_attend(*case, sinks=sinks), first) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize("sharpness", [1, 4, 16])
def test_the_hopper_kernel_is_as_exact_as_the_portable_one(monkeypatch, sharpness):
    q, *sets = serving_case(140, 64, 512, use("cuda-hopper", monkeypatch))
    expected, hopper = exact(q * sharpness, sets)[0], sparse_attend(q * sharpness, *sets)
    use("cuda-portable", monkeypatch)
    assert (hopper - expected).norm() <= 1.2 * (sparse_attend(q * sharpness, *sets) - expected).norm()


def test_a_graph_follows_its_inputs(gpu):
    case, graph = serving_case(3, 64, 512, gpu), torch.cuda.CUDAGraph()
    sparse_attend(*case)
    with torch.cuda.graph(graph):
        out = sparse_attend(*case)
    case[2].lengths.fill_(300)
    graph.replay()
    assert torch.equal(out, sparse_attend(*case))


def test_it_compiles_into_a_graph(device):
    cache, q = filled(KeyCache, 4, 8, device), queries(2, 3, device)
    indices, table = random_ints(-1, 16, (2, 9), device), ints([[3, 1]], device)

    def call(q, indices):
        return sparse_attend(q, Keys(cache, indices), Keys(cache, indices, block_table=table))

    assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(q, indices), call(q, indices))


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication_is_exact(divisor, number):
    shift, multiplier = divmod(sparse_gpu._divisor(divisor)[1], 2**32)
    last = (2**31 - 1) // divisor * divisor
    assert all(n * multiplier >> shift == n // divisor for n in (number, last, last - 1, 2**31 - 1))


@given(st.integers(1, 300), st.integers(1, 200), st.integers(0, 100), st.integers(1, 140))
def test_work_is_only_divided_while_it_fits_one_wave(tokens, heads, tiles, processors):
    splits, block_heads = sparse_gpu.share_work(tokens, heads, tiles, processors)
    assert 1 <= splits <= max(tiles, 1)
    assert (splits, block_heads) == (1, 64) or tokens * splits * -(-heads // block_heads) <= processors


def test_autocast_changes_nothing():
    keys, q = Keys(filled(KeyCache, 2, 4, "cpu"), random_ints(0, 8, (3, 5), "cpu")), queries(3, 2, "cpu")
    with torch.autocast("cpu"):
        out = sparse_attend(q, keys)
    assert torch.equal(out, sparse_attend(q, keys))


def test_bad_input_names_its_cause():
    cache, indices, q = filled(KeyCache, 2, 4, "cpu"), random_ints(0, 8, (3, 5), "cpu"), queries(3, 2, "cpu")
    keys = Keys(cache, indices)
    for cause, call in {
        "584": lambda: Keys(IndexerCache.allocate(1, device="cpu"), indices),
        "indices must have the dtype int32": lambda: Keys(cache, indices.long()),
        r"lengths must have the shape \[3\]": lambda: Keys(cache, indices, lengths=indices[0]),
        "pass block_table": lambda: Keys(cache, indices, requests=indices[:, 0]),
        "pass requests": lambda: Keys(cache, indices, block_table=indices[:2]),
        "must be Keys": lambda: sparse_attend(q, indices),
        "512": lambda: sparse_attend(q[..., :448], keys),
        "bfloat16": lambda: sparse_attend(q.half(), keys),
        r"entries.indices must have the shape \[3": lambda: sparse_attend(q, keys, Keys(cache, indices[:2])),
        "sinks": lambda: sparse_attend(q, keys, sinks=torch.ones(3)),
        "scale": lambda: sparse_attend(q, keys, scale=math.nan),
        "expanded view": lambda: sparse_attend(q, keys, out=q[:1].expand_as(q)),
        "out must have the shape": lambda: sparse_attend(q, keys, out=q[:2]),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
    assert sparse_attend(q[:0], Keys(cache, indices[:0])).shape == (0, 2, 512)


def test_the_kernels_compile():
    for kernels, card, capability in [
        (sparse_gpu.hopper_kernels(), H100, (9, 0)),
        (sparse_gpu.portable_kernels(False, True), H100, (9, 0)),
        (sparse_gpu.portable_kernels(True, False), RTX_3090, (8, 0)),
    ]:
        assert compile_program(kernels.attend.program, capability)
        assert kernels.attend.shared_bytes <= card.shared_bytes
