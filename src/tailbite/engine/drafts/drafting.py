"""How many drafts a step checks, and which of them stand.

A token depends only on its logits, its text and its place. So each row draws the token that it would have drawn in a
step of its own, and a draft stands if it is that token. No drafter can change an answer.
"""

from collections.abc import Callable, Sequence
from typing import cast

from tailbite.engine.buckets import CHECKED_ROWS, DEPTHS
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner
from tailbite.engine.sampler import Chosen, Draw, Sampler
from tailbite.errors import CapacityError
from tailbite.memory import sequence as memory
from tailbite.memory.exact_tokens import MOST_EXACT

_SHORTEST = MOST_EXACT + 2  # tokens of a text, so that no statistics see a draft


class Drafting:
    """`switch` is the length at which LongRoPE turns all keys otherwise. The memory can take back `drafter.most`."""

    def __init__(self, runner: FusedRunner, drafter: Drafter, costs: Costs, switch: int | None) -> None:
        self.drafter, self.costs, self.drafted, self.accepted = drafter, costs, 0, 0
        self._runner, self._switch = runner, switch or 0
        self._barred: set[Request] = set()

    def depth(self, running: Sequence[Request]) -> int:
        """The rows for each request that promise most tokens in a time. It reads no clock, so a run can be repeated."""
        requests = [request for request in running if request.wants_more]
        most = min(self.drafter.most + 1, CHECKED_ROWS // max(len(requests), 1))
        if most < 2 or (most := min(most, min(map(self._most_rows, requests), default=1))) < 2:
            return 1
        chances = [self.drafter.chance(request) for request in requests if request.forced is None]

        def pace(depth: int) -> float:
            tokens = sum(chance**count for chance in chances for count in range(depth))
            return tokens / self.costs.of_step(len(requests), depth, self.drafter.cost)

        return max((1, *(depth for depth in DEPTHS if depth <= most)), key=pace) if any(chances) else 1

    def _most_rows(self, request: Request) -> int:
        length = request.length
        if length - _sequence(request).length != 1 or length < _SHORTEST or not request.written or request.suspect:
            return 1
        if request in self._barred:
            return 1
        left = request.history.prompt_length + request.max_new_tokens - length
        return min(left, self._switch - length - request.lead + 1) if length + request.lead <= self._switch else left

    def find_room(self, running: Sequence[Request], depth: int) -> bool:
        """No request is set back for the sake of drafts."""
        sequences = [_sequence(request) for request in running if request.wants_more]
        try:
            self._runner.memory.extend(sequences, [sequence.length + depth for sequence in sequences])
        except CapacityError:
            return False
        return True

    def check(self, requests: list[Request], depth: int, sampler: Sampler) -> Callable[[], list[list[Chosen]]]:
        """Queues the step. The function gives each request's tokens, up to the first that is not its draft."""
        chunks = [
            memory.Chunk(
                _sequence(r), r.length - 1, r.tokens[-1:] * depth, depth, r.length + r.lead, shift=r.shift
            )
            for r in requests
        ]  # fmt: skip
        logits, fetched = self._runner.check(chunks, self.drafter.propose(requests, depth - 1))

        def wait() -> list[list[Chosen]]:
            drafts = fetched().tolist()
            draws = [_draws(request, depth * number, drafts[number]) for number, request in enumerate(requests)]
            chosen = iter(sampler.choose(logits, [draw for own in draws for draw in own]).wait())
            return [_standing([next(chosen) for _ in own], guess) for own, guess in zip(draws, drafts, strict=True)]

        return wait

    def keep(self, request: Request, drafted: int, taken: int) -> None:
        """The request has taken so many tokens. Its sequence never counted the other rows, so none is taken back."""
        self._runner.memory.commit([_sequence(request)], [taken])
        self.drafter.learn(request, drafted, taken - 1)
        request.drafted, request.accepted = request.drafted + drafted, request.accepted + taken - 1
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + taken - 1

    def bar(self, request: Request) -> None:
        """No later step with it has drafts."""
        self._barred.add(request)

    def forget(self, request: Request) -> None:
        self._barred.discard(request)
        self.drafter.forget(request)


def _sequence(request: Request) -> memory.Sequence:
    return cast(memory.Sequence, request.sequence)


def _draws(request: Request, first_row: int, drafts: list[int]) -> list[Draw]:
    """None follows a draft that would end the answer or break its grammar."""
    drafts = drafts[: next((n for n, token in enumerate(drafts) if token in request.stop_tokens), None)]
    masks = request.constraint.along(drafts) if request.constraint else [None] * (len(drafts) + 1)
    return [request.draw(first_row + count, mask, drafts[:count]) for count, mask in enumerate(masks)]


def _standing(chosen: list[Chosen], drafts: list[int]) -> list[Chosen]:
    """A fault after the first token is left to the next step, since the caller may stop before it."""
    count = 1
    while count < len(chosen) and chosen[count - 1].token == drafts[count - 1] and not chosen[count].fault:
        count += 1
    return chosen[:count]
