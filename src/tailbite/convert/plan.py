"""What a conversion will write, worked out from shapes alone: rates, tensors and configuration."""

import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from tailbite import __version__
from tailbite.checkpoint.quantizer import guarded
from tailbite.convert.effort import Effort
from tailbite.convert.output.conventions import Restatement, restate
from tailbite.convert.output.inherited import public
from tailbite.convert.rounding.allocation import UNQUANTIZED, allocate, allocate_by_cost
from tailbite.convert.rounding.embedding import empty_embedding
from tailbite.convert.source.layer import SourceLayer, stored_type
from tailbite.convert.source.model import Source
from tailbite.errors import InputError
from tailbite.trellis.format.codebooks import MULTIPLIER
from tailbite.trellis.format.packing import allowed_rates
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.linear.module import MARKED_CODEBOOKS, TrellisLinear
from tailbite.trellis.linear.tensors import layer_tensors

DRAFT_BITS = 4.0  # a draft's errors cost only speed
_MOST_GIVEN_UP = 0.5  # bits a weight, by the blocks that are left, for finished ones that took more than their share
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# Bounds on what headers, JSON files and reports take.
_TEXT_A_TENSOR, _TEXT_A_MODEL = 800, 16_000


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "12GB" or "7.5 GiB"."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*([kmgt]i?)?b?", str(size).strip().lower())
    if not found:
        raise InputError(f"{size!r} is not a size; write one like 12GB, 7.5GiB or 800MB")
    return int(float(found[1]) * _UNITS[found[2] or ""])


