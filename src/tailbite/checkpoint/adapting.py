"""Reading a LoRA adapter's tensors, and putting them into a loaded model."""

import copy
from collections import Counter
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from tailbite.checkpoint.lora import Adapter
from tailbite.checkpoint.lora_fit import Fit, embedding_scale, matrix_shape
from tailbite.checkpoint.placement import check_fits, device_of
from tailbite.checkpoint.split_linear import JoinedLinear
from tailbite.errors import InputError, UnsupportedError
from tailbite.trellis.linear.low_rank import AdaptedEmbedding, AdaptedLinear


def apply_adapter(model: Any, adapter: Adapter, dtype: torch.dtype) -> None:
    _apply_fit(model, adapter.model, dtype)
    model.save_pretrained = _refuse_saving
    if fit := adapter.tower:
        model.adapt_tower = lambda tower, dtype: _apply_fit(tower, fit, dtype)


def adapted_tower(model: Any, tower: nn.Module) -> nn.Module:
    """A tower that was read after `model`, with its part of the model's adapter."""
    if hasattr(model, "adapt_tower"):
        model.adapt_tower(tower, model.dtype)
    return tower


def _apply_fit(model: nn.Module, fit: Fit, dtype: torch.dtype) -> None:
    _check_room(model, fit, dtype)
    _replace_parameters(model, fit, dtype)
    for path in fit.pieces:
        outputs = matrix_shape(fit.modules[path])[0]
        model.set_submodule(path, _adapted(model.get_submodule(path), fit, path, 0, outputs, dtype).eval())


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError("a model with an adapter cannot be saved; keep the two folders, and load them with lora=")


def _check_room(model: nn.Module, fit: Fit, dtype: torch.dtype) -> None:
    names = {name: path for path, own in fit.whole.items() for name in own.values()}
    names |= {name: path for path, pieces in fit.pieces.items() for piece in pieces for name in piece[:2]}
    needed: Counter[torch.device] = Counter()
    for name, path in names.items():
        needed[device_of(model.get_submodule(path))] += fit.tensors.meta[name].numel() * dtype.itemsize
    for device, size in needed.items():
        check_fits(f"the tensors of {fit.folder}", size, device)


def _cast(tensor: Tensor, fit: Fit, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(dtype)
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise InputError(
            f"tensor {name} in {fit.folder} holds NaN, or numbers too large for {dtype}; its training may have "
            "diverged, so try an earlier save"
        )
    return tensor.to(device)


def _replace_parameters(model: nn.Module, fit: Fit, dtype: torch.dtype) -> None:
    """A packed embedding or head gives way to a plain one. Tensors that the model has already are not kept twice."""
    for path, names in fit.whole.items():
        module = model.get_submodule(path)
        device = device_of(module)
        if "weight" not in module._parameters:
            module = copy.deepcopy(fit.modules[path])
            module._buffers = {name: buffer.to(device, dtype) for name, buffer in module.named_buffers()}
            model.set_submodule(path, module)
        for leaf, name in names.items():
            old = module.get_parameter(leaf)
            tensor = _cast(fit.tensors[name], fit, name, device, dtype if old.is_meta else old.dtype)
            if ".base_layer." in name and not old.is_meta:
                old.data = tensor  # as in peft, a weight that is tied to it follows
            elif old.is_meta or not torch.equal(old, tensor):
                setattr(module, leaf, nn.Parameter(tensor, requires_grad=False))


def _adapted(module: Any, fit: Fit, path: str, first: int, width: int, dtype: torch.dtype) -> nn.Module:
    """`module` makes `width` outputs, from `first` on, of the model's module at `path`."""
    if type(module) is JoinedLinear:  # each part is adapted apart, so that the fused layers can take them
        for number, part in enumerate(module.parts):
            module.parts[number] = _adapted(part, fit, path, first, outputs := cast(int, part.out_features), dtype)
            first += outputs
        return module
    own, device, downs, ups = fit.modules[path], device_of(module), [], []
    dtype = module.weight.dtype if "weight" in module._parameters else dtype  # some models keep a layer in fp32
    factor = embedding_scale(own) if isinstance(own, nn.Embedding) else None
    for a, b, scale, rows, start in fit.pieces[path]:
        before, after = start - first, first + width - (start + rows.stop - rows.start)
        if max(before, after) < width:
            up = functional.pad(fit.tensors[b][rows].T.float() * (scale * (factor or 1.0)), (before, after))  # or cuts
            downs.append(_cast(fit.tensors[a], fit, a, device, dtype))
            ups.append(_cast(up, fit, b, device, dtype))
    if isinstance(own, nn.Embedding):
        return AdaptedEmbedding(module, torch.cat(downs).T, torch.cat(ups))
    return AdaptedLinear(module, torch.cat(downs), torch.cat(ups)) if downs else module
