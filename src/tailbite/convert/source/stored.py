"""Where each of a model's tensors lies in the source's files, and reading it, from FP8, MXFP4 or a stack if need be."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from tailbite.checkpoint.files import FLOATS, as_bytes
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.naming import stored_names
from tailbite.checkpoint.unused import ACTIVATION_SCALES
from tailbite.convert.source import narrow
from tailbite.errors import InputError, UnsupportedError

_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALES = ("_scale_inv", "_scale")  # after a weight's name. Despite the first, both are multiplied with it
_BLOCKS = "_blocks"  # after the name of a stack in MXFP4
_READ_AHEAD = 3
STACKS = ".experts.gate_up_proj", ".experts.down_proj"
# Of no use without the source's own kernels, or computed anew.
_SPARE = re.compile(rf"({ACTIVATION_SCALES}|\.rotary_emb\.inv_freq)$")
# The steps of transformers' loader that change no value's place in a layer.
_STACKING = "MergeModulelist", "Concatenate"


class Rows(NamedTuple):
    """Some outputs of a matrix, or of one expert in a stack."""

    start: int
    stop: int
    step: int = 1
    expert: int | None = None
    transposed: bool = False  # whether the inputs come first

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        matrix = tensor if self.expert is None else tensor[self.expert]
        return (matrix.T if self.transposed else matrix)[self.start : self.stop : self.step]


@dataclass(frozen=True)
class StoredAt:
    name: str  # in the checkpoint
    scale: str | None = None  # of a tensor in FP8 or MXFP4
    part: Rows | None = None


class Slice(NamedTuple):
    """A tensor of all experts or groups, and the part of it that is one layer's weight or bias."""

    name: str
    shape: torch.Size
    part: Rows


def is_narrow(checkpoint: Checkpoint) -> bool:
    """Whether it is in FP8 or MXFP4, which are converted but not run."""
    method = checkpoint.quantization.get("quant_method")
    is_fp8 = method in _FP8_METHODS and any(meta.dtype in narrow.FP8 for meta in checkpoint.tensors.meta.values())
    is_mxfp4 = method == "mxfp4" and any(name.endswith(_BLOCKS) for name in checkpoint.tensors)
    packed = any(name.endswith(("weight_packed", "weight_scale_2")) for name in checkpoint.tensors)
    return (is_fp8 or is_mxfp4) and not (packed or checkpoint.is_exl3)


def check_not_quantized(checkpoint: Checkpoint) -> None:
    if checkpoint.is_exl3 or (checkpoint.quantization and not is_narrow(checkpoint)):
        method = checkpoint.quantization.get("quant_method", "exl3" if checkpoint.is_exl3 else "unknown method")
        raise InputError(f"{checkpoint.folder} is already quantized ({method}); convert from the original model")


