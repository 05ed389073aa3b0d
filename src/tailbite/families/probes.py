"""Finding out what a small module computes, by running a copy of it on noise, on the CPU and in fp32."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tailbite.rowwise.reference import ACTIVATIONS

_LOUD = 300.0  # every second row is this large, which brings out clamps and caps
_TOLERANCE = 1e-5  # GELU and its tanh form, the closest pair that must be told apart, differ by 2e-4
_SETTINGS = (bool, int, float, str)

Found = TypeVar("Found")


def noise(generator: torch.Generator, *shape: int) -> Tensor:
    values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").mul_(6).sub_(3)
    values.view(-1, shape[-1])[1::2] *= _LOUD
    return values


def same(actual: Tensor, expected: Tensor) -> bool:
    """Row by row, since rows differ in size."""
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def stand_in(module: nn.Module, replacements: Mapping[str, nn.Module]) -> Any:
    """A shallow copy without hooks, in which the modules at the given paths are replaced."""
    twin = copy.copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = dict(module._modules)
    twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()
    below: dict[str, dict[str, nn.Module]] = {}
    for path, replacement in replacements.items():
        name, _, rest = path.partition(".")
        below.setdefault(name, {})[rest] = replacement
    for name, inner in below.items():
        twin._modules[name] = inner[""] if "" in inner else stand_in(module.get_submodule(name), inner)
    return twin


def rotary_twin(module: nn.Module) -> Any:
    """A copy on the CPU. Some kinds of rotary module change their rates as they run."""
    twin = stand_in(module, {})
    twin._buffers = {name: buffer.to("cpu", copy=True) for name, buffer in module.named_buffers(recurse=False)}
    return twin


def settings_of(module: nn.Module) -> tuple[Any, ...]:
    """What a module's result depends on, its tensors and children aside."""
    return type(module).forward, *(value for value in vars(module).values() if type(value) in _SETTINGS)


def remembered(probe: Callable[[Any], Found]) -> Callable[[Any], Found]:
    """A model has many modules that are alike, and is looked at again for each call of `generate`."""
    found: dict[object, Found] = {}

    def key(module: nn.Module) -> tuple[Any, ...]:
        tensors = (*module._parameters.items(), *module._buffers.items())
        shapes = ((name, tensor.shape) for name, tensor in tensors if tensor is not None)
        return *settings_of(module), *shapes, *(key(child) for child in module._modules.values() if child is not None)

    @wraps(probe)
    def remembering(module: nn.Module) -> Found:
        if (known := key(module)) not in found:
            with torch.autocast("cpu", enabled=False):
                found[known] = probe(module)
        return found[known]

    return remembering


@remembered
def rms_of(module: nn.Module) -> tuple[float, float] | None:
    """Its epsilon and the offset of its weight, if the module is x / rms(x) * (weight + offset)."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    if not isinstance(epsilon, float) or tensors.keys() != {"weight"} or tensors["weight"].dim() != 1:
        return None
    twin, rows = stand_in(module, {}), noise(torch.Generator().manual_seed(0), 3, len(tensors["weight"]))
    x, twin._parameters["weight"] = rows[None, :2] * epsilon**0.5, rows[2]  # one row feels epsilon and one does not
    y, normed = twin(x.clone()), x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return next(((epsilon, offset) for offset in (0.0, 1.0) if same(y, normed * (rows[2] + offset))), None)


@remembered
def activation_of(module: nn.Module) -> str | None:
    """Its name among the kernels' activations, if it is one of them."""
    if [*module.parameters(), *module.buffers()]:
        return None
    x = noise(torch.Generator().manual_seed(0), 2, 128)
    y = module(x.clone())
    return next((name for name, function in ACTIVATIONS.items() if same(y, function(x))), None)
