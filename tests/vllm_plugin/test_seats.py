"""The exact tokens, under all that vLLM's scheduler does to requests and blocks."""

import itertools
import random
from dataclasses import dataclass, field

import pytest
import torch

from tailbite.cache.pages import Pages
from tailbite.memory.exact_tokens import Ring
from tailbite.vllm_plugin import batch as batches
from tailbite.vllm_plugin.batch import Batch
from tailbite.vllm_plugin.pages import pages_in, token_bytes
from tailbite.vllm_plugin.seats import Seats
from tailbite.vllm_plugin.step import LATEST, Rings

BLOCK, BLOCKS, SIZE = 16, 12, 64


@dataclass(eq=False)
class Request:
    blocks: list
    tokens: torch.Tensor = field(default_factory=lambda: torch.randn(BLOCK * BLOCKS, 4, SIZE))  # two queries, k and v
    length: int = 0
    rounded: int = 0  # the tokens before this one have no exact copy

    def __post_init__(self):
        self.tokens = self.tokens.half().float()


class Layer:
    def __init__(self, device, seats, undo=0, window=None):
        self.device, self.window, self.dtype = device, window, torch.float16 if device.type == "cuda" else torch.float32
        self.buffer = torch.full((64, 1, BLOCK, token_bytes(SIZE, 3)), 255, dtype=torch.uint8, device=device)
        self.pages, ring = pages_in(self.buffer, SIZE), Ring(0, LATEST, undo)
        self.seats, self.rings = Seats(seats, ring, window, device), Rings(seats, ring, 1, SIZE, self.dtype, device)
        self.rings.rows.fill_(torch.nan)  # as an earlier request may leave them

    def run(self, batch, rows, out):
        seating = self.seats.take(batch, self.pages)
        self.rings.attend(*rows.split([2, 1, 1], 1), self.pages, batch, seating, out, window=self.window)
        self.seats.remember(seating, self.pages)

    def inputs(self, work, requests, rows):
        """Padded to so many requests and rows."""
        spans = [(each, torch.arange(each.length, each.length + count)) for each, count in work]
        starts = [0, *itertools.accumulate([count for _, count in work] + [0] * (requests - len(work)))]
        table = torch.zeros(requests, BLOCKS, dtype=torch.int32)
        lengths, slots, x = torch.zeros_like(table[:, 0]), torch.full((rows,), -1), torch.zeros(rows, 4, SIZE)
        for number, (each, span) in enumerate(spans):
            table[number, : len(each.blocks)], lengths[number] = torch.tensor(each.blocks), span[-1] + 1
            own = slice(starts[number], starts[number + 1])
            slots[own], x[own] = table[number, span // BLOCK] * BLOCK + span % BLOCK, each.tokens[span]
        tensors = table, lengths.contiguous(), torch.tensor(starts, dtype=torch.int32), slots, x.to(self.dtype)
        return [tensor.to(self.device) for tensor in tensors], starts

    def step(self, *work):
        """`work` is (request, count) each. Asserts that queries read only their latest tokens exactly."""
        (*tensors, x), starts = self.inputs(work, len(work) + 1, sum(count for _, count in work) + 2)
        self.run(Batch(*tensors, starts, BLOCKS), x, out := torch.zeros_like(x[:, :2]))
        self.check(work, out)

    def check(self, work, out):
        for (each, count), found in zip(work, out.split([*(n for _, n in work), len(out) - sum(n for _, n in work)])):  # noqa: B905
            each.length += count
            torch.testing.assert_close(found.float().cpu(), self.expected(each, count), atol=0.02, rtol=0)

    def expected(self, request, count):
        q, k, v = request.tokens[: request.length].split([2, 1, 1], 1)
        pages, positions = Pages.allocate(1, len(k), 1, SIZE, bits=3, device=self.device), torch.arange(len(k))
        pages.write(*(each.to(self.device, self.dtype) for each in (k, v)), slots := positions.to(self.device))
        rounded_k, rounded_v = (each[:, 0].cpu() for each in pages.read(slots, dtype=torch.float32))
        back = positions[-count:, None, None] - positions
        exact = (back < LATEST) & (positions >= request.rounded)
        scores = (q[-count:] @ k[:, 0].T).where(exact, q[-count:] @ rounded_k.T) / SIZE**0.5
        weights = scores.masked_fill((back < 0) | (back >= (self.window or len(k))), -torch.inf).softmax(-1)
        return (weights * exact) @ v[:, 0] + (weights * ~exact) @ rounded_v


def requests(count):
    return [Request(list(range(1 + BLOCKS * n, 1 + BLOCKS * (n + 1)))) for n in range(count)]


def sharing(other, length, blocks):
    """A request whose first tokens are another's, in its blocks."""
    new = Request(other.blocks[: length // BLOCK] + blocks, length=length, rounded=length)
    new.tokens[:length] = other.tokens[:length]
    return new


@pytest.mark.parametrize(("undo", "window", "most_borrowed"), [(0, None, 16384), (3, None, 100), (0, 20, 16384)])
def test_requests_keep_their_exact_tokens_in_any_order_and_chunks(device, monkeypatch, undo, window, most_borrowed):
    monkeypatch.setattr(batches, "_MOST_BORROWED", most_borrowed)
    layer, running, draw = Layer(device, 3, undo, window), requests(3), random.Random(undo)
    for _ in range(14):
        some = [each for each in draw.sample(running, draw.randint(1, 3)) if each.length < BLOCK * BLOCKS - 45]
        work = [(each, draw.choice([1, 1, 1, 2, 4, 9, 45])) for each in some]
        if work:
            layer.step(*work)
        for each, count in work:
            each.length -= draw.randint(0, min(undo, count - 1))
            each.tokens[each.length :] = Request([]).tokens[each.length :]


def test_a_request_that_lost_its_seat_goes_on_from_the_pages(device):
    layer, (first, second, third) = Layer(device, 2), requests(3)
    layer.step((first, 40))
    layer.step((second, 5))
    layer.step((third, 50), (second, 1))
    first.rounded = 40
    layer.step((second, 1), (first, 1))
    layer.step((first, 35))


def test_one_of_two_requests_with_the_same_previous_token_gets_the_seat(device):
    layer, (first,) = Layer(device, 2), requests(1)
    layer.step((first, 32))
    second = sharing(first, 32, [40, 41])
    for _ in range(2):
        layer.step((second, 1), (first, 1))


@pytest.mark.parametrize("way", ["written before", "written in the same step", "copied"])
def test_copies_of_what_a_block_held_before_are_not_read(device, way):
    layer, (old, source) = Layer(device, 4), requests(2)
    layer.step((old, 32))
    new = Request(old.blocks)
    if way == "copied":
        layer.step((source, 40))
        layer.buffer[old.blocks[:2]] = layer.buffer[source.blocks[:2]]
        new.tokens, new.length, new.rounded = source.tokens, 32, 32
        layer.step((new, 1))
    elif way == "written before":
        layer.step((new, 40))
        layer.step((sharing(new, 32, [40]), 1))
    else:
        layer.step((sharing(new, 32, [40]), 1), (new, 40))


@pytest.mark.parametrize("queries", [1, 3])
def test_a_captured_step_serves_later_padded_ones(device, queries):
    layer, running = Layer(device, 4, undo=queries - 1), requests(3)
    (*tensors, x), starts = layer.inputs([(each, queries) for each in running], 3, 3 * queries)
    batch, out = Batch(*tensors, starts, None), torch.zeros_like(x[:, :2])
    batch.slots.fill_(-1)

    def replay():
        layer.run(batch, x, out)

    replay()
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replay()
        replay = graph.replay
    layer.step((running[0], 50), (running[1], 16))
    hit = sharing(running[0], 48, [40, 41])
    for chosen in (running[:2], [running[1], hit, running[0]], [hit]):
        work = [(each, queries) for each in chosen]
        for tensor, new in zip([*tensors, x], layer.inputs(work, 3, 3 * queries)[0], strict=True):
            tensor.copy_(new)
        replay()
        layer.check(work, out)
