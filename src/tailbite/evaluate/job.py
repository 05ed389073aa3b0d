"""An evaluation from checkpoints and a text file, with every check made before the models load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tailbite.cache import Bits
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import check_format, load_checkpoint, weight_bytes
from tailbite.checkpoint.placement import check_fits
from tailbite.errors import CapacityError, InputError
from tailbite.evaluate.divergence import Divergence, compare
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
    """`model` against `reference`, both in fp32, on the first rows x length tokens of `text`."""

    def __init__(
        self, model: str, reference: str, text: Path, *, rows: int, length: int, device: torch.device,
        last: int | None = None,
    ) -> None:  # fmt: skip
        if last is not None and not 2 <= last <= length:
            raise InputError(f"--last must be from 2 to the --length of {length}, not {last}")
        self.last = last
        if not text.exists():
            raise InputError(f"the text {text} does not exist")
        self.model, self.reference, self.device = Checkpoint(model), Checkpoint(reference), device
        # One copy serves as both when only the cache is under test.
        self._same = self.model.folder.samefile(self.reference.folder)
        checkpoints = [self.model] if self._same else [self.model, self.reference]
        for checkpoint in checkpoints:
            check_format(checkpoint)
            if length > (context_length(checkpoint.config) or length):
                raise CapacityError(
                    f"rows of {length} tokens are past the context of {checkpoint.folder}, "
                    f"which is {context_length(checkpoint.config)}; lower --length"
                )
        sizes = [checkpoint.config.get_text_config().vocab_size for checkpoint in checkpoints]
        if len(set(sizes)) > 1:
            raise InputError(f"the vocabularies differ ({sizes[0]} and {sizes[1]}); the reference must be the original")
        self.rows = read_rows(text, self.reference.tokenizer(), rows, length)
        if int(self.rows.max()) >= sizes[0]:
            raise InputError(f"the tokenizer of {self.reference.folder} gives tokens that its model does not have")
        check_fits("the models in fp32", sum(weight_bytes(each, torch.float32) for each in checkpoints), device)

    def run(self, cache_bits: Bits | None, advance: Callable[[int], None] | None = None) -> Divergence:
        model = _load_fp32(self.model, self.device)
        cache = None if cache_bits is None else KVCache(model, bits=cache_bits)
        reference = model if self._same else _load_fp32(self.reference, self.device)
        return compare(model, reference, self.rows, cache=cache, last=self.last, advance=advance)
