"""Attention on a CPU: a running softmax over blocks of keys, so that memory does not grow with queries x keys."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tailbite.attention.problem import Problem, Request
from tailbite.attention.reference import apply_rope
from tailbite.cache import codes
from tailbite.cache.cpu import gather
from tailbite.cache.pages import Pages
from tailbite.runtime.recording import unrecorded, whole

# Of a request, for the numba kernel. torch multiplies more quickly than it does, but unpacks slowly.
FEW_QUERIES, FEW_PACKED_QUERIES = 4, 16
QUERY_BLOCK = 128
KEY_BLOCK = 1024


def run(problem: Problem, out: Tensor, lse: Tensor | None) -> None:
    with unrecorded():  # the kernel reads lengths and seats again, and a step's rows stay where they are
        from tailbite.attention.cpu import decode as cpu_decode  # importing tailbite does not load numba

        requests = problem.each_request
    few = FEW_PACKED_QUERIES if problem.pages.keys.bits or problem.pages.values.bits else FEW_QUERIES
    most = few if cpu_decode.serves(problem) else 0
    if short := [request for request in requests if 0 < request.queries <= most]:
        cpu_decode.run(problem, short, out, lse)
    if any(request.queries > most for request in requests):
        whole(lambda: _run_long(replace(problem), most, out, lse))  # a copy reads the lengths anew


def _run_long(problem: Problem, most: int, out: Tensor, lse: Tensor | None) -> None:
    for request in (request for request in problem.each_request if request.queries > most):
        for start in range(request.rows.start, request.rows.stop, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, request.rows.stop)
            block = _QueryBlock(problem, request, range(start - request.rows.start, stop - request.rows.start))
            with torch.autocast("cpu", enabled=False):
                block.attend(out[start:stop], None if lse is None else lse[start:stop])


def _pieces(start: int, stop: int) -> Iterator[range]:
    return (range(at, min(at + KEY_BLOCK, stop)) for at in range(start, stop, KEY_BLOCK))


class _QueryBlock:
    """Some queries of one request. Tensors are fp32 [kv heads, group * queries, ...]."""

    @torch.no_grad()
    def __init__(self, problem: Problem, request: Request, rows: range) -> None:
        self.problem, self.request, self.rows = problem, request, rows
        offset = request.length - request.queries
        self.positions = torch.arange(offset + rows.start, offset + rows.stop)
        own = slice(request.rows.start + rows.start, request.rows.start + rows.stop)
        q = problem.q[own].float() * problem.host_scale()
        if problem.rope is not None:
            q = apply_rope(q, self.positions, problem.rope)
        self.q, self.value_q = self._by_head(q), None
        if problem.value_queries is not None:
            self.value_q = self._by_head(problem.value_queries[own].float() * problem.host_scale())

    def _by_head(self, q: Tensor) -> Tensor:
        return q.transpose(0, 1).reshape(self.problem.pages.heads, -1, q.shape[2])

    @torch.no_grad()
    def attend(self, out: Tensor, lse: Tensor | None) -> None:
        problem = self.problem
        state = None
        for scores, values, paged in self._blocks():
            top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
            weights = scores.sub_(top).exp_()
            total, sums = weights.sum(-1, keepdim=True), weights @ values
            if paged and problem.pages.values.bits:
                sums = codes.rotate(sums)[..., : out.shape[2]]
            if paged and problem.centring is not None:
                sums = sums + total * problem.centring.value_mean[self.request.seat, :, None]
            state = (top, total, sums) if state is None else _join(state, (top, total, sums))
        if state is None:
            zeros = self.q.new_zeros(*self.q.shape[:2], 1)
            state = (zeros + torch.finfo(torch.float32).min, zeros, zeros.expand(-1, -1, out.shape[2]))
        if problem.sinks is not None:
            sinks = problem.sinks.float().repeat_interleave(len(self.rows)).view_as(state[0])
            state = _join(state, (sinks, torch.ones(()), torch.zeros(())))
        top, total, sums = state
        # A row that sees a key has a total of at least 1.
        result = sums * (float(problem.v_scale) / total.clamp(min=1))
        out.copy_(result.view(-1, len(self.rows), out.shape[2]).transpose(0, 1))
        if lse is not None:
            lse.copy_((top + total.log()).view(-1, len(self.rows)).T)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """The masked scores and the values of each block of keys, and whether they come from the pages."""
        problem, request, exact = self.problem, self.request, self.problem.exact
        seen = problem.keys_seen(request, self.rows)
        first, latest = (0, 0) if exact is None else (exact.first, exact.latest)
        own_stop = request.length - request.queries + self.rows.stop
        for piece in _pieces(max(seen.start, first), seen.stop if exact is None else own_stop - latest):
            keys = torch.arange(piece.start, piece.stop)
            scores, values = self._read(problem.pages, problem.slots(request, keys), keys, paged=True)
            yield self._bias_and_mask(scores, keys, paged=True), values, True
        if exact is not None and seen:
            recent = max(seen.start, first, own_stop - len(self.rows) + 1 - latest)
            keys = torch.tensor([*range(seen.start, min(first, seen.stop)), *range(recent, seen.stop)])
            scores, values = self._read(exact.pages, exact.slots(request.seat, keys), keys, paged=False)
            yield self._bias_and_mask(scores, keys, paged=False), values, False

    def _read(self, pages: Pages, slots: Tensor, keys: Tensor, *, paged: bool) -> tuple[Tensor, Tensor]:
        q, rope, seat = self.q, self.problem.rope, self.request.seat
        centring = self.problem.centring if paged else None
        k, v = gather(pages.keys, slots), gather(pages.values, slots).transpose(0, 1)
        if rope is not None:
            if pages.keys.bits:
                k = codes.rotate(k)[..., : q.shape[2]]
            if centring is not None:
                k = k * centring.key_spread[seat] + centring.key_mean[seat]
            return q @ apply_rope(k, keys, rope).permute(1, 2, 0), v
        if centring is not None:
            q = q * centring.key_spread[seat, :, None]
        scores = (codes.rotate(q) if pages.keys.bits else q) @ k.permute(1, 2, 0)
        if centring is not None:
            scores += self.q @ centring.key_mean[seat, :, :, None]
        if self.value_q is not None:
            scores.baddbmm_(codes.rotate(self.value_q) if pages.values.bits else self.value_q, v.mT)
            if centring is not None:
                scores += self.value_q @ centring.value_mean[seat, :, :, None]
        return scores, v

    def _bias_and_mask(self, scores: Tensor, keys: Tensor, *, paged: bool) -> Tensor:
        problem, exact = self.problem, self.problem.exact
        by_head = scores.view(-1, len(self.rows), len(keys))
        if problem.alibi is not None:
            origins = torch.arange(self.rows.start, self.rows.stop) if problem.alibi_from_row else self.positions
            by_head += problem.alibi.float()[:, None, None] * (keys - origins[:, None])
        if problem.soft_cap is not None:
            scores.div_(problem.soft_cap).tanh_().mul_(problem.soft_cap)
        if problem.mask is not None:
            rows = torch.arange(self.rows.start, self.rows.stop)
            by_head.masked_fill_(~problem.mask_at(self.request, rows, keys), -torch.inf)
        if len(self.rows) > 1:  # a single query was given only the keys that it sees
            age = self.positions[:, None] - keys
            hidden = keys > problem.last_seen(self.request, self.rows)[:, None]
            if problem.window is not None:
                hidden |= age >= problem.window
            if exact is not None:
                hidden |= ((keys < exact.first) | (age < exact.latest)) == paged
            by_head.masked_fill_(hidden, -torch.inf)
        return scores


def _join(a: tuple[Tensor, Tensor, Tensor], b: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Adds two states of (largest score, sum of weights, weighted sum of values)."""
    top = torch.maximum(a[0], b[0])
    share_a, share_b = (a[0] - top).exp_(), (b[0] - top).exp_()
    return top, a[1] * share_a + b[1] * share_b, a[2] * share_a + b[2] * share_b


def merge_states(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    lse.copy_(lses.logsumexp(1))
    weighted = outs * (lses - lse[:, None]).exp()[..., None]
    out.copy_(weighted.masked_fill(lses.isneginf()[..., None], 0).sum(1))
