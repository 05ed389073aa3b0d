"""The choice on a CPU, a row to a thread. Loops over the vocabulary are written so that LLVM vectorizes them."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailbite.rowwise.choice.records import BREAKER, ROW_WORDS, Packed
from tailbite.rowwise.choice.rules import LARGEST_DRY, LARGEST_SCORE, LONGEST_MATCH, MULTIPLIERS
from tailbite.runtime.cpu import ARGUMENTS, WORKERS, Kernel, claim, integer, pieces, pointer, subroutine, vectorised

f32: Any = np.float32
i32: Any = np.int32
u32: Any = np.uint32

# The words of a row, as records.py packs it.
_TEXT, _KEY, _SOURCE, _FORCED, _LENGTH, _LAST, _BANS_AT, _BANS, _MASK_AT, _MASK_WORDS = 0, 2, *range(4, 12)
_BIASES, _BIAS_COUNT, _PROMPT_LENGTH, _RANGE, _DRY_ALLOWED, _TOP_K, _LOGPROBS = 14, *range(16, 22)
_HEAT, _GAP, _MIN_P, _TOP_P, _REPETITION, _PRESENCE, _FREQUENCY, _DRY_MULTIPLIER, _DRY_LOG2_BASE = range(22, 31)
_NOT_FINITE, _NO_TOKEN = 1, 2
_IN_RANGE, _MATCH, _WRITTEN = 1, 2, 128  # a token's mark: a flag, the longest match, and its count in the answer
_RUN = 128  # tokens that a search passes over at once
_SCRATCH_ROWS = 3  # the scores, and room for a rank of 8 bytes for each


def run(logits: Tensor, kind: int, rows: Tensor, count: int, packed: Packed, results: Tensor) -> None:
    vocabulary, threads = logits.shape[1], min(count, torch.get_num_threads())
    width = -(-vocabulary // _RUN) * _RUN
    scratch = results.new_empty(threads * _SCRATCH_ROWS * width)
    addresses = logits.data_ptr(), rows.data_ptr(), scratch.data_ptr(), results.data_ptr()
    sizes = kind, logits.stride(0), vocabulary, width, count, packed.report_words
    _kernel().run(*addresses, *sizes, microseconds=count * vocabulary / 1000, threads=threads)


@cache
def _kernel() -> Kernel:
    return Kernel(_choose)


def _choose(job: Any) -> None:
    kind, stride, vocabulary = job[ARGUMENTS + 4], job[ARGUMENTS + 5], job[ARGUMENTS + 6]
    width, count, report_words = job[ARGUMENTS + 7], job[ARGUMENTS + 8], job[ARGUMENTS + 9]
    scratch = job[ARGUMENTS + 2] + claim(job, WORKERS) * _SCRATCH_ROWS * width * 4
    scores, spare = pointer(scratch, f32), scratch + 4 * width
    words, results = pointer(job[ARGUMENTS + 1], i32), pointer(job[ARGUMENTS + 3], i32)
    for place in pieces(job, count):
        address = job[ARGUMENTS + 1] + place * ROW_WORDS * 4
        row, numbers = pointer(address, i32), pointer(address, f32)
        source = job[ARGUMENTS] + row[_SOURCE] * stride * (4 if kind == 2 else 2)
        _load(source, kind, vocabulary, scores, width)
        best = best_logit = _best(scores, width)
        fault = 0 if math.isfinite(scores[best]) else _NOT_FINITE
        edited = row[_LENGTH] + row[_BANS] + row[_BIAS_COUNT] > 0 or row[_MASK_WORDS] >= 0
        if edited:
            _edit(address, words, scores, pointer(spare, u32), width)
            best = _best(scores, width)
        if not fault and row[_FORCED] < 0 and scores[best] == -math.inf:
            fault = _NO_TOKEN
        if fault or row[_FORCED] >= 0:
            best = max(row[_FORCED], 0)
        elif numbers[_HEAT]:
            best = _draw(address, scores, spare, width, best)
        results[place], results[count + place] = best, fault
        if row[_LOGPROBS] >= 0 and not fault:
            if edited:
                _load(source, kind, vocabulary, scores, width)
            report = job[ARGUMENTS + 3] + 4 * (2 * count + place * report_words)
            _report(scores, pointer(spare, np.int64), width, best_logit, best, integer(row[_LOGPROBS]), report)


@subroutine
def _load(address: int, kind: int, vocabulary: int, scores: Any, width: int) -> None:
    """A NaN becomes infinity, so that no maximum loses it."""
    floats, halves = pointer(address, f32), pointer(address, np.uint16)
    if kind == 2:
        for i in range(vocabulary):
            scores[i] = _ordinary(floats[i])
    elif kind == 1:
        for i in range(vocabulary):
            scores[i] = _ordinary(u32(halves[i] << 16).view(f32))
    else:
        for i in range(vocabulary):
            size = i32(halves[i] & 0x7FFF)
            value = f32(size) * f32(2.0**-24) if size < 0x400 else u32((size << 13) + 0x38000000).view(f32)
            value = value if size < 0x7C00 else f32(math.inf)
            scores[i] = f32(0) - value if (halves[i] >= 0x8000) & (size <= 0x7C00) else value
    for i in range(vocabulary, width):
        scores[i] = -math.inf


@subroutine
def _ordinary(value: Any) -> Any:
    return value + f32(0) if value < f32(math.inf) else f32(math.inf)


@subroutine
def _order(value: Any) -> Any:
    """Bits that order as the numbers do."""
    bits = f32(value + f32(0)).view(i32)
    return i32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@subroutine
def _rank(scores: Any, token: int) -> int:
    """The first of equals ranks highest."""
    return integer(_order(scores[token])) << 32 | 0x7FFFFFFF - token


@subroutine
def _token_of(rank: int) -> int:
    return 0x7FFFFFFF - (rank & 0xFFFFFFFF)


@subroutine
def _reaches(score: Any, token: int, floor: int) -> bool:
    order, least = _order(score), i32(floor >> 32)
    return (order > least) | ((order == least) & (i32(token) <= i32(_token_of(floor))))


@subroutine
def _peak(scores: Any, start: int) -> Any:
    """The order of the best in a run."""
    peak = i32(-(2**31))
    for i in range(start, start + _RUN):
        peak = max(peak, _order(scores[i]))
    return peak


@subroutine
def _best(scores: Any, width: int) -> int:
    peak, token = i32(-(2**31)), 0
    for start in range(0, width, _RUN):
        found = _peak(scores, start)
        if found > peak:
            peak, token = found, start
    while _order(scores[token]) != peak:
        token += 1
    return token


@subroutine
def _edit(address: int, words: Any, scores: Any, marks: Any, width: int) -> None:
    row = pointer(address, i32)
    for word in range(width // 32 if row[_MASK_WORDS] >= 0 else 0):
        bits = words[row[_MASK_AT] + word] if word < row[_MASK_WORDS] else i32(0)
        for i in range(32):
            scores[32 * word + i] = scores[32 * word + i] if bits >> i & 1 else f32(-math.inf)
    for i in range(row[_BANS]):
        token = words[row[_BANS_AT] + i]
        if 0 <= token < width:
            scores[token] = -math.inf
    biases = pointer(address, np.int64)[_BIASES // 2]
    for i in range(row[_BIAS_COUNT]):
        token = pointer(biases, i32)[2 * i]
        if token < width:
            scores[token] += pointer(biases, f32)[2 * i + 1]
    if row[_LENGTH]:
        _penalize(
            row, pointer(address, f32), pointer(pointer(address, np.int64)[_TEXT // 2], u32), scores, marks, width
        )


@subroutine
def _penalize(row: Any, numbers: Any, text: Any, scores: Any, marks: Any, width: int) -> None:
    end, range_start = row[_LENGTH] - 1, row[_LENGTH] - row[_RANGE]
    text[end] = row[_LAST]
    dry = numbers[_DRY_MULTIPLIER] != 0
    start = 0 if dry else max(min(range_start, row[_PROMPT_LENGTH]), 0)
    for token in range(width):
        marks[token] = 0
    for i in range(start, end + 1):
        token = text[i] & BREAKER - 1
        if token < width:
            mark, n = integer(marks[token]), 0
            longest = mark % _WRITTEN // _MATCH
            most = min(i, LONGEST_MATCH) if dry and text[i] < BREAKER and longest < LONGEST_MATCH else 0
            while n < most and text[i - 1 - n] == text[end - n] < BREAKER:
                n += 1
            mark += max(n - longest, 0) * _MATCH + (i >= row[_PROMPT_LENGTH]) * _WRITTEN
            marks[token] = mark | (i >= range_start) * _IN_RANGE
    for i in range(start, end + 1):
        token = text[i] & BREAKER - 1
        if token < width and marks[token]:
            score, mark, marks[token] = scores[token], integer(marks[token]), 0
            if mark & _IN_RANGE:
                score = score / numbers[_REPETITION] if score > 0 else score * numbers[_REPETITION]
                score = min(score, f32(LARGEST_SCORE))
            if mark >= _WRITTEN:
                score -= f32(mark // _WRITTEN) * numbers[_FREQUENCY] + numbers[_PRESENCE]
            excess = mark % _WRITTEN // _MATCH - row[_DRY_ALLOWED]
            if excess >= 0:
                score -= f32(min(numbers[_DRY_MULTIPLIER] * 2.0 ** (excess * numbers[_DRY_LOG2_BASE]), LARGEST_DRY))
            scores[token] = score


@subroutine
def _keep(scores: Any, ranks: Any, width: int, floor: int, count: int) -> tuple[int, int]:
    """Puts the best `count` that reach `floor` in `ranks`. Returns their number, and a floor that leaves just them."""
    found = 0
    for start in range(0, width, _RUN):
        if _peak(scores, start) >= floor >> 32:
            for token in range(start, start + _RUN):
                ranks[found] = _rank(scores, token)
                found += ranks[found] >= floor
            if found >= 2 * count + _RUN:
                found, floor = count, _select(ranks, found, count)
    return (count, _select(ranks, found, count)) if found > count else (found, floor)


@subroutine
def _select(ranks: Any, size: int, count: int) -> int:
    """Moves the `count` highest to the front, and returns the least of them. No two are equal."""
    low, high, luck = 0, size - 1, 1
    while low < high:
        luck = (luck * 48271) % 0x7FFFFFFF
        middle = low + luck % (high - low + 1)
        pivot, ranks[middle], middle = ranks[middle], ranks[high], low
        for i in range(low, high):
            rank = ranks[i]
            ranks[i], ranks[middle] = ranks[middle], rank
            middle += rank > pivot
        ranks[high] = ranks[middle]
        ranks[middle] = pivot
        low, high = (middle + 1 if middle < count else low), (middle - 1 if middle >= count - 1 else high)
    return ranks[count - 1]


@subroutine
def _draw(address: int, scores: Any, spare: int, width: int, best: int) -> int:
    """The winner among all tokens also wins among those that top-p keeps, if it is one of them.

    If it is not, neither is any token below it, and the race is decided among those above.
    """
    row, numbers, peak = pointer(address, i32), pointer(address, f32), scores[best]
    heat, floor = numbers[_HEAT], integer(_order(peak + numbers[_GAP])) << 32
    if 0 < row[_TOP_K] < width:
        floor = _keep(scores, pointer(spare, np.int64), width, floor, integer(row[_TOP_K]))[1]
    bounds, first, second = pointer(spare, f32), u32(row[_KEY]), u32(row[_KEY + 1])
    for token in range(width):  # -log(u) is at least the noise, and a float's bits at most its logarithm
        noise = f32(i32(0x3F810000 - f32(_uniform(token, first, second)).view(i32))) * f32(math.log(2) / 2**23)
        bounds[token] = scores[token] + heat * noise
    winner = _race(scores, bounds, width, floor, best, heat, first, second)
    if numbers[_TOP_P] < 1 and winner != best:
        enough = numbers[_TOP_P] * _mass(scores, width, floor, peak, heat)
        while winner != best and _mass(scores, width, _rank(scores, winner) + 1, peak, heat) >= enough:
            winner = _race(scores, bounds, width, _rank(scores, winner) + 1, best, heat, first, second)
    return winner


@subroutine
def _uniform(token: int, first: Any, second: Any) -> Any:
    bits = u32(u32(token) * u32(MULTIPLIERS[0]) + first)
    bits = u32(u32(bits ^ bits >> 17) * u32(MULTIPLIERS[1]) + second)
    bits = u32(u32(bits ^ bits >> 11) * u32(MULTIPLIERS[2]))
    bits = u32(u32(bits ^ bits >> 15) * u32(MULTIPLIERS[3]))
    return (f32(i32(bits >> 1)) + f32(0.5)) * f32(2.0**-31 - 2.0**-55)


@subroutine
def _noisy(scores: Any, token: int, heat: Any, first: Any, second: Any) -> Any:
    return f32(scores[token] - heat * math.log(-math.log1p(-float(_uniform(token, first, second)))))


@subroutine
def _race(scores: Any, bounds: Any, width: int, floor: int, best: int, heat: Any, first: Any, second: Any) -> int:
    winner, lead = best, _noisy(scores, best, heat, first, second)
    for start in range(0, width, _RUN):
        if _peak(bounds, start) >= _order(lead) and _peak(scores, start) >= floor >> 32:
            for token in range(start, start + _RUN):
                if (bounds[token] >= lead) & _reaches(scores[token], token, floor):
                    noisy = _noisy(scores, token, heat, first, second)
                    if noisy > lead or (noisy == lead and token < winner):
                        winner, lead = token, noisy
    return winner


@subroutine
def _weight(score: Any, peak: Any, scale: Any) -> Any:
    """2^((score - peak) * scale) to about 22 bits, and 2^-100 at least. The library's would not be vectorized."""
    power = (score - peak) * scale
    power = power if power > f32(-100) else f32(-100)
    whole = i32(power - f32(0.5))
    x = (power - f32(whole)) * f32(math.log(2))
    series = f32(1 / 6) + x * (f32(1 / 24) + x * (f32(1 / 120) + x * f32(1 / 720)))
    return (f32(1) + x * (f32(1) + x * (f32(0.5) + x * series))) * i32(whole + 127 << 23).view(f32)


