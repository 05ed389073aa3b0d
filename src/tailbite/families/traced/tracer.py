"""Builds a Decoder by following the values in a trace of a model's own code. It knows one block, and learns no other.

x = embedding(tokens)
x = x + after(output(attend(rotate(head norms(qkv(before(x)))))))  \\ each block;
x = x + after(mlp(before(x)))                                      / any norm may be absent
logits = cap(head(norm(x)))
"""

import copy
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tailbite.cache import Rotary
from tailbite.checkpoint.placement import device_of
from tailbite.errors import TailbiteError
from tailbite.families.attention_hook import install
from tailbite.families.lengths import cache_keyword, context_length
from tailbite.families.parts import GATE_AND_UP, QKV, NotFused, named
from tailbite.families.probes import rms_of, same, settings_of, stand_in
from tailbite.families.rotary import rope_of
from tailbite.families.traced.mixture import mixture_of
from tailbite.families.traced.trace import TOKENS, Attended, TapCache, Trace
from tailbite.layers.attention import Attention
from tailbite.layers.block import Block, Mlp
from tailbite.layers.decoder import Decoder
from tailbite.layers.linear import Linear
from tailbite.layers.mlp import GatedMlp, OpaqueMlp
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.rowwise.reference import ACTIVATIONS

# For each model: what it looked like, and a Decoder that is never run, or the reason why there is none.
_known: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, Decoder | str]]" = weakref.WeakKeyDictionary()


def traced(model: PreTrainedModel, modules: list[nn.Module]) -> Decoder:
    """A trace takes long, so it is kept until a module or a setting changes."""
    tensors = list(model.parameters())
    config = {name: value for name, value in vars(model.config.get_text_config()).items() if "attn_impl" not in name}
    state = (
        [(id(each), *settings_of(each)) for each in modules],
        [(id(t), t.device, t.dtype) for t in tensors],
        repr(config),
    )
    if model not in _known or _known[model][0] != state:
        try:
            install(model)
            with torch.autocast("cpu", enabled=False):
                _known[model] = state, _trace(model)
        except Exception as reason:  # a model's code may trip over a stand-in in any way
            is_ours = isinstance(reason, NotFused | TailbiteError)
            _known[model] = state, str(reason) if is_ours else f"it is not made of the usual blocks ({reason})"
    if isinstance(found := _known[model][1], str):
        raise NotFused(found)
    return copy.deepcopy(found, {id(shared): shared for shared in (*modules, *tensors)})


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Those that do something in eval mode."""
    for name, child in module.named_children():
        if not isinstance(child, nn.Dropout | nn.Identity):
            yield f"{path}.{name}", child


def _paths(module: nn.Module, path: str, choices: Sequence[tuple[str, ...]]) -> list[str]:
    if (names := named(module, choices)) is None:
        raise NotFused(f"{path} has no {', '.join(choices[0])}")
    return [f"{path}.{name}" for name in names]


def _expect(actual: Tensor, expected: Tensor, what: str) -> None:
    if not same(actual, expected):
        raise NotFused(f"{what} is not computed in the usual way")


def _trace(model: PreTrainedModel) -> Decoder:
    """Raises NotFused, or whatever the model's code raises, unless all that it computes is accounted for."""
    paths = {module: path for path, module in model.named_modules()}
    body, trace = model.get_decoder(), Trace()
    embedding, head = paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]
    # The second token lies at the end of the context, where scales that depend on the position show.
    last = (context_length(model.config) or 1 << 20) - 1
    tokens, positions = torch.tensor([[0, 1]], device="cpu"), torch.tensor([[1, last]], device="cpu")

    taps = {head: trace.tap(head, model.get_submodule(head))}
    for path, child in _children(body, paths[body]):
        if "rotary" in path.rpartition(".")[2]:
            taps[path] = trace.rotary_tap(path, child, positions)
        elif child is not body.layers:
            taps[path] = trace.tap(path, child)
    for block in body.layers:
        parts = [*_children(block, paths[block]), *_children(block.self_attn, paths[block.self_attn])]
        taps |= {path: trace.tap(path, child) for path, child in parts if child is not block.self_attn}
    cache = {cache_keyword(model): TapCache(model.config, trace, last + 1 - TOKENS)}
    logits = stand_in(model, taps)(input_ids=tokens, position_ids=positions, use_cache=True, **cache).logits

    given, x = trace.take(embedding)
    if not torch.equal(given, tokens):
        raise NotFused(f"{embedding} is not given the tokens")
    reader, blocks = _TraceReader(model, trace, last + 1), []
    for layer, attended in zip(body.layers, trace.attended, strict=True):
        block, x = reader.block(paths[layer], x, attended)
        blocks.append(block)
    norm, x = reader.norm(paths[body], x)
    output, scores = reader.linear([head], x)
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    if not (cap and same(logits, cap * torch.tanh(scores / cap))):
        _expect(logits, scores, "what follows the head")
        cap = None
    if trace.calls:
        raise NotFused(f"{next(iter(trace.calls))} has no place in the usual block")
    return Decoder(model.get_input_embeddings(), blocks, [device_of(layer) for layer in body.layers], norm, output, cap)


