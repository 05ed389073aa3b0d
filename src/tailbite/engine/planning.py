"""Which tokens of which requests the next step computes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tailbite.engine.images.placed import uncut, with_images
from tailbite.engine.request import Request
from tailbite.memory.sequence import Chunk
from tailbite.memory.step import Limits

_BORROWED_RINGS = 2  # each prompt borrows a ring as wide as the longest, and all may have so many times a step's rows
_LEAST_START = 64  # tokens that are worth starting another prompt for


class Work(NamedTuple):
    request: Request
    chunk: Chunk

    @property
    def end(self) -> int:
        return self.chunk.start + len(self.chunk.tokens)


def work_for(request: Request, count: int) -> Work:
    sequence = request.sequence
    assert sequence is not None
    start, length = sequence.length, request.length
    count = uncut(request.images, start, count) if request.images else count
    tokens = request.tokens[start : start + count] or (0,)
    logits = count if request.is_scoring else int(count == 1 or start + count == length)
    chunk = Chunk(sequence, start, tokens, logits, length + request.lead, request.awaited)
    return Work(request, with_images(chunk, request.images) if request.images else chunk)


def share_out(wishes: Sequence[tuple[Request, int]], limits: Limits) -> list[tuple[Request, int]]:
    """Divides a step's rows among prompts, given by age with the tokens that each could take.

    The oldest gets at least half. Others pass it only if their wish can be met, so a short prompt does not wait for a
    long one, and long ones end one after another.
    """
    (oldest, wish), rows = wishes[0], limits.rows
    taken: dict[Request, int] = {}
    held = min(wish, max(rows // 2, 1))

    def has_place(longest: int) -> bool:
        count, longest = len(taken) + 2, max(longest, min(wish, rows), *taken.values(), 0)
        return count <= limits.prompts and (limits.has_all_rings or count * longest <= _BORROWED_RINGS * rows)

    left = rows
    for request, count in wishes[1:]:
        if count <= left - held and has_place(count):
            taken[request], left = count, left - count
    first = min(wish, left)
    following = next((request for request, _ in wishes[1:] if request not in taken), None)
    if following is not None and left - first >= _LEAST_START and has_place(left - first):
        taken[following] = min(dict(wishes)[following], left - first)
    return [(oldest, first), *taken.items()]


def plan(
    running: Sequence[Request], limits: Callable[[int, int, int, bool], Limits], most_at_once: Callable[..., int | None]
) -> list[Work]:
    """A token for each request that is answering, and then chunks of prompts. Chunks of one token come first."""
    ready = [request for request in running if request.wants_more]
    ready = [next(request for request in ready if request.suspect)] if any(r.suspect for r in ready) else ready
    works, wishes, deepest = [], [], 0
    for request in ready:
        assert request.sequence is not None
        done = request.sequence.length
        if request.length - done == 1:
            works.append(work_for(request, 1))
        else:
            end = min(request.length, next((length for length in request.snapshots if length > done), request.length))
            wishes.append((request, min(end - done, most_at_once(request.sequence) or end)))
            deepest = deepest or done
    if wishes:
        allowed = limits(len(works), len(wishes), deepest, any(request.is_scoring for request, _ in wishes))
        works += [work_for(*share) for share in share_out(wishes, allowed)]
        works.sort(key=lambda work: len(work.chunk.tokens) > 1)
    return works
