"""Launches of choice.cu."""

from functools import cache

import torch
from torch import Tensor

from tailbite.rowwise.choice.records import Packed
from tailbite.rowwise.choice.rules import LONGEST_MATCH, MOST_LOGPROBS, MULTIPLIERS
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program

PROGRAM = Program.of(
    "rowwise/choice/choice.cu",
    LONGEST_MATCH=LONGEST_MATCH,
    MOST_LOGPROBS=MOST_LOGPROBS,
    **{f"MULTIPLIER_{place}": multiplier for place, multiplier in enumerate(MULTIPLIERS)},
)
_GROUP, _SLICE, _NOTE_WORDS = 256, 2048, 10


@cache
def _kernels(overlap: bool) -> tuple[Kernel, Kernel]:
    return Kernel(PROGRAM, "summarize", 256, 12 * _SLICE, overlap), Kernel(PROGRAM, "decide", 1024, 9 << 10, overlap)


def kernels(device: torch.device) -> tuple[Kernel, Kernel]:
    return _kernels(card(device).overlaps)


def run(logits: Tensor, kind: int, rows: Tensor, count: int, packed: Packed, results: Tensor) -> Tensor:
    """`results` is pinned memory of the host. Gives the tokens and the faults on the device too."""
    device, vocabulary = logits.device, logits.shape[1]
    groups = -(-vocabulary // _GROUP)
    score_words = packed.cuts * groups * _GROUP
    scratch, kept = rows.new_empty(score_words + count * groups * _NOTE_WORDS), rows.new_empty(2 * count)
    scores = scratch.data_ptr()
    addresses = logits.data_ptr(), rows.data_ptr(), scores + 4 * score_words, scores, results.data_ptr()
    arguments = *addresses, kept, kind, logits.stride(0), vocabulary, groups, packed.report_words
    summarize, decide = kernels(device)
    summarize.launch(device, (count, -(-vocabulary // _SLICE)), *arguments)
    decide.launch(device, (count,), *arguments)
    return kept
