"""The mixer of DeepSeek-V3 and GLM-4.7-Flash: latent attention (MLA), which keeps one latent a token for all heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tailbite.attention import attend
from tailbite.attention.latent import Expansion
from tailbite.cache import Rotary
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.magnitudes import of_latents
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.state import LayerState, PagedLayer, Views
from tailbite.memory.step import Step
from tailbite.rowwise.kernels import MULTIPLE


@dataclass(eq=False)
class LatentAttention:
    """output(attend(queries(inputs(x)), up(latent_norm(inputs(x)))))

    The outputs of `inputs`, side by side, are [the input of `queries` | latent | shared key]. Without `queries`, the
    first are the queries themselves. Each head's query ends in a part for the shared key, and RoPE turns those two.
    The outputs of `up` are [key | value] for each head, and `key_size` counts only that part of a key.
    """

    inputs: Linear
    query_norm: Norm | None
    queries: Linear | None
    latent_norm: Norm
    up: nn.Module
    output: Linear
    heads: int
    key_size: int
    value_size: int
    rope: Rope
    adjacent: bool  # see Rotary
    scale: float

    @property
    def ropes(self) -> list[Rope]:
        return [self.rope]

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        size, weight = self._stored_key_size, self._norm_weight
        drift = self.rope.drift(size, like.device) if trials else None
        magnitudes = of_latents(weight if trials else None)
        return Needs(like.device, PageNeeds(1, size, len(weight), like.dtype, None, drift, magnitudes))

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        assert state.keys is not None
        attended = self._mix(x, norm, step, state.keys)
        return joined(self.output([attended.flatten(1).to(x.dtype)], residual=residual))

    def _mix(self, x: Tensor, norm: Norm | None, step: Step, pages: PagedLayer) -> Tensor:
        _, q, latents, keys = self._project(x, norm, pages.needs.dtype)
        turned, up = q[..., self.key_size :], self._expansion(pages)
        rotary = self._rotary(turned, step, up)
        if step.shape.prompts:
            return self._attend(q, turned, pages.store(step, keys, latents, rotary), step, up)
        return up.values(
            pages.append(step, turned, keys, latents, rotary, value_queries=up.absorb(q), scale=self.scale)
        )

    def _project(self, x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Sequence[Tensor]:
        """The input of `queries`, and then the queries, latents and shared keys as [rows, heads, size] of `dtype`."""
        *columns, last = self.inputs([x], norm=norm)
        widths = [len(self._norm_weight), self._turned_size]
        if not columns or last.shape[1] != sum(widths):  # one launch has made them all
            last = joined([*columns, last])
            *columns, last = last.tensor_split([last.shape[1] - sum(widths)], 1)
        low = joined(columns)
        low = low.contiguous() if low.stride(0) % MULTIPLE else low
        q = joined(self.queries([low], norm=self.query_norm)) if self.queries else low
        return low, q.unflatten(1, (self.heads, -1)).to(dtype), *last[:, None].to(dtype).split(widths, 2)

    def _attend(self, q: Tensor, turned: Tensor, views: Views, step: Step, up: Expansion) -> Tensor:
        """Over all tokens, once the step's are stored. `turned` is the part of q for the stored keys."""

        def absorbed(rows: slice, **arguments: Any) -> Tensor:
            return attend(turned[rows], value_queries=up.absorb(q[rows]), scale=self.scale, **arguments)

        (singles, prompts), count, starts = views, step.shape.singles, step.prompts.starts
        if prompts is None:
            return up.values(absorbed(slice(None), kv=singles))
        expands = up.is_worth_expanding(q, prompts)
        # Idle rows are never written, and must not bring NaN to a router.
        out = q.new_zeros(*q.shape[:2], self.value_size if expands else len(self._norm_weight))
        if singles is not None and expands:  # first, since the rows of idle singles may be a prompt's
            up.values(absorbed(slice(count), kv=singles), out[:count])
        elif singles is not None:
            absorbed(slice(count), kv=singles, out=out[:count])
        if not expands:
            absorbed(slice(None), kv=prompts, query_starts=starts, most_queries=step.shape.longest, out=out)
            return up.values(out)
        up.attend_expanded(q, prompts, out, query_starts=starts, scale=self.scale)
        return out

    def _rotary(self, turned: Tensor, step: Step, up: Expansion) -> Rotary:
        assert self.latent_norm.rms is not None
        weight = self._norm_weight if up.stored_scale == 1 else self._norm_weight.float() * up.stored_scale
        epsilon = self.latent_norm.rms[0]
        return Rotary(turned, *step.turns[self.rope], value_norm=weight, eps=epsilon, adjacent=self.adjacent)

    def _expansion(self, pages: PagedLayer) -> Expansion:
        key_up, value_up = self._up_weight.to(pages.needs.dtype).split([self.key_size, self.value_size], 1)
        return Expansion(key_up, value_up, pages.scales[1])

    @cached_property
    def _up_weight(self) -> Tensor:
        """[heads, key size + value size, latent size]. A packed or an adapted layer is run to find it."""
        like = self._norm_weight
        if type(self.up) is nn.Linear:
            weight = self.up.weight
        else:
            weight = self.up.forward(torch.eye(len(like), dtype=like.dtype, device=like.device)).T
        return weight.detach().contiguous().unflatten(0, (self.heads, -1))

    @cached_property
    def _norm_weight(self) -> Tensor:
        return self.latent_norm.module.get_parameter("weight").detach()

    @property
    def _turned_size(self) -> int:
        return 2 * len(self.rope.rates)

    @property
    def _stored_key_size(self) -> int:
        return self._turned_size
