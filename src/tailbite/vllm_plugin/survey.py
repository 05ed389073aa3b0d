"""What the plugin must know of a checkpoint before vLLM builds the model.

vLLM does not look for missing tensors in a quantized model, and would leave them random. So the checkpoint gets the
checks of `tailbite.load` here, from its headers alone.
"""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.matching import Matching
from tailbite.checkpoint.naming import group_count
from tailbite.checkpoint.skeleton import empty_model
from tailbite.checkpoint.stored_layer import StoredLayer
from tailbite.errors import InputError, TailbiteError, UnsupportedError
from tailbite.rowwise.reference import Activation
from tailbite.vllm_plugin.rewriting import Rewriting

EXPERT = re.compile(r"\.experts\.\d+\.")
# Layers of latent and sparse attention that vLLM does not call: it joins their weights, or multiplies by them itself.
_READ_BY_VLLM = re.compile(r"\.(kv_b_proj|indexer\.(wk|weights_proj)|compressor\.(wkv|wgate)|wo_a)$")
# Whether an indexer's RoPE turns neighbouring channels. transformers goes by the family, and vLLM by a setting.
_INDEXER_INTERLEAVES = {"glm_moe_dsa": True, "deepseek_v32": False}
Block = tuple[bool, int]  # whether it is among a draft head's own blocks, and its number


@dataclass(eq=False)
class Mixtures:
    """Where the routed experts are stored, and what they compute. vLLM's loaders for them differ with the family."""

    files: list[Path]
    stems: dict[Block, str]
    projections: list[str]  # gate, if they have one, up and down
    activation: Activation
    divisor: int


@dataclass
class Survey:
    weights: list[str]  # the matrices that vLLM can load itself: neither packed nor padded
    plain: set[str]  # their layers, under the checkpoint's names and vLLM's
    fused: list[str]  # the names of projections that the model has whole and the checkpoint in parts
    head: StoredLayer | None  # if it is stored, and packed or padded
    digest: str  # of all names and shapes, and so of every rate and codebook
    window: int | None  # if the checkpoint's is not that of its config.json
    indexer_interleaves: bool | None  # if it has an indexer of which vLLM must be told
    mixtures: Mixtures | None
    rewriting: Rewriting
    tower_fault: str | None  # why only text can be served


def block_of(name: str) -> Block:
    return "mtp" in name.split("."), int(re.findall(r"(?:layers|mtp)\.(\d+)\.", name)[-1])


