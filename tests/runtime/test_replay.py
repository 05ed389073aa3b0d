"""Calls that repeat their recorded launches give what their Python gives, and refuse what it refuses."""

import ctypes
import gc
import threading
import weakref
from dataclasses import replace

import pytest
import torch
from attention.batches import ints, paged_batch
from cuda_emulator import H100, emulate

from tailbite.attention import PagedKV, api, attend, ops
from tailbite.attention.decode import launch as decode
from tailbite.attention.hopper import launch as hopper
from tailbite.bench.trellis import random_layer
from tailbite.compat import flashinfer
from tailbite.compat.flashinfer import _wrapper
from tailbite.errors import InputError
from tailbite.runtime import launch, replay
from tailbite.trellis.linear import module

CARD = replace(H100, processors=4)


class EmulatedCard:
    def __init__(self, device, steps):
        self.device, self.steps = device, steps

    def allocate(self, layouts):
        return [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]

    def start(self):
        for kernel, grid, fields, _ in self.steps:
            launch._launch(kernel, self.device, grid, ctypes.string_at(fields, len(fields)))


def emulated_attention(problem, out, lse):
    if decode.serves(problem, out, lse):
        decode.run(problem, out, lse, CARD)
    else:
        hopper.plan(problem, out, lse, CARD).run(out.device, CARD)


@pytest.fixture
def replays(device, monkeypatch):
    """The list of the replays that have run. On a CPU, the emulator plays the card."""
    if device.type == "cpu":
        emulate(monkeypatch, CARD)
        monkeypatch.setattr(replay, "_Card", EmulatedCard)
        monkeypatch.setattr(replay, "ALIGNMENT", 16)  # that of numpy's allocations
        monkeypatch.setattr(ops, "_run", emulated_attention)
        for user in api, module, _wrapper:
            monkeypatch.setattr(user, "is_eager", lambda x: isinstance(x, torch.Tensor) and not replay._modes())
        for user in api, _wrapper:
            monkeypatch.setattr(user, "checks_gpu_indices", lambda: False)
    ran, run = [], replay._Replay.run
    monkeypatch.setattr(replay._Replay, "run", lambda *arguments: ran.append(1) or run(*arguments))
    return ran


