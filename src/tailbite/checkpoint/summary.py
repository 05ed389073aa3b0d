"""What a checkpoint holds, from its headers alone."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from tailbite.checkpoint.assembly import empty_module
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import check_format
from tailbite.checkpoint.matching import Matching
from tailbite.checkpoint.skeleton import empty_model
from tailbite.checkpoint.stored_layer import StoredLayer
from tailbite.checkpoint.unpacked_matching import check_unpacked
from tailbite.trellis.embedding import TrellisEmbedding
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.packed_module import PackedModule


@dataclass(frozen=True)
class LayerSummary:
    name: str
    in_features: int
    out_features: int
    bits: float
    codebook: str | None  # None for a layer that is not packed
    bytes: int

    @property
    def weights(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class Summary:
    folder: str
    architecture: str
    format: str
    blocks: int
    parameters: int
    bytes: int
    bits: float | None  # the mean rate of the blocks' linear layers, without padding and scales
    stored_bits: float | None  # the same with them
    head_bits: float | None
    codebooks: list[str]
    quantization_config: dict[str, Any]
    layers: list[LayerSummary]
    unread: list[str]  # the tensors that loading passes over, such as those of draft layers

    def groups(self) -> dict[str, list[LayerSummary]]:
        """The layers that play the same part in every block, and in every expert."""
        groups = defaultdict(list)
        for layer in self.layers:
            part = re.sub(r"^.*?\.\d+\.", "", layer.name)
            groups[re.sub(r"\bexperts\.\d+\.", "experts.*.", part)].append(layer)
        return groups


def summarize(checkpoint: Checkpoint, unread: list[str] | None = None) -> Summary:
    """Checks a checkpoint as loading does, without reading its weights.

    unread: of one that cannot be loaded, and that the converter has checked instead.
    """
    if unread is None:
        check_format(checkpoint)
    model = empty_model(checkpoint.config, torch.float16)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    layers: list[LayerSummary] = []
    head: list[LayerSummary] = []
    tables: list[LayerSummary] = []
    if checkpoint.is_exl3:
        matching = Matching(model, checkpoint.tensors)
        for path in matching.replaced:
            found = [_describe(matching, stored) for stored in matching.replaced[path]]
            is_head = model.get_submodule(path) is model.get_output_embeddings()
            (tables if path in matching.embeddings else head if is_head else layers).extend(found)
        unread = matching.unread
    elif unread is None:
        unread = check_unpacked(model, checkpoint.tensors)
    weights = sum(layer.weights for layer in layers)
    return Summary(
        folder=str(checkpoint.folder),
        architecture=type(model).__name__,
        format="exl3" if checkpoint.is_exl3 else _unpacked_format(checkpoint),
        blocks=checkpoint.config.get_text_config().num_hidden_layers,
        parameters=parameters,
        bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.meta.values()),
        bits=sum(layer.bits * layer.weights for layer in layers) / weights if weights else None,
        stored_bits=8 * sum(layer.bytes for layer in layers) / weights if weights else None,
        head_bits=head[0].bits if head else None,
        codebooks=sorted({layer.codebook for layer in layers + head if layer.codebook}),
        quantization_config=checkpoint.quantization,
        layers=tables + layers + head,
        unread=unread,
    )


def _unpacked_format(checkpoint: Checkpoint) -> str:
    if method := checkpoint.quantization.get("quant_method"):
        return str(method)
    largest = max(checkpoint.tensors.meta.values(), key=torch.Tensor.numel, default=None)
    return "empty" if largest is None else str(largest.dtype).removeprefix("torch.")


def _describe(matching: Matching, stored: StoredLayer) -> LayerSummary:
    module = matching.checked(stored)
    if isinstance(module, TrellisLinear | TrellisEmbedding):
        size = sum(tensor.nbytes for tensor in module.state_dict().values())
        return LayerSummary(stored.key, stored.inputs, stored.outputs, module.bits, module.codebook, size)
    weight = matching.meta[f"{stored.key}.weight"]
    return LayerSummary(stored.key, stored.inputs, stored.outputs, 8 * weight.element_size(), None, weight.nbytes)


def hollow_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """The modules that loading would make. Packed ones are on the meta device, and each other tensor repeats one 1."""
    model = empty_model(checkpoint.config, dtype)
    if checkpoint.is_exl3:
        matching = Matching(model, checkpoint.tensors)
        for path in matching.replaced:
            model.set_submodule(path, empty_module(matching, path, dtype))
    return with_ones(model)


def with_ones(model: PreTrainedModel) -> PreTrainedModel:
    for module in model.modules():
        for tensors in () if isinstance(module, PackedModule) else (module._parameters, module._buffers):
            for name, meta in tensors.items():
                if meta is not None and meta.is_meta:
                    ones = torch.ones((), dtype=meta.dtype).expand(meta.shape)
                    tensors[name] = torch.nn.Parameter(ones, False) if tensors is module._parameters else ones
    return model.eval()
