"""An evaluation from checkpoints and a text file, with every check made before the models load."""

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tailbite.cache import Bits
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import check_format, load_checkpoint, weight_bytes
from tailbite.checkpoint.placement import check_fits
from tailbite.convert.divergence import Divergence
from tailbite.convert.source.stored import is_narrow
from tailbite.errors import CapacityError, InputError, TailbiteError
from tailbite.evaluate.divergence import compare
from tailbite.evaluate.reference import Recorded
from tailbite.evaluate.text import read_rows
from tailbite.families.lengths import context_length
from tailbite.hosted.kv_cache import KVCache
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear.module import TrellisLinear


class _DecodedLinear(nn.Module):
    """A packed layer in fp32 on a GPU, whose kernels take 16-bit inputs: their rounding would add to the KL."""

    def __init__(self, packed: TrellisLinear) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        packed = self.packed
        y = x @ packed.weight_matrix(torch.float32)[: packed.in_features, : packed.out_features]
        return y if packed.bias is None else y + packed.bias[: packed.out_features]


class _DecodedExperts(nn.Module):
    """The same for packed experts."""

    def __init__(self, packed: TrellisExperts) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        y = torch.zeros_like(x)
        for experts in self.packed.stacks():
            y = experts_plain.mix(
                lambda *a: linear_reference(*a).float(), x, top_k_index, top_k_weights, experts, None, y
            )
        return y


def _load_fp32(checkpoint: Checkpoint, device: torch.device) -> Any:
    model = load_checkpoint(checkpoint, device, torch.float32)
    if device.type == "cuda":
        for path, module in list(model.named_modules()):
            if isinstance(module, TrellisLinear):
                model.set_submodule(path, _DecodedLinear(module))
            elif isinstance(module, TrellisExperts):
                model.set_submodule(path, _DecodedExperts(module))
    return model


class Evaluation:
    """`models` against `reference`, all in fp32, on the first rows x length tokens of `text`.

    One model is in memory at a time. The reference is there whole only if it cannot be run block by block, or if it
    is itself the only model under test, when one copy serves as both.
    """

    def __init__(
        self, models: Sequence[str], reference: str, text: Path, *, rows: int, length: int, device: torch.device,
        last: int | None = None,
    ) -> None:  # fmt: skip
        if last is not None and not 2 <= last <= length:
            raise InputError(f"--last must be from 2 to the --length of {length}, not {last}")
        if not text.exists():
            raise InputError(f"the text {text} does not exist")
        self.last, self.device = last, device
        self.models, self.reference = [Checkpoint(model) for model in models], Checkpoint(reference)
        for model in self.models:
            check_format(model)
        if not is_narrow(self.reference):
            check_format(self.reference)
        vocabulary = self.reference.config.get_text_config().vocab_size
        for checkpoint in (*self.models, self.reference):
            if length > (context_length(checkpoint.config) or length):
                raise CapacityError(
                    f"rows of {length} tokens are past the context of {checkpoint.folder}, "
                    f"which is {context_length(checkpoint.config)}; lower --length"
                )
            if (own := checkpoint.config.get_text_config().vocab_size) != vocabulary:
                raise InputError(
                    f"the vocabularies differ ({own} in {checkpoint.folder}, and {vocabulary}); "
                    "the reference must be the original"
                )
        self.rows = read_rows(text, self.reference.tokenizer(), rows, length)
        if int(self.rows.max()) >= vocabulary:
            raise InputError(f"the tokenizer of {self.reference.folder} gives tokens that its model does not have")
        self._recorded = self._recorder(length)
        beside = self._recorded.nbytes if self._recorded else weight_bytes(self.reference, torch.float32)
        loaded = [weight_bytes(each, torch.float32) for each in self.models if self._is_loaded_apart(each)]
        check_fits("the models in fp32", beside + max(loaded, default=0), device)

    @property
    def tokens(self) -> int:
        """All that `run` tells of."""
        return self.rows.numel() * (len(self.models) + bool(self._recorded))

    def run(self, cache_bits: Bits | None, advance: Callable[[float], None] = lambda _: None) -> list[Divergence]:
        def measure(checkpoint: Checkpoint, reference: Any) -> Divergence:
            model = _load_fp32(checkpoint, self.device) if self._is_loaded_apart(checkpoint) else reference
            cache = None if cache_bits is None else KVCache(model, bits=cache_bits)
            return compare(model, reference, self.rows, cache=cache, last=self.last, advance=advance)

        if self._recorded:
            self._recorded.record(self.rows, advance)
        results = []
        with (
            self._recorded.at_hand() if self._recorded else nullcontext(_load_fp32(self.reference, self.device)) as held
        ):
            for checkpoint in self.models:
                results.append(measure(checkpoint, held))
                gc.collect()  # a model's modules refer to each other, so it would lie beside the next one
        return results

    def _is_reference(self, model: Checkpoint) -> bool:
        return model.folder.samefile(self.reference.folder)

    def _is_loaded_apart(self, model: Checkpoint) -> bool:
        return bool(self._recorded) or not self._is_reference(model)

    def _recorder(self, length: int) -> Recorded | None:
        if self.reference.is_exl3 or all(map(self._is_reference, self.models)):
            return None
        try:
            return Recorded(self.reference, self.device, length)
        except TailbiteError:  # a whole model takes more layouts and longer rows, and loading it names any real fault
            if is_narrow(self.reference):
                raise
            return None
