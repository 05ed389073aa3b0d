"""The mixer of most models: attention with grouped heads, over the pages of its layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from tailbite.cache import Rotary
from tailbite.layers.linear import Columns, Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.magnitudes import Magnitudes, measure, noise_like
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.rowwise.output_gate import gate_heads


@dataclass(eq=False)
class Attention:
    """output(attend(rope(head norms(inputs(x)))))

    The outputs of `inputs`, side by side, are the queries, keys and values. `options` are those of `tailbite.attend`.
    The head norms are RMS norms with one epsilon, and come only with a RoPE. If it is `gated`, each head's query is
    followed by a gate, whose sigmoid multiplies the head's result.
    """

    inputs: Linear
    output: Linear
    heads: int
    key_heads: int
    size: int
    rope: Rope | None
    head_norms: tuple[Norm, Norm] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    gated: bool = False

    @property
    def ropes(self) -> list[Rope]:
        return [self.rope] if self.rope else []

    def needs(self, like: Tensor, norm: Norm | None, *, packed: bool) -> Needs:
        drift = self.rope.drift(self.size, like.device) if self.rope and packed else None
        magnitudes = Magnitudes()
        if packed and norm:
            _, keys, values = self._heads(self.inputs([noise_like(like, like.shape[-1])], norm=norm))
            turning = drift[1] * self.rope.context if self.rope and drift is not None else None
            magnitudes = measure(keys, values, turning, normed=bool(self.head_norms))
        pages = PageNeeds(
            self.key_heads, self.size, self.size, like.dtype, self.options.get("window"), drift, magnitudes
        )
        return Needs(like.device, pages)

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        assert state.keys is not None
        q, k, v = self._heads(self.inputs([x], norm=norm))
        q, gates = q.view(len(q), self.heads, 2, self.size).unbind(2) if self.gated else (q, None)
        rotary = Rotary(q, *step.turns[self.rope], **self._norm_weights) if self.rope else None
        attended = state.keys.attend(step, q, k, v, rotary=rotary, **self.options)
        del q, k, v, rotary  # a prompt's are large
        attended = attended if gates is None else gate_heads(attended, gates)
        return joined(self.output([attended.flatten(1)], residual=residual))

    @cached_property
    def _norm_weights(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, norm in zip(("query_norm", "key_norm"), self.head_norms or (), strict=False):
            assert norm.rms is not None
            weight, (epsilon, offset) = norm.module.get_parameter("weight"), norm.rms
            found |= {name: weight.float() + offset if offset else weight, "eps": epsilon}
        return found

    def _heads(self, columns: Columns) -> Sequence[Tensor]:
        """Views [rows, heads, size] of the queries, keys and values. Each tensor ends where one of these does."""
        counts, rows = [self.heads * (1 + self.gated), self.key_heads, self.key_heads], columns[0].shape[0]
        if len(columns) not in (2, 3):
            return joined(columns).view(rows, -1, self.size).split_with_sizes(counts, 1)
        views = [each.view(rows, -1, self.size) for each in columns]
        if len(views) == 3:
            return views
        if views[0].shape[1] == counts[0]:
            return views[0], *views[1].chunk(2, 1)
        return *views[0].split_with_sizes(counts[:2], 1), views[1]
