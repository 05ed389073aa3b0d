"""The suite `loading`: `tailbite.load` on a random EXL3 checkpoint that has just been written, and so is in memory."""

import functools
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig

from tailbite.bench.results import Result
from tailbite.bench.shapes import BITS, CODEBOOK, HEAD_BITS, shape_config
from tailbite.checkpoint.experts import form_of
from tailbite.checkpoint.files import as_bytes
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import load
from tailbite.checkpoint.naming import EXPERT_PROJECTIONS
from tailbite.checkpoint.skeleton import empty_model
from tailbite.convert.output.shards import header_of
from tailbite.errors import CapacityError, InputError, TailbiteError
from tailbite.runtime.device import free_bytes
from tailbite.trellis.format.packing import TILE
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.linear.module import marker_value

_SHAPES = {"cuda": ("smollm2-135m", "llama-3.1-8b", "qwen3-30b-a3b"), "cpu": ("smollm2-135m",)}
_SHARDS = 8  # written side by side, since the writers of one file take turns
_NOISE = 2**22 - 3  # values that the files repeat. A prime, so that a tensor from the wrong place differs
_SAMPLE = 200


@functools.cache
def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def stored_tensors(config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """The meta tensors of a model's EXL3 checkpoint."""
    model = empty_model(config, torch.float16)
    if tables := [name for name, meta in model.state_dict().items() if not meta.is_floating_point()]:
        raise InputError(f"noise cannot stand for {tables[0]}, so this shape serves only the suite generate")
    tensors = {name: meta.half() for name, meta in model.state_dict().items()}

    def pack(key: str, inputs: int, outputs: int, bits: int, biased: bool) -> None:
        k, n = padded(inputs), padded(outputs)
        tensors[f"{key}.trellis"] = _meta(torch.int16, k // TILE, n // TILE, bits * TILE)
        tensors[f"{key}.suh"], tensors[f"{key}.svh"] = _meta(torch.float16, k), _meta(torch.float16, n)
        tensors[f"{key}.{CODEBOOK}"] = _meta(torch.int32)
        if biased:
            tensors[f"{key}.bias"] = _meta(torch.float16, n)

    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            outputs, inputs = tensors.pop(f"{path}.weight").shape
            bits = HEAD_BITS if module is model.get_output_embeddings() else BITS
            pack(path, inputs, outputs, bits, module.bias is not None)
        elif form := form_of(module):
            for name, _ in module.named_parameters():
                del tensors[f"{path}.{name}"]
            all_sizes = [(form.hidden, form.inner)] * 2 + [(form.inner, form.hidden)]
            for number in range(form.members):
                for name, sizes in zip(EXPERT_PROJECTIONS[0], all_sizes, strict=True):
                    pack(f"{path}.{number}.{name}", *sizes, BITS, form.has_bias)
    return tensors


def write_checkpoint(folder: Path, config: PreTrainedConfig, tensors: Mapping[str, torch.Tensor]) -> None:
    """Any bits are a valid trellis, so one block of fp16 noise fills all but the markers."""
    settings = config.to_dict() | {"quantization_config": {"quant_method": "exl3", "bits": BITS}}
    (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
    noise, marker = as_bytes(torch.randn(_NOISE).half()), marker_value(CODEBOOK).to_bytes(4, "little", signed=True)
    names = sorted(tensors)

    def write(number: int) -> None:
        shard = {n: tensors[n] for n in names[len(names) * number // _SHARDS : len(names) * (number + 1) // _SHARDS]}
        markers = marker * sum(name.endswith(CODEBOOK) for name in shard)  # the widest type comes first
        rest = sum(meta.nbytes for meta in shard.values()) - len(markers)
        with (folder / f"model-{number + 1:05d}-of-{_SHARDS:05d}.safetensors").open("wb") as stream:
            stream.write(header_of(shard)[0] + markers)
            for done in range(0, rest, len(noise)):
                stream.write(noise[: rest - done])

    with ThreadPoolExecutor(_SHARDS) as threads:
        list(threads.map(write, range(_SHARDS)))


def _loaded(state: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    if name in state:
        return state[name]
    experts, number, projection, suffix = name.rsplit(".", 3)
    return state[f"{experts}.banks.0.{projection.removesuffix('_proj')}_{suffix}"][int(number)]


def _check_sample(case: str, model: nn.Module, folder: Path) -> None:
    """Against the safetensors library's own reading."""
    stored, state = Checkpoint(folder).tensors, model.state_dict()
    names = [name for name in stored if not name.endswith(CODEBOOK)]
    for name in ["lm_head.trellis", *random.Random(0).sample(names, min(_SAMPLE, len(names)))]:
        if not torch.equal(loaded := _loaded(state, name).cpu(), stored[name].to(loaded.dtype)):
            raise TailbiteError(f"{case} is wrong on this device ({name} differs from its file): please report it")


def load_case(shape: str, config: PreTrainedConfig, device: torch.device) -> Result:
    tensors = stored_tensors(config)
    size = sum(meta.nbytes for meta in tensors.values())
    _check_room(size, device)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, tensors)
        start = time.perf_counter()
        model = load(Path(folder), device=device)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds = time.perf_counter() - start
        _check_sample(case := f"{shape}, {len(tensors)} tensors", model, Path(folder))
    return Result(case, seconds * 1e6, 0.0, note=f"{seconds:.2f} s for {size / 1e9:.2f} GB")


def loading(device: torch.device, shapes: Sequence[str] = ()) -> Iterator[Result]:
    """By default a small model goes first, and its time includes whatever transformers imports late."""
    for shape in shapes or _SHAPES[device.type]:
        try:
            yield load_case(shape, shape_config(shape), device)
        except CapacityError as error:
            print(f"{shape} is skipped: {error}", file=sys.stderr, flush=True)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # so that the next one pays for its memory too


def _check_room(size: int, device: torch.device) -> None:
    folder = tempfile.gettempdir()
    rooms = {
        f"in {folder}": (size, shutil.disk_usage(folder).free),
        "of memory": (size * (2 if device.type == "cpu" else 1), free_bytes(torch.device("cpu"))),
        f"on {device}": (size, free_bytes(device)),
    }
    for where, (needed, free) in rooms.items():
        if free < 1.1 * needed:
            raise CapacityError(f"it needs {1.1 * needed / 1e9:.1f} GB {where}, and {free / 1e9:.1f} GB are free")
