"""Hands a transformers model's modules to layers, and keeps count of those that have found a place."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tailbite.checkpoint.placement import device_of
from tailbite.families import mixtures
from tailbite.families.probes import activation_of, rms_of
from tailbite.families.rotary import rope_of
from tailbite.layers.attention import Attention
from tailbite.layers.block import Block, Mixer, Mlp
from tailbite.layers.decoder import Decoder
from tailbite.layers.linear import Linear
from tailbite.layers.mlp import GatedMlp, Mixture, OpaqueMlp
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.trellis.experts.plain import Router
from tailbite.trellis.linear.module import TrellisLinear

QKV = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
GATE_AND_UP = ("gate_proj", "up_proj"), ("gate_up_proj",)


class NotFused(Exception):
    """The model computes something that the layers do not. The message says where."""


def named(module: nn.Module, choices: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    """The first of these sets of names that the module has as children."""
    return next((names for names in choices if all(name in module._modules for name in names)), None)


class Parts:
    """`body` is the model without its head, and `config` is the body's.

    The `foreign` modules have code of another library. Linear layers, norms and MLPs among them are called.
    """

    def __init__(self, model: PreTrainedModel, foreign: Collection[nn.Module] = ()) -> None:
        self.model, self.body, self.config = model, model.get_decoder(), model.config.get_text_config()
        self._foreign, self._uncalled = foreign, set(foreign)
        self._used: set[nn.Module | tuple[nn.Module, str]] = set()
        self._ropes: dict[str | None, Rope] = {}

    def checked(self, build: Callable[["Parts"], Decoder]) -> Decoder:
        """Refuses a model that has a parameter which `build` leaves unused, or foreign code that it would not run."""
        both_ways = getattr(self.config, "use_bidirectional_attention", False)
        if not getattr(self.config, "is_causal", True) or (both_ways and both_ways != "vision"):
            raise NotFused("its attention looks both ways")
        try:
            decoder = build(self)
        except AttributeError as error:
            self._check_foreign(self._foreign)
            raise NotFused(f"it is not built as its family is: {error}") from error
        self._check_foreign(self._uncalled)
        waiting: list[tuple[str, nn.Module]] = [("", self.body)]
        for path, module in waiting:
            if module not in self._used:
                names = (name for name, value in module._parameters.items() if value is not None)
                if unused := next((name for name in names if (module, name) not in self._used), None):
                    raise NotFused(f"its family has no place for {path}{unused}")
                waiting += [(f"{path}{name}.", child) for name, child in module._modules.items() if child is not None]
        return decoder

    def _check_foreign(self, modules: Collection[nn.Module]) -> None:
        """A tower is always called."""
        model = self.model
        text = {model, model.base_model, model.get_output_embeddings(), *self.body.modules()} if modules else ()
        for path, module in model.named_modules() if modules else ():
            if module in modules and module in text:
                raise NotFused(f"{path or 'it'} runs code of {type(module).forward.__module__}")

    def called(self, module: Any) -> Any:
        """For a module that runs as it is."""
        if self._uncalled:
            self._uncalled.difference_update(module.modules())
        return self.use(module)

    def use(self, module: Any, *parameters: str) -> Any:
        """All of a module, or only the parameters that are named."""
        self._used.update([(module, name) for name in parameters] or [module])
        return module

    def replacing(self, module: nn.Module, mixer: Mixer, *, results: int = 1) -> Mixer:
        """For a block's child that keeps more than keys and values. With a KVCache, its own code runs `mixer` too.

        `results` is the length of the tuple that the module returns, or 1 for a bare tensor.
        """
        return mixer

    def linear(self, *modules: nn.Module, gate: str | None = None) -> Linear:
        return Linear([(self.use if type(m) is TrellisLinear else self.called)(m) for m in modules], gate)

    def norm(self, module: nn.Module) -> Norm:
        return Norm(self.called(module), None if module in self._foreign else rms_of(module))

    def rope(self, layer_type: str | None = None) -> Rope:
        """Layers that turn alike share one."""
        if layer_type not in self._ropes:
            self._ropes[layer_type] = rope_of(self.body.rotary_emb, layer_type, self.model.device)
        return self._ropes[layer_type]

    def attention(
        self, module: Any, rope: Rope | None, kind: Callable[..., Attention] = Attention, **options: Any
    ) -> Attention:
        """Of a module with the usual names. `options` are those of `tailbite.attend`.

        `kind` makes a variant. Norms that have been given to it already are not head norms.
        """
        norms = None
        if "q_norm" in module._modules and module.q_norm not in self._used:
            norms = self.norm(module.q_norm), self.norm(module.k_norm)
            if not (rope and norms[0].rms and norms[1].rms and norms[0].rms[0] == norms[1].rms[0]):
                raise NotFused("its queries and keys are normed in an unusual way")
        inputs = self.linear(*filter(None, (getattr(module, name) for name in named(module, QKV) or QKV[0])))
        heads = module.o_proj.in_features // module.head_dim
        key_heads, options = heads // module.num_key_value_groups, {"scale": module.scaling, **options}
        return kind(inputs, self.linear(module.o_proj), heads, key_heads, module.head_dim, rope, norms, options)

    def mlp(self, module: Any) -> Mlp:
        """Gated if it is just the usual layers around an activation that the kernels have."""
        inputs = named(module, GATE_AND_UP) or ()
        others = [child for name, child in module._modules.items() if name not in (*inputs, "down_proj")]
        is_known = inputs and len(others) == 1 and module not in self._foreign and others[0] not in self._foreign
        if is_known and (activation := activation_of(others[0])):
            first = self.linear(*(getattr(module, name) for name in inputs))
            return GatedMlp(first, self.linear(module.down_proj, gate=activation))
        return OpaqueMlp(self.called(module))

    def softmax_mixture(self, module: Any) -> Mlp:
        """Of a module that has `experts` behind a router `gate`, and perhaps a shared expert."""
        return self._mixture(module, mixtures.softmax_router(module) if mixtures.is_usual(module) else None)

    def sigmoid_mixture(self, module: Any) -> Mlp:
        """The same, for a router like DeepSeek-V3's."""
        return self._mixture(module, mixtures.sigmoid_router(module) if mixtures.is_usual(module) else None)

    def _mixture(self, module: Any, router: Router | None) -> Mlp:
        expert = mixtures.shared_expert(module)
        shared = None if expert is None else self.mlp(expert)
        is_foreign = any(each in self._foreign for each in (module, module.gate, module.experts))
        if router is None or is_foreign or not (shared is None or isinstance(shared, GatedMlp)):
            return OpaqueMlp(self.called(module))
        self._used.update(child for child in module.children() if child is not expert)
        return Mixture(router, module.experts, shared)

    def block(self, layer: Any, mixer: Mixer, mlp: Mlp) -> Block:
        """With Llama's two norms."""
        return Block(mixer, mlp, self.norm(layer.input_layernorm), self.norm(layer.post_attention_layernorm))

    @property
    def layers(self) -> list[Any]:
        return list(self.body.layers)[: self.config.num_hidden_layers]

    def decoder(self, blocks: list[Block], *, logit_cap: float | None = None, norm: nn.Module | None = None) -> Decoder:
        """`norm` is the last one, if it is not the body's `norm`."""
        model = self.model
        embedding, head = self.called(model.get_input_embeddings()), self.linear(model.get_output_embeddings())
        devices = [device_of(layer) for layer in self.layers]
        return Decoder(embedding, blocks, devices, self.norm(norm or self.body.norm), head, logit_cap)
