"""The mixer of GLM-5: latent attention over the tokens that an indexer picks for each query.

Past the indexer's `top_k` it is plain torch, one request at a time, for which the host reads the step's lengths.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.attention import PagedKV
from tailbite.attention.latent import Expansion, restored
from tailbite.cache import Pages, Rotary
from tailbite.layers.latent import LatentAttention
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.memory.page_table import pages_for
from tailbite.memory.state import PagedLayer, Views
from tailbite.memory.step import Step

_SCRATCH_NUMBERS = 32 << 20  # of the scores, or of the picked tokens, of the queries that are taken together


@dataclass(eq=False)
class Indexer:
    """Token t scores the sum over heads of weights(x) relu(queries(low) . key_norm(keys(x_t))).

    RoPE turns the first channels of its queries and keys. The pages hold its key after the shared key.
    """

    queries: Linear
    keys: Linear
    key_norm: Norm
    weights: Linear
    size: int

    def weigh(self, x: Tensor) -> Tensor:
        """transformers may keep this one layer in fp32."""
        return joined(self.weights([x.to(getattr(self.weights.layers[0], "weight", x).dtype)]))


class _Request(NamedTuple):
    is_prompt: bool
    number: int  # among the singles or the prompts
    seat: int  # in the exact tokens and the centring of its view
    rows: range
    length: int
    table_start: int  # of a prompt

    def positions(self, rows: range, device: torch.device) -> Tensor:
        """[rows, 1]"""
        return torch.arange(rows.start, rows.stop, device=device)[:, None] + (self.length - self.rows.stop)


@dataclass(eq=False, kw_only=True)
class IndexedAttention(LatentAttention):
    """A layer with no indexer takes the tokens that the last one picked."""

    indexer: Indexer | None
    top_k: int
    waits = True  # so no step is captured

    def _mix(self, x: Tensor, norm: Norm | None, step: Step, pages: PagedLayer) -> Tensor:
        x, indexer, up = norm(x) if norm else x, self.indexer, self._expansion(pages)
        low, q, latents, keys = self._project(x, None, pages.needs.dtype)
        turned, turn = q[..., self.key_size :], Rotary(q, *step.turns[self.rope], adjacent=self.adjacent)
        if indexer is not None:
            own = turn.apply(indexer.key_norm(joined(indexer.keys([x])))[:, None], None)
            keys, turned = torch.cat([keys, own.to(keys.dtype)], 2), functional.pad(turned, (0, indexer.size))
        views = pages.store(step, keys, latents, self._rotary(turned, step, up))
        if indexer is not None:
            q[..., self.key_size :] = turned[..., : self._turned_size]
        requests = _requests(step)
        if all(request.length <= self.top_k for request in requests):
            return self._attend(q, turned, views, step, up)

        if indexer is not None:
            queries = joined(indexer.queries([low], norm=self.query_norm)).unflatten(1, (-1, indexer.size))
            queries, weights = turn.apply(queries, None), indexer.weigh(x)
        out = q.new_zeros(*q.shape[:2], self.value_size)
        for request in requests:
            view = _alone(views, request)
            keys, latents = (each[:, 0] for each in restored(view, q.dtype))
            keys, index_keys = keys.tensor_split([self._turned_size], 1)
            if indexer is not None:
                step.carried[request] = self._pick(queries, weights, index_keys, view, request)
            self._attend_picked(q, keys, latents, step.carried[request].to(q.device), view, request, up, out)
            del keys, index_keys, latents
        return out

    def _pick(self, queries: Tensor, weights: Tensor, keys: Tensor, view: PagedKV, request: _Request) -> Tensor:
        """[the request's rows, at most top_k] positions. A query with fewer tokens also gets some that follow it."""
        tokens, picked = torch.arange(request.length, device=keys.device), []
        keys = keys[_places(view, tokens[-1], tokens)].float().T
        for rows, span in _spans(request.rows, queries.shape[1] * request.length):
            scores = (weights[span, None].float() @ (queries[span].float() @ keys).relu_())[:, 0]
            scores.masked_fill_(tokens > request.positions(rows, keys.device), -torch.inf)
            picked.append(scores.topk(min(self.top_k, request.length), sorted=False).indices.int())
        return torch.cat(picked)

    def _attend_picked(
        self, q: Tensor, keys: Tensor, latents: Tensor, picked: Tensor, view: PagedKV, request: _Request,
        up: Expansion, out: Tensor,
    ) -> None:  # fmt: skip
        for rows, span in _spans(request.rows, picked.shape[1] * (latents.shape[1] + keys.shape[1])):
            positions = request.positions(rows, q.device)
            tokens = picked[rows.start - request.rows.start :][: len(rows)]
            places = _places(view, positions, tokens.minimum(positions))
            values = latents[places].float()
            scores = (q[span, :, self.key_size :].float() @ keys[places].float().mT).baddbmm_(
                up.absorb(q[span]).float(), values.mT
            )
            weights = scores.mul_(self.scale).masked_fill_((tokens > positions)[:, None], -torch.inf).softmax(2)
            up.values((weights @ values).to(q.dtype), out[span])

    @property
    def _stored_key_size(self) -> int:
        return self._turned_size + (self.indexer.size if self.indexer else 0)


def _requests(step: Step) -> list[_Request]:
    """Those that are not idle. The first layer on each device waits for it here."""
    if _Request not in step.derived:
        host = step.on(torch.device("cpu"))
        seats, starts, table_starts = (
            x.tolist() for x in (host.singles.seats, host.prompts.starts, host.prompts.table_starts)
        )
        singles, rows = enumerate(host.singles.lengths.tolist()), host.singles.starts.tolist()
        found = [_Request(False, n, seats[n], range(*rows[n : n + 2]), length, 0) for n, length in singles if length]
        for n, length in enumerate(host.prompts.lengths.tolist()):
            found += [_Request(True, n, n, range(*starts[n : n + 2]), length, table_starts[n])] if length else []
        step.derived[_Request] = found
    return step.derived[_Request]


def _alone(views: Views, request: _Request) -> PagedKV:
    """The view of one request, as `restored` takes it."""
    view, seat = views[request.is_prompt], slice(request.seat, request.seat + 1)
    assert view is not None
    table = view.table[request.table_start :] if request.is_prompt else view.table[request.number]
    table, exact = table[: pages_for(request.length)], view.exact
    return PagedKV(
        view.pages, table, view.lengths[request.number, None],
        table_starts=torch.arange(2, device=table.device) * len(table),
        exact=exact and replace(exact, pages=Pages(*(each[seat] for each in exact.pages.tensors))),
        centring=view.centring and view.centring.select(seat),
    )  # fmt: skip


def _places(view: PagedKV, positions: Tensor, tokens: Tensor) -> Tensor:
    """The rows of `restored` from which queries at these positions read these tokens."""
    if (exact := view.exact) is None:
        return tokens
    copies = exact.slots(0, tokens) + len(view.table) * view.pages.page_size
    return copies.where((tokens < exact.first) | (positions - tokens < exact.latest), tokens)


def _spans(rows: range, numbers: int) -> Iterator[tuple[range, slice]]:
    """As many rows at a time as scratch memory holds, if each takes so many numbers."""
    most = max(_SCRATCH_NUMBERS // numbers, 1)
    for start in range(rows.start, rows.stop, most):
        stop = min(start + most, rows.stop)
        yield range(start, stop), slice(start, stop)
