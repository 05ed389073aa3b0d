"""The suite `lora`: the steps of a model with an adapter on all its linear layers but the head, and without."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from tailbite.bench.agreement import error_of_whole
from tailbite.bench.generate import Decode, Subject
from tailbite.bench.results import Result, Rival
from tailbite.trellis.linear.low_rank import AdaptedLinear
from tailbite.trellis.linear.module import TrellisLinear

RANK = 16
SHAPES = {"cuda": "llama-3.1-8b", "cpu": "smollm2-135m"}
_BATCHES = {"cuda": (1, 4, 16), "cpu": (1, 4)}
_LENGTH = 256


def add_random_adapter(body: nn.Module, dtype: torch.dtype) -> None:
    """Each update is half as large as its layer's output, so that the check would miss none."""
    for path, layer in list(body.named_modules()):
        if isinstance(layer, TrellisLinear):
            down = torch.randn(RANK, layer.in_features) * layer.in_features**-0.5
            up = torch.randn(RANK, layer.out_features) * 0.5 * RANK**-0.5
            adapted = AdaptedLinear(layer, down.to(layer.suh.device, dtype), up.to(layer.suh.device, dtype))
            body.set_submodule(path, adapted.eval())


def lora(device: torch.device) -> Iterator[Result]:
    name, model, _ = subject = Subject.of(SHAPES[device.type], device)
    without = {batch: Decode(subject, batch, _LENGTH, 16).result() for batch in _BATCHES[device.type]}
    add_random_adapter(model.get_decoder(), model.dtype)
    subject = subject._replace(error=error_of_whole(name, model))
    for batch, plain in without.items():
        result = Decode(subject, batch, _LENGTH, 16).result(Rival("no adapter", plain.microseconds))
        yield replace(result, case=f"{name}, {batch} x {_LENGTH}, rank {RANK}")