def afresh(call, *arguments, **options):
    """The result in a thread that has recorded nothing."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call(*arguments, **options)))
    thread.start()
    thread.join()
    return results[0]


def same(call, *arguments, **options):
    actual = call(*arguments, **options)
    torch.testing.assert_close(actual, afresh(call, *arguments, **options), rtol=0, atol=0)
    return actual


@pytest.mark.parametrize("shape", [(1, 256), (2, 3, 256)])
def test_layers_of_one_shape_share_a_replay(device, replays, shape):
    layers = [random_layer(256, 128, 4, "mul1", device) for _ in range(4)]
    results = [same(layer, torch.randn(shape, device=device).half()) for layer in layers]
    assert len(replays) == 2 and len({y.data_ptr() for y in results}) == 4


def test_a_layer_sees_what_differs_from_its_last_input(device, replays):
    layer, memory = random_layer(256, 128, 4, "mul1", device), torch.randn(1024, device=device).half()
    for x in memory[:256], memory[1:257], memory[:512:2], memory[:256].view(1, 1, 256), memory[256:512]:
        for _ in range(3):
            same(layer, x)
    assert len(replays) == 1 + 1 + 3  # the odd address and the stride need a copy, which no replay holds
    for wrong in memory[:255], memory[:256].double(), memory[:256].to("meta"):
        with pytest.raises(InputError):
            layer(wrong)
    layer.svh = -layer.svh
    same(layer, memory[:256])
    with pytest.raises(NotImplementedError, match="no gradient"):
        layer(memory[:256].clone().requires_grad_()).sum().backward()


def test_replays_are_bounded_and_keep_no_tensor(device, replays, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 2)
    layer = random_layer(256, 128, 4, "mul1", device)
    for axes in range(4):
        x = torch.randn(*[1] * axes, 256, device=device).half()
        held = [weakref.ref(each.untyped_storage()) for each in (x, layer.trellis, layer(x), layer(x), layer(x))]
    del x, layer
    gc.collect()
    assert len(replays) == 4 and len(replay._known.calls) == 2 and not any(each() for each in held)


@pytest.mark.parametrize(
    ("queries", "lengths", "layout"),
    [
        ([1, 1], [70, 9], {"heads": 1, "bits": (4, 4), "exact": (4, 32), "centred": True, "page_size": 64}),
        ([40, 40], [70, 40], {}),
        ([1, 1], [700, 9], {"bits": ("fp8", "fp8"), "flat_table": True}),
        ([200, 200], [700, 200], {"bits": ("fp8", "fp8"), "flat_table": True}),
        ([200, 200], [700, 200], {"bits": (4, 4), "exact": (4, 32), "centred": True, "page_size": 64}),
    ],
)
def test_attention_follows_new_tensors_and_options(device, replays, queries, lengths, layout):
    if device.type == "cpu" and (queries != [1, 1] or "flat_table" in layout):
        pytest.skip("Triton's interpreter launches nothing, and the emulator is slow at prefills")
    batches = [paged_batch(device, queries, lengths, **layout)[:2] for _ in range(4)]
    for options in {"window": 5}, {"window": 6}, {"window": 6, "return_lse": True}:
        for q, kv in batches:
            same(attend, q, kv, **options)
    for q, kv in batches:
        out = torch.empty_like(q)
        assert attend(q, kv, out=out) is out and torch.equal(out, afresh(attend, q, kv))
    assert len(replays) == 2 * 4
    for wrong in {"window": 5.0}, {"out": out[:1].expand_as(out)}, {"out": out.int()}:
        with pytest.raises(InputError):
            attend(q, kv, **wrong)
    with pytest.raises(InputError, match="dense"):
        attend(torch.cat([q, q], 2)[..., ::2], kv)


def test_inputs_that_overlapped_may_part(device, replays):
    q, kv, _ = paged_batch(device, [40], [48])
    keys, values = torch.randn(2, *kv.pages.keys.data.shape).to(q)
    for second in keys, keys, keys, values, values, keys:
        same(attend, q, PagedKV(type(kv.pages)(keys, second), kv.table, kv.lengths))
    assert len(replays) == 3


def test_a_wrapper_follows_its_plans(device, replays):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0, device=device))
    q, caches = torch.randn(2, 8, 128, device=device).half(), torch.randn(3, 6, 2, 16, 2, 128, device=device).half()

    def plan(pages, last, **options):
        wrapper.plan(ints([0, 2, 3], "cpu"), ints(pages, "cpu"), ints(last, "cpu"), 8, 2, 128, 16, **options)

    for pages, last, scale in ([5, 0, 3], [1, 16], None), ([1, 2, 4], [7, 2], None), ([1, 2, 4], [7, 2], 0.5):
        plan(pages, last, sm_scale=scale)
        for cache in caches:
            same(wrapper.run, q, cache, return_lse=True)
    assert len(replays) == 1 + 3 + 1
    with pytest.raises(KeyError):
        wrapper.run(q, (cache,), return_lse=True)
    plan([1, 2, 6], [7, 2], sm_scale=0.5)
    with pytest.raises(InputError, match="lists page 6"):
        wrapper.run(q, cache, return_lse=True)


@pytest.mark.gpu
def test_replays_follow_streams_graphs_and_the_check_of_indices(monkeypatch):
    q, kv, _ = paged_batch("cuda", [1, 1], [700, 9], bits=("fp8", "fp8"), flat_table=True)
    expected, *_ = (attend(q, kv) for _ in range(3))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on another stream, where alone a launch is captured
        out = attend(q, kv)
    out.zero_()
    graph.replay()
    assert torch.equal(out, expected) and torch.equal(attend(q, kv), expected)
    monkeypatch.setenv("TAILBITE_CHECK_INDICES", "1")
    kv.table[0] = kv.pages.count
    with pytest.raises(InputError, match="lists page"):
        attend(q, kv)


@pytest.mark.gpu
def test_threads_replay_at_once():
    layer, inputs = random_layer(256, 128, 4, "mul1", torch.device("cuda", 0)), torch.randn(4, 1, 256).cuda().half()
    expected, results = [layer(x) for x in inputs], {}
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[number] = [layer(inputs[number]) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[number]) for number in range(4) for y in results[number])


def test_an_interrupted_replay_wipes_its_scratch(device, replays, monkeypatch):
    layer, x = random_layer(256, 128, 4, "mul1", device), torch.randn(1, 256, device=device).half()
    layer(x), layer(x)
    allocate, made = replay._Card.allocate, []

    def interrupted(_):
        for tensor in made:
            tensor.fill_(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(replay._Card, "allocate", lambda *arguments: made.extend(allocate(*arguments)) or made)
    monkeypatch.setattr(replay._Card, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        layer(x)
    assert made and not any(tensor.any() for tensor in made)
