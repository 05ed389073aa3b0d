"""A transformers model without its weights."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tailbite.checkpoint.files import first_line
from tailbite.errors import InputError

MAX_DERIVED_BYTES = 2**28  # of the tables that a model computes from its configuration


def empty_model(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model in eval mode with its weights on the meta device; rotary tables and the like are real, on the CPU."""
    config = copy.deepcopy(config)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        if sum(buffer.nbytes for module in model.modules() for _, buffer in _derived(module)) > MAX_DERIVED_BYTES:
            raise ValueError(f"its tables of positions would take more than {MAX_DERIVED_BYTES >> 20} MiB")
        _compute_buffers(model, model)
    except Exception as error:  # a constructor trips over a bad field with errors of many kinds
        raise InputError(
            f"transformers cannot build the model in config.json ({first_line(error):.300}); correct that file"
        ) from error
    return model.eval().requires_grad_(False)


def _derived(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(n, b) for n, b in module.named_buffers(recurse=False) if n in module._non_persistent_buffers_set]


def _compute_buffers(module: Any, owner: PreTrainedModel) -> None:
    """Fill the buffers that no checkpoint holds. The nearest enclosing transformers model knows their values."""
    owner = module if hasattr(module, "_init_weights") else owner
    derived = _derived(module)
    for name, buffer in derived:
        setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    if derived:
        with torch.no_grad():
            owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner)
    if module is owner:  # some fill the buffers of their blocks only here (Falcon-H1)
        with torch.no_grad():
            owner._init_weights(module)
