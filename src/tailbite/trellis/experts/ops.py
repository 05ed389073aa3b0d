"""A mixture's two torch operators: `route` chooses experts, and `mix` runs them. Neither checks its arguments."""

from collections.abc import Callable
from typing import Any

import torch

from tailbite.rowwise.reference import Norm
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts.plain import Experts, Stack

_NORM = "Tensor? norm, float epsilon, float offset"
_library = torch.library.Library("tailbite", "FRAGMENT")
_library.define(f"route_experts(Tensor x, Tensor router, int top_k, bool normalize, {_NORM}) -> (Tensor, Tensor)")
_library.define(
    "mix_experts(Tensor x, Tensor ids, Tensor weights, Tensor[] stacks, str codebooks, int inner, str activation,"
    f" Tensor? numbers, Tensor? residual, bool trusted, {_NORM}) -> Tensor"
)


def _norm(weight: torch.Tensor | None, epsilon: float, offset: float) -> Norm | None:
    return None if weight is None else Norm(weight, epsilon, offset)


def _route_with(route: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, router, top_k, normalize, *norm: route(x, router, top_k, normalize, _norm(*norm))


def _route_fake(x: torch.Tensor, router: torch.Tensor, top_k: int, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape[0], top_k, dtype=torch.int32), x.new_empty(x.shape[0], top_k, dtype=torch.float32)


def _mix(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: list[torch.Tensor], *rest: Any) -> Any:
    codebooks, inner, activation, numbers, residual, trusted, *norm = rest
    gate, up, down = map(Stack, tensors[0::3], tensors[1::3], tensors[2::3], codebooks.split())
    experts = Experts(gate, up, down, inner, activation, numbers)
    if x.is_cuda:
        return experts_cuda.mix(x, ids, weights, experts, _norm(*norm), residual, trusted)
    from tailbite.trellis.linear import cpu as linear_cpu  # brings in numba, which only this device needs

    return experts_plain.mix(linear_cpu.linear, x, ids, weights, experts, _norm(*norm), residual)


_library.impl("route_experts", _route_with(experts_plain.route), "CPU")
_library.impl("route_experts", _route_with(experts_cuda.route), "CUDA")
_library.impl("mix_experts", _mix, "CPU")
_library.impl("mix_experts", _mix, "CUDA")
torch.library.register_fake("tailbite::route_experts", _route_fake, lib=_library)
torch.library.register_fake("tailbite::mix_experts", lambda x, *rest: x.new_empty(x.shape), lib=_library)
_route_experts, _mix_experts = torch.ops.tailbite.route_experts.default, torch.ops.tailbite.mix_experts.default


def _fields(norm: Norm | None) -> tuple[torch.Tensor | None, float, float]:
    return (norm.weight.detach(), norm.epsilon, norm.offset) if norm else (None, 0.0, 0.0)


def route(
    x: torch.Tensor, router: torch.Tensor, top_k: int, *, normalize: bool, norm: Norm | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """x [rows, hidden], router [experts, hidden] -> int32 ids and fp32 weights [rows, top_k], by a softmax in fp32."""
    return _route_experts(x.detach(), router.detach(), top_k, normalize, *_fields(norm))


def mix(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    *,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    trusted: bool = False,
) -> torch.Tensor:
    """residual + the sum over j of weights[:, j] * expert ids[:, j] of norm(x), as a new [rows, hidden].

    ids are int32 or int64, and one that names no expert adds nothing. `trusted` says that they came from `route`, which
    saves a launch. The stacks are contiguous, and 4 divides the hidden and the inner size.
    """
    stacks = experts.gate, experts.up, experts.down
    tensors = [tensor for stack in stacks for tensor in (stack.trellis, stack.suh, stack.svh)]
    codebooks = " ".join([stack.codebook for stack in stacks])
    residual = None if residual is None else residual.detach()
    settings = experts.inner, experts.activation, experts.numbers, residual, trusted, *_fields(norm)
    return _mix_experts(x.detach(), ids, weights.detach(), tensors, codebooks, *settings)
