"""Finds a model's wiring by following the values in a trace of its own code. No architecture is known by name."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tailbite.cache import Rotary
from tailbite.families.traced.trace import TOKENS, Attended, TapCache, Trace, Unrecognised, same, stand_in
from tailbite.families.traced.wiring import AttentionWiring, GateWiring, MlpWiring, NormWiring, TableWiring, Wiring
from tailbite.hosted.own_code import cache_keyword, context_length
from tailbite.rowwise.reference import ACTIVATIONS

_log = logging.getLogger("tailbite")
_known: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, Wiring | None]]" = weakref.WeakKeyDictionary()
_QKV = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
_GATE_AND_UP = ("gate_proj", "up_proj"), ("gate_up_proj",)
_SETTINGS = (bool, int, float, str)


def wiring_of(model: Any) -> Wiring | None:
    """None for a model that must run through its own code. A KVCache must have been made for it."""
    modules = list(model.modules())
    global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    if model.training or global_hooks or any(map(_is_watched, modules)):
        _log.info("%s is not fused: it is in training mode, or has hooks", type(model).__name__)
        return None
    state = (
        [(type(module), *(v for v in vars(module).values() if type(v) in _SETTINGS)) for module in modules],
        {type(module).forward for module in modules},  # kernel libraries and experiments patch a whole class
        repr(vars(model.config.get_text_config())),
    )
    if model not in _known or _known[model][0] != state:
        try:
            with torch.inference_mode():
                _known[model] = state, recognise(model)
        except Exception as reason:  # a model's code may trip over a stand-in in any way
            _log.info("%s is not fused: %s", type(model).__name__, reason)
            _known[model] = state, None
    return _known[model][1]


def _is_watched(module: nn.Module) -> bool:
    """Whether someone counts on the module being called. The libraries' own hooks move or record tensors."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    owners = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return "forward" in vars(module) or any(not owner.startswith(("tailbite.", "transformers.")) for owner in owners)


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Those that do something in eval mode."""
    for name, child in module.named_children():
        if not isinstance(child, nn.Dropout | nn.Identity):
            yield f"{path}.{name}", child


def _named(module: nn.Module, path: str, choices: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    for names in choices:
        if all(name in module._modules for name in names):
            return tuple(f"{path}.{name}" for name in names)
    raise Unrecognised(f"{path} has no {', '.join(choices[0])}")


def _expect(actual: Tensor, expected: Tensor, what: str) -> None:
    if not same(actual, expected):
        raise Unrecognised(f"{what} is not computed in the usual way")


def recognise(model: Any) -> Wiring:
    """Raises Unrecognised, or whatever the model's code raises, unless all that it computes is accounted for."""
    paths = {module: path for path, module in model.named_modules()}
    decoder, trace = model.get_decoder(), Trace()
    embedding, head = paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]
    # The second token lies at the end of the context, where scales that depend on the position show.
    last = (context_length(model.config) or 1 << 20) - 1
    tokens, positions = torch.tensor([[0, 1]], device="cpu"), torch.tensor([[1, last]], device="cpu")

    taps = {head: trace.tap(head, model.get_submodule(head))}
    for path, child in _children(decoder, paths[decoder]):
        if "rotary" in path.rpartition(".")[2]:
            taps[path] = trace.rotary_tap(path, child, positions)
        elif child is not decoder.layers:
            taps[path] = trace.tap(path, child)
    for block in decoder.layers:
        parts = [*_children(block, paths[block]), *_children(block.self_attn, paths[block.self_attn])]
        taps |= {path: trace.tap(path, child) for path, child in parts if child is not block.self_attn}
    cache = {cache_keyword(model): TapCache(model.config, trace, last + 1 - TOKENS)}
    logits = stand_in(model, taps)(input_ids=tokens, position_ids=positions, use_cache=True, **cache).logits

    given, x = trace.take(embedding)
    if not torch.equal(given, tokens):
        raise Unrecognised(f"{embedding} is not given the tokens")
    follower, blocks = _Follower(model, trace), []
    for block, attended in zip(decoder.layers, trace.attended, strict=True):
        attention, x = follower.attention(paths[block], x, attended)
        mlp, x = follower.mlp(paths[block], x)
        blocks.append((attention, mlp))
    norm, x = follower.norm(paths[decoder], x)
    scores = follower.linears([head], x)
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    if not (cap and same(logits, cap * torch.tanh(scores / cap))):
        _expect(logits, scores, "what follows the head")
        cap = None
    if trace.calls:
        raise Unrecognised(f"{next(iter(trace.calls))} has no place in the usual block")
    tables = tuple(TableWiring(*table[:3]) for table in trace.tables)
    return Wiring(embedding, tables, tuple(blocks), norm, head, cap)


