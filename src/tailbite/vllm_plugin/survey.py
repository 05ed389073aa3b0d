"""What the plugin must know of a checkpoint before vLLM builds the model.

vLLM does not look for missing tensors in a quantized model, and would leave them random. So the checkpoint gets the
checks of `tailbite.load` here, from its headers alone.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from tailbite.checkpoint.configuration import WRAPPERS
from tailbite.checkpoint.experts import ExpertForm
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.matching import Matching
from tailbite.checkpoint.naming import stored_names
from tailbite.checkpoint.skeleton import empty_model
from tailbite.errors import InputError, UnsupportedError
from tailbite.rowwise.reference import Activation


@dataclass
class Survey:
    weights: list[str]  # the matrices that vLLM can load itself: neither packed nor padded
    plain: set[str]  # their layers, under the checkpoint's names and vLLM's
    fused: list[str]  # the names of projections that the model has whole and the checkpoint in parts
    own_head: bool  # the head is stored, and packed or padded
    digest: str  # of all names and shapes, and so of every rate and codebook


def _is_plain(form: ExpertForm) -> bool:
    return not form.has_bias and form.activation is not None and form.activation == Activation(form.activation.name)


def survey(model: str, revision: str | None = None) -> Survey:
    checkpoint = Checkpoint(f"{model}@{revision}" if revision and not Path(model).is_dir() else model)
    files = checkpoint.tensors
    if not any(name.endswith(".trellis") for name in files):
        raise InputError(f"{model} has no EXL3 tensors: convert it with `tailbite quantize`")
    skeleton = empty_model(checkpoint.config, torch.float16)
    layout, names = Matching(skeleton, files), stored_names(skeleton, files)
    if layout.expert_divisor != 1:
        raise UnsupportedError(
            f"the experts of {model} are stored scaled down, which only tailbite.load undoes, not vLLM"
        )
    if checkpoint.config.model_type in WRAPPERS:
        raise UnsupportedError(f"only tailbite.load reads the architecture {checkpoint.config.model_type!r}, not vLLM")
    if path := next((path for path, form in layout.forms.items() if not _is_plain(form)), None):
        raise UnsupportedError(f"{path} are not plain gated MLPs, so only tailbite.load runs them, not vLLM")
    if path := next(iter(layout.embeddings), None):
        raise UnsupportedError(f"{path} is a quantized embedding, which only tailbite.load reads, not vLLM")
    if layout.zeros:
        raise UnsupportedError(f"{layout.zeros[0]} is left out, which only tailbite.load makes up for, not vLLM")
    ours = set()  # of the checkpoint's keys
    for layer in (layer for layers in layout.linears.values() for layer in layers):
        if ".slice." in layer.key:
            raise UnsupportedError(f"{layer.key} is a slice of an MLP, which only tailbite.load reads, not vLLM")
        name = names.get(f"{layer.key}.trellis") or names[f"{layer.key}.weight"]
        if files.meta[name].shape != (layer.outputs, layer.inputs):
            ours.add(name.rpartition(".")[0])
    matrices = [name for name, tensor in files.meta.items() if name.endswith(".weight") and tensor.dim() == 2]
    weights = [name for name in matrices if name.removesuffix(".weight") not in ours]
    shapes = sorted((name, tuple(tensor.shape)) for name, tensor in files.meta.items())
    return Survey(
        weights,
        {name.removesuffix(".weight") for name in weights},
        sorted({path.rpartition(".")[2] for path, layers in layout.linears.items() if len(layers) > 1}),
        any(key.rpartition(".")[2] == "lm_head" for key in ours),
        hashlib.sha256(repr(shapes).encode()).hexdigest(),
    )
