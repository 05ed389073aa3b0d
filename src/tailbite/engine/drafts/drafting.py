"""How many drafts a step checks, and which of them stand.

A token depends only on its logits, its text and its place. So each row draws the token that it would have drawn in a
step of its own, and a draft stands if it is that token. No drafter can change an answer.
"""

from collections.abc import Callable, Sequence
from typing import cast

from tailbite.engine.awaited import Awaited
from tailbite.engine.buckets import CHECKED_ROWS, DEPTHS
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner
from tailbite.engine.sampler import Choice, Sampler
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
        self._queued: dict[Request, memory.Chunk] = {}  # in the step whose choice has not been queued yet

    def depth(self, running: Sequence[Request]) -> int:
        """The rows for each request that promise most tokens in a time. It reads no clock, so a run can be repeated.

        It is 0 if these cannot all take a step of this kind, even with one row, before their tokens have been read.
        """
        requests = [request for request in running if request.wants_more]
        most = min(self.drafter.most + 1, CHECKED_ROWS // max(len(requests), 1))
        if most < 2 or (most := min(most, min(map(self._most_rows, requests), default=0))) < 1:
            return 0
        chances = [self.drafter.chance(request) for request in requests if request.forced is None]

        def pace(depth: int) -> float:
            tokens = sum(chance**count for chance in chances for count in range(depth))
            return tokens / self.costs.of_step(len(requests), depth, self.drafter.cost, not self.runs_ahead)

        return max((1, *(depth for depth in DEPTHS if depth <= most)), key=pace) if any(chances) else 1

    @property
    def runs_ahead(self) -> bool:
        return self._runner.runs_ahead and self.drafter.runs_ahead

    def _most_rows(self, request: Request) -> int:
        length = request.length
        if length - _sequence(request).length != 1 or length < _SHORTEST or not request.written or request.suspect:
            return 0
        if request in self._barred:
            return 0
        end = request.history.prompt_length + request.max_new_tokens
        end = min(end, self._switch - request.lead + 1) if length + request.lead <= self._switch else end
        return end - length - request.awaited_drafts

    def find_room(self, running: Sequence[Request], depth: int) -> bool:
        """No request is set back for the sake of drafts."""
        requests = [request for request in running if request.wants_more]
        try:
            self._runner.memory.extend(list(map(_sequence, requests)), [_furthest(r, depth) for r in requests])
        except CapacityError:
            return False
        return True

    def check(self, requests: list[Request], depth: int, choice: Choice | None) -> Callable[[Sampler], Awaited]:
        """Queues the step. The function queues the choice of its tokens, once those of `choice` have been taken."""
        chunks = [
            memory.Chunk(
                _sequence(r), r.length - 1, r.tokens[-1:] * depth, depth, r.length + r.lead, r.awaited, r.shift
            )
            for r in requests
        ]  # fmt: skip
        guesses = self.drafter.propose(requests, depth - 1) if depth > 1 else None
        logits, fetched = self._runner.check(chunks, choice, guesses, max(_furthest(r, depth) for r in requests))
        self._queued = dict(zip(requests, chunks, strict=True))

        def choose(sampler: Sampler) -> Awaited:
            queued, self._queued = self._queued, {}
            rows = {
                request: (depth * number, ids[1:])
                for number, (request, ids) in enumerate(zip(requests, fetched().tolist(), strict=True))
                if request in queued and request.allowed
            }
            self._runner.memory.commit(list(map(_sequence, rows)), [1] * len(rows))  # a first row stands in any case
            return Awaited.checking(rows, logits, sampler)

        return choose

    def keep(self, request: Request, drafted: int, stood: int, taken: int) -> None:
        """Of its drafts so many stood, and it has taken so many of those. Its sequence never counted the others."""
        if (chunk := self._queued.get(request)) is not None:
            self._runner.memory.note_written(chunk.sequence, chunk.start + stood + len(chunk.tokens))
            if taken < stood:  # the step that is under way starts too late
                del self._queued[request]
        if request.sequence is not None:  # or else it has been set back
            self._runner.memory.commit([request.sequence], [taken])
            self.drafter.learn(request, drafted, taken)
        request.drafted, request.accepted = request.drafted + drafted, request.accepted + taken
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + taken

    def bar(self, request: Request) -> None:
        """No later step with it has drafts, and its sequence keeps no row of those that have not been taken."""
        self._barred.add(request)
        self._queued.pop(request, None)
        if request.sequence is not None:
            request.sequence.length = min(request.sequence.length, len(request.tokens) - 1)

    def forget(self, request: Request) -> None:
        self._barred.discard(request)
        self._queued.pop(request, None)
        self.drafter.forget(request)


def _sequence(request: Request) -> memory.Sequence:
    return cast(memory.Sequence, request.sequence)


def _furthest(request: Request, depth: int) -> int:
    """Where its next step ends if all drafts that are awaited stand."""
    return request.length - 1 + request.awaited_drafts + depth
