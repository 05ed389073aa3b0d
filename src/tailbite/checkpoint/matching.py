"""Matching an EXL3 checkpoint to a transformers model: every weight is accounted for before any is read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from tailbite.checkpoint import exllamav3_habits
from tailbite.checkpoint.experts import activation_of, expert_paths
from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.naming import EXPERT_PROJECTIONS, is_linear, linear_parts, stored_names
from tailbite.checkpoint.split_linear import JoinedLinear, SummedLinear
from tailbite.checkpoint.unused import MEND, dropped, no_place
from tailbite.errors import InputError, UnsupportedError
from tailbite.trellis.experts.module import check_sizes
from tailbite.trellis.format.rotation import BLOCK, padded
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.tensors import SUFFIXES, read_layer

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_READ = (*(suffix for suffix in SUFFIXES if suffix != "scale"), "weight")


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


class ExpertBank(NamedTuple):
    """The experts of a block that are stored alike, and so are stacked."""

    members: list[int]
    projections: list[list[StoredLayer]]  # gate, up and down, each with one layer for each member


def _check(name: str, stored: torch.Tensor, wanted: torch.Tensor, *, may_be_padded: bool = False) -> None:
    fits = stored.dim() == wanted.dim() and all(
        size == true or (may_be_padded and size == padded(true))
        for size, true in zip(stored.shape, wanted.shape, strict=True)
    )
    if not fits:
        raise InputError(f"tensor {name} has shape {tuple(stored.shape)}, not {tuple(wanted.shape)}; {MEND}")
    if stored.dtype != wanted.dtype and not (stored.dtype in _FLOATS and wanted.is_floating_point()):
        raise InputError(f"tensor {name} has type {stored.dtype}, not {wanted.dtype}; {MEND}")


class Matching:
    """Where each weight of `model`, which is on the meta device, lies in `files`.

    Making one checks all names, shapes and types, unties the model's head if the checkpoint has its own, and gives the
    model the checkpoint's window.
    """

    def __init__(self, model: PreTrainedModel, files: TensorFiles) -> None:
        self.files, self.names = files, stored_names(model, files)
        self.meta = {name: files.meta[stored] for name, stored in self.names.items()}
        self._by_key: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # `meta` by key, and then by suffix
        for name, meta in self.meta.items():
            key, _, suffix = name.rpartition(".")
            self._by_key[key][suffix] = meta
        self._checked: dict[tuple[int, ...], nn.Module] = {}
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
        self.activations = {path: str(activation_of(model.get_submodule(path))) for path in self.experts}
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
        for layer in (layer for layers in self.linears.values() for layer in layers):
            self.checked(layer)
        self.banks = {path: self._banks(layers) for path, layers in self.experts.items()}

    @property
    def keeps_names(self) -> bool:
        """Whether every layer is stored under the name of its module: none is split, sliced or stacked."""
        return all(layers[0].key == path for path, layers in self.replaced.items())

    def suffixes(self, layer: StoredLayer) -> list[str]:
        """Those of the tensors that are read for a layer."""
        return [suffix for suffix in _READ if suffix in self._by_key[layer.key]]

    def is_packed(self, layer: StoredLayer) -> bool:
        return "trellis" in self._by_key[layer.key]

    def checked(self, layer: StoredLayer) -> nn.Module:
        """The layer on the meta device. Layers that are stored alike share one, so each kind is checked only once."""
        stored = map(self._by_key[layer.key].get, _READ)
        kind = layer.inputs, layer.outputs, layer.has_bias, *map(id, stored)  # alike meta tensors are one object
        if kind not in self._checked:
            self._checked[kind] = layer.read(self.meta, torch.float16)
        return self._checked[kind]

    def joined(self, path: str, parts: Sequence[nn.Module]) -> nn.Module:
        """What takes the place of the linear layer at `path`, given a module for each of its stored layers."""
        layers = self.linears[path]
        if path in self._summed:
            return SummedLinear(parts, [layer.inputs for layer in layers], layers[0].outputs)
        if len(parts) > 1:
            return JoinedLinear(parts, layers[0].inputs, sum(layer.outputs for layer in layers))
        return parts[0]

    def _banks(self, layers: list[StoredLayer]) -> list[ExpertBank]:
        kinds, alike = list(map(self.checked, layers)), defaultdict(list)
        for number in range(len(layers) // 3):
            alike[tuple(kinds[3 * number : 3 * number + 3])].append(number)
        return [ExpertBank(each, [[layers[3 * n + i] for n in each] for i in range(3)]) for each in alike.values()]

    def _has_matrix(self, key: str) -> bool:
        return f"{key}.trellis" in self.meta or f"{key}.weight" in self.meta

    def _refuse_unbuilt(self) -> None:
        for key, stored in self._by_key.items():
            if "signs" in stored and "trellis" in stored:
                raise UnsupportedError(f"{key} is a quantized embedding, which is not read; convert with it at 16 bits")

    def _settle_ties(self, model: PreTrainedModel) -> dict[str, str]:
        """Older converters leave the tie flag set beside a quantized head. The head that is stored wins."""
        tied = model.all_tied_weights_keys
        separate = [name for name in tied if self._has_matrix(name.rpartition(".")[0])]
        for name in separate:
            del tied[name]
        if separate and not tied:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return dict(tied)

    def _stored_layers(self, model: PreTrainedModel, path: str) -> list[StoredLayer]:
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

    def _stored_experts(self, model: PreTrainedModel, path: str) -> list[StoredLayer]:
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

    def _refuse_unused(self, model: PreTrainedModel) -> None:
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
