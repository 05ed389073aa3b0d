"""Matching an EXL3 checkpoint to a transformers model: every weight is accounted for before any is read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from tailbite.checkpoint import exllamav3_habits
from tailbite.checkpoint.experts import ExpertForm, form_of
from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.naming import EXPERT_PROJECTIONS, group_count, is_linear, linear_parts, stored_names
from tailbite.checkpoint.split_linear import GroupedLinear, JoinedLinear, SummedLinear
from tailbite.checkpoint.stored_layer import StoredEmbedding, StoredLayer, check_tensor
from tailbite.checkpoint.unused import MEND, log_unread, refuse_unread
from tailbite.errors import InputError, UnsupportedError
from tailbite.trellis.experts.module import check_sizes
from tailbite.trellis.format.rotation import BLOCK


class ExpertBank(NamedTuple):
    """The experts of a block that are stored alike, and so are stacked."""

    members: list[int]
    projections: list[list[StoredLayer]]  # gate, if they have one, up and down, each with one layer for each member


class Matching:
    """Where each weight of `model`, which is on the meta device, lies in `files`.

    Making one checks all names, shapes and types, unties the model's head if the checkpoint has its own, and gives the
    model the checkpoint's window and clamp. `unread` has the checkpoint's tensors that the model does without, and
    `zeros` the model's that the checkpoint does without.
    """

    def __init__(self, model: PreTrainedModel, files: TensorFiles, names: dict[str, str] | None = None) -> None:
        """For a model that is only a part of the checkpoint, `names` has the stored name of each of its tensors."""
        self.files, self.names = files, names or stored_names(model, files)
        self._stored = list(names.values() if names else files)
        self.meta = {name: files.meta[stored] for name, stored in self.names.items()}
        self._by_key: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # `meta` by key, and then by suffix
        for name, meta in self.meta.items():
            key, _, suffix = name.rpartition(".")
            self._by_key[key][suffix] = meta
        self._checked: dict[tuple[object, ...], nn.Module] = {}
        self.expert_divisor = exllamav3_habits.expert_divisor(model.config)
        exllamav3_habits.adopt_window(model)
        exllamav3_habits.adopt_clamp(model)
        self.embeddings: dict[str, list[StoredLayer]] = {
            path: [StoredEmbedding.of(path, module)]
            for path, module in model.named_modules()
            if isinstance(module, nn.Embedding) and f"{path}.trellis" in self.meta
        }
        self.tied = self._settle_ties(model)
        self.linears = {
            path: self._stored_layers(model, path)
            for path, module in model.named_modules()
            if is_linear(module) and f"{path}.weight" not in self.tied
        }
        self._summed = {
            path for path, layers in self.linears.items() if layers[0].inputs != model.get_submodule(path).in_features
        }
        self._grouped = {
            path: self._stored_groups(path, module)
            for path, module in model.named_modules()
            if group_count(module) and f"{path}.weight" not in self.meta
        }
        self.linears |= self._grouped
        self.forms = {path: form for path, module in model.named_modules() if (form := form_of(module))}
        self.experts = {path: self._stored_experts(path, form) for path, form in self.forms.items()}
        self.replaced = self.linears | self.experts | self.embeddings  # the stored layers of each module that goes
        self.others = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name.rpartition(".")[0] not in self.replaced and name not in self.tied
        }
        self.unread = self._unread(model)
        self.zeros = exllamav3_habits.left_out(model.config, self.others, self.meta, files)
        for name, wanted in self.others.items():
            if name in self.meta:
                check_tensor(name, self.meta[name], wanted)
            elif name not in self.zeros:
                raise InputError(f"tensor {name} is missing; {MEND}")
        for layer in (layer for layers in self.replaced.values() for layer in layers):
            self.checked(layer)
        self.banks = {path: self._banks(self.experts[path], form) for path, form in self.forms.items()}
        log_unread(self.unread)

    @property
    def keeps_names(self) -> bool:
        """Whether every layer is stored under the name of its module: none is split, sliced or stacked."""
        return all(layers[0].key == path for path, layers in self.replaced.items())

    def suffixes(self, layer: StoredLayer) -> list[str]:
        """Those of the tensors that are read for a layer."""
        return layer.suffixes(self._by_key[layer.key])

    def is_packed(self, layer: StoredLayer) -> bool:
        return "trellis" in self._by_key[layer.key]

    def checked(self, layer: StoredLayer) -> nn.Module:
        """The layer on the meta device. Layers that are stored alike share one, so each kind is checked only once."""
        stored = ((suffix, id(meta)) for suffix, meta in self._by_key[layer.key].items())  # alike ones are one object
        kind = type(layer), layer.inputs, layer.outputs, layer.has_bias, frozenset(stored)
        if kind not in self._checked:
            self._checked[kind] = layer.read(self.meta, torch.float16)
        return self._checked[kind]

    def joined(self, path: str, parts: Sequence[nn.Module]) -> nn.Module:
        """What takes the place of the layer at `path`, given a module for each of its stored layers."""
        layers = self.replaced[path]
        if path in self._grouped:
            return GroupedLinear(parts, layers[0].inputs, sum(layer.outputs for layer in layers))
        if path in self._summed:
            return SummedLinear(parts, [layer.inputs for layer in layers], layers[0].outputs)
        if len(parts) > 1:
            return JoinedLinear(parts, layers[0].inputs, sum(layer.outputs for layer in layers))
        return parts[0]

    def _banks(self, layers: list[StoredLayer], form: ExpertForm) -> list[ExpertBank]:
        kinds, alike, size = list(map(self.checked, layers)), defaultdict(list), len(layers) // form.members
        for number in range(form.members):
            alike[tuple(kinds[size * number : size * (number + 1)])].append(number)
        return [ExpertBank(own, [[layers[size * n + i] for n in own] for i in range(size)]) for own in alike.values()]

    def _has_matrix(self, key: str) -> bool:
        return f"{key}.trellis" in self.meta or f"{key}.weight" in self.meta

    def _settle_ties(self, model: PreTrainedModel) -> dict[str, str]:
        """Older converters leave the tie flag set beside a quantized head. The head that is stored wins.

        A quantized embedding cannot serve as a head, so there the head is missed if it is not stored.
        """
        tied = model.all_tied_weights_keys
        separate = [
            name
            for name, source in tied.items()
            if self._has_matrix(name.rpartition(".")[0]) or source.rpartition(".")[0] in self.embeddings
        ]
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
        # ExLlamaV3 leaves a tower's fused matrix beside the parts that it packed, and runs the parts.
        if self._has_matrix(path) and not (len(parts) > 1 and f"{parts[0].key}.trellis" in self.meta):
            return [StoredLayer(path, module.in_features, module.out_features, has_bias)]
        layers = []
        for part in parts:
            layers += self._slices(StoredLayer(part.key, module.in_features, part.stop - part.start, has_bias))
        return layers

    def _stored_groups(self, path: str, module: Any) -> list[StoredLayer]:
        count = group_count(module)
        sizes = module.in_features, module.out_features // count
        return [StoredLayer(f"{path}.slice.{group}", *sizes, False) for group in range(count)]

    def _stored_experts(self, path: str, form: ExpertForm) -> list[StoredLayer]:
        """Gate, if they have one, up and down of each expert in turn."""
        hidden, inner = form.hidden, form.inner
        check_sizes(form.members, hidden, inner)
        stored = (names for names in EXPERT_PROJECTIONS if any(self._has_matrix(f"{path}.0.{name}") for name in names))
        shapes = dict(zip(next(stored, EXPERT_PROJECTIONS[0]), [(hidden, inner)] * 2 + [(inner, hidden)], strict=True))
        layers = [
            StoredLayer(f"{path}.{number}.{name}", *shapes[name], form.has_bias)
            for number in range(form.members)
            for name in list(shapes)[0 if form.has_gate else 1 :]
        ]
        for key in (f"{path}.gate_up_proj", f"{path}.up_proj", *(f"{layer.key}.weight" for layer in layers)):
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

    def _unread(self, model: PreTrainedModel) -> list[str]:
        """By their stored names. Raises if the model would compute something else without one."""
        layers = [layer for layers in self.replaced.values() for layer in layers]
        read = {*self.others, *(f"{layer.key}.{suffix}" for layer in layers for suffix in self.suffixes(layer))}
        # A matrix that is also stored packed, and the `scale` of early files, which nothing ever read.
        spare = {*model.state_dict(), *(f"{layer.key}.scale" for layer in layers if self.is_packed(layer))}
        unread = [name for name in self.meta if name not in read and name not in spare]
        refuse_unread(model, unread, has_experts=bool(self.experts))
        return sorted(set(self._stored) - {self.names[name] for name in read if name in self.names})
