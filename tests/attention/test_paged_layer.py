"""A layer's memory under steps that the engine's ordinary ones do not cover."""

from dataclasses import replace

import pytest
import torch

from tailbite.attention import attend
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory
from tailbite.memory.step import ImageRows, Shape


def run(device, bits, texts, steps, ahead=None, **options):
    """Each step gives a count of tokens for each of `texts` [texts, q k v, tokens, heads, size]."""
    pages = PageNeeds(*texts.shape[3:], texts.shape[4], texts.dtype, options.get("window"))
    memory, out = Memory([Needs(texts.device, pages)], bits=bits), torch.zeros_like(texts[:, 0])
    sequences = memory.open(len(texts))
    for counts in steps:
        order = sorted((n for n, count in enumerate(counts) if count), key=lambda n: counts[n] > 1)
        chunks = [Chunk(sequences[n], sequences[n].length, bytes(counts[n])) for n in order]
        active, spans = [c.sequence for c in chunks], [range(c.start, c.start + len(c.tokens)) for c in chunks]
        rows = [n for n, span in zip(order, spans, strict=True) for _ in span], [j for span in spans for j in span]
        memory.extend(active, [span.stop for span in spans])
        step = memory.describe(chunks, Shape.fitting(chunks)).on(device)
        if ahead is not None:
            step, options["ahead"] = replace(step, images=ImageRows(step.ids[:0], (), ahead[rows])), ahead[rows]
        out[rows] = memory.pools.layers[0].keys.attend(step, *(x[rows] for x in texts.unbind(1)), **options)
        memory.commit(active, list(map(len, spans)))
    return out


def texts_on(device, count, tokens):
    return (torch.randn(count, 3, tokens, 2, 32) + torch.randn(count, 3, 1, 2, 32)).to(device, torch.float16)


@pytest.mark.parametrize(("bits", "window", "limit"), [(16, None, 2e-3), (8, None, 1e-2), (8, 50, 1e-2)])
def test_an_image_sees_itself_whole_even_across_the_sample(device, bits, window, limit):
    texts, ahead = texts_on(device, 2, 150), torch.zeros(2, 150, dtype=torch.int32, device=device)
    ahead[0, 10:90], ahead[1, 60:140] = torch.arange(79, -1, -1), torch.arange(79, -1, -1)
    out = run(device, bits, texts, [(7, 36), (100, 1), (1, 110), (42, 3)], ahead, window=window)
    for found, (q, k, v), own in zip(out, texts.float().cpu(), ahead.cpu(), strict=True):
        expected = attend(q, (k, v), ahead=own, window=window)
        assert ((found.cpu() - expected).norm(dim=2) < limit * expected.norm(dim=2)).all()


def test_a_step_across_the_sample_stores_what_two_steps_would(device):
    texts, ahead = texts_on(device, 3, 120), torch.zeros(3, 120, dtype=torch.int32, device=device)
    whole = run(device, 3, texts, [(100, 20, 36), (19, 99, 83), (1, 1, 1)], ahead)
    torch.testing.assert_close(whole, run(device, 3, texts, [(36,) * 3, (83,) * 3, (1,) * 3]), atol=4e-3, rtol=0)
