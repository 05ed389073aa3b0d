"""transformers' rectangle of tokens over some seats of a memory: `begin` a pass, `attend` in each layer, then `commit`.

Rows are batch-major: row = sequence * new + column.
"""

from collections.abc import Callable
from collections.abc import Sequence as Items
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from tailbite.attention.checks import MAX_LENGTH
from tailbite.cache import Bits
from tailbite.errors import CapacityError, InputError, UnsupportedError
from tailbite.hosted.padding import Padding
from tailbite.layers.block import Mixer
from tailbite.memory.lending import keep_loans
from tailbite.memory.needs import Needs
from tailbite.memory.page_table import BEHIND_WINDOW
from tailbite.memory.sequence import Chunk, Sequence
from tailbite.memory.sequences import Memory
from tailbite.memory.state import PagedLayer
from tailbite.memory.step import Shape, Step


class _Part(NamedTuple):
    """A step on each device, and the rows of the pass that it takes; None for all, in order."""

    steps: dict[torch.device, Step]
    rows: dict[torch.device, Tensor] | None


@dataclass
class _Pass:
    """It has a second part if some sequences get their statistics in the middle of it."""

    new: int
    real: np.ndarray | None  # bool [batch, new]; None without padding
    counts: list[int]
    oldest_exact: list[int]
    parts: list[_Part] = field(default_factory=list)
    crossing: list[Sequence] = field(default_factory=list)
    rings: dict[PagedLayer, Tensor] = field(default_factory=dict)  # as they were before


