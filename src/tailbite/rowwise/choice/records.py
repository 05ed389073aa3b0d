"""Draws as the kernels read them, and the kernels' results as Python's."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailbite.rowwise.choice.rules import COLDEST, NO_TOKEN, NOT_FINITE, Chosen, Draw, Logprobs, Text

# A row, in words of 4 bytes. First what may change at each step:
#   text (2 words)  the address of the text's tokens, all but the last, with BREAKER set in DRY's breakers
#   key (2)         of the noise
#   source, forced  the row of the logits; the token to give, or -1
#   length, last    of the text, 0 if no option reads it; its last token, which the kernel adds to `text`
#   bans_at, bans, mask_at, mask_words  in words from the first row; mask_words is -1 without a mask
#   cut             its place among the rows with min-p, top-k or top-p, or -1
#   draft           the last of its drafts, or -1; only the next step reads it
_STEP = struct.Struct("<2Q3iI6i")
# Then the request's:
#   biases (2), bias_count  the address of pairs of a token and a float
#   prompt_length, range, dry_allowed, top_k, logprobs  range and top_k are 0 when off, and logprobs -1
#   heat, gap       the temperature, 0 if greedy; how far below the best a score may lie, as a negative number
#   min_p, top_p, repetition, presence, frequency, dry_multiplier, dry_log2_base
_REQUEST = struct.Struct("<Q6i9f4x")
ROW_WORDS = (_STEP.size + _REQUEST.size) // 4
DRAFT_WORD = _STEP.size // 4 - 1
BREAKER = 1 << 31
FAULTS = None, NOT_FINITE, NO_TOKEN

_NOISE_SPAN = 26  # the noise lies between -2.9 and 22.2, so a token further below the best cannot win
_LARGEST = 2**31 - 1


def upload(data: bytes, device: torch.device) -> Tensor:
    """Words on the device, without a wait. torch keeps the pinned copy until the transfer has ended."""
    staged = torch.empty(len(data) // 4, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    staged.numpy()[:] = np.frombuffer(data, np.int32)
    return staged.to(device, non_blocking=True)


class Record:
    """What the device holds for one text: its biases and its tokens, each only if its options use them."""

    def __init__(self, text: Text, device: torch.device) -> None:
        rules, self._device = text.sampling, device
        penalties = rules.repetition_penalty, rules.presence_penalty, rules.frequency_penalty, rules.dry_multiplier
        heat = rules.temperature if rules.temperature >= COLDEST else 0
        self.reads_text, self.is_random = penalties != (1, 0, 0, 0), heat > 0
        self.has_cut = self.is_random and bool(rules.top_k or rules.min_p or rules.top_p < 1)
        self.logprobs = -1 if rules.logprobs is None else rules.logprobs
        biases = [struct.pack("<if", *entry) for entry in (rules.logit_bias or {}).items()]
        self._biases = upload(b"".join(biases), device) if biases else None
        self.fields = _REQUEST.pack(
            0 if self._biases is None else self._biases.data_ptr(),
            len(biases),
            text.prompt_length if rules.presence_penalty or rules.frequency_penalty else _LARGEST,
            min(rules.repetition_range or _LARGEST, _LARGEST) if rules.repetition_penalty != 1 else 0,
            rules.dry_allowed_length,
            min(rules.top_k or 0, _LARGEST),
            self.logprobs,
            heat,
            heat * max(math.log(rules.min_p) if rules.min_p else -math.inf, -_NOISE_SPAN),
            rules.min_p,
            rules.top_p,
            *penalties,
            math.log2(rules.dry_base),
        )
        self._breakers = rules.dry_breakers if rules.dry_multiplier else frozenset()
        self._tokens: Tensor
        self._room = self.stored = 0  # `stored` is how many tokens the device has

    def store(self, text: Text, drafts: Sequence[int]) -> None:
        """Sends the tokens that the device lacks, unless that is only the last, which the kernel adds."""
        length = len(text.tokens) + len(drafts)
        if length <= min(self._room, self.stored + 1) and not drafts:
            return
        if length > self._room:
            self._room, self.stored = 2 * length + 1024, 0
            self._tokens = torch.zeros(self._room, dtype=torch.int32, device=self._device)
        entries = np.array(text.tokens[self.stored :] + array("i", drafts), np.uint32)
        entries[np.isin(entries, list(self._breakers))] |= BREAKER
        self._tokens[self.stored : length] = upload(entries.tobytes(), self._device)
        self.stored = len(text.tokens)

    def text_fields(self, text: Text, drafts: Sequence[int]) -> tuple[int, int, int]:
        """Address, length and last token."""
        if not (tokens := drafts or text.tokens):
            return 0, 0, 0
        last = tokens[-1] | BREAKER if tokens[-1] in self._breakers else tokens[-1]
        return self._tokens.data_ptr(), len(text.tokens) + len(drafts), last


class Packed(NamedTuple):
    words: bytes  # the rows, then their bans and masks
    cuts: int  # how many rows have one
    report_words: int  # of each row's log-probabilities


def pack(draws: Sequence[Draw], records: Sequence[Record]) -> Packed:
    rows: list[bytes] = []
    lists, end, cuts, most = [], len(draws) * ROW_WORDS, 0, -1
    for record, draw in {r: draw for r, draw in zip(records, draws, strict=True) if r.reads_text}.items():
        record.store(draw.history, draw.drafts)
    for (source, text, banned, mask, forced, drafts), record in zip(draws, records, strict=True):
        address, length, last = record.text_fields(text, drafts) if record.reads_text else (0, 0, 0)
        key = text.noise_key(len(drafts)) if record.is_random else 0
        bans_at, bans, mask_at, mask_words, cut = 0, 0, 0, -1, -1
        if banned:
            lists.append(struct.pack(f"<{len(banned)}i", *banned))
            bans_at, bans, end = end, len(banned), end + len(banned)
        if mask is not None:
            lists.append(mask.tobytes())
            mask_at, mask_words, end = end, len(mask), end + len(mask)
        if record.has_cut:
            cut, cuts = cuts, cuts + 1
        if record.logprobs > most:
            most = record.logprobs
        given, draft = -1 if forced is None else forced, drafts[-1] if drafts else -1
        step = _STEP.pack(address, key, source, given, length, last, bans_at, bans, mask_at, mask_words, cut, draft)
        rows += step, record.fields
    return Packed(b"".join(rows + lists), cuts, 2 + 2 * most)


def unpack(results: Tensor, draws: Sequence[Draw], report_words: int) -> list[Chosen]:
    """results: int32 on the host; tokens [draws], faults [draws], then reports [draws, report_words].

    A report has the token's log-probability, how many of the likeliest follow, and each of those with its own.
    """
    words, count = results.tolist(), len(draws)
    if not report_words and not any(words[count:]):
        return [Chosen(token, None, None) for token in words[:count]]
    numbers, chosen = results.view(torch.float32).tolist(), []
    for row, draw in enumerate(draws):
        fault, at, logprobs = FAULTS[words[count + row]], 2 * count + row * report_words, None
        if draw.history.sampling.logprobs is not None and not fault:
            top = [(words[place], numbers[place + 1]) for place in range(at + 2, at + 2 + 2 * words[at + 1], 2)]
            logprobs = Logprobs(numbers[at], top)
        elif draw.history.sampling.logprobs is not None and draw.forced is not None:
            logprobs = Logprobs(math.nan, [])
        chosen.append(Chosen(words[row], fault if draw.forced is None else None, logprobs))
    return chosen
