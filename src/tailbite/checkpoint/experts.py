"""Mixtures of experts in transformers' models, recognised by what they compute and not by their class."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tailbite.rowwise.reference import Norm
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts.cuda import MAX_TOP_K
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.ops import route

_PROBED_ROWS = 8
_routings: dict[Any, tuple[int, bool] | None] = {}  # what probing found, by the modules' classes and settings


def activation_of(module: Any) -> str | None:
    """The activation of transformers' stacked experts, if they are plain gated MLPs that TrellisExperts can replace."""
    if module._parameters.keys() != {"gate_up_proj", "down_proj"} or not hasattr(module, "_apply_gate"):
        return None
    if module.gate_up_proj.dim() != 3 or module.is_transposed or len([*module.parameters(), *module.buffers()]) != 2:
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    gate = torch.linspace(-8, 8, 64, device="cpu", dtype=torch.float32)[None] ** 3  # far enough out to meet any clamp
    up = gate.flip(1).roll(5)
    gated = module._apply_gate(torch.cat([gate, up], 1))
    fits = (name for name, act in experts_plain.ACTIVATIONS.items() if gated.allclose(act(gate) * up, 1e-5, 1e-4))
    return next(fits, None)


def expert_paths(model: nn.Module) -> list[str]:
    """The modules of a model with plain weights whose place a TrellisExperts can take."""
    return [path for path, module in model.named_modules() if activation_of(module)]


@dataclass(frozen=True)
class Mixture:
    """A block's router and experts in one call, which never waits on the host."""

    router: Any
    experts: TrellisExperts
    top_k: int
    normalize: bool

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, residual: torch.Tensor | None = None) -> torch.Tensor:
        """x [rows, hidden] -> residual + MLP(norm(x)), as a new tensor."""
        x = self.experts.checked_input(x)
        ids, weights = route(x, self.router.weight, self.top_k, normalize=self.normalize, norm=norm)
        return self.experts.mix(x, ids, weights, norm=norm, residual=residual, trusted=True)


def mixture_of(mlp: nn.Module) -> Mixture | None:
    """None unless `mlp` is just packed experts behind a softmax router that picks the likeliest, with no hooks."""
    experts = mlp._modules.get("experts")
    if not isinstance(experts, TrellisExperts) or len(mlp._modules) != 2 or mlp._parameters or mlp._buffers:
        return None
    name, router = next((name, child) for name, child in mlp.named_children() if child is not experts)
    tensors = {key: tensor.shape for key, tensor in (*router.named_parameters(), *router.named_buffers())}
    if tensors != {"weight": (experts.num_experts, experts.hidden)}:
        return None
    if any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in mlp.modules()):
        return None
    key = tensors["weight"], _settings(mlp), _settings(router)
    if key not in _routings:
        _routings[key] = _probe(mlp, name, *tensors["weight"])
    return None if (routing := _routings[key]) is None else Mixture(router, experts, *routing)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *(item for item in vars(module).items() if isinstance(item[1], int | float | str))


class _Recorder(nn.Module):
    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        self.arguments = arguments
        return 3 * arguments[0]


def _probe(mlp: Any, router_name: str, count: int, hidden: int) -> tuple[int, bool] | None:
    """Runs the module's own code on a random router, and finds the (top_k, normalize) that explain what it does."""
    generator = torch.Generator().manual_seed(0)
    sizes = (count, hidden), (_PROBED_ROWS, hidden)
    weight, x = (torch.randn(size, generator=generator, device="cpu", dtype=torch.float32) for size in sizes)
    weight /= hidden**0.5
    twin, router, recorder = copy.copy(mlp), copy.copy(mlp._modules[router_name]), _Recorder()
    router._parameters, twin._modules = {"weight": weight}, {router_name: router, "experts": recorder}
    try:
        with torch.autocast("cpu", enabled=False):
            y = twin(x[None].clone())
        inputs, ids, weights = recorder.arguments
        if not (torch.equal(inputs, x) and torch.equal(y[0], 3 * x) and ids.shape[1] <= MAX_TOP_K):
            return None
        found = x.new_zeros(_PROBED_ROWS, count).scatter(1, ids.long(), weights.float())
    except Exception:  # a module of another design, which wants other arguments, may fail in any way
        return None
    for normalize in (True, False):
        own_ids, own_weights = experts_plain.route(x, weight, ids.shape[1], normalize, None)
        if found.allclose(torch.zeros_like(found).scatter(1, own_ids.long(), own_weights), 1e-4, 1e-6):
            return ids.shape[1], normalize
    return None
