"""A step that checks drafts, with idle rows as a graph has them, against steps of one token."""

import pytest
import torch

from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory
from tailbite.memory.step import Shape


@pytest.mark.parametrize(("bits", "depth", "window"), [(16, 2, None), (4, 10, 40)])
def test_drafts_attend_as_single_tokens_would_and_rejected_ones_leave_no_trace(backend, bits, depth, window):
    rows = torch.randn(3, 3, 80, 1, 32).to(backend, torch.float16)  # two texts, and wrong drafts
    memory = Memory([Needs(rows.device, PageNeeds(1, 32, 32, rows.dtype, window))], bits=bits)
    memory.allow_undo(depth - 1)

    def step(sequences, texts, count, kept, *, idle=0, depth=1):
        chunks = [Chunk(each, each.length, bytes(count), count) for each in sequences]
        inputs = [rows[text, :, c.start : c.start + count] for text, c in zip(texts, chunks, strict=True)]
        memory.extend(sequences, [each.length + count for each in sequences])
        shape = Shape.fitting(chunks, depth)
        shape = shape._replace(singles=shape.singles + idle, rows=shape.rows + idle * depth)
        q, k, v = torch.cat(inputs + inputs[:idle], 1)
        out = memory.pools.layers[0].keys.attend(memory.describe(chunks, shape).on(backend), q, k, v, window=window)
        memory.commit(sequences, [kept] * len(sequences))
        return out.unflatten(0, (-1, count))

    drafted = memory.open(2)
    step(drafted, (0, 1), 36, 36), step(drafted[1:], [1], 26, 26)
    plain = memory.fork(drafted)
    step(drafted, (2, 2), depth, 0, depth=depth)
    found = step(drafted, (0, 1), depth, depth, idle=1, depth=depth)
    expected = torch.cat([step(plain, (0, 1), 1, 1) for _ in range(depth)], 1)
    torch.testing.assert_close(found[:2], expected, atol=4e-3, rtol=0)
    assert found[2:].isfinite().all()
