"""Watching what a model's own code computes between its modules, without its weights or its device.

A stand-in for the model runs on the CPU in fp32. Its modules are taps, which note their input and answer with noise,
so whatever the code does between two of them shows as a relation between one's answer and the other's input.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tailbite.families.attention_hook import NewTokens, PagedOffset
from tailbite.families.parts import NotFused
from tailbite.families.probes import noise, rotary_twin
from tailbite.trellis.embedding import TrellisEmbedding
from tailbite.trellis.linear.low_rank import AdaptedEmbedding

TOKENS = 2


class Call(NamedTuple):
    given: Tensor
    answer: Tensor


class Attended(NamedTuple):
    """A call of the attention function. Tensors are [tokens, heads, size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    answer: Tensor
    options: dict[str, Any]


class Turns(NamedTuple):
    """A call of a rotary module for a kind of layer, and its cos and sin [tokens, n]."""

    path: str
    layer_type: str | None
    cos: Tensor
    sin: Tensor


class Trace:
    """What the taps of one run saw."""

    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.attended: list[Attended] = []
        self.turns: list[Turns] = []
        self._generator = torch.Generator().manual_seed(0)

    def noise(self, *shape: int) -> Tensor:
        return noise(self._generator, *shape)

    def take(self, path: str) -> Call:
        """Each call is accounted for once; any that is left over is work that the fused block would skip."""
        if path not in self.calls:
            raise NotFused(f"{path} is not called")
        return self.calls.pop(path)

    def tap(self, path: str, module: nn.Module) -> nn.Module:
        def answer(x: Tensor) -> Tensor:
            if path in self.calls:
                raise NotFused(f"{path} is called twice")
            if isinstance(module, nn.Embedding | TrellisEmbedding | AdaptedEmbedding):
                shape = (*x.shape, module.embedding_dim)
            else:
                shape = (*x.shape[:-1], getattr(module, "out_features", x.shape[-1]))
            self.calls[path] = Call(x.clone(), self.noise(*shape))
            return self.calls[path].answer.clone()

        return _Tap(answer)

    def rotary_tap(self, path: str, module: nn.Module, positions: Tensor) -> nn.Module:
        twin = rotary_twin(module)

        def answer(x: Tensor, position_ids: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
            if not torch.equal(position_ids, positions):
                raise NotFused(f"{path} is given other positions than the tokens'")
            cos, sin = twin(x, position_ids, *arguments, **keywords)
            self.turns.append(
                Turns(path, next(iter((*arguments, *keywords.values())), None), cos[0].clone(), sin[0].clone())
            )
            return cos, sin

        return _Tap(answer)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, _padding: Any, **options: Any) -> Tensor:
        if layer != len(self.attended):
            raise NotFused("the blocks do not attend once each, in order")
        q, k, v = (x[0].transpose(0, 1).clone() for x in (q, k, v))
        answer = self.noise(TOKENS, q.shape[1] * v.shape[2]).view(TOKENS, q.shape[1], -1)
        self.attended.append(Attended(q, k, v, answer, options))
        return answer[None].clone()


class _Tap(nn.Module):
    def __init__(self, answer: Any) -> None:
        super().__init__()
        self.forward = answer
        # Models ask a module's weight for its type and device.
        self.weight = nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"), requires_grad=False)


class TapCache(DynamicCache):
    """Claims to hold `cached` tokens, so that masks show their windows, and sends attention to the trace."""

    def __init__(self, config: Any, trace: Trace, cached: int) -> None:
        super().__init__(config=config)
        self._trace, self._cached = trace, cached

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._cached

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return PagedOffset(self._cached)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._cached + query_length, 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        new = NewTokens(partial(self._trace.attend, layer_idx), key_states, value_states)
        return new, new
