"""What a step's logits are to give: tokens and scores that the device has been asked for, and the host has not read."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tailbite.engine.grammar import masks_of
from tailbite.engine.planning import Work
from tailbite.engine.request import Request
from tailbite.engine.sampler import Choice, Chosen, Sampler
from tailbite.engine.scores import Scores, score


class Awaited(NamedTuple):
    requests: Sequence[Request] = ()
    choice: Choice | None = None
    scores: Sequence[tuple[Request, int, Scores]] = ()  # with the position of the first row

    @classmethod
    def queued(cls, works: list[Work], logits: Tensor, sampler: Sampler) -> "Awaited":
        rows, scores, row = {}, [], 0
        for work in works:
            request, (_, start, _, count, *_) = work
            row += count
            if request.ended or not request.allowed:
                continue
            if request.is_scoring and (
                targets := request.tokens[start + 1 : min(work.end + 1, request.history.prompt_length)]
            ):
                own = logits[row - count : row - count + len(targets)]
                scores.append((request, start, score(own, targets, request.prompt_logprobs or 0)))
            if work.end == len(request.tokens):
                rows[request] = row - 1
        constrained = {request: request.constraint for request in rows if request.constraint}
        masks = dict(zip(constrained, masks_of(list(constrained.values())), strict=True))
        draws = [request.draw(row, masks.get(request)) for request, row in rows.items()]
        choice = sampler.choose(logits, draws) if draws else None
        for place, request in enumerate(rows):
            request.awaited = place
        return cls(list(rows), choice, scores)

    def read(self) -> list[tuple[Request, Chosen]]:
        """Waits for these, but not for what has been queued since. The requests get their scores."""
        for request, start, found in self.scores:
            request.scores += found.wait()[len(request.scores) - start :]  # one that was set back scores some twice
        return list(zip(self.requests, self.choice.wait() if self.choice else [], strict=True))