@vectorised
def _add(total: Any, weight: Any) -> Any:
    return total + weight


@subroutine
def _mass(scores: Any, width: int, floor: int, peak: Any, heat: Any) -> float:
    total, scale = 0.0, f32(math.log2(math.e) / heat)
    for start in range(0, width, _RUN):
        if _peak(scores, start) >= floor >> 32:
            part = f32(0)
            for token in range(start, start + _RUN):
                weight = _weight(scores[token], peak, scale)
                part = _add(part, weight if _reaches(scores[token], token, floor) else f32(0))
            total += part
    return total


@subroutine
def _report(logits: Any, ranks: Any, width: int, best: int, token: int, count: int, address: int) -> None:
    words, numbers, peak = pointer(address, i32), pointer(address, f32), logits[best]
    finite = integer(_order(f32(-math.inf))) + 1 << 32
    log_mass = f32(math.log(_mass(logits, width, finite, peak, f32(1))))
    found = _keep(logits, ranks, width, finite, count)[0] if count else 0
    numbers[0], words[1] = logits[token] - peak - log_mass, found
    for i in range(found):
        place = 0
        for other in range(found):
            place += ranks[other] > ranks[i]
        words[2 + 2 * place], numbers[3 + 2 * place] = (
            _token_of(ranks[i]),
            logits[_token_of(ranks[i])] - peak - log_mass,
        )
