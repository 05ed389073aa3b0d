"""Recognises a mixture of packed experts by what its router computes."""

from typing import Any

import torch
from torch import nn

from tailbite.families.probes import remembered, stand_in
from tailbite.layers.mlp import Mixture
from tailbite.trellis.experts import plain
from tailbite.trellis.experts.cuda import MAX_TOP_K
from tailbite.trellis.experts.module import TrellisExperts

_PROBED_ROWS = 8


def mixture_of(mlp: nn.Module) -> Mixture | None:
    """None unless `mlp` is just packed experts behind a softmax router that picks the likeliest, with no hooks."""
    experts = mlp._modules.get("experts")
    if not isinstance(experts, TrellisExperts) or len(mlp._modules) != 2 or mlp._parameters or mlp._buffers:
        return None
    if any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in mlp.modules()):
        return None
    router = mlp.get_submodule(_router_name(mlp))
    tensors = {key: tensor.shape for key, tensor in (*router.named_parameters(), *router.named_buffers())}
    routing = _routing(mlp) if tensors == {"weight": (experts.num_experts, experts.hidden)} else None
    return None if routing is None else Mixture(plain.Router(router.get_parameter("weight"), *routing), experts)


def _router_name(mlp: nn.Module) -> str:
    return next(name for name in mlp._modules if name != "experts")


class _Recorder(nn.Module):
    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        self.arguments = arguments
        return 3 * arguments[0]


@remembered
def _routing(mlp: Any) -> tuple[int, bool] | None:
    """Runs the module's own code on a random router, and finds the (top_k, normalize) that explain what it does."""
    count, hidden, generator = mlp.experts.num_experts, mlp.experts.hidden, torch.Generator().manual_seed(0)
    sizes = (count, hidden), (_PROBED_ROWS, hidden)
    weight, x = (torch.randn(size, generator=generator, device="cpu", dtype=torch.float32) for size in sizes)
    weight /= hidden**0.5
    router, recorder = stand_in(mlp.get_submodule(_router_name(mlp)), {}), _Recorder()
    router._parameters = {"weight": weight}
    try:
        y = stand_in(mlp, {_router_name(mlp): router, "experts": recorder})(x[None].clone())
        inputs, ids, weights = recorder.arguments
        if not (torch.equal(inputs, x) and torch.equal(y[0], 3 * x) and ids.shape[1] <= MAX_TOP_K):
            return None
        found = x.new_zeros(_PROBED_ROWS, count).scatter(1, ids.long(), weights.float())
    except Exception:  # a module of another design, which wants other arguments, may fail in any way
        return None
    for normalize in (True, False):
        own_ids, own_weights, _ = plain.route(x, plain.Router(weight, ids.shape[1], normalize), None)
        if found.allclose(torch.zeros_like(found).scatter(1, own_ids.long(), own_weights), 1e-4, 1e-6):
            return ids.shape[1], normalize
    return None
