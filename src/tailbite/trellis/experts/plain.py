"""A mixture of experts in plain torch around any linear kernel: the definition of the result, and a CPU's router."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch.nn import functional

from tailbite.rowwise.reference import Activation, Norm


class Stack(NamedTuple):
    """One projection of many experts: the tensors of a TrellisLinear, each with a first axis of experts."""

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    codebook: str
    bias: torch.Tensor | None = None


class Experts(NamedTuple):
    """MLPs, down(activation(gate(x), up(x))) or down(activation(up(x))), with `inner` as their true middle size.

    The kernels take in an `Activation`. Any other function runs in torch, between the products.
    """

    gate: Stack | None
    up: Stack
    down: Stack
    inner: int
    activation: Activation | Callable[..., torch.Tensor]
    numbers: torch.Tensor | None  # int32: where each id lies in the stacks, or -1. None: at the id itself
    # Without `numbers`: the stacks of one more expert, coded as the others are. Its id follows theirs.
    extra: tuple[Stack, ...] = ()

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return (self.up, self.down) if self.gate is None else (self.gate, self.up, self.down)

    @property
    def known(self) -> int:
        """Ids from this on, and negative ones, name no expert."""
        return (self.up.trellis if self.numbers is None else self.numbers).shape[0] + bool(self.extra)


RULES = ("softmax", "biased", "scaled", "sigmoid", "root")


class Rule(NamedTuple):
    """How logits give scores, and what the `numbers` of the experts do. Its kinds:

    - "softmax": the scores are a softmax of the logits.
    - "biased": the same, after the numbers are added to the logits.
    - "scaled": the same, after the logits are multiplied by `scale`. The numbers multiply the final weights.
    - "sigmoid": the scores are sigmoid(logits). The choice goes by score + number, and the weights by the score alone.
      `scale` multiplies the final weights. The last fields are for this kind and the next.
    - "root": the same, with scores of sqrt(softplus(logits)).
    """

    kind: str = "softmax"
    numbers: torch.Tensor | None = None  # fp32 [experts], contiguous
    scale: float = 1.0
    groups: int = 1  # equal runs of experts
    top_groups: int = 1  # the choice stays within so many groups: those whose best two experts sum highest
    cap: float = 0.0  # if positive, the logits first become cap * tanh(logits / cap)
    table: torch.Tensor | None = None  # int64 [vocabulary, top_k], contiguous: the choice, by the row's token


class Router(NamedTuple):
    """Picks `top_k` experts for a row. Their weights are their scores, divided by the sum of those if `normalize`."""

    weight: torch.Tensor  # [experts, hidden]
    top_k: int
    normalize: bool
    rule: Rule = Rule()
    shared_gate: torch.Tensor | None = None  # [1, hidden]: a shared expert weighs sigmoid(shared_gate x)
    lists_shared: bool = False  # the shared expert is each row's last choice, with the id that follows the others'


class Shared(NamedTuple):
    """What an expert that takes every row adds to a mixture."""

    outputs: torch.Tensor  # [rows, hidden], of the type of x
    gates: torch.Tensor | None  # fp32 [rows]: their weights. None: 1


# int32 ids and fp32 weights [rows, top_k], best first or in a table's order, and an unlisted shared expert's `gates`
Choice = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def _normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if norm is None:
        return x
    return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype) + norm.offset, norm.epsilon)


def _logits(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.mm(x, weight.to(x.dtype).T, out=x.new_empty(len(x), len(weight)))  # `out` keeps autocast away


def _by_softmax(logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    kind, numbers, scale = router.rule[:3]
    if numbers is not None:
        logits = logits + numbers if kind == "biased" else logits * scale
    best, ids = logits.topk(router.top_k)
    weights = best.softmax(1) if router.normalize else logits.softmax(1).gather(1, ids)
    return ids, weights * numbers[ids] if kind == "scaled" and numbers is not None else weights


def _best(merits: torch.Tensor, top_k: int, rule: Rule) -> torch.Tensor:
    if rule.top_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        losers = grouped.topk(2).values.sum(2).topk(rule.groups - rule.top_groups, largest=False).indices
        merits = grouped.scatter(1, losers[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    return merits.topk(top_k).indices


def _by_scores(logits: torch.Tensor, router: Router, tokens: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    rule = router.rule
    logits = (logits / rule.cap).tanh() * rule.cap if rule.cap > 0 else logits
    scores = logits.sigmoid() if rule.kind == "sigmoid" else functional.softplus(logits).sqrt()
    if rule.table is None:
        ids = _best(scores + cast(torch.Tensor, rule.numbers), router.top_k, rule)
    else:
        ids = rule.table.index_select(0, cast(torch.Tensor, tokens))
    weights = scores.gather(1, ids)
    if router.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # every score may have underflowed
    return ids, weights * rule.scale


@torch.no_grad()
def route(x: torch.Tensor, router: Router, norm: Norm | None, tokens: torch.Tensor | None = None) -> Choice:
    """Each row's experts and their weights, computed in fp32 at least. A rule with a table needs the rows' `tokens`."""
    x = _normed(x, norm)
    logits = _logits(x, router.weight)
    by_scores = router.rule.kind in ("sigmoid", "root")
    ids, weights = _by_scores(logits, router, tokens) if by_scores else _by_softmax(logits, router)
    gates = None if router.shared_gate is None else _logits(x, router.shared_gate)[:, 0].sigmoid().float()
    if router.lists_shared:
        ids, weights = functional.pad(ids, (0, 1), value=len(router.weight)), functional.pad(weights, (0, 1), value=1)
        if gates is not None:
            weights[:, -1], gates = gates, None
    return ids.int(), weights.float(), gates


@torch.no_grad()
def mix(
    linear: Callable[..., torch.Tensor],
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    norm: Norm | None,
    residual: torch.Tensor | None,
    shared: Shared | None = None,
) -> torch.Tensor:
    """residual + the weighted sum of each row's experts. `linear` takes the arguments of `linear_reference`."""

    def project(stack: Stack, number: int, inputs: torch.Tensor, width: int) -> torch.Tensor:
        bias = None if stack.bias is None else stack.bias[number]
        return linear(inputs, stack.trellis[number], stack.suh[number], stack.svh[number], bias, stack.codebook, width)

    inputs, top_k, known = _normed(x, norm), ids.shape[1], experts.known
    y = torch.zeros_like(inputs, memory_format=torch.contiguous_format)
    sorted_ids, pairs = ids.flatten().sort(stable=True)
    present, counts = (found.tolist() for found in sorted_ids.unique_consecutive(return_counts=True))
    shares = weights.flatten()[pairs, None].split(counts)
    for number, rows, share in zip(present, (pairs // top_k).split(counts), shares, strict=True):
        if 0 <= number < known and experts.numbers is not None:
            number = int(experts.numbers[number])
        if 0 <= number < known:
            taken, stacks = inputs[rows], experts.stacks
            if experts.extra and number == known - 1:
                stacks, number = experts.extra, 0
            middle = experts.activation(*(project(stack, number, taken, experts.inner) for stack in stacks[:-1]))
            y.index_add_(0, rows, project(stacks[-1], number, middle, x.shape[1]) * share)
    if shared:
        y += shared.outputs if shared.gates is None else shared.outputs * shared.gates[:, None]
    return (y if residual is None else y + residual).to(x.dtype)
