"""What a choice takes and gives, on every device. It needs no torch."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MOST_LOGPROBS = 20
LARGEST_VOCABULARY = 1 << 23
LONGEST_MATCH = 32  # DRY looks back no further for the start of a repeat
LARGEST_SCORE, LARGEST_DRY = 1e38, 1e30  # so that no penalty overflows fp32
COLDEST = 1e-20  # a lower temperature counts as 0

NOT_FINITE = "the model's logits are not finite: its weights are damaged, or it needs bf16, not fp16"
NO_TOKEN = "the request's options and grammar leave no token that could come next; loosen them"

# Of the hash that gives a token its noise: 2^32 over the golden ratio, and those of Wellons's triple32.
MULTIPLIERS = 0x9E3779B1, 0xED5AD4BB, 0xAC4C1B51, 0x31848BAB

# Bit t % 32 of word t // 32 allows token t. Tokens past its end are not allowed.
Mask: TypeAlias = "NDArray[np.int32]"


@dataclass(frozen=True, kw_only=True)
class Rules:
    """reference.py says what each of them does, and in which order."""

    temperature: float = 0.7
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repetition_range: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_breakers: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None  # how many of the likeliest tokens are reported beside the chosen one


@dataclass(eq=False)
class Text:
    """A prompt and its answer so far. Its tokens only grow."""

    sampling: Rules
    tokens: "array[int]"
    prompt_length: int
    seed: int

    def noise_key(self, drafts: int = 0) -> int:
        """64 bits that stand for the seed and the place in the answer, after so many drafts."""
        return _scrambled(_scrambled(self.seed) + len(self.tokens) + drafts - self.prompt_length)


def _scrambled(bits: int) -> int:
    """A step of SplitMix64."""
    bits = (bits + 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & 0xFFFFFFFFFFFFFFFF
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & 0xFFFFFFFFFFFFFFFF
    return bits ^ bits >> 31


class Draw(NamedTuple):
    row: int  # of the logits
    history: Text
    banned: Collection[int] = ()
    mask: "Mask | None" = None
    forced: int | None = None  # the token to give whatever the logits say
    drafts: Sequence[int] = ()  # taken as the end of the text; a text's draws go from the fewest to the most


class Logprobs(NamedTuple):
    """The model's own, before any option or mask. If its logits are not finite, NaN and no tokens."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens that are possible at all, best first


class Chosen(NamedTuple):
    token: int  # 0 with a fault
    fault: str | None
    logprobs: Logprobs | None
