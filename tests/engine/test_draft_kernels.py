"""The small kernels of a step with drafts, and the shortlist of a draft layer."""

import numpy as np
import pytest
import torch
from cuda_emulator import H100, emulate
from tiny_models import tiny_model
from torch.nn import functional

from tailbite.bench.trellis import random_layer
from tailbite.engine import unread
from tailbite.engine.sampler import Choice
from tailbite.families.choice import fused
from tailbite.layers import shortlist
from tailbite.layers.linear import Linear
from tailbite.memory.reach import trials_for
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory
from tailbite.memory.step import Shape, staged
from tailbite.rowwise import drafts
from tailbite.rowwise.reference import Norm
from tailbite.trellis.linear.module import TrellisLinear


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    emulate(monkeypatch, H100)
    monkeypatch.setattr(drafts, "fits_kernels", lambda _: True)
    return torch.device("cpu")


@pytest.mark.parametrize(("bits", "width"), [(16, 3), (4, 3), (4, 700)])
@torch.inference_mode()
def test_a_step_is_moved_to_where_the_host_would_have_put_it(card, bits, width):
    memory = Memory(fused(tiny_model("gemma3_text", sliding_window=50)).needs(trials=trials_for(bits)), bits=bits)
    sequences, starts, shape = memory.open(5), [60, 125, 47, 80, 63], Shape(24, 6, width, logits=24, depth=4)
    memory.extend(sequences, [start + 8 for start in starts])
    # Three drafts stand; one does; a fault follows the only one that is right; no token is awaited; none was drafted.
    tokens, expected = [5, 6, 7, 8, 1, 2, 3, 4, 0, 9], [-1, 5, 6, 7, -1, 1, 9, -1, 4, -1]
    sources, moves, firsts = [0, 4, 7, -1, 9], [3, 1, 0, 0, 0], [8, 2, 4, 11, 9]
    guesses = torch.arange(100, 135, dtype=torch.int32).view(5, 7)

    def described(moves, ids):
        own = zip(sequences, starts, moves, ids, sources, strict=True)
        return memory.describe(
            [Chunk(s, at + n, row, 4, at + n + 1, source, -3) for s, at, n, row, source in own], shape
        )

    wanted = described(
        moves, [[id_, *row[n : n + 3]] for id_, row, n in zip(firsts, guesses.tolist(), moves, strict=True)]
    )
    for take, device in (unread.deliver_on_gpu, card), (unread.deliver, torch.device("cpu")):
        columns = torch.tensor([tokens, [n == 8 for n in range(10)], expected], dtype=torch.int32, device=device)
        unmoved, choice = described([0] * 5, [[11] * 4] * 5), Choice(*columns[:2], columns.T.contiguous()[:, 2], list)
        take(staged(unmoved.buffer, device), step := unmoved.like(device), 5, (64, 64), choice, guesses.to(device))
        assert step.buffer.tolist() == wanted.buffer.tolist()


@pytest.mark.parametrize(("width", "dtype"), [(72, torch.float16), (8200, torch.bfloat16)])
@pytest.mark.parametrize("given", ["states", "kept", "both"])
def test_joining_follows_the_reference(card, width, dtype, given):
    def random(*shape):
        return torch.randn(shape).to(card, dtype)

    # A single, a token with two drafts, a prompt that is longer than the cycle, and an idle row.
    seats, positions = [2, 0, 0, 0, *[3] * 6, 0], [0, 7, 8, 9, *range(2, 8), 0]
    indices = torch.tensor([seats, positions, [0, 2, 1, 0, *range(5, -2, -1)]], dtype=torch.int32, device=card)
    embeddings, states, held = random(11, width), None if given == "kept" else random(11, width), random(4, 5, width)
    ours, theirs = (None if given == "states" else drafts.Kept(held.clone(), *indices) for _ in range(2))
    norms = [Norm(random(width), 0.5, 1.0), Norm(random(width), 0.1, 0.0)]
    halves = zip((embeddings, drafts.states_before(states, theirs)), norms, strict=True)
    wanted = [functional.rms_norm(x.float(), [width], n.weight.float() + n.offset, n.epsilon) for x, n in halves]
    torch.testing.assert_close(drafts.join(embeddings, states, ours, norms)[:10], torch.cat(wanted, 1)[:10].to(dtype))
    assert given == "states" or torch.equal(ours.states[:, :4], theirs.states[:, :4])


def test_the_first_of_the_best_columns_gives_its_token(card):
    logits = torch.randn(4, 9000).to(card, torch.float16) - 9
    logits[1, [8200, 300, 301]], logits[2], logits[3, -1] = 0, torch.nan, 1
    tokens, chosen = torch.randperm(9000).int().to(card), torch.zeros(4, 3, dtype=torch.int32, device=card)
    drafts.write_likeliest(logits, tokens, chosen[:, 1])
    assert torch.equal(chosen[:, 1], tokens[logits.argmax(1)]) and not chosen[:, ::2].any()


@torch.inference_mode()
def test_a_shortlist_follows_the_text(device, monkeypatch):
    monkeypatch.setattr(shortlist, "PANELS", 3)
    layer = random_layer(128, 1024, 6, "mul1", device)
    head = TrellisLinear(layer.trellis, layer.suh, layer.svh, codebook="mul1", out_features=1000)
    states = torch.randn(16, 128).to(device, torch.float16 if device.type == "cuda" else torch.float32)
    part, chosen = shortlist.Shortlist(Linear([head]), device), torch.empty(16, dtype=torch.int32, device=device)
    strange = [[128 * (n % 7)] for n in range(30)]
    for texts, panels in (
        ([[]], [0, 1, 2]), ([[700, 130]], [0, 1, 5]), ([[400, 5, 999, 641, 7]], [0, 5, 7]), (strange, range(8)),
        ([[300] * 200], [0, 1, 2]),
    ):  # fmt: skip
        for text in texts:
            part.follow(np.array(text, np.int32))
        part.write_likeliest(states, chosen)
        listed = torch.isin(torch.arange(1000) // 128, torch.tensor(panels)).to(device)
        logits = head(states).where(listed, -torch.inf)
        torch.testing.assert_close(logits.gather(1, chosen.long()[:, None]), logits.amax(1, True), atol=0.01, rtol=0)
