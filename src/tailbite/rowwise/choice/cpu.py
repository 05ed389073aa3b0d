"""The choice on a CPU. It is in numpy, whose calls cost a tenth of torch's, and it never sorts the vocabulary."""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tailbite.rowwise.choice.rules import (
    COLDEST,
    LARGEST_DRY,
    LARGEST_SCORE,
    LONGEST_MATCH,
    MULTIPLIERS,
    NO_TOKEN,
    NOT_FINITE,
    Chosen,
    Draw,
    Logprobs,
    Rules,
    Text,
)

Array: TypeAlias = NDArray[Any]

_NOISE_SPAN = 26  # the noise lies between -2.9 and 22.2


def choose(logits: Tensor, draw: Draw) -> Chosen:
    raw, rules = logits[draw.row].detach().float().numpy(), draw.history.sampling
    best = int(raw.argmax())  # or the first NaN
    if not math.isfinite(raw[best]):
        unknown = None if rules.logprobs is None else Logprobs(math.nan, [])
        return Chosen(0, NOT_FINITE, None) if draw.forced is None else Chosen(draw.forced, None, unknown)
    with np.errstate(over="ignore", under="ignore"):
        token = _token(raw, best, draw) if draw.forced is None else draw.forced
        if token is None:
            return Chosen(0, NO_TOKEN, None)
        return Chosen(token, None, None if rules.logprobs is None else _logprobs(raw, best, token, rules.logprobs))


def _token(raw: Array, best: int, draw: Draw) -> int | None:
    scores, rules = _scores(raw, draw), draw.history.sampling
    best = best if scores is raw else int(scores.argmax())
    if scores[best] == -math.inf:
        return None
    return best if rules.temperature < COLDEST else _sample(scores, scores[best], rules, draw.history.noise_key())


def _scores(raw: Array, draw: Draw) -> Array:
    rules = draw.history.sampling
    penalized = rules.repetition_penalty != 1 or rules.presence_penalty or rules.frequency_penalty
    if not (penalized or rules.dry_multiplier or rules.logit_bias or draw.banned or draw.mask is not None):
        return raw
    scores = raw.copy()
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(raw), bitorder="little")
        scores += ((allowed.astype(np.uint32) - 1) & 0xFF800000).view(np.float32)  # 0 or -inf, without a branch
    if draw.banned:
        scores[[token for token in draw.banned if 0 <= token < len(raw)]] = -math.inf
    if rules.logit_bias:
        tokens, biases = np.fromiter(rules.logit_bias, np.int64), np.fromiter(rules.logit_bias.values(), np.float32)
        scores[tokens[tokens < len(raw)]] += biases[tokens < len(raw)]
    if penalized:
        _penalize(scores, draw.history)
    if rules.dry_multiplier:
        tokens, lengths = _repeats(np.array(draw.history.tokens), rules)
        penalties = rules.dry_multiplier * rules.dry_base ** (lengths - rules.dry_allowed_length)
        scores[tokens] -= np.minimum(penalties, LARGEST_DRY).astype(np.float32)
    return scores


def _penalize(scores: Array, text: Text) -> None:
    rules = text.sampling
    if rules.repetition_penalty != 1:
        tokens = np.array(text.tokens[-(rules.repetition_range or 0) :], np.intp)
        seen = scores[tokens]
        seen = np.where(seen > 0, seen / rules.repetition_penalty, seen * rules.repetition_penalty)
        scores[tokens] = np.minimum(seen, LARGEST_SCORE)
    if rules.presence_penalty or rules.frequency_penalty:
        tokens, counts = np.unique(np.array(text.tokens[text.prompt_length :]), return_counts=True)
        scores[tokens] -= counts.astype(np.float32) * rules.frequency_penalty + rules.presence_penalty


def _repeats(text: Array, rules: Rules) -> tuple[Array, Array]:
    """The tokens that would continue a repeat that is too long, and the longest that each would continue."""
    longest: dict[int, int] = {}
    followers = np.flatnonzero(text[:-1] == text[-1:]) + 1
    for length in range(1, LONGEST_MATCH + 1):
        followers = followers[followers >= length]
        if not len(followers) or int(text[-length]) in rules.dry_breakers:
            break
        followers = followers[text[followers - length] == text[-length]]
        if length >= rules.dry_allowed_length:
            longest |= dict.fromkeys(set(np.unique(text[followers]).tolist()) - rules.dry_breakers, length)
    return np.fromiter(longest, np.intp), np.fromiter(longest.values(), np.float64)


