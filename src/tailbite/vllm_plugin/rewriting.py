"""Stored tensors that vLLM's models cannot take as they are, turned into those of the published checkpoint."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.stored_layer import StoredLayer
from tailbite.trellis.linear.module import TrellisLinear


@dataclass
class Rewriting:
    """It is called on a stream of named tensors. Names are the checkpoint's.

    A tower for images is decoded to 16 bits: vLLM builds many from transformers' modules, or reads their weights.
    So are the few layers of a language model whose weights vLLM reads.
    """

    files: list[Path]
    decoded: dict[str, list[StoredLayer]] = field(default_factory=dict)  # each plain layer, and its stored parts
    renamed: dict[str, str] = field(default_factory=dict)
    zeros: dict[str, tuple[str, torch.Size]] = field(default_factory=dict)  # by the tensor with which each comes
    device: str = "cpu"  # that decodes

    def __bool__(self) -> bool:
        return bool(self.decoded or self.renamed or self.zeros)

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        owners = {key: stem for stem, parts in self.decoded.items() for key in (stem, *(each.key for each in parts))}
        done, stored = set(), None
        for name, tensor in weights:
            if (stem := owners.get(name.rpartition(".")[0])) is None:
                yield self.renamed.get(name, name), tensor
            elif stem not in done:
                done.add(stem)
                stored = stored or TensorFiles(self.files)
                yield from _plain(stem, self.decoded[stem], stored, self.device)
            if name in self.zeros:
                yield self.zeros[name][0], torch.zeros(self.zeros[name][1], dtype=torch.float32)


def _plain(stem: str, parts: list[StoredLayer], stored: TensorFiles, device: str) -> Iterator[tuple[str, Tensor]]:
    weights, biases, dtype = [], [], torch.get_default_dtype()
    for part in parts:
        layer = part.read(stored, dtype).to(device)
        weight = layer.weight_matrix(dtype).T if isinstance(layer, TrellisLinear) else layer.get_parameter("weight")
        weights.append(weight[: part.outputs, : part.inputs])
        biases += [layer.bias[: part.outputs]] if isinstance(layer.bias, Tensor) else []
    yield f"{stem}.weight", torch.cat(weights)
    if biases:
        yield f"{stem}.bias", torch.cat(biases).to(dtype)