class StoredTensors:
    """A checkpoint's tensors under the model's names. Making one checks all names, shapes and types."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: PreTrainedModel,
        wanted: Mapping[str, torch.Tensor],
        stacks: Mapping[str, Slice],
    ) -> None:
        """wanted: the model's meta tensors. stacks: for a layer's tensor, the stack that may hold it instead."""
        self._files, self._folder = checkpoint.tensors, checkpoint.folder
        self._block = checkpoint.quantization.get("weight_block_size")
        self._read_stack = lru_cache(2)(self._files.__getitem__)  # gate with up, and down
        self._read_small = lru_cache(4)(self._files.__getitem__)  # their scales and biases
        self.names = stored_names(model, self._files)
        self._steps = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightConverter)]
        tied = {id(wanted[name]): found for name, found in self.names.items() if name in wanted}
        self.places: dict[str, StoredAt] = {}
        for name, meta in wanted.items():
            found, part, shape = self.names.get(name) or tied.get(id(meta)), None, meta.shape
            if found is None and name in stacks:
                stack, shape, part = stacks[name]
                found = self.names.get(stack)
                if found is None and (blocks := self.names.get(stack + _BLOCKS)):
                    self.places[name] = self._place_blocks(blocks, part, shape)
                    continue
            if found is None:
                if name not in stacks:
                    self._refuse_assembled(name, wanted)
                raise InputError(f"tensor {name} is missing from {self._folder}; restore the source model")
            self.places[name] = self._place(found, part, shape, meta.is_floating_point())

    def unused(self) -> dict[str, str]:
        """The checkpoint's other tensors, by the names that they would have in the model."""
        left = set(self.unplaced())
        return {own: name for own, name in self.names.items() if name in left}

    def unplaced(self) -> list[str]:
        """The same by their stored names, with any that lost its place to another of the same meaning."""
        used = {name for place in self.places.values() for name in (place.name, place.scale)}
        return sorted(name for name in self._files if name not in used and not _SPARE.search(name))

    def rearranged(self, names: Iterable[str]) -> str | None:
        """Any of these tensors that is read here as it lies, though transformers transposes or reorders it."""
        steps = [
            step
            for step in self._steps
            # One that checks the dimensions leaves a tensor of the right shape alone.
            if any(
                type(op).__name__ not in _STACKING and not getattr(op, "check_dims", False) for op in step.operations
            )
        ]
        read = {self.places[name].name for name in names} if steps else set()
        found = (name for own, name in self.names.items() if name in read and rename_source_key(own, [], steps)[1])
        return next(found, None)

    def adopt(self, own: str) -> None:
        """Make an unused tensor readable."""
        meta = self._files.meta[self.names[own]]
        self.places[own] = self._place(self.names[own], None, meta.shape, meta.is_floating_point())

    def adopt_part(self, own: str, stack: str, part: Rows) -> None:
        """Give a name to one expert's part of an adopted stack."""
        self.places[own] = replace(self.places[stack], part=part)

    def is_scale(self, name: str) -> bool:
        """Whether a stored tensor holds the scales of one in FP8, which is read with them applied."""
        scaled = (self._files.meta.get(name.removesuffix(suffix)) for suffix in _SCALES if name.endswith(suffix))
        return any(meta is not None and meta.dtype in narrow.FP8 for meta in scaled)

    def meta(self, name: str) -> torch.Tensor:
        place = self.places[name]
        meta = self._files.meta[place.name]
        meta = place.part.of(meta) if place.part else meta
        if place.scale and meta.dtype in narrow.FP4:
            meta = meta.new_empty(len(meta), 2 * meta[0].numel())
        return meta.bfloat16() if place.scale else meta

    def fetch(self, name: str) -> list[torch.Tensor]:
        """The stored bytes: the tensor, and its scales if it has any."""
        place = self.places[name]
        if not (part := place.part):
            return [self._files[each] for each in (place.name, place.scale) if each]
        whole = (self._read_small if name.endswith(".bias") else self._read_stack)(place.name)
        if not place.scale:
            return [part.of(whole).contiguous()]
        scale = self._read_small(place.scale)
        scale = scale[part.expert] if scale.dim() and part.expert is not None else scale
        scale = scale if whole.dtype in narrow.FP4 else narrow.spread(scale, whole.shape[-2:], self._block)
        return [part.of(whole).contiguous(), part._replace(expert=None).of(scale).contiguous()]

    def decode(self, fetched: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        """In the stored type, or from FP8 and FP4 in bf16."""
        tensor, *scales = (each.to(device, non_blocking=True) for each in fetched)
        if not scales:
            return tensor
        if tensor.dtype in narrow.FP4:
            return narrow.from_fp4(tensor, scales[0])
        return tensor.float().mul_(narrow.spread(scales[0], tensor.shape, self._block)).bfloat16()

    def read_in_turn(self, names: Iterable[str], device: torch.device) -> Iterator[tuple[str, torch.Tensor, int]]:
        """Each tensor with the checksum of its stored bytes. Threads read a few ahead."""

        def fetch(name: str) -> tuple[list[torch.Tensor], int]:
            fetched = self.fetch(name)
            return fetched, checksum(fetched)

        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            for name, (fetched, total) in ahead(pool, fetch, names, _READ_AHEAD):
                yield name, self.decode(fetched, device), total

    def _refuse_assembled(self, name: str, wanted: Mapping[str, torch.Tensor]) -> None:
        """A tensor is not missing if transformers cuts or joins it from others as it loads."""
        for own in self.names.keys() - wanted.keys():
            target, pattern = rename_source_key(own, [], self._steps)
            if pattern and target == name:
                raise UnsupportedError(
                    f"{self._folder} stores {name} fused with other tensors or in parts, which cannot be converted yet"
                )

    def _place_blocks(self, name: str, part: Rows, wanted: torch.Size) -> StoredAt:
        """A stack in MXFP4, in which the outputs come first, whichever way the model holds it."""
        *outer, inputs = (wanted[0], wanted[2], wanted[1]) if part.transposed else wanted
        scale, groups = f"{name.removesuffix(_BLOCKS)}_scales", [*outer, inputs / narrow.FP4_GROUP]
        self._check_fp4(name, [*groups, narrow.FP4_GROUP // 2], scale, groups)
        return StoredAt(name, scale, part._replace(transposed=False))

    def _check_fp4(self, name: str, shape: list[float], scale: str, groups: list[float]) -> None:
        if scale not in self._files:
            raise InputError(f"tensor {scale} is missing from {self._folder}; restore the source model")
        for each, sizes, types in (name, shape, narrow.FP4), (scale, groups, (torch.uint8, narrow.E8M0)):
            if (meta := self._files.meta[each]).dtype not in types or list(meta.shape) != sizes:
                raise InputError(
                    f"tensor {each} in {self._folder} is {meta.dtype} {list(meta.shape)}, but in FP4 config.json "
                    f"implies bytes [{', '.join(f'{size:g}' for size in sizes)}]"
                )

    def _place(self, name: str, part: Rows | None, wanted: torch.Size, is_float: bool) -> StoredAt:
        meta, where = self._files.meta[name], f"tensor {name} in {self._folder}"
        beside = f"{name.removesuffix('.weight')}.scale"  # DeepSeek's name
        if meta.dtype in narrow.FP4 and is_float and len(wanted) == 2 and beside in self._files:
            self._check_fp4(name, [wanted[0], wanted[1] / 2], beside, [wanted[0], wanted[1] / narrow.FP4_GROUP])
            return StoredAt(name, beside, part)
        if meta.shape != wanted:
            raise InputError(f"{where} has shape {list(meta.shape)}, but config.json implies {list(wanted)}")
        if meta.dtype not in narrow.FP8:
            if is_float and meta.dtype not in FLOATS:
                raise InputError(f"{where} has type {meta.dtype}; convert from FP8, fp16, bf16 or fp32")
            return StoredAt(name, None, part)
        scale = next((each for each in (*(name + suffix for suffix in _SCALES), beside) if each in self._files), None)
        if scale is None:
            raise InputError(f"{where} is in FP8, but {name}_scale_inv is missing; restore the source model")
        sizes, is_stack = self._files.meta[scale], part.expert is not None if part else name.endswith(STACKS)
        sizes = sizes[0] if is_stack and sizes.shape[:1] == wanted[:1] else sizes
        fits = len(wanted) == 2 + is_stack and narrow.repeats(sizes, wanted[-2:], self._block)
        if sizes.dtype not in (*FLOATS, narrow.E8M0) or not fits:
            raise UnsupportedError(f"{where} has scales of a shape or type that is not read; convert from the original")
        return StoredAt(name, scale, part)


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(as_bytes(tensor), total)
    return total


def ahead(pool: ThreadPoolExecutor, work: Callable[[Any], Any], items: Iterable[Any], count: int) -> Iterator[Any]:
    """(item, work(item)) in order, with `count` more under way."""
    pending: list[tuple[Any, Future[Any]]] = []
    for item in items:
        pending.append((item, pool.submit(work, item)))
        if len(pending) > count:
            yield pending[0][0], pending.pop(0)[1].result()
    while pending:
        yield pending[0][0], pending.pop(0)[1].result()
