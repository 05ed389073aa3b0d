"""A checkpoint's draft (MTP) layer, which transformers does not build, as a model of one block."""

import copy
from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import fill
from tailbite.checkpoint.matching import Matching
from tailbite.checkpoint.placement import Placement, check_fits
from tailbite.checkpoint.skeleton import empty_model
from tailbite.errors import CapacityError, InputError

APART = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")  # model types that keep it under `mtp.`
AFTER_BLOCKS = ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa")  # those that number it as a further block
_PLACES = {
    **dict.fromkeys(("fc", "eh_proj"), "joint"),
    **dict.fromkeys(("pre_fc_norm_embedding", "enorm"), "embedding_norm"),
    **dict.fromkeys(("pre_fc_norm_hidden", "hnorm"), "state_norm"),
    **dict.fromkeys(("norm", "shared_head.norm"), "model.norm"),
}
_UNUSED = ("embed_tokens.", "shared_head.head.", "layers.")  # copies of the model's own, and further draft layers
_FOR_EACH_LAYER = {"layer_types": "full_attention", "mlp_layer_types": "sparse", "indexer_types": "full"}


def draft_layer_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The stored name of each of its tensors, by the name in `empty_draft_layer`."""
    config = checkpoint.config.get_text_config()
    prefix = "mtp." if config.model_type in APART else f"model.layers.{config.num_hidden_layers}."
    if config.model_type not in APART + AFTER_BLOCKS or not (names := _own_names(checkpoint.tensors, prefix)):
        raise InputError(f'{checkpoint.folder} has no draft layer that can be run; use the draft "lookup"')
    if not checkpoint.is_exl3 and any(".experts." in name for name in names):
        raise InputError('a draft layer with experts runs only from EXL3; convert the model, or use the draft "lookup"')
    return names


def empty_draft_layer(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """With no embedding and no head, and with the further modules `joint`, `embedding_norm` and `state_norm`."""
    draft = empty_model(_with_one_block(config := config.get_text_config()), dtype)
    draft.joint = nn.Linear(2 * config.hidden_size, config.hidden_size, False, "meta", dtype)
    draft.embedding_norm, draft.state_norm = copy.deepcopy(draft.model.norm), copy.deepcopy(draft.model.norm)
    draft.model.embed_tokens = draft.lm_head = None
    return draft


def read_draft_layer(model: PreTrainedModel, checkpoint: Checkpoint) -> PreTrainedModel:
    names, draft = draft_layer_names(checkpoint), empty_draft_layer(model.config, model.dtype)
    size = sum(checkpoint.tensors.meta[name].nbytes for name in names.values())
    check_fits("the weights of the draft layer", size, model.device)
    try:
        fill(draft, Matching(draft, checkpoint.tensors, names), Placement(model.device), model.dtype)
        return draft.to(model.device).eval().requires_grad_(False)
    except torch.OutOfMemoryError:  # free memory may lie in pieces that are each too small
        raise CapacityError('the draft layer does not fit beside the model; use the draft "lookup"') from None


def _own_names(stored: Iterable[str], prefix: str) -> dict[str, str]:
    names = {}
    for name in (name for name in stored if name.startswith(prefix)):
        rest = name.removeprefix(prefix).removeprefix("layers.0.")
        key, _, leaf = rest.rpartition(".")
        if not rest.startswith(_UNUSED):
            names[f"{_PLACES[key]}.{leaf}" if key in _PLACES else f"model.layers.0.{rest}"] = name
    return names


def _with_one_block(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    config.num_hidden_layers, config.first_k_dense_replace, config.tie_word_embeddings = 1, 0, False
    for name, kind in _FOR_EACH_LAYER.items():
        if (kinds := getattr(config, name, None)) is not None:
            setattr(config, name, [kind if kind in kinds else kinds[-1]])
    return config