class _Follower:
    """Each method takes a value of the trace, accounts for the calls that it leads to, and gives the next value."""

    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self.model, self.trace = model, trace

    def linears(self, paths: Sequence[str], x: Tensor) -> Tensor:
        calls = [self.trace.take(path) for path in paths]
        for path, call in zip(paths, calls, strict=True):
            _expect(call.given, x, f"the input of {path}")
        return torch.cat([call.answer for call in calls], -1)

    def norm(self, owner: str, x: Tensor) -> tuple[NormWiring | None, Tensor]:
        """The child of `owner` that is given x, if there is one. Its name says little: architectures swap them."""
        for path, child in _children(self.model.get_submodule(owner), owner):
            call = self.trace.calls.get(path)
            if call and not child._modules and not hasattr(child, "out_features") and same(call.given, x):
                return NormWiring(path, _as_rms_norm(child, x.shape[-1])), self.trace.take(path).answer
        return None, x

    def head_norm(self, owner: str, x: Tensor) -> tuple[NormWiring | None, Tensor]:
        """x is [tokens, heads, size]; a model norms it before or after it moves the heads to the front."""
        for axis in 0, 1:
            norm, y = self.norm(owner, x.transpose(0, axis)[None])
            if norm and not norm.rms:
                raise Unrecognised(f"{norm.path} is not an RMS norm")
            if norm:
                return norm, y[0].transpose(0, axis)
        return None, x

    def attention(self, block: str, x: Tensor, attended: Attended) -> tuple[AttentionWiring, Tensor]:
        path = f"{block}.self_attn"
        module, (_, heads, size), key_heads = self.model.get_submodule(path), attended.q.shape, attended.k.shape[1]
        inputs, (output,) = _named(module, path, _QKV), _named(module, path, [("o_proj",)])
        before, normed = self.norm(block, x)
        q, k, v = self.linears(inputs, normed).view(TOKENS, -1, size).split([heads, key_heads, key_heads], 1)
        (query_norm, q), (key_norm, k) = self.head_norm(path, q), self.head_norm(path, k)
        _expect(attended.v, v, f"the values of {path}")
        table = self._table(path, torch.cat([q, k], 1), torch.cat([attended.q, attended.k], 1))
        epsilons = {norm and norm.rms and norm.rms[0] for norm in (query_norm, key_norm)}
        if len(epsilons) > 1 or (query_norm and table is None):
            raise Unrecognised(f"{path} norms its queries and keys differently, or does not rotate them")

        options = dict(attended.options)
        sinks = options.pop("sinks", None)
        if sinks is not None:
            sinks = next(f"{path}.{name}" for name, own in module.named_parameters(recurse=False) if own is sinks)
        after, y = self.norm(block, self.linears([output], attended.answer.view(1, TOKENS, -1)))
        wiring = AttentionWiring(
            before, inputs, heads, key_heads, size, query_norm, key_norm, table, options, sinks, output, after
        )
        return wiring, x + y

    def _table(self, path: str, x: Tensor, turned: Tensor) -> int | None:
        if same(turned, x):
            return None
        for index, table in enumerate(self.trace.tables):
            if table.cos.shape[1] <= x.shape[2] and same(turned, Rotary(x, table.cos, table.sin).apply(x, None)):
                return index
        raise Unrecognised(f"{path} does not norm and rotate its queries and keys in the usual way")

    def mlp(self, block: str, x: Tensor) -> tuple[MlpWiring, Tensor]:
        children = _children(self.model.get_submodule(block), block)
        path = next((path for path, child in children if path in self.trace.calls and child._modules), f"{block}.mlp")
        before, normed = self.norm(block, x)
        after, y = self.norm(block, self.linears([path], normed))
        return MlpWiring(before, path, self._gate(path, normed), after), x + y

    def _gate(self, path: str, x: Tensor) -> GateWiring | None:
        module, inner = self.model.get_submodule(path), _Follower(self.model, Trace())
        try:
            inputs, (output,) = _named(module, path, _GATE_AND_UP), _named(module, path, [("down_proj",)])
            taps = {
                each.rpartition(".")[2]: inner.trace.tap(each, self.model.get_submodule(each))
                for each in (*inputs, output)
            }
            twin = stand_in(module, taps)
            if len(twin.state_dict()) > len(taps):
                return None
            y = twin(x.clone())
            first, second = inner.linears(inputs, x).chunk(2, -1)
            given, answer = inner.trace.take(output)
        except Exception:  # it is called as the module that it is
            return None
        found = (name for name, function in ACTIVATIONS.items() if same(given, function(first) * second))
        activation = next(found, None)
        return GateWiring(inputs, activation, output) if activation and same(y, answer) else None


def _as_rms_norm(module: nn.Module, width: int) -> tuple[float, float] | None:
    """Its epsilon and the offset of its weight, if the module is x / rms(x) * (weight + offset)."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    if not isinstance(epsilon, float) or shapes != {"weight": (width,)}:
        return None
    twin, noise = stand_in(module, {}), Trace().noise(3, width)
    x, twin._parameters["weight"] = noise[None, :2] * epsilon**0.5, noise[2]  # one row feels epsilon and one does not
    y, normed = twin(x.clone()), x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return next(((epsilon, offset) for offset in (0.0, 1.0) if same(y, normed * (noise[2] + offset))), None)
