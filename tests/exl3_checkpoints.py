"""Tiny EXL3 checkpoints with random codes, each beside a plain model that has the same weights decoded."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, tiny_tokenizer
from trellis_cases import random_layer

from tailbite.trellis.linear.tensors import layer_tensors


def stored_parts(config, path, outputs):
    """The names and widths under which EXL3 stores a linear module, spelled out apart from the code under test."""
    if path.endswith("qkv_proj"):
        keys = config.num_key_value_heads * config.head_dim
        return {
            path.replace("qkv", name): width
            for name, width in zip("qkv", (outputs - 2 * keys, keys, keys), strict=True)
        }
    if path.endswith("gate_up_proj"):
        return {path.replace("gate_up", name): outputs // 2 for name in ("gate", "up")}
    return {path: outputs}


def pack(key, inputs, outputs, *, bias=False, codebook="mul1", bits=4):
    """The tensors of a random layer, and its decoded weight [outputs, inputs] and bias."""
    layer = random_layer(inputs, outputs, bits, codebook, bias)
    weight = layer.weight_matrix()[:inputs, :outputs].T
    return layer_tensors(key, layer), weight, layer.bias[:outputs].float() if bias else None


def pack_experts(path, module, names, codebook, rates):
    """The tensors of random experts, whose decoded weights go into `module`. The layers take `rates` in turn."""
    tensors, rates = {}, itertools.cycle(rates)
    for number, (gate_up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
        for name, target in zip(names, (*gate_up.chunk(2), down), strict=True):
            stored, weight, _ = pack(f"{path}.{number}.{name}", *target.T.shape, codebook=codebook, bits=next(rates))
            tensors.update(stored)
            target.copy_(weight)
    return tensors


def write_exl3(folder, architecture="llama", *, codebook="mul1", expert_rates=(4,), **overrides):
    """Writes the checkpoint and returns its plain twin in fp32."""
    twin = tiny_model(architecture, **overrides)
    twin.config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in twin.state_dict().items()}
    for path, module in twin.named_modules():
        if path.endswith(".experts"):
            del tensors[f"{path}.gate_up_proj"], tensors[f"{path}.down_proj"]
            names = ("w1", "w3", "w2") if architecture == "mixtral" else ("gate_proj", "up_proj", "down_proj")
            tensors.update(pack_experts(path, module, names, codebook, expert_rates))
        elif isinstance(module, torch.nn.Linear) and not path.endswith("shared_expert_gate"):
            del tensors[f"{path}.weight"]
            parts = stored_parts(twin.config, path, module.out_features)
            has_bias = module.bias is not None
            packed = [pack(key, module.in_features, n, bias=has_bias, codebook=codebook) for key, n in parts.items()]
            for stored, _, _ in packed:
                tensors.update(stored)
            module.weight = torch.nn.Parameter(torch.cat([weight for _, weight, _ in packed]), requires_grad=False)
            if has_bias:
                module.bias.copy_(torch.cat([bias for _, _, bias in packed]))
    if architecture == "mixtral":
        tensors = {name.replace(".mlp.", ".block_sparse_moe."): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "exl3", "bits": 4.0})
    return twin


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))


def edit_tensors(folder, change):
    """`change` alters the dictionary of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def remove_layer(tensors, key):
    for name in [name for name in tensors if name.startswith(f"{key}.")]:
        del tensors[name]


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())
