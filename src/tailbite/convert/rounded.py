"""Running rounded layers in place of the source's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import nn

from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.source.driver import replaced
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.source.model import Source
from tailbite.memory.step import send
from tailbite.runtime.device import card
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.plan import Format, dense_kernel

Weights = dict[str, torch.Tensor]  # by a module's path: [outputs, inputs], on the device
_PARTS = "trellis", "suh", "svh"


def written(writer: ShardWriter, layers: Iterable[SourceLayer]) -> dict[str, torch.Tensor]:
    """What `decoded` takes, as the output holds it now."""
    return writer.read_all(f"{layer.key}.{part}" for layer in layers for part in _PARTS)


def decoded(plan: ConversionPlan, layers: Iterable[SourceLayer], tensors: Mapping[str, torch.Tensor]) -> Weights:
    """tensors: on the host, by their names in the output."""
    source, parts = plan.source, defaultdict(list)
    for layer in layers:
        trellis, suh, svh = (send(tensors[f"{layer.key}.{part}"].numpy(), source.device) for part in _PARTS)
        weight = _weight(trellis, suh, svh, plan.codebook, source.dtype)
        parts[layer.path].append(weight[: layer.inputs, : layer.outputs].T)
    return {path: torch.cat(own) if own[1:] else own[0] for path, own in parts.items()}


def others(source: Source, index: int, weights: Weights) -> list[str]:
    """The tensors of a block that must be loaded beside these weights."""
    return [name for name in source.block_names(index) if name.removesuffix(".weight") not in weights]


def in_place(source: Source, weights: Weights) -> AbstractContextManager[None]:
    """Have the modules multiply by these weights. Their own stay as they are, loaded or not."""
    modules = {source.model.get_submodule(path): weight for path, weight in weights.items()}
    return replaced({module: partial(_linear, module, weight) for module, weight in modules.items()})


@contextmanager
def rounded_block(source: Source, index: int, weights: Weights) -> Iterator[None]:
    """Load a block with these weights in place of its own."""
    with source.loaded(others(source, index, weights)), in_place(source, weights):
        yield


def _linear(module: nn.Module, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(x, weight, module.bias)  # type: ignore[arg-type]


def _weight(
    trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor, codebook: str, dtype: torch.dtype
) -> torch.Tensor:
    """[inputs, outputs] with the padding. Tuning decodes each layer twice a step, so a GPU takes a single launch."""
    if not trellis.is_cuda or dtype != torch.bfloat16:
        return TrellisLinear(trellis, suh, svh, codebook=codebook).weight_matrix(dtype)
    weight = suh.new_empty(len(suh), len(svh), dtype=dtype)
    kernel = dense_kernel(Format(rate_of(trellis), codebook, bf16=True), card(weight.device))
    kernel.launch(weight.device, (len(svh) // BLOCK, len(suh) // BLOCK), trellis, suh, svh, weight, len(svh), 0)
    return weight