class _TraceReader:
    """Each method takes a value of the trace, accounts for the calls that it leads to, and gives the next value."""

    def __init__(self, model: PreTrainedModel, trace: Trace, length: int) -> None:
        self.model, self.trace, self._length = model, trace, length
        self._ropes: dict[int, Rope] = {}

    def block(self, path: str, x: Tensor, attended: Attended) -> tuple[Block, Tensor]:
        before_mixer, y = self.norm(path, x)
        attention, y = self.attention(f"{path}.self_attn", y, attended)
        after_mixer, y = self.norm(path, y)
        children = _children(self.model.get_submodule(path), path)
        inner = next((name for name, child in children if name in self.trace.calls and child._modules), f"{path}.mlp")
        before_mlp, normed = self.norm(path, x := x + y)
        after_mlp, y = self.norm(path, self.linear([inner], normed)[1])
        return Block(attention, self._mlp(inner, normed), before_mixer, before_mlp, after_mixer, after_mlp), x + y

    def linear(self, paths: Sequence[str], x: Tensor) -> tuple[Linear, Tensor]:
        calls = [self.trace.take(path) for path in paths]
        for path, call in zip(paths, calls, strict=True):
            _expect(call.given, x, f"the input of {path}")
        return Linear([*map(self.model.get_submodule, paths)]), torch.cat([call.answer for call in calls], -1)

    def norm(self, owner: str, x: Tensor) -> tuple[Norm | None, Tensor]:
        """The child of `owner` that is given x, if there is one. Its name says little: architectures swap them."""
        for path, child in _children(self.model.get_submodule(owner), owner):
            call = self.trace.calls.get(path)
            if call and not child._modules and not hasattr(child, "out_features") and same(call.given, x):
                whole = getattr(child, "weight", None) is not None and child.weight.shape == x.shape[-1:]
                return Norm(child, rms_of(child) if whole else None), self.trace.take(path).answer
        return None, x

    def head_norm(self, owner: str, x: Tensor) -> tuple[Norm | None, Tensor]:
        """x is [tokens, heads, size]; a model norms it before or after it moves the heads to the front."""
        for axis in 0, 1:
            norm, y = self.norm(owner, x.transpose(0, axis)[None])
            if norm and not norm.rms:
                raise NotFused(f"{owner} has a head norm that is not an RMS norm")
            if norm:
                return norm, y[0].transpose(0, axis)
        return None, x

    def attention(self, path: str, x: Tensor, attended: Attended) -> tuple[Attention, Tensor]:
        module, (_, heads, size), key_heads = self.model.get_submodule(path), attended.q.shape, attended.k.shape[1]
        inputs, y = self.linear(_paths(module, path, QKV), x)
        q, k, v = y.view(TOKENS, -1, size).split([heads, key_heads, key_heads], 1)
        (query_norm, q), (key_norm, k) = self.head_norm(path, q), self.head_norm(path, k)
        _expect(attended.v, v, f"the values of {path}")
        rope = self._rope(path, torch.cat([q, k], 1), torch.cat([attended.q, attended.k], 1))
        epsilons = {norm and norm.rms and norm.rms[0] for norm in (query_norm, key_norm)}
        if len(epsilons) > 1 or (query_norm and rope is None):
            raise NotFused(f"{path} norms its queries and keys differently, or does not rotate them")
        sinks = attended.options.get("sinks")
        if sinks is not None and not any(own is sinks for own in module.parameters(recurse=False)):
            raise NotFused(f"the sinks of {path} are not a parameter of it")
        output, y = self.linear(_paths(module, path, [("o_proj",)]), attended.answer.view(1, TOKENS, -1))
        norms = (query_norm, key_norm) if query_norm and key_norm else None
        return Attention(inputs, output, heads, key_heads, size, rope, norms, dict(attended.options)), y

    def _rope(self, path: str, x: Tensor, turned: Tensor) -> Rope | None:
        if same(turned, x):
            return None
        for index, (source, layer_type, cos, sin) in enumerate(self.trace.turns):
            if cos.shape[1] <= x.shape[2] and same(turned, Rotary(x, cos, sin).apply(x, None)):
                if index not in self._ropes:
                    module = self.model.get_submodule(source)
                    rope = rope_of(module, layer_type, torch.device("cpu"))
                    own = rope(torch.tensor([1, self._length - 1]), torch.full((TOKENS,), self._length))
                    # The last bit of a rate moves an angle at the end of the context by about this much.
                    close = 1e-5 + 2e-7 * self._length
                    if not torch.allclose(torch.cat(own), torch.cat([cos, sin]), 0, close):
                        raise NotFused(f"{source} is not computed in the usual way")
                    self._ropes[index] = rope_of(module, layer_type, self.model.device)
                return self._ropes[index]
        raise NotFused(f"{path} does not norm and rotate its queries and keys in the usual way")

    def _mlp(self, path: str, x: Tensor) -> Mlp:
        module = self.model.get_submodule(path)
        return self._gated(path, x) or mixture_of(module) or OpaqueMlp(module)

    def _gated(self, path: str, x: Tensor) -> GatedMlp | None:
        module, inner = self.model.get_submodule(path), _TraceReader(self.model, Trace(), self._length)
        try:
            inputs, (output,) = _paths(module, path, GATE_AND_UP), _paths(module, path, [("down_proj",)])
            taps = {p.rpartition(".")[2]: inner.trace.tap(p, self.model.get_submodule(p)) for p in (*inputs, output)}
            twin = stand_in(module, taps)
            if len(twin.state_dict()) > len(taps):
                return None
            y = twin(x.clone())
            first, halves = inner.linear(inputs, x)
            given, answer = inner.trace.take(output)
        except Exception:  # it is called as the module that it is
            return None
        gate, up = halves.chunk(2, -1)
        activation = next((name for name, function in ACTIVATIONS.items() if same(given, function(gate) * up)), None)
        if activation is None or not same(y, answer):
            return None
        return GatedMlp(first, Linear([self.model.get_submodule(output)], activation))
