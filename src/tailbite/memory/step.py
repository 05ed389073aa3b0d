"""One pass over tokens of several sequences, as the layers see it: a frozen record of views of one int32 buffer.

There is no padding and no batch axis. The sequences that bring a single token come first, one row each, and the prompts
follow. A shape may have more room than a step uses, so that one CUDA graph serves many: idle rows have slots of -1,
and idle sequences have no tokens. In a step that checks drafts there is no prompt, and each single has `depth` rows.
"""

import math
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailbite.memory.exact_tokens import Ring
from tailbite.memory.page_table import PageTable, pages_for
from tailbite.memory.sequence import Chunk

# Tokens of all sequences in one pass over prompts. Packed weights are decoded once a pass: at these sizes that is about
# a tenth of the time. An 8B model's activations then take 0.4 GB on a GPU.
CHUNK_ROWS = {"cuda": 4096, "cpu": 1024}


class Limits(NamedTuple):
    """The most rows of prompts in a step, and the most prompts."""

    rows: int
    prompts: int
    has_all_rings: bool = False  # whether the step is so small that each prompt may borrow a ring as wide as its rows


class Shape(NamedTuple):
    """All that the host knows of a step when it chooses kernels."""

    rows: int
    singles: int
    width: int  # pages in the table's row for each single
    prompts: int = 0
    longest: int = 0  # rows of a prompt
    entries: int = 0  # pages of all prompts
    logits: int = 0
    depth: int = 1

    @classmethod
    def fitting(cls, chunks: Items[Chunk], depth: int = 1) -> "Shape":
        singles = [chunk.start + depth for chunk in chunks if len(chunk.tokens) == depth]
        prompts = chunks[len(singles) :]
        counts, width = [len(chunk.tokens) for chunk in prompts], pages_for(max(singles, default=0))
        entries = sum(pages_for(chunk.start + len(chunk.tokens)) for chunk in prompts)
        rows, logits = len(singles) * depth + sum(counts), sum(chunk.logits for chunk in chunks)
        longest = max(*counts, -(-rows // len(counts))) if counts else 0
        return cls(rows, len(singles), width, len(prompts), longest, entries, logits, depth)


class Singles(NamedTuple):
    """The sequences of the first rows."""

    starts: Any  # [singles + 1]: their rows
    lengths: Any  # the new tokens included
    seats: Any
    sources: Any  # see Chunk.source
    tables: Any  # [page tables, singles, width]; a table of larger pages leaves the end of its room unused


class Prompts(NamedTuple):
    """The sequences that bring several tokens. Each borrows a ring that is wide enough for them all.

    The borrowed rings lie end to end, followed by a row for each single. A ring slot of -1 is a spare row.
    """

    starts: Any  # [prompts + 1]: their rows
    lengths: Any
    seats: Any
    table_starts: Any  # [prompts + 1]
    tables: Any  # [page tables, entries]
    lent: Any  # [2, n]: slots of the seats' rings, and where they go in the borrowed ones
    returned: Any  # the same for the way back


class ImageRows(NamedTuple):
    """What the tokens of images bring beside their embeddings. No graph holds a step that has any."""

    rows: Tensor
    added: Items[Tensor]  # [len(rows), hidden] for each of the first blocks, to be added to its result
    ahead: Tensor | None  # int32 [all rows]: how many later tokens each row sees in the layers that look both ways


@dataclass(frozen=True, eq=False)
class Step:
    """Its views are tensors; while it is filled, on the host, they are arrays."""

    shape: Shape
    ring: Ring | None
    buffer: Any
    ids: Any  # this and the next five: [rows]
    positions: Any
    horizons: Any
    remaining: Any  # how many rows of its sequence follow; -1 if it is idle
    seats: Any
    ring_slots: Any  # in the borrowed rings, if there are prompts
    slots: Any  # [page tables, rows]
    logit_rows: Any
    singles: Singles
    prompts: Prompts
    turns: Mapping[object, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each RoPE's cos and sin, [rows, n]
    images: ImageRows | None = None
    carried: dict[object, Any] = field(default_factory=dict)  # from layer to layer, also to those on other devices
    derived: dict[object, Any] = field(default_factory=dict, init=False)  # what one layer has made of it for the others

    @classmethod
    def over(cls, buffer: Any, shape: Shape, ring: Ring | None, tables: int) -> "Step":
        places = _places(shape, ring, tables)
        views = [buffer[span] if len(sizes) == 1 else buffer[span].reshape(sizes) for span, sizes in places]
        fields: list[Any] = [*views[:8], Singles(*views[8:13]), Prompts(*views[13:])]
        return cls(shape, ring, buffer, *fields)

    def on(self, device: torch.device) -> "Step":
        """A copy there. From the host it is made while the host goes on."""
        buffer = staged(self.buffer, device) if isinstance(self.buffer, np.ndarray) else self.buffer
        copy = self.over(buffer.to(device, non_blocking=device.type == "cuda"), self.shape, self.ring, len(self.slots))
        return replace(copy, carried=self.carried)

    def like(self, device: torch.device) -> "Step":
        """Of the same shape, with a buffer there that is yet to be filled."""
        buffer = torch.empty(len(self.buffer), dtype=torch.int32, device=device)
        return self.over(buffer, self.shape, self.ring, len(self.slots))

    def by_depth(self) -> Iterator["Step"]:
        """For each row of the singles, a step of that row alone, for a mixer that keeps only pages.

        Its ids are a view of this step's.
        """
        count, depth = self.shape.singles, self.shape.depth
        shape = self.shape._replace(rows=count, logits=count, depth=1)
        later = self.remaining.view(count, depth).abs()
        lengths = (self.singles.lengths[:, None] - later).clamp_(min=0).view(-1)
        rows = torch.stack([lengths, self.positions, self.horizons, self.ring_slots, *self.slots])
        laid = rows.new_empty(depth, len(rows), -(-count // 4) * 4)[..., :count]  # each starts on 16 bytes
        for number, own in enumerate(laid.copy_(rows.view(-1, count, depth).permute(2, 0, 1))):
            turns = {rope: (cos[number::depth], sin[number::depth]) for rope, (cos, sin) in self.turns.items()}
            yield replace(
                self, shape=shape, ids=self.ids[number::depth], positions=own[1], horizons=own[2], ring_slots=own[3],
                slots=own[4:], seats=self.singles.seats, singles=self.singles._replace(lengths=own[0]), turns=turns,
            )  # fmt: skip

    @property
    def borrowed_ring(self) -> Ring:
        assert self.ring is not None
        return self.ring.widened(self.shape.longest)


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor from which `device` can copy while the host goes on."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


@lru_cache(256)
def _places(shape: Shape, ring: Ring | None, tables: int) -> list[tuple[slice, tuple[int, ...]]]:
    """Where each view lies, starting on 16 bytes, and its sizes, in the order of the fields."""
    rows, singles, width, prompts, _, entries, logits, _ = shape
    lent = prompts * ring.rows if ring else 0
    sizes: list[tuple[int, ...]] = [*[(rows,)] * 6, (tables, rows), (logits,)]
    sizes += (singles + 1,), *[(singles,)] * 3, (tables, singles, width)
    sizes += (
        (prompts + 1,),
        (prompts,),
        (prompts,),
        (prompts + 1,),
        (tables, entries),
        (2, lent),
        (2, lent and lent + singles),
    )
    starts = accumulate((-(-math.prod(each) // 4) * 4 for each in sizes), initial=0)
    return [(slice(start, start + math.prod(each)), each) for start, each in zip(starts, sizes, strict=False)]


def describe(chunks: Items[Chunk], shape: Shape, ring: Ring | None, tables: Items[PageTable]) -> Step:
    """The step on the host. Its chunks have their pages, and those of one token come first."""
    step = Step.over(np.zeros(_places(shape, ring, len(tables))[-1][0].stop, np.int32), shape, ring, len(tables))
    facts = [(c.sequence.seat, c.start, len(c.tokens), c.logits, c.horizon, c.source, c.shift) for c in chunks]
    seats, starts, counts, logits, horizons, sources, shifts = np.array(facts, np.int64).reshape(-1, 7).T
    singles, ends = int((counts == shape.depth).sum()), counts.cumsum()
    rows = int(counts.sum())
    own, positions = seats.repeat(counts), np.arange(rows) + (starts + counts - ends).repeat(counts)
    step.ids[:rows] = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32, rows)
    step.seats[:rows], step.positions[:rows], step.horizons[:rows] = own, positions, horizons.repeat(counts)
    step.logit_rows[: logits.sum()] = np.arange(logits.sum()) + (ends - logits.cumsum()).repeat(logits)
    step.slots[:], step.ring_slots[:], step.remaining[:] = -1, -1, -1
    step.remaining[:rows] = (ends - 1).repeat(counts) - np.arange(rows)
    if shape.depth > 1:  # each draft is turned as it would be in a step of its own
        step.horizons[:rows] += shape.depth - 1 - step.remaining[:rows]
    # The sample for a sequence's statistics reaches the pages once they are known.
    paged = np.flatnonzero(positions >= (ring.kept if ring and ring.centres else 0))
    step.singles.starts[:] = np.minimum(np.arange(shape.singles + 1), singles) * shape.depth
    step.singles.lengths[:singles], step.singles.seats[:singles] = starts[:singles] + shape.depth, seats[:singles]
    step.singles.sources[:singles] = sources[:singles]
    for table, slots, listed in zip(tables, step.slots, step.singles.tables, strict=True):
        slots[paged] = table.slots(own[paged], positions[paged])
        listed[:singles, : table.entries.shape[1]] = table.entries[seats[:singles], : shape.width]
    if ring is not None:
        step.ring_slots[:rows] = ring.slots(own, positions)
    if shape.prompts:
        _describe_prompts(step, tables, singles, seats[singles:], starts[singles:], counts[singles:])
    step.positions[:rows] += shifts.repeat(counts)
    return step


def _describe_prompts(
    step: Step, tables: Items[PageTable], singles: int, seats: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> None:
    prompts, count, lengths = step.prompts, len(seats), starts + counts
    pages = [pages_for(length) for length in lengths.tolist()]
    prompts.starts[:], prompts.table_starts[:] = singles + counts.sum(), sum(pages)
    prompts.starts[:count], prompts.table_starts[:count] = singles + counts.cumsum() - counts, np.cumsum(pages) - pages
    prompts.lengths[:count], prompts.seats[:count], prompts.tables[:] = lengths, seats, -1
    for table, listed in zip(tables, prompts.tables, strict=True):
        for seat, start, held in zip(seats, prompts.table_starts, map(table.pages_for, lengths.tolist()), strict=False):
            listed[start : start + held] = table.entries[seat, :held]
    if (ring := step.ring) is None:
        return
    wide, own = step.borrowed_ring, (seats[:, None] * ring.rows + np.arange(ring.rows)).ravel()
    beyond = step.shape.prompts * wide.rows + np.arange(singles)
    prompts.lent[:], prompts.returned[:] = -1, -1
    prompts.lent[:, : len(own)] = own, ring.slots_in(wide, starts)
    prompts.returned[:, : len(own)] = own, ring.slots_in(wide, lengths)
    prompts.returned[:, len(own) : len(own) + singles] = step.ring_slots[:singles], beyond
    rows = slice(singles, singles + int(counts.sum()))
    step.ring_slots[:singles], step.ring_slots[rows] = (
        beyond,
        wide.slots(np.arange(count).repeat(counts), step.positions[rows]),
    )
