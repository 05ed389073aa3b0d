"""A recognised model bound to a paged cache, for one call of `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tailbite.families.traced.wiring import Wiring
from tailbite.hosted.batch import CacheCore
from tailbite.hosted.own_code import chunks, rotary_follows_length
from tailbite.layers.block import Attention, GatedMlp, OtherMlp, mlp_of, normaliser
from tailbite.layers.linear import Projection, joined
from tailbite.runtime.capture import Replayer

_RESERVED_STEPS = 1024  # growing the cache moves it, and the step must then be captured again
_TABLED_STEPS = 256  # a rotary module takes about ten launches, so it is asked for many steps at once


@contextmanager
def _without_autocast() -> Iterator[None]:
    """Under it a model's own modules would answer in another type than the one that the kernels read."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class FusedDecoder:
    def __init__(self, model: Any, wiring: Wiring, core: CacheCore, steps: int) -> None:
        """`steps` is the most that will follow the prompt."""
        self._model, self._core, self._wiring, self._steps_left = model, core, wiring, steps
        self._embedding = model.get_submodule(wiring.embedding)
        self.device, self._dtype = self._embedding.weight.device, self._embedding.weight.dtype
        self._rotaries = [model.get_submodule(table.path) for table in wiring.tables]
        self._blocks: list[tuple[torch.device, Attention, GatedMlp | OtherMlp]] = []
        self.runs_ahead = self.device.type == "cuda"
        self._tabled_steps = 1 if rotary_follows_length(model.config) else _TABLED_STEPS
        self._coming: list[Tensor] = []  # the tables of the next steps, the last one first
        self._reserved = 0
        self._inputs: tuple[Tensor, Tensor, Sequence[Tensor]] | None = (
            None  # a step's embeddings, tables and their views
        )

    def _block(self, layer: int) -> tuple[torch.device, Attention, GatedMlp | OtherMlp]:
        """Each is bound when the prompt reaches it, while a GPU is busy with the one before."""
        if layer == len(self._blocks):
            model, (attention, mlp) = self._model, self._wiring.blocks[layer]
            device = self._core.layers[layer].facts.device
            self._blocks.append(
                (device, Attention(model, attention, layer, self._dtype), mlp_of(model, mlp, self._dtype))
            )
        return self._blocks[layer]

    @cached_property
    def _head(self) -> Projection:
        model, wiring = self._model, self._wiring
        return Projection([model.get_submodule(wiring.head)], normaliser(model, wiring.norm, self._dtype))

    @cached_property
    def replayer(self) -> Replayer | None:
        blocks = [*map(self._block, range(len(self._wiring.blocks)))]
        if any(device != self.device for device, _, _ in blocks):
            return None
        return Replayer(self.device, opaque=any(mlp.opaque for _, _, mlp in blocks))

    @_without_autocast()
    def prefill(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """tokens [batch, new] and mask [batch, cached + new] -> the last tokens' logits [batch, vocabulary]"""
        (batch, new), core = tokens.shape, self._core
        cached = core.columns
        last = (cached + new if mask is None else int(mask.sum(1).max())) - 1
        self._reserve(batch, new)
        for chunk in chunks(batch, new, self.device):
            core.begin(batch, len(chunk), None if mask is None else mask[:, : cached + chunk.stop])
            # The prompt's last position goes along, for rotary modules that choose their frequencies by the length.
            tables = self._tables(torch.nn.functional.pad(self._positions(), (0, 1), value=last))
            ids = tokens[:, chunk.start : chunk.stop].flatten()
            x = self._run_blocks(self._embedding(ids), [table[:-1] for table in tables], len(chunk))
            core.commit()
        return self._capped(joined(self._head([x])))

    @_without_autocast()
    def step(self, tokens: Tensor) -> Tensor:
        """tokens [batch] -> logits [batch, vocabulary], good until the next step. The cache waits for `commit`."""
        if not self._reserved:
            self._reserve(len(tokens), 0)
        self._reserved, self._steps_left = self._reserved - 1, self._steps_left - 1
        self._core.begin(len(tokens))
        x = self._embedding(tokens)
        if not self._coming:
            self._look_ahead(x)
        assert self._inputs
        held_x, held_tables, tables = self._inputs
        held_x.copy_(x)
        held_tables.copy_(self._coming.pop())

        def run() -> Tensor:
            return joined(self._head([self._run_blocks(held_x, tables, 1)]))

        return self._capped(self.replayer.run(run, self._core.layout) if self.replayer else run())

    def commit(self) -> None:
        self._core.commit()

    def _reserve(self, batch: int, prompt: int) -> None:
        self._reserved = min(self._steps_left, _RESERVED_STEPS)
        self._core.reserve(prompt + self._reserved, batch=batch)

    def _positions(self) -> Tensor:
        return self._core.positions(self.device).to(self.device, torch.int64)

    def _tables(self, positions: Tensor) -> list[Tensor]:
        """Each table's cos and sin, fp32 [positions, n]."""
        like = positions.new_empty(0, dtype=torch.float32)
        return [
            half[0]
            for module, table in zip(self._rotaries, self._wiring.tables, strict=True)
            for half in module(like, positions[None], *table.arguments, **table.keywords)
        ]

    def _look_ahead(self, x: Tensor) -> None:
        steps, batch = min(self._tabled_steps, self._steps_left + 1), len(x)
        positions = (self._positions() + torch.arange(steps, device=self.device)[:, None]).flatten()
        tables = self._tables(positions) or [positions.new_empty(len(positions), 0)]
        self._coming = list(torch.cat(tables, 1).split(batch))[::-1]
        if self._inputs is None:
            held = torch.empty_like(self._coming[0])
            self._inputs = torch.empty_like(x), held, held.split([table.shape[1] for table in tables], 1)

    def _run_blocks(self, x: Tensor, tables: Sequence[Tensor], new: int) -> Tensor:
        """x [batch * new, hidden] -> the residual stream of each sequence's last token, [batch, hidden]"""
        count = len(self._wiring.blocks)
        for device, attention, mlp in map(self._block, range(count)):
            if device != x.device:
                x, tables = x.to(device), [table.to(device) for table in tables]
            attended = attention.attend(x, tables, self._core)
            if new > 1 and attention.layer == count - 1:  # the other tokens have left their keys
                attended, x = attended[new - 1 :: new].contiguous(), x[new - 1 :: new].contiguous()
            x = attention.finish(attended, x)
            del attended
            x = mlp(x)
        return x.to(self.device)

    def _capped(self, logits: Tensor) -> Tensor:
        cap = self._wiring.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
