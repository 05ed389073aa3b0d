"""What the layers of a model need of a memory when its own code runs them, and the models that pages cannot serve."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tailbite.checkpoint.naming import block_paths
from tailbite.checkpoint.placement import device_of
from tailbite.errors import InputError, UnsupportedError
from tailbite.families.choice import FAMILIES
from tailbite.families.llama import WITHOUT_WINDOWS
from tailbite.families.parts import NotFused
from tailbite.families.probes import rms_of
from tailbite.families.replaced import Replaced
from tailbite.memory.centring import Drift
from tailbite.memory.magnitudes import key_norm_of, noise_like
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.trial import tried
from tailbite.runtime.device import resolve_device

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_USUAL_CONTEXT = 8192
_PROJECTIONS = "query_key_value", "qkv_proj", "q_proj", "k_proj", "v_proj"


def _working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The GPU kernels take 16-bit inputs."""
    return torch.float16 if dtype == torch.float32 and device.type == "cuda" else dtype


def working_needs(needs: list[Needs]) -> list[Needs]:
    return [
        replace(each, pages=replace(each.pages, dtype=_working_dtype(each.pages.dtype, each.device)))
        if each.pages
        else each
        for each in needs
    ]


def needs_of(model: PreTrainedModel, replaced: Replaced | None, *, trials: int) -> list[Needs]:
    """Each layer's projections run on `trials` rows of noise."""
    if replaced:
        narrowed = model.dtype == torch.float32 and any(tensor.is_cuda for tensor in model.parameters())
        return working_needs(replaced.needs(trials=max(trials, int(narrowed))))
    config, decoder = model.config.get_text_config(), model.get_decoder()
    context = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
    window = None if config.model_type in WITHOUT_WINDOWS else getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    buffers, dtype = _rotary_buffers(decoder), model.dtype
    # Cohere, GLM-4 and Ernie pair neighbouring channels, and NanoChat turns the other way.
    quarter = getattr(inspect.getmodule(type(decoder)), "rotate_half", None)
    drifts: dict[tuple[str, int, torch.device], Drift | None] = {}
    layers = []
    for number, (kind, block) in enumerate(zip(kinds, _blocks(model, config.num_hidden_layers), strict=False)):
        (heads, size), device = _head_shape(config, number), resolve_device(device_of(block))
        if (key := (kind, size, device)) not in drifts:
            # With some kinds of RoPE, `inv_freq` follows the length of the model's latest pass.
            names = (f"{own}{name}" for own in (f"{kind}_", "") for name in ("original_inv_freq", "inv_freq"))
            rates = next((buffers[name] for name in names if name in buffers), None)
            drifts[key] = None
            if rates is not None and 2 * rates.numel() <= size:
                drifts[key] = Drift.of(rates.flatten(), size, context, device, quarter)
        working = _working_dtype(dtype, device)
        pages = PageNeeds(heads, size, size, working, window if kind == "sliding_attention" else None, drifts[key])
        if trials or working != dtype:
            pages = _tried(pages, block, torch.empty(0, dtype=dtype, device=device), max(trials, 1))
        layers.append(Needs(device, pages))
    return layers


def _head_shape(config: PreTrainedConfig, layer: int) -> tuple[int, int]:
    """The number of key heads and their size, which some models set for each layer."""
    config = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return heads, getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _tried(pages: PageNeeds, block: Any, like: Tensor, trials: int) -> PageNeeds:
    """Modules are run through `forward`, since their hooks are not meant to see noise."""
    attention = getattr(block, "self_attn", None) or getattr(block, "attention", None)
    linears = [module for name in _PROJECTIONS if (module := getattr(attention, name, None))]
    norm = getattr(block, "input_layernorm", None) or getattr(block, "attention_layernorm", None)
    heads, size, drift = pages.heads, pages.key_size, pages.drift if getattr(attention, "use_rope", True) else None
    groups, rest = divmod(sum(getattr(linear, "out_features", 0) for linear in linears), heads * size)
    if norm is None or groups < 3 or rest:
        return pages

    weight = getattr(norm, "weight", None)
    with torch.no_grad():
        x = norm.forward(noise_like(like if weight is None else weight, linears[0].in_features, trials))
        joined = torch.cat([linear.forward(x) for linear in linears], 1)
    if hasattr(attention, "query_key_value"):  # GPT-NeoX puts each key and value behind their query
        joined = joined.unflatten(1, (heads, groups, size)).transpose(1, 2)
    answers = joined.reshape(len(x), -1, size).split([(groups - 2) * heads, heads, heads], 1)
    key_norm = key_norm_of(attention)
    gains = _gains(key_norm, heads, size) if trials > 1 else None  # finding them runs the norm
    return tried(pages, answers, getattr(attention, "scaling", None), drift, normed=key_norm is not None, gains=gains)


def _gains(norm: Any, heads: int, size: int) -> Tensor | None:
    """What an RMS norm of the keys multiplies their channels by."""
    rms = None if norm is None else rms_of(norm)
    return norm.weight.float() + rms[1] if rms and len(norm.weight) in (size, heads * size) else None


def _rotary_buffers(decoder: nn.Module) -> dict[str, Tensor]:
    """The outermost come first: the tables lie near the top, and a walk through all blocks takes milliseconds."""
    modules = [decoder]
    for module in modules:
        buffers = dict(module.named_buffers(recurse=False))
        if any(name.endswith("inv_freq") for name in buffers):
            return buffers
        modules += module.children()
    return {}


def _blocks(model: PreTrainedModel, count: int) -> list[nn.Module]:
    decoder, blocks = model.get_decoder(), list(map(model.get_submodule, block_paths(model)))
    if not blocks:
        # A step is begun by the first layer and committed by the last: without either, nothing would be cached.
        numbers = {getattr(module, "layer_idx", None) for module in decoder.modules()} - {None}
        if numbers and not {0, count - 1} <= numbers:
            raise InputError(
                f"the model lacks the first or the last of the {count} layers in its configuration; "
                "correct num_hidden_layers, and number each attention module's layer_idx from 0"
            )
    return blocks or [decoder] * count


def replaced_in(model: PreTrainedModel) -> Replaced | None:
    """None if all layers keep plain keys and values. Refuses a model that keeps more, unless its family runs that."""
    if not hasattr(model, "_can_set_attn_implementation"):
        raise InputError(f"KVCache takes a transformers model, not {type(model).__name__}")
    config = model.config.get_text_config()
    other_layers = sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES)
    features = {
        "an encoder": model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False),
        "no attention heads": not getattr(config, "num_attention_heads", None),
        "latent attention (MLA)": getattr(config, "kv_lora_rank", None),
        "layers that share keys and values": getattr(config, "num_kv_shared_layers", None),
        f"layers of type {', '.join(other_layers)}": other_layers,
        "compressed attention": getattr(config, "compress_rates", None),
    }
    if (feature := next((name for name, present in features.items() if present), None)) is None:
        return None
    try:
        if model.config.model_type in FAMILIES and (replaced := Replaced(model)).places:
            return replaced
        since = ""
    except NotFused as reason:
        since = f" since {reason}"
    raise UnsupportedError(
        f"{type(model).__name__} has {feature}, which KVCache does not serve{since}; use transformers' own cache"
    )
