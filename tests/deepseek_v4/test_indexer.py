import math
import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from deepseek_v4.attention_backends import (  # noqa: F401
    backend,
    filled,
    gpu,
    ints,
    kernels,
    quantize_in_torch,
    random_ints,
    use,
)
from hypothesis import given
from hypothesis import strategies as st

from tailbite.deepseek_v4 import IndexerCache, KeyCache
from tailbite.deepseek_v4.indexer import cpu as indexer_cpu
from tailbite.deepseek_v4.indexer import gpu as indexer_gpu
from tailbite.deepseek_v4.indexer.api import choose_entries, quantize_queries
from tailbite.deepseek_v4.indexer.cpu import Queries
from tailbite.errors import InputError

# ruff: noqa: F811

# Of a row's RMS score. FP8 tensor cores keep about 14 bits of a sum.
SCORE_ERROR = 2e-3


def batch(device, counts, entries, *, heads=64, block_size=64, padding=0, ragged=True):
    """Requests of `counts` tokens, the last of which see `entries`, and one entry fewer for each before."""
    width = -(-max(entries) // block_size)
    cache = filled(IndexerCache, min(len(counts) * width, 8192), block_size, device, padding)
    table = (torch.randperm(len(counts) * width, device=device) % cache.blocks).int().view(len(counts), width)
    codes = (torch.randn(sum(counts), heads, 128, device=device) * 64).to(torch.float8_e4m3fn)
    visible = ints([n - i for count, n in zip(counts, entries, strict=True) for i in range(count)[::-1]], device)
    starts = ints([0, *accumulate(counts)], device) if ragged else None
    return Queries(codes, torch.randn(sum(counts), heads, device=device), cache, table, visible, starts)


def choose(queries, top_k):
    return choose_entries(*queries[:5], top_k=top_k, query_starts=queries.starts)


def check(queries, top_k):
    """Nothing that is left out beats a chosen entry by more than the scores' rounding."""
    chosen, device = choose(queries, top_k), queries.cache.device
    visible = queries.visible.clamp(0, queries.capacity)
    for request, span in enumerate(indexer_cpu.spans(queries)):
        rows = slice(*span)
        scores = indexer_cpu.score(queries, request, rows, queries.capacity, torch.float64)
        used = torch.arange(top_k, device=device) < visible[rows, None]
        assert (chosen[rows][~used] == -1).all() and (chosen[rows] < visible[rows, None]).all()
        assert (chosen[rows].diff(prepend=visible[rows, None] * 0 - 1) > 0)[used].all()
        places = chosen[rows].clamp(min=0).long()
        left = scores.masked_fill(torch.arange(queries.capacity, device=device) >= visible[rows, None], -math.inf)
        worst = scores.gather(1, places).masked_fill(~used, math.inf).amin(1)
        slack = SCORE_ERROR * scores.square().mean(1).sqrt()
        assert (left.scatter(1, places, -math.inf).amax(1) <= worst + slack).all()
    return chosen


def test_autocast_changes_nothing():
    queries = batch(torch.device("cpu"), [3], [300])
    with torch.autocast("cpu"):
        chosen = choose(queries, 100)
    assert torch.equal(chosen, choose(queries, 100))


def test_the_torch_scores_are_the_formula():
    q, weights, cache = torch.randn(2, 4, 128).bfloat16(), torch.randn(2, 4), filled(IndexerCache, 3, 2, "cpu")
    q = (q * 4).round().clamp(-15, 15) * 2.0 ** torch.arange(-6, 2, 2).bfloat16()[:, None]  # FP8 holds these exactly
    queries = Queries(*quantize_queries(q, weights), cache, ints([[2, 0]], "cpu"), None, None)
    products = q.float() @ cache.read(torch.tensor([4, 5, 0])).T
    expected = (weights[..., None] * products.relu()).sum(1) / math.sqrt(128 * 4)
    torch.testing.assert_close(indexer_cpu.score(queries, 0, slice(0, 2), 3), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_quantize_queries_to_the_same_bits(kernels, dtype):
    q = (torch.randn(3, 14, 128, device=kernels) * 10 ** torch.randn(3, 14, 1, device=kernels)).bfloat16()[:, ::2]
    q[0, 0] = 0
    weights = torch.randn(7, 3, device=kernels).to(dtype).T
    codes, folded = quantize_queries(q, weights)
    expected = torch.empty_like(codes), torch.empty_like(folded)
    quantize_in_torch(q, weights, (128 * 7) ** -0.5, *expected)
    assert torch.equal(codes.view(torch.uint8), expected[0].view(torch.uint8)) and torch.equal(folded, expected[1])


@pytest.mark.parametrize(
    ("counts", "entries", "options"),
    [
        ([1, 1, 1], [700, 3, 130], {"ragged": False, "padding": 192}),
        ([3, 3], [100, 290], {"ragged": False, "block_size": 128}),
        ([13, 0, 1, 7], [270, 50, 0, 22], {}),
        ([2, 0, 9], [150, 1, 40], {"heads": 5, "block_size": 3, "padding": 4}),
    ],
    ids=["decode", "speculative", "prefill", "odd sizes"],
)
def test_the_best_visible_entries_are_chosen(backend, counts, entries, options):
    check(batch(backend, counts, entries, **options), 20)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_small_scratch_takes_several_passes(backend, monkeypatch, ragged):
    monkeypatch.setattr(indexer_gpu, "SCRATCH_BYTES", 5 * 64 * 4)
    monkeypatch.setattr(indexer_cpu, "_SCORES", 200)
    check(batch(backend, [7, 7], [64, 40], ragged=ragged), 9)


def test_indices_outside_the_table_and_the_cache(backend):
    queries = batch(backend, [2, 2], [256, 256])
    queries.table[0, 1:3] = ints([-1, 2**31 - 1], backend)
    queries.visible[1:3] = ints([2**31 - 1, -5], backend)
    queries = queries._replace(weights=-queries.weights.abs(), starts=ints([1, 2, 3], backend))
    chosen = check(queries, 70)
    assert chosen[1].tolist() == list(range(64, 134))  # the missing blocks score 0, and all else less
    assert (chosen[[0, 2, 3]] == -1).all()


def test_a_table_within_top_k_needs_no_scores(backend):
    chosen = choose(batch(backend, [3], [2]), 64)
    assert chosen[:, :3].tolist() == [[-1, -1, -1], [0, -1, -1], [0, 1, -1]] and (chosen[:, 3:] == -1).all()


def test_blocks_past_4_gib(backend):
    queries, storage = batch(backend, [1], [192]), torch.empty(2**32 + 9000, dtype=torch.uint8, device=backend)
    far = IndexerCache(storage.as_strided((3, 64 * 132), (2**31, 1)), block_size=64)
    far.storage.copy_(queries.cache.storage)
    assert torch.equal(choose(queries._replace(cache=far), 9), choose(queries, 9))


ROWS = {
    "gaussian": lambda n: torch.randn(n),
    "rising": lambda n: torch.arange(n) - 100.0,
    "offset": lambda n: torch.randn(n) - 3e4,
    "few values": lambda n: torch.randint(-2, 3, (n,)).float(),
    "zeros of both signs": lambda n: torch.randn(n) * 0,
    "mostly NaN": lambda n: torch.where(torch.rand(n) < 0.995, math.nan, torch.randn(n) / torch.randn(n).round()),
    "one group": lambda n: torch.randn(n) + 9 * (torch.arange(n) % 2048 < 4),
}


@pytest.mark.parametrize(("count", "top_k"), [(700, 512), (4099, 512), (70001, 1024), (9000, 2000)])
@pytest.mark.parametrize("name", ["cpu", "emulated-portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_selection_is_a_stable_sort(monkeypatch, name, count, top_k):
    device = use(name, monkeypatch)
    scores = torch.stack([row(count) for row in ROWS.values()])
    expected = scores.masked_fill(scores.isnan(), -math.inf).argsort(descending=True, stable=True)[:, :top_k].sort()
    scores = torch.nn.functional.pad(scores, (0, 64 - count % 64), value=math.inf).to(device)
    chosen, visible = random_ints(0, 9, (len(ROWS), top_k), device), ints([count] * len(ROWS), device)
    if name == "cpu":
        indexer_cpu.select(scores, visible, chosen)
    else:
        queries = Queries(None, None, IndexerCache.allocate(1, device=device), torch.empty(1, count), visible, None)
        indexer_gpu.select(queries, scores, 0, len(ROWS), chosen)
    assert [kind for kind, same in zip(ROWS, (chosen.cpu() == expected.values).all(1), strict=True) if not same] == []


@given(st.lists(st.integers(0, 20), min_size=1, max_size=6).filter(sum), st.sampled_from([1, 2, 6]), st.data())
def test_a_pass_has_the_tiles_of_all_its_tokens(counts, tile, data):
    starts = [0, *accumulate(counts)]
    numbers = [(starts[r] + r * (tile - 1)) // tile + i // tile for r, count in enumerate(counts) for i in range(count)]
    first = data.draw(st.integers(0, sum(counts) - 1))
    stop = data.draw(st.integers(first + 1, sum(counts)))
    assert len(set(numbers)) == sum(-(-count // tile) for count in counts)
    assert set(numbers[first:stop]) <= set(
        indexer_gpu.tile_range(Queries(None, None, None, counts, None, starts), first, stop, tile)
    )


@pytest.mark.parametrize(
    ("counts", "entries", "heads"),
    [
        ([1] * 32, [32768, 600, 5, 9001] * 8, 64),
        ([2] * 9, [20000] * 9, 64),
        ([900, 1, 0, 77], [9000, 70000, 0, 560], 64),
        ([50], [3000], 128),
    ],
    ids=["decode", "speculative", "mixed", "128 heads"],
)
def test_serving_sizes_give_the_same_choice_each_time(gpu, counts, entries, heads):
    queries = batch(gpu, counts, entries, heads=heads)
    first = check(queries, 512)
    assert all(torch.equal(choose(queries, 512), first) for _ in range(5))


def test_scratch_at_a_million_tokens(gpu):
    queries = batch(gpu, [2000], [262144])
    torch.cuda.reset_peak_memory_stats()
    before, chosen = torch.cuda.memory_allocated(), choose(queries, 1024)
    assert torch.cuda.max_memory_allocated() - before < 0.6e9
    last = Queries(queries.codes[-7:], queries.weights[-7:], *queries[2:4], queries.visible[-7:], None)
    assert torch.equal(check(last, 1024), chosen[-7:])


def score_error(queries):
    scores = queries.weights.new_empty(len(queries.codes), queries.capacity)
    indexer_gpu.score(indexer_gpu.prepared(queries), 1, scores, 0, len(scores))
    exact = indexer_cpu.score(queries, 0, slice(None), int(queries.visible.min()), torch.float64)
    return float((scores[:, : exact.shape[1]] - exact).norm() / exact.norm())


@pytest.mark.gpu
def test_the_hopper_kernel_is_as_exact_as_the_portable_one(monkeypatch):
    queries = batch(use("cuda-hopper", monkeypatch), [60], [4096])
    hopper = score_error(queries)
    use("cuda-portable", monkeypatch)
    assert hopper <= 1.2 * score_error(queries) < SCORE_ERROR / 4


def test_a_graph_follows_its_inputs(gpu):
    queries, graph = batch(gpu, [1, 1], [3000, 100], ragged=False), torch.cuda.CUDAGraph()
    choose(queries, 512)
    with torch.cuda.graph(graph):
        chosen = choose(queries, 512)
    queries.visible.fill_(2000)
    graph.replay()
    assert torch.equal(chosen, check(queries, 512))


def test_it_compiles_into_a_graph(device):
    queries, q = batch(device, [2], [100]), torch.randn(2, 64, 128, device=device).bfloat16()

    def call(q, weights):
        return choose_entries(*quantize_queries(q, weights), queries.cache, queries.table, queries.visible, top_k=9)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, queries.weights), call(q, queries.weights))


def test_bad_input_names_its_cause():
    good = batch("cpu", [2, 1], [9, 9], heads=2, block_size=4)
    for cause, change in {
        "132": {"cache": KeyCache.allocate(1, device="cpu")},
        "float8_e4m3fn": {"codes": good.codes.bfloat16()},
        "128": {"codes": good.codes[..., :64]},
        "weights must have the shape": {"weights": good.weights[:, :1]},
        "block_table must have the dtype int32": {"table": good.table.long()},
        "at most": {"table": good.table[:, :1].expand(2, 2**23)},
        "visible": {"visible": good.visible[:2]},
        "pass query_starts": {"starts": None},
        "must not fall": {"starts": ints([0, 3, 2], "cpu")},
    }.items():
        with pytest.raises(InputError, match=cause):
            choose(good._replace(**change), 4)
    with pytest.raises(InputError, match="top_k"):
        choose(good, 0)
    with pytest.raises(InputError, match="bfloat16"):
        quantize_queries(torch.ones(1, 2, 128), torch.ones(1, 2))
    assert (choose(good._replace(table=good.table[:, :0]), 4) == -1).all()


def test_the_kernels_compile():
    script = Path(__file__).with_name("compile_indexer.py")
    assert subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "0"}).returncode == 0
