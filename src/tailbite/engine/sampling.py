"""The options by which a request's tokens are chosen. It needs no torch."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from tailbite.errors import InputError
from tailbite.rowwise.choice.rules import LONGEST_MATCH, MOST_LOGPROBS, Logprobs, Rules

__all__ = ["MOST_LOGPROBS", "Logprobs", "Sampling"]

_LARGEST_ID = 2**31 - 1
LARGEST_BIAS = 10_000  # fp32 still tells logits 0.001 apart there

# Each option's least and largest value, and how a message says so.
_NUMBERS = {
    "temperature": (0, 1e6, "0 or more, up to 1000000"),
    "top_p": (5e-324, 1, "above 0 and at most 1"),
    "min_p": (0, 1, "between 0 and 1"),
    "repetition_penalty": (0.001, 1000, "between 0.001 and 1000"),
    "presence_penalty": (-100, 100, "between -100 and 100"),
    "frequency_penalty": (-100, 100, "between -100 and 100"),
    "dry_multiplier": (0, 1000, "between 0 and 1000"),
    "dry_base": (1, 1000, "between 1 and 1000"),
}
_WHOLE_NUMBERS = {
    "top_k": (1, 2**63 - 1, "1 or more, a whole number below 2^63"),
    "repetition_range": (1, 2**63 - 1, "1 or more, a whole number below 2^63"),
    "dry_allowed_length": (1, LONGEST_MATCH, f"a whole number from 1 to {LONGEST_MATCH}"),
    "seed": (0, 2**63 - 1, "between 0 and 2^63 - 1, a whole number"),
    "logprobs": (0, MOST_LOGPROBS, f"a whole number from 0 to {MOST_LOGPROBS}"),
}
_OPTIONAL = {"top_k", "repetition_range", "seed", "logprobs"}


@dataclass(frozen=True, kw_only=True)
class Sampling(Rules):
    """Rules that have been checked, and a seed.

    They apply in this order: bias, repetition, presence and frequency, DRY, temperature, min-p, top-k, top-p.
    A temperature of 0 takes the best token after the penalties.
    """

    seed: int | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"dry_breakers": _breakers(self.dry_breakers), "logit_bias": _bias(self.logit_bias)}
        for name, limits in _NUMBERS.items():
            checked[name] = float(_within(name, getattr(self, name), Real, *limits))
        for name, limits in _WHOLE_NUMBERS.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                checked[name] = int(_within(name, getattr(self, name), Integral, *limits))
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def whole_number(name: str, given: object, least: int, most: int | None = None) -> int:
    wanted = f"a whole number from {least}{'' if most is None else f' to {most}'}"
    return int(_within(name, given, Integral, least, float("inf") if most is None else most, wanted))


def switch(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise InputError(f"{name} must be True or False, not {_shown(given)}", field=name)
    return given


def _within(name: str, given: Any, kind: type, least: float, most: float, wanted: str) -> Any:
    if isinstance(given, bool) or not isinstance(given, kind) or not least <= given <= most:  # type: ignore[operator]
        raise InputError(f"{name} must be {wanted}, not {_shown(given)}", field=name.split()[-1])
    return given


def _shown(given: object) -> str:
    try:
        return f"{given!r:.80}"
    except ValueError:  # Python prints no number of over 4300 digits
        return "a number so long"


def _token(name: str, given: object) -> int:
    if type(given) is int and 0 <= given <= _LARGEST_ID:
        return given
    return int(_within(f"each token of {name}", given, Integral, 0, _LARGEST_ID, "an id, a whole number from 0 up"))


def _breakers(given: object) -> frozenset[int]:
    if not isinstance(given, Set | list | tuple):
        raise InputError(f"dry_breakers must be a set of token ids, not {_shown(given)}")
    return frozenset(_token("dry_breakers", token) for token in given)


def _bias(given: object) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {_shown(given)}", field="logit_bias")
    limits = -LARGEST_BIAS, LARGEST_BIAS, f"between -{LARGEST_BIAS} and {LARGEST_BIAS}"
    return {
        _token("logit_bias", token): float(_within("each value of logit_bias", bias, Real, *limits))
        for token, bias in given.items()
    }
