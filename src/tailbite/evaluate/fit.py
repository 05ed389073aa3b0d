"""Whether a model is fused, and which rates, cache widths and contexts fit a memory. No weight is read.

The answers come from the code that runs models, given one whose tensors take no memory.
"""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from tailbite.attention.checks import MAX_LENGTH
from tailbite.cache import Bits
from tailbite.checkpoint.draft_layer import draft_layer_names, empty_draft_layer
from tailbite.checkpoint.experts import form_of
from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import weight_bytes
from tailbite.checkpoint.offloading import WORK_BYTES, usually_kept
from tailbite.checkpoint.placement import module_bytes
from tailbite.checkpoint.summary import hollow_model, with_ones
from tailbite.convert.effort import EFFORTS
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.source.model import Source
from tailbite.engine.drafts.choice import drafts_for
from tailbite.errors import TailbiteError
from tailbite.families.choice import fused
from tailbite.families.draft_layer import draft_layers
from tailbite.families.lengths import context_length
from tailbite.families.needs import needs_of, replaced_in
from tailbite.families.parts import NotFused
from tailbite.layers.decoder import Decoder
from tailbite.memory.page_table import PAGE_SIZE, pages_for
from tailbite.memory.shared import SharedMemory
from tailbite.memory.step import CHUNK_ROWS
from tailbite.trellis.experts.module import Bank, TrellisExperts
from tailbite.trellis.experts.offload.plan import plan_pools
from tailbite.trellis.format.rotation import padded

RATES = 2, 2.5, 3, 3.5, 4, 5, 6, 8
CACHE_BITS = 16, 8, 6, 4
_LIBRARY_BYTES = 500_000_000
SPARE_BYTES = _LIBRARY_BYTES + WORK_BYTES
_DTYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}
_HEAD_BITS = 6.0


@dataclass(frozen=True)
class Fit:
    weights: str
    cache_bits: int
    context: int  # the longest that fits, up to the model's own; 0 if none does
    cache_bytes: int


@dataclass(frozen=True)
class HostFit:
    """An edition of a mixture that is too large for a GPU, with its experts on the host as the commands put them."""

    weights: str
    host_bytes: int
    slot_bytes: int
    contexts: dict[int, int]  # as in `Fit`, by the bits of the cache


class Hollow:
    """A checkpoint as it would run on a device of this `kind`, "cuda" or "cpu", with the drafts of the commands."""

    def __init__(self, checkpoint: Checkpoint, kind: str) -> None:
        self.dtype, self._chunk = _DTYPES[kind], CHUNK_ROWS[kind]
        self.context = min(context_length(checkpoint.config) or MAX_LENGTH, MAX_LENGTH)
        self._model = hollow_model(checkpoint, self.dtype)
        self._memories: dict[Bits, SharedMemory] = {}
        self._decoder: Decoder | None = None
        self.not_fused: str | None = None
        try:
            self._decoder = fused(self._model)
        except NotFused as reason:
            self.not_fused = str(reason)
        drafts = drafts_for(self._model, self._decoder, "auto")
        if drafts and kind == "cuda":
            with suppress(TailbiteError):
                draft_layer_names(checkpoint)
                draft_layers[self._model] = with_ones(empty_draft_layer(checkpoint.config, self.dtype))
                drafts = drafts_for(self._model, self._decoder, "mtp")
        self._decoder, self._undo = (drafts.decoder, drafts.most) if drafts else (None, 0)

    @torch.no_grad()
    def cache_bytes(self, bits: Bits, tokens: int) -> int:
        """Of an engine with so many `cache_tokens`, for one request at a time.

        Which layers get more bits for their offsets or sharpness only the weights can tell, so none is counted.
        """
        if bits not in self._memories:
            model, decoder = self._model, self._decoder
            needs = decoder.needs(trials=0) if decoder else needs_of(model, replaced_in(model), trials=0)
            needs = [replace(each, device=torch.device("meta")) for each in needs]
            self._memories[bits] = SharedMemory(
                needs, bits=bits, tokens=None, batch=1, chunk=self._chunk, undo=self._undo
            )
        return self._memories[bits].bytes_if_fixed(tokens, 1, self._chunk)

    def fits(self, weights: Mapping[str, int], memory: int, bits: int) -> list[Fit]:
        """weights: the bytes of each edition, by its name. Raises UnsupportedError if it cannot take this cache."""
        contexts = {name: self._longest(bits, memory - SPARE_BYTES - size) for name, size in weights.items()}
        return [
            Fit(name, bits, context, context and self.cache_bytes(bits, context)) for name, context in contexts.items()
        ]

    def expert_bytes(self, rate: float | None = None) -> list[int]:
        """Of each block's routed experts: as they are packed, or as they would be at a `rate`."""
        if rate is None:
            return [module_bytes(each) for each in self._model.modules() if isinstance(each, TrellisExperts)]
        forms = filter(None, map(form_of, self._model.modules()))
        return [int(rate * f.members * (2 + f.has_gate) * padded(f.hidden) * padded(f.inner) / 8) for f in forms]

    def host_fit(self, name: str, size: int, experts: list[int], memory: int, widths: Iterable[int]) -> HostFit | None:
        """None for an edition that fits without the host, or not even with it."""
        free = memory - _LIBRARY_BYTES
        kept = usually_kept(free)
        room = free - kept - (size - sum(experts))
        if size + WORK_BYTES <= free or not experts or room >= sum(experts):
            return None
        if (slots := self._slot_bytes(experts, room)) > room:
            return None
        return HostFit(name, sum(experts), slots, {bits: self._longest(bits, kept - WORK_BYTES) for bits in widths})

    def _slot_bytes(self, experts: list[int], room: int) -> int:
        """As loading plans them. Another edition is taken to mix its rates as this one does, if this one is packed."""
        banks = [each for each in self._model.modules() if isinstance(each, Bank)]
        if not banks:
            return max(room, *experts)
        scale = sum(experts) / sum(self.expert_bytes())
        return int(scale * sum(pool.nbytes for pool in plan_pools(banks, int(room / scale))))

    def _longest(self, bits: int, room: int) -> int:
        lengths = range(PAGE_SIZE, pages_for(self.context) * PAGE_SIZE + 1, PAGE_SIZE)
        return min(PAGE_SIZE * bisect_right(lengths, room, key=lambda n: self.cache_bytes(bits, n)), self.context)


def converted_bytes(source: Source, dtype: torch.dtype) -> dict[float, int]:
    """By rate, the memory that the weights would take after `quantize` with no other option."""
    plan = ConversionPlan(source, EFFORTS["fast"], float(RATES[0]), _HEAD_BITS, "mul1", 0)
    output = copy.copy(source.checkpoint)
    output.tensors = TensorFiles([])
    output.tensors.meta = {name: meta for tensors in plan.modules.values() for name, meta in tensors.items()}
    least = weight_bytes(output, dtype)
    return {rate: least + int((rate - RATES[0]) * plan.block_weights) // 8 for rate in RATES}
