"""What a step's logits are to give: tokens and scores that the device has been asked for, and the host has not read."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, repeat, takewhile
from typing import NamedTuple

from torch import Tensor

from tailbite.engine.grammar import masks_of
from tailbite.engine.planning import Work
from tailbite.engine.request import Request
from tailbite.engine.sampler import Choice, Chosen, Draw, Sampler
from tailbite.engine.scores import Scores, score


class Awaited(NamedTuple):
    requests: Sequence[Request] = ()
    choice: Choice | None = None
    scores: Sequence[tuple[Request, int, Scores]] = ()  # with the position of the first row
    drafted: int = 0  # for each request, in the step
    drafts: Sequence[Sequence[int]] = ()  # those of each that have a draw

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
            request.awaited, request.awaited_drafts = place, 0
        return cls(list(rows), choice, scores)

    @classmethod
    def checking(cls, rows: Mapping[Request, tuple[int, list[int]]], logits: Tensor, sampler: Sampler) -> "Awaited":
        """Of a step in which each request has a first row, and drafts in the rows that follow."""
        own = {request: _draws(request, *each) for request, each in rows.items()}
        choice = sampler.choose(logits, [draw for draws in own.values() for draw in draws])
        for (request, draws), place in zip(own.items(), accumulate(map(len, own.values()), initial=0), strict=False):
            request.awaited, request.awaited_drafts = place, len(draws) - 1
        drafted = max((len(drafts) for _, drafts in rows.values()), default=0)
        return cls(list(own), choice, (), drafted, [draws[-1].drafts for draws in own.values()])

    def read(self) -> list[tuple[Request, list[Chosen]]]:
        """Waits for these, but not for what has been queued since. The requests get their scores.

        A request's tokens go up to the first that is not its draft.
        """
        for request, start, found in self.scores:
            request.scores += found.wait()[len(request.scores) - start :]  # one that was set back scores some twice
        chosen = self.choice.wait() if self.choice else []
        return [
            (request, _standing(chosen[request.awaited : request.awaited + len(drafts) + 1], drafts))
            for request, drafts in zip(self.requests, self.drafts or repeat(()), strict=False)
        ]


def _draws(request: Request, first_row: int, drafts: list[int]) -> list[Draw]:
    """None follows a forced token, or a draft that would end the answer or break its grammar.

    The step ahead thus starts no later than at an answer's last token, and a recurrent state can go back to there.
    """
    drafts = request.listener.before_end(drafts)
    drafts = list(takewhile(lambda token: request.forced is None and token not in request.stop_tokens, drafts))
    masks = request.constraint.along(drafts) if request.constraint else [None] * (len(drafts) + 1)
    return [request.draw(first_row + count, mask, drafts[:count]) for count, mask in enumerate(masks)]


def _standing(chosen: list[Chosen], drafts: Sequence[int]) -> list[Chosen]:
    """As `take_unread` counts them. A later token's fault is left to the next step, as the caller may stop sooner."""
    count = 1
    while count < len(chosen) and chosen[count - 1].token == drafts[count - 1]:
        if chosen[count - 1].fault or chosen[count].fault:
            break
        count += 1
    return chosen[:count]
