"""How the modules of a transformers model are named in a checkpoint."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

# An expert's gate, up and down layers, stored as `<experts>.<number>.<name>`: in most models, and in Mixtral.
EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_EXPERT = re.compile(r"\.experts\.\d+\.")
_ANY_EXPERT = ".experts.999999."


class Part(NamedTuple):
    """One stored layer: the outputs `start:stop` of a linear module."""

    key: str
    start: int
    stop: int


def block_paths(model: PreTrainedModel) -> list[str]:
    """The paths of the language model's blocks; none if it has no list of as many as its configuration says."""
    text = model.config.get_text_config()
    count = getattr(text, "num_hidden_layers", None)
    inside = None if text is model.config else set(model.get_decoder().modules())  # a tower may have as many blocks
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and (inside is None or module in inside):
            return [f"{path}.{index}" for index in range(len(module))]
    return []


def is_linear(module: nn.Module) -> bool:
    """Whether a packed layer can take its place. Other subclasses of `nn.Linear` compute something else."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def group_count(module: nn.Module) -> int:
    """Of a linear module whose groups of rows each read an input of their own; else 0. EXL3 stores them as slices."""
    return getattr(module, "n_groups", 0) if type(module).__name__ == "DeepseekV4GroupedLinear" else 0


def linear_parts(model: PreTrainedModel, path: str) -> list[Part]:
    """The layers that EXL3 stores for the `nn.Linear` at `path`: itself, or the parts of a fused projection."""
    parent_path, dot, leaf = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    outputs = getattr(parent, leaf).out_features
    widths = _fused_widths(parent, leaf, outputs) or {leaf: outputs}
    parts, start = [], 0
    for name, width in widths.items():
        parts.append(Part(f"{parent_path}{dot}{name}", start, start + width))
        start += width
    return parts


def _fused_widths(parent: nn.Module, leaf: str, outputs: int) -> dict[str, int] | None:
    # The projection that follows takes the queries' width, or half of gate and up; that gives the cuts.
    if leaf == "qkv_proj" and (queries := getattr(getattr(parent, "o_proj", None), "in_features", 0)):
        keys, odd = divmod(outputs - queries, 2)
        if keys > 0 and not odd:
            return {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    if leaf == "qkv" and outputs == 3 * getattr(getattr(parent, "proj", None), "in_features", 0):  # in Qwen's towers
        return dict.fromkeys(("q_proj", "k_proj", "v_proj"), outputs // 3)
    if leaf == "gate_up_proj" and outputs == 2 * getattr(getattr(parent, "down_proj", None), "in_features", 0):
        return {"gate_proj": outputs // 2, "up_proj": outputs // 2}
    return None


def stored_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """From the model's name of each tensor to the checkpoint's name, given the checkpoint's names.

    They differ where transformers has moved modules since the checkpoint was made (Gemma 3's `language_model.model`),
    for a checkpoint of the bare decoder, which lacks the prefix `model.`, and where ExLlamaV3 has stored a bare matrix
    `x_weight` as the layer `x.weight`.
    """
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    own = {name for name, _ in model.named_children()}
    inner = {name for name, _ in model.base_model.named_children()} - own
    bare = {
        f"{name.removesuffix('_weight')}.weight": name
        for name, _ in model.named_parameters()
        if name.endswith("_weight")
    }
    modules = {path for path, _ in model.named_modules() if path}
    rename = functools.cache(lambda name: rename_source_key(name, renamings, [])[0])
    result, all_names = {}, dict.fromkeys(names)
    for stored in all_names:
        key, _, suffix = stored.rpartition(".")
        is_packed = f"{key}.trellis" in all_names  # some patterns know a layer only by its weight
        name = f"{key}.weight" if is_packed else stored
        if expert := _EXPERT.search(name):  # the patterns are slow, and treat all of a block's experts alike
            renamed = rename(name.replace(expert[0], _ANY_EXPERT, 1)).replace(_ANY_EXPERT, expert[0], 1)
        else:
            renamed = rename(name)
        if renamed != name and name.rpartition(".")[0] in modules and renamed.rpartition(".")[0] not in modules:
            renamed = name  # it was the model's name already, and a pattern for an older one matched it too
        renamed = f"{model.base_model_prefix}.{renamed}" if renamed.partition(".")[0] in inner else renamed
        result[renamed.removesuffix("weight") + suffix if is_packed else bare.get(renamed, renamed)] = stored
    return result
