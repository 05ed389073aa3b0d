"""Loading a transformers model, EXL3 or not, with no weight left to chance."""

import copy
import gc
import logging
import os
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from tailbite.checkpoint import foreign
from tailbite.checkpoint.adapting import apply_adapter
from tailbite.checkpoint.assembly import empty_module, read_weights
from tailbite.checkpoint.files import INDEX, WEIGHTS, first_line
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.lora import Adapter
from tailbite.checkpoint.matching import Matching
from tailbite.checkpoint.naming import block_paths, stored_names
from tailbite.checkpoint.narrow_embedding import NarrowEmbedding, narrow_tables
from tailbite.checkpoint.offloading import Offload, plan_offload, spills
from tailbite.checkpoint.placement import Device, DeviceMap, Placement, Request, enclosing, place, requested
from tailbite.checkpoint.quantizer import mark_quantized
from tailbite.checkpoint.skeleton import DELICATE, auto_class, empty_model
from tailbite.checkpoint.unpacked_matching import check_unpacked
from tailbite.checkpoint.unused import MEND, log_unread
from tailbite.errors import CapacityError, InputError, UnsupportedError
from tailbite.runtime.device import free_bytes, shares_host_memory
from tailbite.runtime.pinned import NotPinned

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def load(
    model: str | os.PathLike[str] | Checkpoint,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    lora: str | os.PathLike[str] | Adapter | None = None,
    keep_free: int | None = None,
) -> PreTrainedModel:
    """A transformers model for inference, from a folder or a hub id (`owner/name` or `owner/name@revision`).

    `device` defaults to a GPU if there is one. `dtype` is that of activations and of weights that are not packed: by
    default fp32 on a CPU; on a GPU fp16 for a model published in fp16, and bf16 for any other.

    `device_map` spreads the blocks, and so their cache: over all GPUs ("auto"), over a list of devices by their free
    memory, or as a dictionary from blocks' names to devices says, with "" for all the rest. If a list has
    GPUs and then "cpu", the host takes what does not fit them: a packed mixture's experts, or else whole blocks.
    `keep_free` is then the bytes that each GPU keeps for the cache and the work, by default 15% or somewhat more.

    `lora` is the folder or hub id of a LoRA adapter, as peft saves it.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    request = requested(device, device_map)
    if keep_free is not None and (type(keep_free) is not int or keep_free < 0):
        raise InputError(f"keep_free must be a whole number of bytes, not {keep_free!r:.80}")
    if keep_free is not None and not spills(request):
        raise InputError('keep_free needs a device_map that lists GPUs and then the host, such as [0, "cpu"]')
    on_gpu = any(each.type == "cuda" for each in (request.values() if isinstance(request, dict) else request))
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    check_format(checkpoint)
    if dtype == torch.float32 and on_gpu and checkpoint.is_exl3:
        raise UnsupportedError("EXL3 weights run in fp16 or bf16 on a GPU; choose one of them as dtype")
    adapter = lora if lora is None or isinstance(lora, Adapter) else Adapter(lora, checkpoint.config)
    return load_checkpoint(checkpoint, request, dtype or _default_dtype(checkpoint.config, on_gpu), adapter, keep_free)


def check_format(checkpoint: Checkpoint) -> None:
    if not checkpoint.is_exl3:
        foreign.refuse_quantized(checkpoint.folder, checkpoint.raw_config, checkpoint.tensors)


def _default_dtype(config: PreTrainedConfig, on_gpu: bool) -> torch.dtype:
    if not on_gpu:
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def _loaded_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, int]:
    """By stored name."""
    files, narrow = checkpoint.tensors, set[str]()
    if dtype == torch.float32 and any(name.endswith(".trellis") for name in files.meta):
        narrow.update(narrow_tables(empty_model(checkpoint.config, dtype), files).values())

    def size(name: str, stored: torch.Tensor) -> int:
        keeps_type = not stored.is_floating_point() or name.endswith((".suh", ".svh")) or name in narrow
        return stored.nbytes if keeps_type else stored.numel() * dtype.itemsize

    return {name: size(name, stored) for name, stored in files.meta.items()}


def weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype, prefix: str = "") -> int:
    """The memory that the weights take once loaded, or those whose names start with `prefix`."""
    return sum(size for name, size in _loaded_bytes(checkpoint, dtype).items() if name.startswith(prefix))


def _block_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, int]:
    """`weight_bytes` by block, with the rest under ''."""
    model = empty_model(checkpoint.config, dtype)
    if not (blocks := block_paths(model)):
        count = model.config.get_text_config().num_hidden_layers
        raise UnsupportedError(f"{type(model).__name__} has no list of {count} blocks to spread; give one device")
    sizes, loaded = dict.fromkeys(["", *blocks], 0), _loaded_bytes(checkpoint, dtype)
    for name, stored in stored_names(model, checkpoint.tensors).items():
        sizes[enclosing(name, sizes)] += loaded[stored]
    return sizes


def has_packed_experts(checkpoint: Checkpoint) -> bool:
    return any(".experts." in name and name.endswith(".trellis") for name in checkpoint.tensors)


def _offload_for(
    checkpoint: Checkpoint, dtype: torch.dtype, sizes: dict[str, int], request: Request, keep_free: int | None
) -> Offload | None:
    if not spills(request) or not has_packed_experts(checkpoint) or any(map(shares_host_memory, request)):
        return None
    matching = Matching(empty_model(checkpoint.config, dtype), checkpoint.tensors)
    experts: dict[str, Any] = {path: empty_module(matching, path, dtype) for path in matching.banks}
    return plan_offload(sizes, experts, {device: free_bytes(device) for device in request}, keep_free)


def load_checkpoint(
    checkpoint: Checkpoint,
    where: torch.device | Request,
    dtype: torch.dtype,
    adapter: Adapter | None = None,
    keep_free: int | None = None,
) -> PreTrainedModel:
    request, what = [where] if isinstance(where, torch.device) else where, f"the weights of {checkpoint.folder}"
    undivided = isinstance(request, list) and len(request) == 1
    sizes = {"": weight_bytes(checkpoint, dtype)} if undivided else _block_bytes(checkpoint, dtype)
    offload = _offload_for(checkpoint, dtype, sizes, request, keep_free)
    placement = offload or place(what, sizes, request, keep_free)
    generation, stop = checkpoint.generation_config(), checkpoint.end_tokens()
    try:
        try:
            model = _load_placed(checkpoint, placement, dtype)
        except NotPinned as error:
            logging.getLogger(__name__).warning("the CPU runs whole blocks, which is slow, since %s", str(error))
            model = None  # what was loaded is freed with the error
        if model is None:
            gc.collect()
            model = _load_placed(checkpoint, place(what, sizes, request, keep_free), dtype)
        if adapter:
            apply_adapter(model, adapter, dtype)
    except torch.OutOfMemoryError as error:  # the allocator rounds sizes up, and other programs take memory too
        raise CapacityError(
            f"{what} need {sum(sizes.values()) / 1e9:,.2f} GB, and a GPU filled up while they were loaded; "
            "free its memory, or use a smaller model or fewer bits"
        ) from error
    if not adapter and (unread := foreign.unread_adapter(checkpoint.folder)):
        logging.getLogger(__name__).warning(unread)
    model.name_or_path = str(checkpoint.folder.absolute())
    model.generation_config = generation or model.generation_config
    if stop:
        model.generation_config.eos_token_id = stop if len(stop) > 1 else stop[0]
    return model.eval().requires_grad_(False)


def _load_placed(checkpoint: Checkpoint, placement: Placement, dtype: torch.dtype) -> PreTrainedModel:
    model = _load_exl3(checkpoint, placement, dtype) if checkpoint.is_exl3 else _load_unpacked(checkpoint, dtype)
    placement.apply(model)
    return model


def _load_exl3(checkpoint: Checkpoint, placement: Placement, dtype: torch.dtype) -> PreTrainedModel:
    model = empty_model(checkpoint.config, dtype)
    narrow = narrow_tables(model, checkpoint.tensors) if dtype == torch.float32 else {}
    matching = Matching(model, checkpoint.tensors)
    matching.others |= {name: matching.meta[name] for name in narrow}  # so that they are read in their stored type
    fill(model, matching, placement, dtype)
    for path in (name.removesuffix(".weight") for name in narrow):
        NarrowEmbedding.take_over(model.get_submodule(path))
    mark_quantized(model, checkpoint.quantization, keeps_names=matching.keeps_names)
    return model


def fill(model: nn.Module, matching: Matching, placement: Placement, dtype: torch.dtype) -> None:
    """Gives an empty model its weights."""
    modules, others = read_weights(matching, dtype, placement.read_to)
    for path, module in modules.items():
        model.set_submodule(path, module)
    for name, tensor in others.items():
        _assign(model, name, tensor)
    for name, source in matching.tied.items():
        _assign(model, name, model.get_parameter(source))


def _assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if leaf in module._parameters and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(module, leaf, tensor)


def _load_unpacked(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """Through transformers' loader, which knows each architecture's older layouts but fills gaps with noise."""
    log_unread(check_unpacked(empty_model(checkpoint.config, dtype), checkpoint.tensors))
    if checkpoint.tensors.files != [checkpoint.folder / WEIGHTS]:
        if not (index := checkpoint.folder / INDEX).is_file():
            raise InputError(f"{index} is missing, and a plain model's shards are not loaded without it; restore it")
        foreign.refuse_stand_in(index)
    generation = checkpoint.generation_config()
    try:
        model, report = auto_class(checkpoint.config).from_pretrained(
            checkpoint.folder,
            config=checkpoint.config,
            # Or it would read the files again, and less leniently.
            generation_config=generation or GenerationConfig.from_model_config(copy.deepcopy(checkpoint.raw_config)),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # newer releases would download kernels from the hub, and run them
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # a model's constructor trips over a bad field with errors of many kinds
        raise InputError(
            f"{checkpoint.folder} cannot be loaded ({first_line(error)}); check its config.json"
        ) from error
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise InputError(f"tensor {name} has shape {tuple(stored)}, not {tuple(wanted)}; {MEND}")
    if report["missing_keys"]:
        raise InputError(f"tensor {min(report['missing_keys'])} is missing; {MEND}")
    own = model.state_dict()
    for name, stored in stored_names(model, checkpoint.tensors).items():
        if name in own and own[name].dtype != torch.float32 and DELICATE.search(name):
            _assign(model, name, checkpoint.tensors[stored].float())
    return model
