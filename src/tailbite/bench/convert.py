"""The suite `convert`: a whole conversion of a random model that has one block, or a few."""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from tailbite.bench.results import Result, checked, peer
from tailbite.errors import CapacityError
from tailbite.runtime.device import free_bytes

_WORDS = 4096


class Shape(NamedTuple):
    name: str
    hidden: int
    inner: int
    heads: int
    key_heads: int
    room: float = 0  # bytes of free GPU memory without which it is not tried
    recorded: float | None = None  # ExLlamaV3 1.6.5 on an H100, in microseconds
    blocks: int = 1
    effort: str | None = None
    head: int = 0  # tokens of a head that is quantized too
    tokens: int = 2**19  # of text, which is more than any effort takes


LLAMA_8B = Shape("Llama-3.1-8B", 4096, 14336, 32, 8, room=12e9, recorded=26e6)
LLAMA_70B = Shape("Llama-3.1-70B", 8192, 28672, 64, 8, room=14e9)
# For their memory. 80 rows are enough to fill every batch, and to send the hidden states to the host as 250 do.
BEST_70B = [LLAMA_70B._replace(room=20e9, blocks=n, effort="best", head=128256, tokens=80 * 2048) for n in (2, 3)]
SMALL = Shape("A small model", 512, 1024, 4, 2)


def write_source(folder: Path, shape: Shape, device: torch.device) -> None:
    """A model, and `text.txt` to calibrate it on."""
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    from tailbite.checkpoint.skeleton import empty_model

    widths = {"hidden_size": shape.hidden, "intermediate_size": shape.inner, "vocab_size": shape.head or _WORDS}
    heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.key_heads}
    config = LlamaConfig(**widths, **heads, num_hidden_layers=shape.blocks, max_position_embeddings=2048)
    config.save_pretrained(folder)
    tensors = {
        name: torch.empty_like(meta, device=device).normal_(*((0, 0.02) if meta.dim() > 1 else (1, 0.1))).cpu()
        for name, meta in empty_model(config, torch.bfloat16).state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors")
    words = [f"{number:x}" for number in range(_WORDS)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=shape.tokens)), encoding="utf-8")


def convert_source(folder: Path, shape: Shape, device: torch.device) -> Result:
    """Timed from the first weight that is read to the last file in place."""
    from tailbite.checkpoint.folder import Checkpoint
    from tailbite.convert import quantize
    from tailbite.trellis.linear.tensors import read_layer

    starts: dict[str, float] = {}
    process, held = psutil.Process(), []

    def note(stage: str, *_: int) -> None:
        starts.setdefault(stage, time.perf_counter())
        memory = process.memory_info()
        held.append(memory.rss - getattr(memory, "shared", 0))  # without the files that are mapped

    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    options: dict[str, Any] = {"head_bits": 6 if shape.head else 16, "effort": shape.effort, "device": device}
    report = quantize(folder, folder / "out", calibration=folder / "text.txt", progress=note, **options)
    seconds = time.perf_counter() - min(starts.values())
    memory = f", {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB of GPU memory" if on_gpu else ""
    memory += f", {max(held) / 1e9:.1f} GB on the host" if shape.blocks > 1 else ""

    blocks = f"{shape.blocks} blocks and the head" if shape.head else "a block"
    case, key = f"{shape.name}, {blocks}, 4 bits, {report.effort}", report.layers[0].key
    decoded = read_layer(key, Checkpoint(report.folder).tensors).to(device).weight_matrix()
    limit = 0.15 * 2 ** (4 - report.layers[0].bits)
    checked(case, decoded.T, Checkpoint(folder).tensors[f"{key}.weight"].to(device), limit)
    error = max(layer.error for layer in report.layers)
    rivals = peer("ExLlamaV3", "exllamav3", device, None, shape.recorded)
    remark = f"{seconds:.1f} s with {report.calibration_tokens} tokens{memory}"
    return Result(case, seconds * 1e6, error, rivals=rivals, note=remark)


def convert(device: torch.device) -> Iterator[Result]:
    """The small model goes first, and on a GPU its time includes compiling the kernels."""
    for shape in (SMALL, LLAMA_8B, LLAMA_70B, *BEST_70B):
        try:
            _check_room(shape, device)
            with tempfile.TemporaryDirectory() as folder:
                write_source(Path(folder), shape, device)
                yield convert_source(Path(folder), shape, device)
        except CapacityError as error:
            print(f"{shape.name} is skipped: {error}", file=sys.stderr, flush=True)


def _check_room(shape: Shape, device: torch.device) -> None:
    if shape.room and device.type != "cuda":
        raise CapacityError("it needs a GPU")
    if (free := free_bytes(device)) < shape.room:
        raise CapacityError(f"it needs {shape.room / 1e9:.0f} GB, and {device} has {free / 1e9:.1f} GB free")
