"""The mixer of most models: attention with grouped heads, over the pages of its layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from torch import Tensor

from tailbite.cache import Rotary
from tailbite.layers.linear import Columns, Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.magnitudes import noise_like
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.state import LayerState, PagedLayer
from tailbite.memory.step import Step
from tailbite.memory.trial import tried
from tailbite.rowwise.output_gate import gate_heads

# The queries, keys and values, each [rows, heads, size], and what `_gate` takes if the result has a gate.
Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]


@dataclass(eq=False)
class Attention:
    """output(attend(rope(head norms(inputs(x)))))

    The outputs of `inputs`, side by side, are the queries, keys and values. `options` are those of `tailbite.attend`.
    The head norms are RMS norms with one epsilon, and come only with a RoPE. With `two_way`, the tokens of an image
    see each other. The variants replace `_project`, `_scaled`, `_attend` or `_gate`.
    """

    inputs: Linear
    output: Linear
    heads: int
    key_heads: int
    size: int
    rope: Rope | None
    head_norms: tuple[Norm, Norm] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    two_way: bool = False

    @property
    def ropes(self) -> list[Rope]:
        return [self.rope] if self.rope else []

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        drift = self.rope.drift(self.size, like.device) if self.rope and trials else None
        pages = PageNeeds(self.key_heads, self.size, self.size, like.dtype, self.options.get("window"), drift)
        if trials and norm:
            heads, gains = self._before_norms(noise_like(like, like.shape[-1], trials), norm)
            pages = tried(pages, heads[:3], self.options.get("scale"), drift, normed=gains is not None, gains=gains)
        return Needs(like.device, pages)

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        assert state.keys is not None
        q, k, v, gates = self._project(x, norm)
        attended = self._attend(state.keys, step, self._scaled(q, step), k, v)
        del q, k, v  # a prompt's are large
        attended = attended if gates is None else self._gate(attended, gates)
        return joined(self.output([attended.flatten(1)], residual=residual))

    def leave_keys(self, x: Tensor, step: Step, state: LayerState, norm: Norm | None) -> None:
        """Only stores the rows' keys and values. It does not serve a variant that replaces `_attend`."""
        assert state.keys is not None
        q, k, v, _ = self._project(x, norm)
        state.keys.keep(step, q, k, v, self._rotary(q, step))

    def _project(self, x: Tensor, norm: Norm | None) -> Heads:
        q, k, v = self._split(self.inputs([x], norm=norm), [self.heads, self.key_heads, self.key_heads])
        return q, k, v, None

    def _before_norms(self, x: Tensor, norm: Norm) -> tuple[Heads, Tensor | None]:
        """The heads, and what a norm of the keys will multiply their channels by."""
        return self._project(x, norm), self._norm_weights.get("key_norm")

    def _scaled(self, q: Tensor, step: Step) -> Tensor:
        return q

    def _attend(self, keys: PagedLayer, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return keys.attend(step, q, k, v, rotary=self._rotary(q, step), **self._options_in(step))

    def _rotary(self, q: Tensor, step: Step) -> Rotary | None:
        return Rotary(q, *step.turns[self.rope], **self._norm_weights) if self.rope else None

    def _options_in(self, step: Step) -> dict[str, Any]:
        return self.options | {"ahead": step.images.ahead if self.two_way and step.images else None}

    def _gate(self, attended: Tensor, gates: Tensor) -> Tensor:
        return gate_heads(attended, gates)

    @cached_property
    def _norm_weights(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, norm in zip(("query_norm", "key_norm"), self.head_norms or (), strict=False):
            assert norm.rms is not None
            weight, (epsilon, offset) = norm.module.get_parameter("weight"), norm.rms
            found |= {name: weight.float() + offset if offset else weight, "eps": epsilon}
        return found

    def _split(self, columns: Columns, counts: list[int]) -> Sequence[Tensor]:
        """Views [rows, heads, size] with so many heads each. Each tensor of `columns` ends where one of these does."""
        if len(columns) > len(counts):
            columns = [joined(columns)]
        views: list[Tensor] = []
        for each in (column.view(len(column), -1, self.size) for column in columns):
            own = counts[len(views) :]
            views += each.split_with_sizes(own[: list(accumulate(own)).index(each.shape[1]) + 1], 1)
        return views
