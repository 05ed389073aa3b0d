"""The log-probabilities of tokens that are given, such as a prompt's."""

from array import array
from collections.abc import Callable
from typing import NamedTuple, cast

from torch import Tensor

from tailbite.engine.sampler import Draw, History, Sampler
from tailbite.engine.sampling import Logprobs, Sampling


class Scores(NamedTuple):
    wait: Callable[[], list[Logprobs]]  # for these scores, and not for what has been queued since


def score(logits: Tensor, targets: "array[int]", top: int) -> Scores:
    """Of one target in each row of logits [rows, vocabulary], and of its `top` likeliest. The host waits for no GPU."""
    history = History(Sampling(temperature=0, seed=0, logprobs=top), array("i"))
    draws = [Draw(row, history, forced=target) for row, target in enumerate(targets)]
    choice = Sampler(logits.device).choose(logits, draws)
    return Scores(lambda: [cast(Logprobs, chosen.logprobs) for chosen in choice.wait()])
