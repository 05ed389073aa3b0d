"""Matching an EXL3 checkpoint to a transformers model: every weight is accounted for before any is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tailbite.checkpoint import exllamav3_habits
from tailbite.checkpoint.experts import activation_of, expert_paths
from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.naming import EXPERT_PROJECTIONS, is_linear, linear_parts, stored_names
from tailbite.checkpoint.unused import MEND, dropped, no_place
from tailbite.errors import InputError, UnsupportedError
from tailbite.layers.split_linear import JoinedLinear, SummedLinear
from tailbite.trellis.experts.module import TrellisExperts, check_sizes
from tailbite.trellis.format.rotation import BLOCK, padded
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.tensors import read_layer

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class _Renamed(Mapping[str, torch.Tensor]):
    def __init__(self, tensors: Mapping[str, torch.Tensor], names: dict[str, str]) -> None:
        self._tensors, self._names = tensors, names

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class StoredLayer:
    """One matrix of the checkpoint, with the true sizes that the model gives it."""

    key: str
    inputs: int
    outputs: int
    has_bias: bool

    def read(self, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> nn.Module:
        if f"{self.key}.trellis" not in tensors and f"{self.key}.weight" not in tensors:
            raise InputError(f"tensor {self.key}.trellis (or .weight) is missing; {MEND}")
        if self.has_bias != (f"{self.key}.bias" in tensors):
            raise InputError(f"tensor {self.key}.bias is {'missing' if self.has_bias else 'not expected'}; {MEND}")
        return self._packed(tensors) if f"{self.key}.trellis" in tensors else self._dense(tensors, dtype)

    def _packed(self, tensors: Mapping[str, torch.Tensor]) -> TrellisLinear:
        return read_layer(self.key, tensors, in_features=self.inputs, out_features=self.outputs)

    def _dense(self, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> nn.Linear:
        layer = nn.Linear(self.inputs, self.outputs, bias=f"{self.key}.bias" in tensors, device="meta")
        for name, parameter in list(layer.named_parameters()):
            stored = tensors[f"{self.key}.{name}"]
            _check(f"{self.key}.{name}", stored, parameter, may_be_padded=True)
            cut = stored[tuple(slice(size) for size in parameter.shape)]
            setattr(layer, name, nn.Parameter(cut.to(dtype).contiguous(), requires_grad=False))
        return layer


def _check(name: str, stored: torch.Tensor, wanted: torch.Tensor, *, may_be_padded: bool = False) -> None:
    fits = stored.dim() == wanted.dim() and all(
        size == true or (may_be_padded and size == padded(true))
        for size, true in zip(stored.shape, wanted.shape, strict=True)
    )
    if not fits:
        raise InputError(f"tensor {name} has shape {tuple(stored.shape)}, not {tuple(wanted.shape)}; {MEND}")
    if stored.dtype != wanted.dtype and not (stored.dtype in _FLOATS and wanted.is_floating_point()):
        raise InputError(f"tensor {name} has type {stored.dtype}, not {wanted.dtype}; {MEND}")


class Layout:
    """Where each weight of `model`, which is on the meta device, lies in `files`.

    Making one checks all names, shapes and types, unties the model's head if the checkpoint has its own, and gives the
    model the checkpoint's window.
    """

    def __init__(self, model: Any, files: TensorFiles) -> None:
        names = stored_names(model, files)
        self.meta, self.tensors = _Renamed(files.meta, names), _Renamed(files, names)
        self._refuse_unbuilt()
        self.expert_divisor = exllamav3_habits.expert_divisor(model.config)
        exllamav3_habits.adopt_window(model)
        self.tied = self._settle_ties(model)
        self.linears = {
            path: self._stored_layers(model, path)
            for path, module in model.named_modules()
            if is_linear(module) and f"{path}.weight" not in self.tied
        }
        self._summed = {
            path for path, layers in self.linears.items() if layers[0].inputs != model.get_submodule(path).in_features
        }
        self.experts = {path: self._stored_experts(model, path) for path in expert_paths(model)}
        self._activations = {path: activation_of(model.get_submodule(path)) for path in self.experts}
        self.replaced = self.linears | self.experts  # the stored layers of each module that is replaced whole
        self._refuse_unused(model)
        self.others = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name.rpartition(".")[0] not in self.replaced and name not in self.tied
        }
        for name, wanted in self.others.items():
            if name not in self.meta:
                exllamav3_habits.refuse_left_out(model.config, name)
                raise InputError(f"tensor {name} is missing; {MEND}")
            _check(name, self.meta[name], wanted)
        for path in self.replaced:
            self.module(path, torch.float16, meta=True)

    @property
    def keeps_names(self) -> bool:
        """Whether every layer is stored under the name of its module: none is split, sliced or stacked."""
        return all(layers[0].key == path for path, layers in self.replaced.items())

    def module(self, path: str, dtype: torch.dtype, *, meta: bool = False) -> nn.Module:
        """What takes the place of the linear layer or the experts at `path`, on the CPU or on the meta device."""
        layers = self.replaced[path]
        parts: list[Any] = [layer.read(self.meta if meta else self.tensors, dtype) for layer in layers]
        if activation := self._activations.get(path):
            if self.expert_divisor != 1 and not meta:
                for down in parts[2::3]:  # undone after the product of gate and up, which it keeps within fp16
                    down.svh = down.svh * self.expert_divisor
            return TrellisExperts.of([parts[i : i + 3] for i in range(0, len(parts), 3)], activation=activation)
        if path in self._summed:
            return SummedLinear(parts, [layer.inputs for layer in layers], layers[0].outputs)
        if len(parts) > 1:
            return JoinedLinear(parts, layers[0].inputs, sum(layer.outputs for layer in layers))
        return parts[0]

    def _has_matrix(self, key: str) -> bool:
        return f"{key}.trellis" in self.meta or f"{key}.weight" in self.meta

    def _refuse_unbuilt(self) -> None:
        for name in self.meta:
            key, _, suffix = name.rpartition(".")
            if suffix == "signs" and f"{key}.trellis" in self.meta:
                raise UnsupportedError(f"{key} is a quantized embedding, which is not read; convert with it at 16 bits")

    def _settle_ties(self, model: Any) -> dict[str, str]:
        """Older converters leave the tie flag set beside a quantized head. The head that is stored wins."""
        tied = model.all_tied_weights_keys
        separate = [name for name in tied if self._has_matrix(name.rpartition(".")[0])]
        for name in separate:
            del tied[name]
        if separate and not tied:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return dict(tied)

    def _stored_layers(self, model: Any, path: str) -> list[StoredLayer]:
        module = model.get_submodule(path)
        has_bias = module.bias is not None
        parts = linear_parts(model, path)
        if len(parts) > 1 and f"{path}.trellis" in self.meta:
            raise UnsupportedError(f"{path} is quantized whole, but EXL3 stores a fused projection in parts")
        if self._has_matrix(path):
            return [StoredLayer(path, module.in_features, module.out_features, has_bias)]
        layers = []
        for part in parts:
            layers += self._slices(StoredLayer(part.key, module.in_features, part.stop - part.start, has_bias))
        return layers

    def _stored_experts(self, model: Any, path: str) -> list[StoredLayer]:
        """Gate, up and down of each expert in turn."""
        count, hidden, inner = model.get_submodule(path).down_proj.shape
        check_sizes(count, hidden, inner)
        stored = (names for names in EXPERT_PROJECTIONS if any(self._has_matrix(f"{path}.0.{name}") for name in names))
        shapes = dict(zip(next(stored, EXPERT_PROJECTIONS[0]), [(hidden, inner)] * 2 + [(inner, hidden)], strict=True))
        layers = [StoredLayer(f"{path}.{e}.{name}", *shapes[name], False) for e in range(count) for name in shapes]
        for key in (f"{path}.gate_up_proj", *(f"{layer.key}.weight" for layer in layers)):
            if key in self.meta:
                raise UnsupportedError(
                    f"{key} is not packed, as the experts of an EXL3 model must be; convert it again"
                )
        return layers

    def _slices(self, whole: StoredLayer) -> list[StoredLayer]:
        count = 0
        while self._has_matrix(f"{whole.key}.slice.{count}"):
            count += 1
        if not count:
            return [whole]
        # Only very wide MLPs are sliced, along their intermediate size: the longer side of each projection.
        size = max(whole.inputs, whole.outputs)
        width = BLOCK * (size // (BLOCK * count))
        widths = [width] * (count - 1) + [size - width * (count - 1)]
        keys = [f"{whole.key}.slice.{j}" for j in range(count)]
        if whole.inputs <= whole.outputs:
            return [StoredLayer(key, whole.inputs, w, whole.has_bias) for key, w in zip(keys, widths, strict=True)]
        # The outputs are summed, so any one slice may carry the bias.
        biased = [whole.has_bias and f"{key}.bias" in self.meta for key in keys]
        biased[0] |= whole.has_bias and not any(biased)
        return [StoredLayer(keys[j], widths[j], whole.outputs, biased[j]) for j in range(count)]

    def _refuse_unused(self, model: Any) -> None:
        used = {layer.key for layers in self.replaced.values() for layer in layers}
        own = model.state_dict().keys()
        unused = dropped(model, [name for name in self.meta if name.rpartition(".")[0] not in used and name not in own])
        packed = [name for name in unused if name.endswith(".trellis")]
        # A family with other experts comes first, since its other names may differ too.
        if name := min(packed, key=lambda name: (".experts." not in name, "lm_head" not in name), default=None):
            key = name.removesuffix(".trellis")
            if key.endswith("lm_head") and not model.can_generate():
                raise UnsupportedError(
                    f"EXL3 is read as a causal language model, not as {type(model).__name__}; "
                    "use AutoModelForCausalLM, and take its .model"
                )
            if ".experts." in key and not self.experts:
                raise UnsupportedError(
                    f"{key} is an expert, but {type(model).__name__} has no experts that are plain gated MLPs "
                    "with SiLU or tanh-GELU and no bias, the only kind that is supported yet"
                )
            raise InputError(f"tensor {name} has no linear layer in {type(model).__name__}; {MEND}")
        if unused:
            raise no_place(model, unused[0])
