"""The choice of a token in plain torch: the definition that the kernels follow. Unlike them, it sorts."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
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
)


def choose(logits: Tensor, draw: Draw) -> Chosen:
    """The token whose score is the largest once the temperature times Gumbel noise is added, among those kept."""
    row, rules = logits[draw.row].float().cpu(), draw.history.sampling
    if not row.max().isfinite():  # single logits of -inf are a model's way to rule tokens out
        unknown = None if rules.logprobs is None else Logprobs(math.nan, [])
        return Chosen(0, NOT_FINITE, None) if draw.forced is None else Chosen(draw.forced, None, unknown)
    if (token := draw.forced) is None:
        edited = scores(row, draw)
        if edited.max() == -math.inf:
            return Chosen(0, NO_TOKEN, None)
        if rules.temperature >= COLDEST:
            noisy = edited + rules.temperature * noise(draw.history.noise_key(len(draw.drafts)), len(row))
            edited = noisy.float().where(kept(edited, rules), -math.inf)
        token = int(edited.argmax())
    return Chosen(token, None, None if rules.logprobs is None else logprobs(row, token, rules.logprobs))


def scores(row: Tensor, draw: Draw) -> Tensor:
    """fp32 [vocabulary], after the mask and the bans, the bias, repetition, presence and frequency, and DRY."""
    rules, text, row = draw.history.sampling, [*draw.history.tokens, *draw.drafts], row.clone()

    def spread(values: dict[int, float]) -> Tensor:
        return torch.tensor([values.get(token, 0) for token in range(len(row))], dtype=torch.float32)

    if draw.mask is not None:
        bits = torch.tensor(draw.mask)[:, None] >> torch.arange(32) & 1
        row[torch.nn.functional.pad(bits.flatten(), (0, len(row)))[: len(row)] == 0] = -math.inf
    row[spread(dict.fromkeys(draw.banned, 1)) > 0] = -math.inf
    row += spread(dict(rules.logit_bias or {}))
    if rules.repetition_penalty != 1:
        penalized = torch.where(row > 0, row / rules.repetition_penalty, row * rules.repetition_penalty)
        seen = spread(dict.fromkeys(text[-(rules.repetition_range or len(text)) :], 1)) > 0
        row = penalized.clamp(max=LARGEST_SCORE).where(seen, row)
    counts = spread(dict(Counter(text[draw.history.prompt_length :])))
    row -= counts * rules.frequency_penalty + (counts > 0) * rules.presence_penalty
    return row - spread(_dry(text, rules)) if rules.dry_multiplier else row


def _dry(text: Sequence[int], rules: Rules) -> dict[int, float]:
    """A token is penalized by the longest run before it in the text that is also the text's end."""
    penalties: dict[int, float] = {}
    for place, token in enumerate(text):
        n, most = 0, min(place, LONGEST_MATCH)
        while n < most and text[place - 1 - n] == text[-1 - n] and text[-1 - n] not in rules.dry_breakers:
            n += 1
        if n >= rules.dry_allowed_length and token not in rules.dry_breakers:
            penalty = min(rules.dry_multiplier * rules.dry_base ** (n - rules.dry_allowed_length), LARGEST_DRY)
            penalties[token] = max(penalties.get(token, 0), penalty)
    return penalties


def kept(scores: Tensor, rules: Rules) -> Tensor:
    """bool [vocabulary]: by min-p, top-k and top-p, each among what the one before left. Of equals, the first stay."""
    ranked, tokens = scores.sort(descending=True, stable=True)
    stays = ranked >= ranked[0] + (rules.temperature * math.log(rules.min_p) if rules.min_p else -math.inf)
    stays[rules.top_k or len(stays) :] = False
    if rules.top_p < 1:
        weights = ((ranked.double() - ranked[0]) / rules.temperature).exp() * stays
        stays[1:] &= weights.cumsum(0)[:-1] < rules.top_p * weights.sum()
    return stays.scatter(0, tokens, stays)


def noise(key: int, vocabulary: int) -> Tensor:
    """fp64 [vocabulary], between -2.9 and 22.2, from a hash of the key and the token."""
    bits = torch.arange(vocabulary) * MULTIPLIERS[0] + (key & 0xFFFFFFFF) & 0xFFFFFFFF
    for shift, multiplier, addend in zip((17, 11, 15), MULTIPLIERS[1:], (key >> 32, 0, 0), strict=True):
        bits = (bits ^ bits >> shift) * multiplier + addend & 0xFFFFFFFF
    uniform = ((bits >> 1).float() + 0.5) * (2**-31 - 2**-55)  # never 0 or 1
    return -(-(-uniform.double()).log1p()).log()


def logprobs(row: Tensor, token: int, count: int) -> Logprobs:
    values, likeliest = row.double().log_softmax(0), row.argsort(descending=True, stable=True)[:count].tolist()
    return Logprobs(float(values[token]), [(each, float(values[each])) for each in likeliest if row[each] > -math.inf])
