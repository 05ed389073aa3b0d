"""A whole model's cache, with no transformers in it: `begin` a step, `attend` in each layer, then `commit`.

`begin` and `commit` work on the host and never wait for a device. `attend` does nothing that depends on a length, so a
CUDA graph can hold it. Rows are batch-major: row = sequence * new + i.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailbite.attention.checks import MAX_LENGTH
from tailbite.cache import Bits, Rotary
from tailbite.cache.codes import LARGEST
from tailbite.cache.formats import parse_bits
from tailbite.errors import CapacityError, InputError, UnsupportedError
from tailbite.hosted.padding import Sequences
from tailbite.memory.exact_tokens import UNDO, Ring
from tailbite.memory.page_table import pages_for
from tailbite.memory.pools import BEHIND_WINDOW, CacheMemory
from tailbite.memory.state import LayerFacts
from tailbite.memory.step import Indices, Ragged, Sample, Wide, sections, send, staged


class _Step(NamedTuple):
    new: int
    real: np.ndarray | None  # bool [batch, new]; None without padding
    ends: np.ndarray
    wide: bool
    due: np.ndarray | None  # the sequences that get their statistics during the step


class CacheCore:
    """A step counts only once it is committed. One that fails or is abandoned leaves the cache as it was."""

    _oldest: np.ndarray  # the position from which each ring still holds the latest tokens
    _centred: np.ndarray  # bool: which sequences have their statistics

    def __init__(
        self, layers: Sequence[LayerFacts], *, bits: Bits = 4, max_tokens: int | None = None,
        exact_tokens: int | None = None,
    ) -> None:  # fmt: skip
        self.bits = parse_bits(bits)
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise InputError(f"max_tokens must be a whole number from 1, or None, not {max_tokens!r}")
        ring = Ring.keeping(exact_tokens)
        self.max_tokens, self._ring = max_tokens, None if self.bits == (16, 16) else ring
        self._memory = CacheMemory(layers, self.bits, centred=ring is not None and ring.centres)
        self.layers = self._memory.layers
        self._layout = 0
        self._step: _Step | None = None
        self._shape: object = None  # all that `_indices` were made for
        self._indices: dict[torch.device, Indices] = {}
        self._sections: list[slice] = []
        self._tables: dict[torch.device, list[Tensor]] = {}
        self._sent: list[int] = []  # the versions of the tables that the devices have
        self._open(0)
        if max_tokens is not None:
            if max_tokens > MAX_LENGTH:
                raise CapacityError(f"max_tokens is {max_tokens}, but at most {MAX_LENGTH} fit in one sequence")
            self._memory.check_fits(max_tokens)

    def __getstate__(self) -> dict[str, Any]:
        """The indices are views of one buffer, which pickle would part. The copy's next step lays them out anew."""
        return {**vars(self), "_step": None, "_shape": None}

    @torch.inference_mode(False)
    def __deepcopy__(self, memo: dict[int, Any]) -> "CacheCore":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(self.__getstate__(), memo))
        return twin

    @property
    def layout(self) -> int:
        """Read after `begin`. While it stays, so do all addresses and all that `attend` launches."""
        return self._layout

    @property
    def columns(self) -> int:
        """The cached length with padding."""
        return self._sequences.columns

    @property
    def lengths(self) -> np.ndarray:
        """The real tokens of each sequence."""
        return self._sequences.lengths

    @property
    def tensors(self) -> list[Tensor]:
        """Pages, exact tokens and statistics."""
        return [tensor for layer in self.layers for tensor in layer.tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def reserve(self, tokens: int, *, batch: int | None = None) -> None:
        """Make room for so many more tokens in each sequence, so that short steps up to there keep their `layout`."""
        self._check_batch(len(self._sequences) if batch is None else batch)
        self._step = None
        ends = (self.lengths + min(tokens, MAX_LENGTH)).clip(max=self.max_tokens or MAX_LENGTH)
        self._memory.reserve(self.lengths, ends)
        for table in self._memory.tables:
            table.widen(int(ends.max()))

    def begin(self, batch: int, new: int = 1, mask: Tensor | None = None) -> None:
        """Ready a step of [batch, new] tokens. `mask` [batch, cached + new] is transformers' padding mask."""
        self._step = None
        self._check_batch(batch)
        real, lengths, ring = self._sequences.real_among(new, mask), self.lengths, self._ring
        ends = lengths + (new if real is None else real.sum(1))
        if self.max_tokens is not None:
            if ends.max() > self.max_tokens:
                raise CapacityError(
                    f"the cache is full: it holds {self.max_tokens} tokens a sequence, and {ends.max()} are needed; "
                    "raise max_tokens or shorten the input"
                )
            if not self.columns:
                self._memory.reserve(lengths, lengths + self.max_tokens)
        self._memory.make_room(lengths, ends)
        wide, due = False, None
        if ring is not None:
            if self._cropped:
                self._restore(ring)
            if self._uncentred:
                due = self._centre(ring, ends)
            wide = new > ring.undo + 1
            if not wide:
                np.maximum(self._oldest, ends - ring.lap, out=self._oldest)
        step = _Step(new, real, ends, wide, due)
        self._send(step)
        self._step = step

    def positions(self, device: torch.device) -> Tensor:
        """int32 [rows]: the position of each new token among the real tokens of its sequence."""
        indices = self._indices.get(device)
        return next(iter(self._indices.values())).positions.to(device) if indices is None else indices.positions

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, rotary: Rotary | None = None, out: Tensor | None = None,
        **options: Any,
    ) -> Tensor:  # fmt: skip
        """Store k and v, and attend. All are [rows, heads, size]; `options` are those of `tailbite.attend`."""
        store = self.layers[layer]
        if self._step is None:
            raise UnsupportedError("this model does not run its layers once each, in order; use its own cache")
        if k.device != store.facts.device:
            raise InputError(f"the cache is on {store.facts.device}, but the model is on {k.device}; make a new one")
        table = self._memory.tables[store.table]
        if table.window is not None and not 0 < (options.get("window") or 0) <= table.window and not table.whole:
            raise UnsupportedError(
                f"layer {layer} looks past the sliding_window of {table.window} in its model's configuration; "
                "correct the configuration"
            )
        (key_scale, value_scale), given = store.scales, q.dtype
        if key_scale != 1:
            k, options = k * key_scale, {**options, "k_scale": 1 / key_scale}
        v = v if value_scale == 1 else v * value_scale
        if given == torch.float32 and q.is_cuda:  # the GPU kernels take 16-bit inputs
            q, k, v = (x.clamp(-LARGEST, LARGEST).half() for x in (q, k, v))
        if store.pages is None or (store.exact is None and self._ring is not None):
            store.allocate(k, v, len(table.pool), len(self._sequences), self._ring)
        out = store.attend(self._indices[store.facts.device], self._ring, q, k, v, rotary, out, options).to(given)
        return out if value_scale == 1 else out.div_(value_scale)

    def commit(self) -> None:
        step, self._step = self._step, None
        if step is None:
            raise InputError("there is no step to commit; call begin first")
        if step.wide and self._ring is not None:
            for layer in self.layers:
                layer.commit_wide()
            np.maximum(self._oldest, step.ends - self._ring.lap, out=self._oldest)
        if step.due is not None:
            self._centred[step.due] = True
        self._sequences.extend(step.new, step.real)
        if step.new > BEHIND_WINDOW and not self._drafting:
            self._memory.free_behind(self.lengths)
            self._memory.trim(len(self._sequences), windows_only=True)

    def expect_drafts(self, tokens: int) -> None:
        """Until the next reset, make a crop of this many tokens of the last step lose nothing."""
        self._drafting, self._step, ring = True, None, self._ring
        if ring is not None and tokens > ring.undo:
            self._ring = ring.widened(tokens - ring.undo)
            slots = self._on_devices(ring.slots_in(self._ring, self.lengths))
            for layer in self.layers:
                layer.widen(self._ring, slots[layer.facts.device])

    def can_truncate(self, columns: int) -> bool:
        lengths = self._sequences.lengths_at(columns)
        return all(table.reaches(lengths) for table in self._memory.tables)

    def truncate(self, columns: int) -> None:
        """Keep the first `columns`."""
        if not self.can_truncate(columns):
            raise CapacityError(
                f"the cache cannot go back to {columns} tokens: the pages behind its sliding window are freed; "
                f"crop at most {BEHIND_WINDOW} tokens, or reset it and pass the whole text"
            )
        self._step, self._cropped = None, True
        self._sequences.truncate(columns)
        for table in self._memory.tables:
            table.truncate(self.lengths)
        if self._ring is not None and self._ring.centres:
            self._centred &= self.lengths >= self._ring.kept
            self._uncentred = True

    def reset(self) -> None:
        self._open(0)

    def select(self, rows: Sequence[int]) -> None:
        """Keep these sequences, in this order. One that is named twice shares its pages."""
        if not rows or not all(0 <= row < len(self._sequences) for row in rows):
            raise InputError(f"the cache has {len(self._sequences)} sequences, so it cannot select {list(rows)}")
        self._step = self._shape = None
        chosen = self._on_devices(np.array(rows))
        for layer in self.layers:
            layer.select(chosen[layer.facts.device])
        for table in self._memory.tables:
            table.select(rows)
        self._sequences.select(rows)
        self._oldest, self._centred = self._oldest[list(rows)], self._centred[list(rows)]
        self._memory.trim(len(rows), windows_only=False)

    def _open(self, batch: int) -> None:
        self._sequences = Sequences(batch)
        self._step = None
        self._oldest, self._centred = np.zeros(batch, np.int64), np.zeros(batch, bool)
        self._cropped, self._uncentred = False, self._ring is not None and self._ring.centres
        self._shape = None
        if not batch:
            self._drafting = False
            self._ring = self._ring and self._ring.widened(UNDO - self._ring.undo)
        self._memory.open(batch)
        for layer in self.layers:
            layer.forget_sequences()

    def _check_batch(self, batch: int) -> None:
        if batch < 1:
            raise InputError(f"a batch needs at least one sequence, not {batch}")
        if batch != len(self._sequences):
            if self.columns:
                raise InputError(
                    f"the cache holds {len(self._sequences)} sequences, but the input has {batch}; reset the cache, "
                    "or repeat its sequences with batch_repeat_interleave"
                )
            self._open(batch)

    def _on_devices(self, array: np.ndarray) -> dict[torch.device, Tensor]:
        return {device: send(array, device) for device in self._memory.devices}

    def _restore(self, ring: Ring) -> None:
        """A crop may have gone back past what the rings hold."""
        wanted = np.maximum(self.lengths + 1 - ring.latest, ring.first)
        positions = wanted[:, None] + np.arange(ring.latest)
        lost = positions < np.minimum(self._oldest, self.lengths)[:, None]
        if lost.any():
            sequences, positions = lost.nonzero()[0], positions[lost]
            slots = [table.slots(sequences, positions).clip(-1) for table in self._memory.tables]
            sent = self._on_devices(np.stack([ring.slots(sequences, positions), sequences, *slots]))
            for layer in self.layers:
                indices = sent[layer.facts.device]
                layer.restore(indices[2 + layer.table].clone(), indices[0], indices[1])
        self._oldest, self._cropped = np.minimum(self._oldest, wanted), False

    def _centre(self, ring: Ring, ends: np.ndarray) -> np.ndarray | None:
        """Centre the sequences whose sample is complete, and return those that complete it and go on in this step.

        So a step of one token is the same at every length, and one graph serves them all.
        """
        complete = np.flatnonzero(~self._centred & (self.lengths >= ring.kept))
        if len(complete):
            samples = {device: self._sample(ring, complete, device) for device in self._memory.devices}
            for layer in self.layers:
                layer.centre(samples[layer.facts.device])
            self._centred[complete] = True
        self._uncentred = not self._centred.all()
        due = np.flatnonzero(~self._centred & (ends > ring.kept))
        return due if len(due) else None

    def _sample(self, ring: Ring, due: np.ndarray, device: torch.device) -> Sample:
        sequences, positions = due.repeat(ring.latest), np.tile(np.arange(ring.first, ring.kept), len(due))
        slots = [send(table.slots(sequences, positions).astype(np.int32), device) for table in self._memory.tables]
        requests = send(sequences.astype(np.int32), device)
        return Sample(send(due, device), send(ring.slots(sequences, positions), device), requests, slots)

    def _send(self, step: _Step) -> None:
        """Bring the step's indices, and the page tables if they have changed, to the devices."""
        batch, new, real, tables = len(step.ends), step.new, step.real, self._memory.tables
        ring = self._ring.widened(new) if step.wide and self._ring is not None else self._ring
        regular = real is None and step.due is None and not step.wide
        shape = (batch, new, ring, self._memory.moves, [table.entries.shape for table in tables])
        if not regular or shape != self._shape:
            self._lay_out(batch, new, None if new <= UNDO + 1 else max(int(pages_for(step.ends).max()), 1))
        self._shape = shape if regular and new <= UNDO + 1 else None
        for number, table in enumerate(tables):
            if self._sent[number] != table.version:
                for device, copies in self._tables.items():
                    copies[number].copy_(staged(table.entries, device), non_blocking=True)
                self._sent[number] = table.version

        sequences = np.arange(batch).repeat(new)
        offsets = np.arange(new) if real is None else real.cumsum(1) - 1
        positions = (self.lengths[:, None] + offsets).ravel()
        if real is not None:
            positions = positions.clip(0)
        unwritten = None if real is None else ~real.ravel()
        if self._uncentred and ring is not None:  # a sample reaches the pages once its statistics are known
            unwritten = (positions < ring.kept) if unwritten is None else unwritten | (positions < ring.kept)
        host = np.zeros(self._sections[-1].stop, np.int32)
        parts = [host[section] for section in self._sections]
        parts[0][:], parts[1][:], parts[2][:] = step.ends, positions, sequences
        if ring is not None:
            parts[3][:] = ring.slots(sequences, positions)
        if real is not None:
            parts[3][~real.ravel()] = -1
        for part, table in zip(parts[4:], tables, strict=True):
            part[:] = table.slots(sequences, positions)
            if unwritten is not None:
                part[unwritten] = -1
        for device, indices in self._indices.items():
            indices.buffer.copy_(staged(host, device), non_blocking=True)
            if not regular:
                self._describe_irregular(step, ring, positions, indices, device)

    @torch.inference_mode(False)
    def _lay_out(self, batch: int, new: int, width: int | None) -> None:
        """New buffers. A long prefill unpacks all pages in its table, so that is cut to `width`."""
        tables = self._memory.tables
        self._layout += 1
        self._sections, self._sent = sections(batch, new, len(tables)), [-1] * len(tables)
        for device in self._memory.devices:
            copies = [torch.empty(table.entries.shape, dtype=torch.int32, device=device) for table in tables]
            self._tables[device] = copies
            self._indices[device] = Indices.allocate(batch, new, [t[:, :width] for t in copies], device)

    def _describe_irregular(
        self, step: _Step, ring: Ring | None, positions: np.ndarray, indices: Indices, device: torch.device
    ) -> None:
        if step.real is not None:
            starts = np.concatenate([[0], step.real.sum(1).cumsum()]).astype(np.int32)
            indices.ragged = Ragged(send(np.flatnonzero(step.real), device), send(starts, device))
        if ring is None or self._ring is None:
            return
        if step.wide:
            before, after = (self._ring.slots_in(ring, lengths) for lengths in (self.lengths, step.ends))
            indices.wide = Wide(ring, send(before, device), send(after, device))
        if step.due is not None:
            early = positions < ring.kept
            indices.sample = self._sample(ring, step.due, device)
            indices.early_rows = send(np.flatnonzero(early if step.real is None else early & step.real.ravel()), device)
