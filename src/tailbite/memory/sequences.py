"""The sequences of a model, and all that is kept of them between steps.

A step is `extend`, `describe`, the layers' work, and `commit`. Nothing here waits for a device. A page or a seat may be
given to another sequence while a step that uses it is still queued, since all work goes to one stream in order.
"""

import logging
from collections.abc import Sequence as Items

import numpy as np
import torch

from tailbite.cache import Bits
from tailbite.cache.formats import Width, parse_bits
from tailbite.memory.exact_tokens import UNDO, Ring
from tailbite.memory.needs import Needs
from tailbite.memory.page_table import BEHIND_WINDOW, PageTable
from tailbite.memory.pools import Pools, rounded
from tailbite.memory.sequence import Chunk, Sequence
from tailbite.memory.step import Shape, Step, describe

_FP8: tuple[Width, Width] = "fp8", "fp8"


class Memory:
    """Its pools grow as far as they must, and no further."""

    def __init__(self, needs: Items[Needs], *, bits: Bits, exact_tokens: int | None = None, stacked: int = 1) -> None:
        self.bits, ring = parse_bits(bits), Ring.keeping(exact_tokens)
        self.ring = None if self.bits == (16, 16) else ring
        if any(each.records for each in needs):
            _say_format_is_fixed(self.bits, exact_tokens)
            self.bits, self.ring = _FP8, None
        self.pools = Pools(needs, self.bits, self.ring, stacked)
        self.recurrent = any(each.recurrent for each in needs)
        self.logged = 0  # the latest tokens that recurrent states can take back
        self._undo = UNDO
        self._seated: dict[int, Sequence] = {}
        self._reserved = [0] * len(self.pools.tables)

    def open(self, count: int) -> list[Sequence]:
        """Empty sequences."""
        sequences = self._seat(count)
        self.pools.clear_seats([sequence.seat for sequence in sequences])
        return sequences

    def fork(self, sources: Items[Sequence]) -> list[Sequence]:
        """A copy of each, which shares its pages until one of the two writes where the other may read."""
        copies = self._seat(len(sources))
        self.pools.copy_seats([(source.seat, copy.seat) for source, copy in zip(sources, copies, strict=True)])
        for source, copy in zip(sources, copies, strict=True):
            copy.length, copy.room, copy.oldest_exact = source.length, source.length, source.oldest_exact
            copy.settled = source.settled
            for table in self.pools.tables:
                table.share(source.seat, copy.seat, source.length)
        return copies

    def release(self, sequence: Sequence) -> None:
        for table in self.pools.tables:
            table.truncate(sequence.seat, 0)
        del self._seated[sequence.seat]
        if not self._seated:
            self._reserved = [0] * len(self._reserved)

    def most_at_once(self, sequence: Sequence) -> int | None:
        """The tokens that its next chunk may have. None passes the point where statistics are estimated."""
        ring = self.ring
        return ring.kept - sequence.length if ring and ring.centres and sequence.length < ring.kept else None

    def reserve(self, sequences: Items[Sequence], ends: Items[int]) -> None:
        """Grows the pools so that the sequences can reach `ends` by short steps with no change of address."""
        counts = [
            min(table.used + self._lacking(table, sequences, ends), max(table.used, sum(map(table.at_most, ends))))
            if table.window
            else table.used + self._lacking(table, sequences, ends)
            for table in self.pools.tables
        ]
        self.pools.grow(counts, list(map(rounded, counts)))
        self._reserved = list(map(max, counts, self._reserved))

    def extend(self, sequences: Items[Sequence], ends: Items[int]) -> None:
        """Gives each pages up to its end. A CapacityError leaves them as they were."""
        growing = [(sequence, end) for sequence, end in zip(sequences, ends, strict=True) if end > sequence.room]
        if growing:
            sequences, ends = [sequence for sequence, _ in growing], [end for _, end in growing]
            self._extend(sequences, [ends] * len(self.pools.tables))

    def _extend(self, sequences: Items[Sequence], ends: Items[Items[int]]) -> None:
        """`ends` has the sequences' ends for each table."""
        tables = self.pools.tables
        for sequence in sequences:
            self._free_behind(sequence)
        while not self._find_room(
            [t.used + self._lacking(t, sequences, own) for t, own in zip(tables, ends, strict=True)]
        ):
            pass
        for number, table in enumerate(tables):
            plans = zip(sequences, ends[number], strict=True)
            moves = [move for s, end in plans for move in table.extend(s.seat, end, _borrowed(s, table))]
            self.pools.copy_pages(number, moves)
        for sequence in sequences:
            sequence.room = min((table.room(sequence.seat) for table in tables), default=1 << 62)

    def _find_room(self, counts: list[int]) -> bool:
        """Makes the pools hold so many pages, or frees some and says that they must be counted again."""
        self.pools.grow(counts, list(map(rounded, counts)))
        return True

    def describe(self, chunks: Items[Chunk], shape: Shape) -> Step:
        """The step on the host."""
        for sequence, start, tokens, *_ in chunks:
            self.note_written(sequence, start + len(tokens))
        return describe(chunks, shape, self.ring, self.pools.tables)

    def note_written(self, sequence: Sequence, end: int) -> None:
        """A step writes up to `end`, and so over what the ring and the log held of earlier tokens."""
        if self.ring is not None:
            sequence.oldest_exact = max(sequence.oldest_exact, end - self.ring.cycle)
        if self.recurrent:
            sequence.settled = max(sequence.settled, end - self.logged)

    def commit(self, sequences: Items[Sequence], accepted: Items[int]) -> None:
        """Each sequence keeps so many tokens of the step that has been queued."""
        complete = [s for s, count in zip(sequences, accepted, strict=True) if count == self.most_at_once(s)]
        for bank in self.pools.banks if complete else ():
            bank.centre([sequence.seat for sequence in complete])
        for sequence, count in zip(sequences, accepted, strict=True):
            sequence.length += count
            if count > BEHIND_WINDOW >= self._undo:
                self._free_behind(sequence)

    def can_truncate(self, sequence: Sequence, length: int) -> bool:
        if 0 < length < sequence.settled:
            return False
        return all(table.reaches(sequence.seat, length) for table in self.pools.tables)

    def lost_exact(self, sequence: Sequence, length: int) -> range:
        """The positions that a query at `length` reads from the ring, and that later tokens have overwritten."""
        if self.ring is None:
            return range(0)
        return range(max(length + 1 - self.ring.latest, self.ring.first), min(sequence.oldest_exact, length))

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Keeps the first `length` tokens, which `can_truncate` must allow."""
        tables, seat = self.pools.tables, sequence.seat
        if (ring := self.ring) is not None:
            lost = self.lost_exact(sequence, length)
            for bank in self.pools.banks if lost else ():
                bank.refill(seat, np.array(lost))
            sequence.oldest_exact = min(sequence.oldest_exact, max(length + 1 - ring.latest, 0))
        if self.recurrent and not length:
            self.pools.clear_seats([seat])
            sequence.settled = 0
        for table in tables:
            table.truncate(seat, length)
        sequence.length = sequence.room = length

    def undo_for(self, drafts: int) -> int:
        """For `allow_undo`, so that drafts which do not stand leave a sequence able to go back as far as without."""
        return drafts + UNDO if drafts and not self.recurrent else drafts

    @torch.inference_mode(False)
    def allow_undo(self, tokens: int) -> None:
        """Remakes the rings and the logs so that, from now on, at least `tokens` can be taken back with no loss."""
        self._undo, lengths = max(self._undo, tokens), np.zeros(self.pools.seats, np.int64)
        lengths[list(self._seated)] = [sequence.length for sequence in self._seated.values()]
        if self.recurrent and tokens > self.logged:
            self.pools.widen_logs(tokens, lengths)
            self.logged = tokens
        if (ring := self.ring) is not None and tokens > ring.undo:
            self.ring = ring.widened(tokens - ring.undo)
            slots = self.pools.on_devices(ring.slots_in(self.ring, lengths))
            self.pools.version += 1
            for bank in self.pools.banks:
                bank.widen_rings(self.ring, slots[bank.device])

    def trim(self, *, windows_only: bool) -> None:
        """Gives back the memory of a pool of which much is free, and more than the next steps will want."""
        batch = len(self._seated)
        for number, table in enumerate(self.pools.tables):
            count = max(rounded(table.used + batch), self._reserved[number])
            if len(table.pool) > count + max(count // 4, batch) and (table.window or not windows_only):
                self.pools.shrink(number, count)

    def _seat(self, count: int) -> list[Sequence]:
        wanted = len(self._seated) + count
        if wanted > self.pools.seats:
            self._add_seats(wanted)
        free = [seat for seat in range(min(wanted, self.pools.seats)) if seat not in self._seated][:count]
        self._seated |= {seat: Sequence(seat) for seat in free}
        return [self._seated[seat] for seat in free]

    def _add_seats(self, wanted: int) -> None:
        self.pools.resize_seats(wanted)

    def _free_behind(self, sequence: Sequence) -> None:
        for table in self.pools.tables:
            table.free_behind(sequence.seat, sequence.length)

    @staticmethod
    def _lacking(table: PageTable, sequences: Items[Sequence], ends: Items[int]) -> int:
        return table.lacking((s.seat, end, _borrowed(s, table)) for s, end in zip(sequences, ends, strict=True))


def _borrowed(sequence: Sequence, table: PageTable) -> int | None:
    """The entry of its last page, if that is part-filled and another sequence may have gone on in it."""
    entry, filled = divmod(sequence.length, table.page_size)
    return entry if filled and sequence.room == sequence.length else None


def _say_format_is_fixed(bits: tuple[Width, Width], exact_tokens: int | None) -> None:
    """16 asks for the model's own format, and gets it."""
    unmet = [] if set(bits) <= {16, "fp8"} else ["the choice of bits"]
    if unmet := unmet + ["exact_tokens"] * bool(exact_tokens):
        logging.getLogger("tailbite").warning(
            "this model's caches are FP8 by design, so %s cannot change them; ask for fp8", " and ".join(unmet)
        )
