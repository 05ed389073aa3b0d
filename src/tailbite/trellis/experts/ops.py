"""A mixture's two torch operators: `route` chooses experts, and `mix` runs them. Neither checks its arguments."""

from typing import Any

import torch

from tailbite.rowwise.reference import Activation, Norm
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts import routing
from tailbite.trellis.experts.plain import Choice, Experts, Router, Rule, Shared, Stack

_NORM = "Tensor? norm, float epsilon, float offset"
_library = torch.library.Library("tailbite", "FRAGMENT")
_library.define(
    f"route_experts(Tensor x, Tensor router, int top_k, bool normalize, Tensor? shared_gate, bool lists_shared,"
    f" {_NORM}, Tensor? tokens, str rule, Tensor? numbers, float scale, int groups, int top_groups, float cap,"
    " Tensor? table) -> (Tensor, Tensor, Tensor?)"
)
_library.define(
    "mix_experts(Tensor x, Tensor ids, Tensor weights, Tensor?[] stacks, str codebooks, int inner, Tensor? numbers,"
    f" Tensor? residual, bool trusted, Tensor? shared, Tensor? gates, {_NORM},"
    " str activation, bool gated, float limit, bool late, float sharpness, float lift) -> Tensor"
)


def _norm(weight: torch.Tensor | None, epsilon: float, offset: float) -> Norm | None:
    return None if weight is None else Norm(weight, epsilon, offset)


def _route(x: torch.Tensor, weight: torch.Tensor, top_k: int, normalize: bool, *rest: Any) -> Choice:
    gate, lists_shared, norm, epsilon, offset, tokens, *rule = rest
    router = Router(weight, top_k, normalize, Rule(*rule), gate, lists_shared)
    return (routing.route if x.is_cuda else experts_plain.route)(x, router, _norm(norm, epsilon, offset), tokens)


def _route_fake(x: torch.Tensor, weight: torch.Tensor, top_k: int, normalize: bool, *rest: Any) -> Choice:
    gate, lists_shared = rest[:2]
    weights = x.new_empty(x.shape[0], top_k + lists_shared, dtype=torch.float32)
    gates = None if gate is None or lists_shared else weights.new_empty(x.shape[0])
    return torch.empty_like(weights, dtype=torch.int32), weights, gates


def _mix(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: list[Any], *rest: Any) -> torch.Tensor:
    codebooks, inner, numbers, residual, trusted, outputs, gates, weight, epsilon, offset, *fields = rest
    stacks = tuple(map(Stack, tensors[0::4], tensors[1::4], tensors[2::4], codebooks.split(), tensors[3::4]))
    activation = Activation(*fields)
    (up, down), extra = stacks[activation.gated : activation.inputs + 1], stacks[activation.inputs + 1 :]
    experts = Experts(stacks[0] if activation.gated else None, up, down, inner, activation, numbers, extra)
    shared = None if outputs is None else Shared(outputs, gates)
    return _run(x, ids, weights, experts, _norm(weight, epsilon, offset), residual, trusted, shared)


@torch.no_grad()
def _run(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts, norm: Norm | None,
    residual: torch.Tensor | None, trusted: bool, shared: Shared | None,
) -> torch.Tensor:  # fmt: skip
    if x.is_cuda:
        return experts_cuda.mix(x, ids, weights, experts, norm, residual, trusted, shared)
    from tailbite.trellis.experts import cpu as experts_cpu  # these bring in numba, which only this device needs
    from tailbite.trellis.linear import cpu as linear_cpu

    each_expert = ids.numel() / experts.known  # rows, on average
    if isinstance(experts.activation, Activation) and not experts.extra and each_expert <= linear_cpu.MOST_ROWS:
        return experts_cpu.mix(x, ids, weights, experts, norm, residual, shared)
    return experts_plain.mix(linear_cpu.linear, x, ids, weights, experts, norm, residual, shared)


_library.impl("route_experts", _route, "CPU")
_library.impl("route_experts", _route, "CUDA")
_library.impl("mix_experts", _mix, "CPU")
_library.impl("mix_experts", _mix, "CUDA")
torch.library.register_fake("tailbite::route_experts", _route_fake, lib=_library)
torch.library.register_fake("tailbite::mix_experts", lambda x, *rest: x.new_empty(x.shape), lib=_library)
_route_experts, _mix_experts = torch.ops.tailbite.route_experts.default, torch.ops.tailbite.mix_experts.default


def _fields(norm: Norm | None) -> tuple[torch.Tensor | None, float, float]:
    return (norm.weight.detach(), norm.epsilon, norm.offset) if norm else (None, 0.0, 0.0)


def _detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach()


def route(x: torch.Tensor, router: Router, *, norm: Norm | None = None, tokens: torch.Tensor | None = None) -> Choice:
    """The experts of each row of norm(x) [rows, hidden], and their weights. `tokens` are int32 [rows], contiguous."""
    weight, top_k, normalize, rule, gate, lists_shared = router
    settings = top_k, normalize, _detached(gate), lists_shared, *_fields(norm), tokens, *rule
    return _route_experts(x.detach(), weight.detach(), *settings)


def mix(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    *,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    trusted: bool = False,
    shared: Shared | None = None,
) -> torch.Tensor:
    """residual + shared + the sum over j of weights[:, j] * expert ids[:, j] of norm(x), as a new [rows, hidden].

    ids are int32 or int64, and one that names no expert adds nothing. `trusted` says that they came from `route`, which
    saves a launch. The stacks are contiguous, and 4 divides the hidden and the inner size.
    """
    # An operator cannot take a function, and would hide a CPU's kernels from a recording.
    if not isinstance(experts.activation, Activation) or (x.is_cpu and not torch.compiler.is_compiling()):
        return _run(x, ids, weights, experts, norm, residual, trusted, shared)
    stacks = *experts.stacks, *experts.extra
    tensors = [tensor for stack in stacks for tensor in (stack.trellis, stack.suh, stack.svh, stack.bias)]
    codebooks = " ".join([stack.codebook for stack in stacks])
    outputs, gates = shared or (None, None)
    addends = _detached(residual), trusted, _detached(outputs), gates
    settings = experts.inner, experts.numbers, *addends, *_fields(norm), *experts.activation
    return _mix_experts(x.detach(), ids, weights.detach(), tensors, codebooks, *settings)