class Batch:
    """Tokens count only once `padding` has them. Whatever else was computed is taken back at the next use."""

    def __init__(
        self, needs: Items[Needs], *, bits: Bits = 4, max_tokens: int | None = None, exact_tokens: int | None = None
    ) -> None:
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise InputError(f"max_tokens must be a whole number from 1, or None, not {max_tokens!r}")
        self.memory, self.max_tokens = Memory(needs, bits=bits, exact_tokens=exact_tokens), max_tokens
        self.sequences: list[Sequence] = []
        self.padding = Padding(0)
        self.uses = 0  # rises whenever it is made ready for something new
        self._pass: _Pass | None = None
        if max_tokens is not None:
            if max_tokens > MAX_LENGTH:
                raise CapacityError(f"max_tokens is {max_tokens}, but at most {MAX_LENGTH} fit in one sequence")
            self.memory.pools.check_fits([table.at_most(max_tokens) for table in self.memory.pools.tables])

    @torch.inference_mode(False)
    def __deepcopy__(self, memo: dict[int, Any]) -> "Batch":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    @property
    def columns(self) -> int:
        """The cached length with padding."""
        return self.padding.columns

    def ready(self, batch: int) -> None:
        """For passes of so many sequences."""
        self._settle()
        self.check_size(batch)
        if batch != len(self.sequences):
            self.reset()
            self.memory.pools.resize_seats(batch)
            self.sequences, self.padding = self.memory.open(batch), Padding(batch)
        if self.max_tokens is not None and not self.columns:
            self.memory.reserve(self.sequences, [self.max_tokens] * batch)

    def check_size(self, batch: int) -> None:
        if batch < 1:
            raise InputError(f"a batch needs at least one sequence, not {batch}")
        if batch != len(self.sequences) and self.columns:
            raise InputError(
                f"the cache holds {len(self.sequences)} sequences, but the input has {batch}; reset the cache, "
                "or repeat its sequences with batch_repeat_interleave"
            )

    def begin(self, batch: int, new: int = 1, mask: Tensor | None = None) -> None:
        """Readies a pass of [batch, new] tokens. `mask` [batch, cached + new] is transformers' padding mask."""
        columns = self.columns
        self.ready(batch)
        if self.columns < columns:
            raise InputError("the cache could not take back a pass that failed, so it is empty; pass the whole text")
        real = self.padding.real_among(new, mask)
        counts = [new] * batch if real is None else real.sum(1).tolist()
        ends = [sequence.length + count for sequence, count in zip(self.sequences, counts, strict=True)]
        longest = max(ends)
        if self.max_tokens is not None and longest > self.max_tokens:
            raise CapacityError(
                f"the cache is full: it holds {self.max_tokens} tokens a sequence, and {longest} are needed; "
                "raise max_tokens or shorten the input"
            )
        self.memory.extend(self.sequences, ends)
        current = self._pass = _Pass(new, real, counts, [sequence.oldest_exact for sequence in self.sequences])
        parts: tuple[list[tuple[Chunk, np.ndarray]], ...] = [], []
        for number, (sequence, count) in enumerate(zip(self.sequences, counts, strict=True)):
            rows = number * new + (np.arange(new) if real is None else np.flatnonzero(real[number]))
            cut = min(self.memory.most_at_once(sequence) or count, count)
            for part, start, own in zip(parts, (0, cut), (rows[:cut], rows[cut:]), strict=True):
                chunk = Chunk(sequence, sequence.length + start, bytes(len(own)), horizon=longest)
                part += [(chunk, own)] if len(own) else []
            current.crossing += [sequence] if cut < count else []
        current.parts = [self._part(part, batch * new) for part in parts if part]

    def _part(self, pieces: list[tuple[Chunk, np.ndarray]], total: int) -> _Part:
        pieces.sort(key=lambda piece: len(piece[1]) > 1)
        chunks, rows = [chunk for chunk, _ in pieces], np.concatenate([own for _, own in pieces])
        step, pools = self.memory.describe(chunks, Shape.fitting(chunks)), self.memory.pools
        whole = np.array_equal(rows, np.arange(total))
        return _Part({device: step.on(device) for device in pools.devices}, None if whole else pools.on_devices(rows))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Stores k and v, and attends. All are [rows, heads, size]; `options` are those of `tailbite.attend`."""
        self._begun()
        keys = self._fitting(layer, k, v, options.get("window"))
        return self._by_parts(layer, partial(keys.attend, **options), (q, k, v), (*q.shape[:2], v.shape[2]))

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        """Runs a mixer on x [rows, hidden] and the layer's state."""
        state = self.memory.pools.layers[layer]

        def run(step: Step, x: Tensor) -> Tensor:
            turns = cast(dict[object, tuple[Tensor, Tensor]], step.turns)  # filled once for all layers
            for rope in (rope for rope in mixer.ropes if rope not in turns):
                cos, sin = rope(step.positions.to(rope.rates.device), step.horizons.to(rope.rates.device))
                turns[rope] = cos.to(x.device), sin.to(x.device)
            return mixer(x, step, state)

        with torch.autocast(x.device.type, enabled=False):
            return self._by_parts(layer, run, (x.contiguous(),), x.shape)

    def _by_parts(self, layer: int, run: Callable[..., Tensor], inputs: Items[Tensor], shape: Items[int]) -> Tensor:
        """run(step, *inputs) for each part of the pass. Padding gives zeros."""
        current, state = self._begun(), self.memory.pools.layers[layer]
        if (keys := state.keys) and keys.exact is not None and current.new > 1:
            current.rings[keys] = keys.exact.clone()
        if len(current.parts) == 1 and current.parts[0].rows is None:
            return run(current.parts[0].steps[state.device], *inputs)
        out = inputs[0].new_zeros(shape)
        for number, (steps, rows) in enumerate(current.parts):
            if number and keys:
                keep_loans(current.parts[0].steps[state.device], keys)
                self.memory.pools.bank_of(keys).centre([sequence.seat for sequence in current.crossing])
            own = slice(None) if rows is None else rows[state.device]
            out[own] = run(steps[state.device], *(each[own] for each in inputs))
        return out

    def _begun(self) -> _Pass:
        if self._pass is None:
            raise UnsupportedError("this model does not run its layers once each, in order; use its own cache")
        return self._pass

    def _fitting(self, layer: int, k: Tensor, v: Tensor, window: int | None) -> PagedLayer:
        """What a configuration says of a layer only foresees what its code brings."""
        keys = self.memory.pools.layers[layer].keys
        assert keys is not None
        if k.device != keys.device:
            raise InputError(f"the cache is on {keys.device}, but the model is on {k.device}; make a new one")
        table, needs = self.memory.pools.tables[keys.table], keys.needs
        if (
            table.window
            and not 0 < (window or 0) <= table.window
            and not all(table.is_whole(s.seat) for s in self.sequences)
        ):
            raise UnsupportedError(
                f"layer {layer} looks past the sliding_window of {table.window} in its model's configuration; "
                "correct the configuration"
            )
        if (*k.shape[1:], v.shape[2]) == (needs.heads, needs.key_size, needs.value_size):
            return keys
        if self.columns:
            raise InputError(f"the KVCache was made for other heads than those of layer {layer}; make a new one")
        return self.memory.pools.refit(
            layer, replace(needs, heads=k.shape[1], key_size=k.shape[2], value_size=v.shape[2])
        )

    def commit(self) -> None:
        if (current := self._pass) is None:
            raise InputError("there is no pass to commit; call begin first")
        self.memory.commit(self.sequences, current.counts)
        self._pass = None
        self.padding.extend(current.new, current.real)
        if current.new > BEHIND_WINDOW:
            self.memory.trim(windows_only=True)

    def allow_undo(self, tokens: int) -> None:
        self._settle()
        self.memory.allow_undo(tokens)

    def can_truncate(self, columns: int) -> bool:
        self._settle()
        return all(map(self.memory.can_truncate, self.sequences, self.padding.lengths_at(columns).tolist()))

    def truncate(self, columns: int) -> None:
        """Keeps the first `columns`."""
        if not self.can_truncate(columns):
            lengths = zip(self.sequences, self.padding.lengths_at(columns).tolist(), strict=True)
            if any(0 < length < sequence.settled for sequence, length in lengths):
                raise UnsupportedError(
                    f"this model's recurrent layers cannot go back to {columns} tokens; call "
                    "activate_past_recording(n) before the n tokens that may be cropped, or reset the cache and pass "
                    "the whole text"
                )
            raise CapacityError(
                f"the cache cannot go back to {columns} tokens: the pages behind its sliding window are freed; "
                f"crop at most {BEHIND_WINDOW} tokens, or reset it and pass the whole text"
            )
        self.padding.truncate(columns)
        self._settle()

    def reset(self) -> None:
        for sequence in self.sequences:
            self.memory.release(sequence)
        self.sequences, self.padding, self._pass = [], Padding(0), None
        self.uses += 1

    def select(self, rows: Items[int]) -> None:
        """Keeps these sequences, in this order. One that is named twice shares its pages."""
        self._settle()
        if not rows or not all(0 <= row < len(self.sequences) for row in rows):
            raise InputError(f"the cache has {len(self.sequences)} sequences, so it cannot select {list(rows)}")
        last, old = {row: place for place, row in enumerate(rows)}, self.sequences
        if len(rows) > self.memory.pools.seats:
            self.memory.pools.resize_seats(len(rows))
        for row in set(range(len(old))) - last.keys():
            self.memory.release(old[row])
        copies = iter(self.memory.fork([old[row] for place, row in enumerate(rows) if last[row] != place]))
        self.sequences = [old[row] if last[row] == place else next(copies) for place, row in enumerate(rows)]
        self.padding.select(rows)
        self.memory.trim(windows_only=False)

    @torch.no_grad()
    def _settle(self) -> None:
        """Takes back a pass that failed, and the steps that `tailbite.generate` ran ahead of its caller."""
        self.uses += 1
        if (failed := self._pass) is not None and self.memory.recurrent:
            self.reset()
        elif failed is not None and failed.new > 1:
            for keys, rings in failed.rings.items():
                assert keys.exact is not None
                keys.exact.copy_(rings)
            for sequence, oldest in zip(self.sequences, failed.oldest_exact, strict=True):
                sequence.oldest_exact = oldest
        self._pass = None
        ahead = [
            (s, length)
            for s, length in zip(self.sequences, self.padding.lengths.tolist(), strict=True)
            if s.length > length
        ]
        if not all(self.memory.can_truncate(*each) for each in ahead):
            self.reset()
            return
        for sequence, length in ahead:
            self.memory.truncate(sequence, length)