def survey(model: str, revision: str | None = None) -> Survey:
    checkpoint = Checkpoint(f"{model}@{revision}" if revision and not Path(model).is_dir() else model)
    files = checkpoint.tensors
    if not any(name.endswith(".trellis") for name in files):
        raise InputError(f"{model} has no EXL3 tensors: convert it with `tailbite quantize`")
    skeleton, layout, tower_fault = _matched(checkpoint)
    settings = skeleton.config.get_text_config()
    if hasattr(type(settings), "rope_interleave") and not settings.rope_interleave:  # only if its family reads it
        raise UnsupportedError(f"vLLM ignores `rope_interleave: false`, so only tailbite runs {model}, not vLLM")
    if path := next(iter(layout.embeddings), None):
        raise UnsupportedError(f"{path} is a quantized embedding, which only tailbite.load reads, not vLLM")
    text = {*skeleton.get_decoder().modules(), skeleton.get_output_embeddings()}
    rewriting, fused = _rewriting(layout), set()
    ours: dict[str, StoredLayer] = {}
    head = None
    for path, layers in layout.linears.items():
        module, leaf = skeleton.get_submodule(path), path.rpartition(".")[2]
        parts = [_as_stored(layer, layout) for layer in layers]
        odd = {part.key: part for part in parts if not _is_plain(part, layout)}
        whole, sliced, _ = parts[0].key.partition(".slice.")
        if sliced and not group_count(module):
            raise UnsupportedError(f"{parts[0].key} is a slice of a layer, which only tailbite.load reads, not vLLM")
        if module in text and not _READ_BY_VLLM.search(whole):
            ours |= odd
            fused |= {leaf} if len(parts) > 1 else set()
            head = odd.get(whole) if module is skeleton.get_output_embeddings() else head
        elif len(parts) > 1 and not sliced:
            rewriting.decoded[f"{whole.rpartition('.')[0]}.{leaf}"] = parts
        elif odd or sliced:
            rewriting.decoded[whole] = parts
    matrices = [name for name, tensor in files.meta.items() if name.endswith(".weight") and tensor.dim() == 2]
    weights = [name for name in matrices if name.removesuffix(".weight") not in ours]
    weights += [f"{key}.weight" for stem, parts in rewriting.decoded.items() for key in (stem, *(p.key for p in parts))]
    shapes = sorted((name, tuple(tensor.shape)) for name, tensor in files.meta.items())
    given, adopted = (getattr(each.config.get_text_config(), "sliding_window", None) for each in (checkpoint, skeleton))
    return Survey(
        weights,
        {name.removesuffix(".weight") for name in weights},
        sorted(fused),
        head,
        hashlib.sha256(repr(shapes).encode()).hexdigest(),
        None if adopted == given else adopted,
        _INDEXER_INTERLEAVES.get(settings.model_type),
        _mixtures(layout) if layout.forms else None,
        rewriting,
        tower_fault,
    )


def _matched(checkpoint: Checkpoint) -> tuple[Any, Matching, str | None]:
    """With its towers, which vLLM builds too, or else with what is wrong with them."""
    fault = None
    if "vision_config" in checkpoint.config.sub_configs:
        try:
            whole = empty_model(checkpoint.config, torch.float16, AutoModelForImageTextToText)
            return whole, Matching(whole, checkpoint.tensors), None
        except TailbiteError as error:
            fault = str(error)
    skeleton = empty_model(checkpoint.config, torch.float16)
    return skeleton, Matching(skeleton, checkpoint.tensors), fault


def _as_stored(layer: StoredLayer, layout: Matching) -> StoredLayer:
    name = layout.names.get(f"{layer.key}.trellis") or layout.names[f"{layer.key}.weight"]
    return replace(layer, key=name.rpartition(".")[0])


def _is_plain(stored: StoredLayer, layout: Matching) -> bool:
    meta = layout.files.meta
    return f"{stored.key}.trellis" not in meta and meta[f"{stored.key}.weight"].shape == (stored.outputs, stored.inputs)


def _rewriting(layout: Matching) -> Rewriting:
    rewriting = Rewriting(layout.files.files)
    for name, stored in layout.names.items():
        if name.endswith("_weight") and stored.endswith(".weight"):
            rewriting.renamed[stored] = f"{stored.removesuffix('.weight')}_weight"
    for name in layout.zeros:  # a routing bias, which lies beside its router
        router = layout.names[f"{name.rpartition('.')[0]}.gate.weight"]
        rewriting.zeros[router] = router.replace("gate.weight", name.rpartition(".")[2]), layout.others[name].shape
    return rewriting


def _mixtures(layout: Matching) -> Mixtures:
    path, form = next(iter(layout.forms.items()))
    if form.activation is None or any(each.activation != form.activation for each in layout.forms.values()):
        raise UnsupportedError(f"the kernels lack the activation of {path}, so only tailbite.load runs it, not vLLM")
    stems = {name[: match.start()] + ".experts" for name in layout.files if (match := EXPERT.search(name))}
    first = layout.experts[path][: 2 + form.has_gate]
    projections = [_as_stored(layer, layout).key.rpartition(".")[2] for layer in first]
    blocks = {block_of(stem): stem for stem in stems}
    return Mixtures(layout.files.files, blocks, projections, form.activation, layout.expert_divisor)
