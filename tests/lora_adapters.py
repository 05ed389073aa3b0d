"""Random LoRA adapters in peft's format. The oracle is a plain model into which the same updates are merged."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

PEFT = "base_model.model."


def linears(model):
    """Those that peft calls all-linear."""
    return [path for path, module in model.named_modules() if type(module) is nn.Linear and path != "lm_head"]


def pair(name, weight, rank, scale):
    """The tensors of an update, which is merged into `weight` [outputs, inputs]."""
    a, b = torch.randn(rank, weight.shape[1]) * weight.shape[1] ** -0.5, torch.randn(len(weight), rank) * 0.05
    weight += scale * b @ a
    ends = ("lora_embedding_A", "lora_embedding_B") if "embed_tokens" in name else ("lora_A.weight", "lora_B.weight")
    return {f"{PEFT}{name}.{ends[0]}": a, f"{PEFT}{name}.{ends[1]}": b}


def save(folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    fields = {"peft_type": "LORA", "r": 6, "lora_alpha": 12, "base_model_name_or_path": "owner/base", **settings}
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    return folder


def updates(twin, paths=None, rename=str):
    """Of rank 6 and scale 2, as `save` has it."""
    tensors = {}
    for path in paths or linears(twin):
        weight = twin.get_submodule(path).weight
        tensors |= pair(rename(path), weight.T if "embed_tokens" in path else weight, 6, 2)
    return tensors


def stored(folder):
    return load_file(folder / "adapter_model.safetensors")