def _first(scores: Array, count: int) -> Array:
    """The places of the `count` largest, in rising order. Of equals, the first are taken."""
    if count >= len(scores):
        return np.arange(len(scores))
    sample = scores[::16]  # its count-th largest is a floor that leaves about 16 times `count`
    floor = np.partition(sample, -count)[-count] if count < len(sample) else -math.inf
    places = np.flatnonzero(scores >= floor)
    near = scores[places]
    least = np.partition(near, -count)[-count]
    kept = near > least
    kept[np.flatnonzero(near == least)[: count - np.count_nonzero(kept)]] = True
    return places[kept]


@lru_cache(4)
def _every_token(vocabulary: int) -> Array:
    return np.arange(vocabulary, dtype=np.uint32)


def _sample(scores: Array, peak: np.float32, rules: Rules, key: int) -> int:
    """The winner of the race among all tokens wins among those that top-p keeps, if it is one of them.

    If it is not, neither is any token below it, and the race is decided among those above.
    """
    heat, tokens = rules.temperature, _every_token(len(scores))
    if rules.top_k is not None and rules.top_k < len(scores):
        places = _first(scores, rules.top_k)
        tokens, scores = tokens[places], scores[places]
    near = scores >= peak + np.float32(heat * (math.log(rules.min_p) if rules.min_p else -_NOISE_SPAN))
    if rules.min_p or np.count_nonzero(near) < len(scores) // 4:
        places = np.flatnonzero(near)
        tokens, scores = tokens[places], scores[places]
    uniform = _uniform(tokens, key)
    bounds = np.log(uniform)  # -log(u) is at least the noise, and all but equal to it where that is large
    bounds *= -heat
    bounds += scores
    winner = _race(scores, uniform, bounds, heat)
    if rules.top_p < 1:
        weights = _weights(scores, peak, heat)
        enough = rules.top_p * float(weights.sum())
        while True:
            above = scores > scores[winner]
            above[:winner] = scores[:winner] >= scores[winner]
            if not above.any() or float(np.einsum("i,i", weights, above.astype(np.float32))) < enough:
                break
            places = np.flatnonzero(above)
            tokens, scores, uniform, bounds, weights = (a[places] for a in (tokens, scores, uniform, bounds, weights))
            winner = _race(scores, uniform, bounds, heat)
    return int(tokens[winner])


def _uniform(tokens: Array, key: int) -> Array:
    bits = tokens * np.uint32(MULTIPLIERS[0])
    bits += np.uint32(key & 0xFFFFFFFF)
    bits ^= bits >> 17
    bits *= np.uint32(MULTIPLIERS[1])
    bits += np.uint32(key >> 32)
    bits ^= bits >> 11
    bits *= np.uint32(MULTIPLIERS[2])
    bits ^= bits >> 15
    bits *= np.uint32(MULTIPLIERS[3])
    bits >>= 1
    uniform = bits.view(np.int32).astype(np.float32)
    uniform += 0.5
    uniform *= 2**-31 - 2**-55
    return uniform


def _race(scores: Array, uniform: Array, bounds: Array, heat: float) -> int:
    def noisy(places: Any) -> Any:
        return scores[places] - heat * np.log(-np.log1p(-uniform[places]))

    likely = bounds.argmax()
    reached = min(noisy(likely), bounds[likely])
    rivals = np.flatnonzero(bounds >= reached - 1e-5 * (abs(reached) + heat))
    return int(rivals[noisy(rivals).argmax()])


def _weights(scores: Array, peak: np.float32, heat: float) -> Array:
    weights = scores - peak
    weights *= 1 / heat
    return np.exp(np.maximum(weights, -80, out=weights), out=weights)  # subnormal numbers are slow


def _logprobs(raw: Array, best: int, token: int, count: int) -> Logprobs:
    tokens = [token, *(_first(raw, count).tolist() if count else ())]
    own, *values = (raw[tokens] - raw[best] - np.log(_weights(raw, raw[best], 1).sum())).tolist()
    top = sorted(zip(tokens[1:], values, strict=True), key=lambda entry: -raw[entry[0]])
    return Logprobs(own, [entry for entry in top if entry[1] > -math.inf])