@dataclass(frozen=True)
class ConversionPlan:
    source: Source
    effort: Effort
    target_bits: float
    head_bits: float
    codebook: str
    seed: int
    costs: Mapping[str, float] | None = None  # of each layer's errors, once they are measured
    embed_bits: int = UNQUANTIZED
    settled: Mapping[str, float] = field(default_factory=dict)  # the rates of the blocks that are finished

    def __post_init__(self) -> None:
        if self.packed_embedding and self.source.token_input_width:
            raise InputError("this model's own code reads its embedding as a plain table; leave out --embed-bits")
        if self.packed_embedding and self.head_bits == UNQUANTIZED and self.source.head_is_tied:
            raise InputError("this model's head is its embedding; with --embed-bits, give --head-bits of 8 or fewer")

    def fitted(self, size: int) -> "ConversionPlan":
        """The plan with the highest rate whose folder takes at most `size` bytes."""
        rates = allowed_rates(self.codebook)
        smallest = replace(self, target_bits=rates[0])
        if size < smallest.folder_size:
            raise InputError(
                f"this model cannot be made as small as {size:,} bytes: at {rates[0]:g} bit a weight it takes "
                f"{smallest.folder_size:,}; allow more, with a unit such as GB, or lower --head-bits"
            )
        return replace(
            self, target_bits=min(rates[-1], rates[0] + (size - smallest.folder_size) * 8 / self.block_weights)
        )

    @property
    def heads(self) -> list[SourceLayer]:
        """The head, if it is to be quantized."""
        return [] if self.head_bits == UNQUANTIZED else [self.source.head]

    @cached_property
    def units(self) -> list[list[SourceLayer]]:
        """The layers to quantize, in the lots in which they are saved: each block's, then the head."""
        return self.source.blocks + [[head] for head in self.heads]

    @cached_property
    def layers(self) -> list[SourceLayer]:
        return self.source.layers + self.heads

    @property
    def packed_embedding(self) -> bool:
        return self.embed_bits != UNQUANTIZED

    @property
    def embedding_key(self) -> str:
        return self.source.output_name(self.source.embedding).removesuffix(".weight")

    @cached_property
    def rates(self) -> dict[str, float]:
        blocks = self.source.blocks
        rates = self._allocate(blocks, self.target_bits)
        if any(rates[key] != bits for key, bits in self.settled.items()):  # an earlier release chose them
            done = [layer for layer in self.source.layers if layer.key in self.settled]
            rates = dict(self.settled)
            if left := self.block_weights - sum(layer.padded_weights for layer in done):
                spare = self.target_bits * self.block_weights - sum(
                    rates[each.key] * each.padded_weights for each in done
                )
                lowest, *_, highest = allowed_rates(self.codebook)
                rest = [[layer for layer in layers if layer.key not in rates] for layers in blocks]
                rates |= self._allocate(
                    rest, min(max(spare / left, self.target_bits - _MOST_GIVEN_UP, lowest), highest)
                )
        rates |= {layer.key: DRAFT_BITS for layer in self.source.drafts.layers}
        return rates | {head.key: self.head_bits for head in self.heads}

    @property
    def block_weights(self) -> int:
        return sum(layer.padded_weights for layer in self.source.layers)

    @property
    def bits(self) -> float:
        return sum(self.rates[layer.key] * layer.padded_weights for layer in self.source.layers) / self.block_weights

    @cached_property
    def copied(self) -> dict[str, torch.Tensor]:
        """The tensors that are not quantized, as meta tensors in their stored form, by the model's names."""
        source, paths = self.source, {layer.path for layer in self._all_layers}
        names = [name for name in (*source.names(), *source.extras) if name.rpartition(".")[0] not in paths]
        tied = f"{source.head.path}.weight" if source.head_is_tied else None
        packed = source.embedding if self.packed_embedding else None
        return {name: self.as_stored(name, source.meta(name)) for name in names if name not in (tied, packed)}

    @cached_property
    def modules(self) -> dict[str, dict[str, torch.Tensor]]:
        """For each module of the output, in the model's order, its meta tensors by full name."""
        modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        parts = defaultdict(list)
        for layer in self._all_layers:
            parts[layer.path].append(layer)
        for name in (*self.source.names(), *self.source.extras):
            if name in self.copied:
                stored = self.source.output_name(name)
                modules[stored.rpartition(".")[0]][stored] = self.copied[name]
            elif name == self.source.embedding and self.packed_embedding:
                key = self.embedding_key
                modules[key] = empty_embedding(key, self.source.meta(name).shape, self.embed_bits)
            for layer in parts.get(name.rpartition(".")[0], ()):
                empty = _empty_layer(layer.inputs, layer.outputs, self.rates[layer.key], self.codebook, layer.has_bias)
                modules[layer.key] = layer_tensors(layer.key, empty)
        return modules

    @property
    def size(self) -> int:
        """Bytes of tensors."""
        return sum(tensor.nbytes for tensors in self.modules.values() for tensor in tensors.values())

    @property
    def folder_size(self) -> int:
        """Bytes of all files, at most."""
        text = _TEXT_A_MODEL + _TEXT_A_TENSOR * sum(map(len, self.modules.values()))
        checkpoint = self.source.checkpoint
        return (
            self.size
            + text
            + sum(f.stat().st_size for f in (*checkpoint.side_files(), checkpoint.folder / "config.json"))
        )

    @cached_property
    def restatement(self) -> Restatement:
        return restate(self.source.config, self.layers)

    def layer_seed(self, layer: SourceLayer) -> int:
        return zlib.crc32(layer.key.encode(), self.seed)  # by name, so that no layer depends on those before it

    def halved(self) -> set[str]:
        """The source's tensors whose values must fit fp16."""
        biases = {f"{layer.path}.bias" for layer in self._all_layers if layer.has_bias}
        return biases | {name for name, meta in self.copied.items() if meta.dtype == torch.float16}

    def as_stored(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that is not quantized, as the format keeps it: mostly in 16 bits, and padded if it is the head's."""
        in_block = name in self._block_names
        is_foreign = not in_block and name not in self._text_names  # a vision tower's, say
        if tensor.is_floating_point() and not (is_foreign and tensor.dtype == torch.float32):
            tensor = tensor.to(stored_type(name, tensor, in_block=in_block))
        if name.startswith(f"{self.source.head.path}."):
            wide = tensor.new_zeros([padded(size) for size in tensor.shape])
            wide[tuple(slice(size) for size in tensor.shape)] = tensor
            return wide
        return tensor

    def files(self, calibration: torch.Tensor) -> dict[str, dict[str, Any]]:
        """The contents of the JSON files, by name."""
        # If the version starts with our name, `load` assumes none of ExLlamaV3's habits, as older releases had none.
        habits = "ExLlamaV3's conventions, by " if self.restatement else ""
        settings = {
            "quant_method": "exl3",
            "version": f"{habits}tailbite {__version__}",
            "bits": round(self.bits, 2),
            "head_bits": _json_rate(self.head_bits),
            "calibration": {"rows": calibration.shape[0], "cols": calibration.shape[1]},
            "out_scales": "always",
            "codebook": self.codebook,
        }
        if self.source.drafts.layers:
            settings["mtp_bits"] = _json_rate(DRAFT_BITS)
        if original := self.source.checkpoint.quantization:
            settings["original_quantization_config"] = public(original)
        config = guarded(public(self.source.checkpoint.raw_config)) | {"quantization_config": settings}
        config |= self.restatement.settings
        # Always written: where the field is absent, some architectures take it to be true.
        config["tie_word_embeddings"] = self.head_bits == UNQUANTIZED and self.source.head_is_tied
        if isinstance(text := config.get("text_config"), dict):
            config["text_config"] = text | {"tie_word_embeddings": config["tie_word_embeddings"]}
        storage = {key: self._describe(key) for key in self.modules}
        return {"config.json": config, "quantization_config.json": settings | {"tensor_storage": storage}}

    @property
    def _all_layers(self) -> list[SourceLayer]:
        return self.layers + self.source.drafts.layers

    @cached_property
    def _block_names(self) -> set[str]:
        source = self.source
        return {name for path in source.block_paths for name in source.names(path)} | source.drafts.names.keys()

    @cached_property
    def _text_names(self) -> set[str]:
        return set(self.source.text_names())

    def _allocate(self, blocks: list[list[SourceLayer]], bits: float) -> dict[str, float]:
        task = blocks, bits, self.codebook
        return allocate(*task) if self.costs is None else allocate_by_cost(*task, self.costs)

    def _describe(self, key: str) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "stored_tensors": {
                name: {"shape": list(tensor.shape), "n_bytes": tensor.nbytes, "dtype": str(tensor.dtype)}
                for name, tensor in self.modules[key].items()
            }
        }
        if key in self.rates:
            entry |= {"quant_format": "exl3", "bits_per_weight": _json_rate(self.rates[key])}
            if self.codebook in MARKED_CODEBOOKS:
                entry[f"{self.codebook}_multiplier"] = MULTIPLIER[self.codebook]
        return entry


@lru_cache(64)
def _empty_layer(inputs: int, outputs: int, bits: float, codebook: str, has_bias: bool) -> TrellisLinear:
    inputs, outputs = padded(inputs), padded(outputs)
    with torch.device("meta"):
        trellis = torch.empty(inputs // 16, outputs // 16, int(16 * bits), dtype=torch.int16)
        suh, svh, bias = (torch.empty(size, dtype=torch.float16) for size in (inputs, outputs, outputs))
    return TrellisLinear(trellis, suh, svh, codebook=codebook, bias=bias if has_bias else None)


def _json_rate(rate: float) -> float:
    """Whole rates are written as integers."""
    return int(rate) if rate == int(rate) else rate
