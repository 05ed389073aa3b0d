"""The second halves that differ from the usual MLP and mixture: DeepSeek-V4's, GPT-OSS's, Nemotron-H's and Gemma 4's.

Each function gives packed experts to the kernels, and leaves any other form to the model's own code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tailbite.checkpoint.experts import recognised
from tailbite.errors import InputError
from tailbite.families import mixtures
from tailbite.families.parts import Parts
from tailbite.families.probes import remembered, stand_in
from tailbite.layers.block import Mlp
from tailbite.layers.linear import Linear
from tailbite.layers.mlp import Branches, GatedMlp, LatentMixture, Mixture, OpaqueMlp
from tailbite.layers.norm import Norm
from tailbite.memory.step import Step
from tailbite.rowwise.reference import Activation
from tailbite.rowwise.reference import Norm as RmsNorm
from tailbite.trellis.experts.cuda import MAX_TOP_K
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.plain import Router, Rule

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SCORES = {"sqrtsoftplus": "root", "sigmoid": "sigmoid"}  # DeepSeek-V4's scoring_func, and the kind of rule


def deepseek_v4_mixture(parts: Parts, module: Any) -> Mlp:
    """The first blocks choose by token, so the rows of x must be those of `step.ids`."""
    gate, shared, kind = module.gate, _dense(parts, module.shared_experts), _SCORES.get(parts.config.scoring_func)
    table = _checked_table(gate.tid2eid, len(gate.weight)) if module.is_hash else None
    if not (shared and kind and mixtures.is_usual(module)):
        return OpaqueMlp(parts.called(module), lambda x, step: module(x[None], step.ids[None])[0])
    bias = gate.weight.new_zeros(len(gate.weight)) if module.is_hash else gate.e_score_correction_bias
    rule = Rule(kind, mixtures.in_fp32(bias), float(gate.routed_scaling_factor), table=table)
    return Mixture(Router(parts.use(gate, "weight").weight, gate.top_k, True, rule), module.experts, shared)


def gpt_oss_mixture(parts: Parts, module: Any) -> Mlp:
    router = module.router
    if not _is_packed(module.experts, router.top_k):
        return OpaqueMlp(parts.called(module), lambda x, step: module(x[None])[0][0])
    parts.use(router, "weight", "bias")
    return Mixture(
        Router(router.weight, router.top_k, True, Rule("biased", mixtures.in_fp32(router.bias))), module.experts
    )


def nemotron_mlp(parts: Parts, module: Any) -> Mlp:
    """A block's MLP or its mixture, neither of which has gates."""
    if not hasattr(module, "experts"):
        return _dense(parts, module) or OpaqueMlp(parts.called(module))
    shared = _dense(parts, module.shared_experts)
    router = mixtures.sigmoid_router(module) if _is_packed(module.experts, module.gate.top_k) else None
    if not (shared and router):
        return OpaqueMlp(parts.called(module))
    parts.use(module.gate, "weight")
    into, out_of = module.fc1_latent_proj, module.fc2_latent_proj
    if type(into) is type(out_of) is nn.Identity:
        return Mixture(router, module.experts, shared)
    return LatentMixture(router, module.experts, shared, parts.linear(into), parts.linear(out_of))


def gemma4_mixture(parts: Parts, layer: Any) -> Mlp:
    """The dense MLP and the experts beside it, with all their norms but the last, `post_feedforward_layernorm`."""
    router, top_k = layer.router, parts.config.top_k_experts
    before, after, before_experts, after_experts = (
        parts.norm(layer.get_submodule(name))
        for name in (
            "pre_feedforward_layernorm", "post_feedforward_layernorm_1",
            "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2",
        )
    )  # fmt: skip
    dense = parts.mlp(layer.mlp)
    if not (_is_packed(layer.experts, top_k) and type(router.proj) is nn.Linear and isinstance(dense, GatedMlp)):
        parts.use(router)
        experts = partial(_own_experts, layer)
        return OpaqueMlp(
            parts.use(layer.experts), Branches([(before, dense, after), (before_experts, experts, after_experts)])
        )
    parts.use(router, "scale", "per_expert_scale")
    rule = Rule("scaled", mixtures.in_fp32(router.per_expert_scale), router.scalar_root_size)
    norm = RmsNorm(router.scale.to(parts.model.dtype, copy=True), router.eps)
    mixture = Mixture(Router(parts.use(router.proj, "weight").weight, top_k, True, rule), layer.experts, None, norm)
    return Branches([(before, dense, after), (before_experts, mixture, after_experts)])


def _own_experts(layer: Any, x: Tensor, step: Step, *, norm: Norm | None = None, residual: None = None) -> Tensor:
    _, weights, ids = layer.router(x)
    return layer.experts(norm(x) if norm else x, ids, weights).contiguous()


def _is_packed(experts: nn.Module, top_k: int) -> bool:
    return isinstance(experts, TrellisExperts) and top_k <= MAX_TOP_K


def _checked_table(table: Tensor, experts: int) -> Tensor:
    """The kernels take its entries for places in the stacks."""
    lowest, highest = map(int, table.aminmax())
    if lowest < 0 or highest >= experts:
        wrong = lowest if lowest < 0 else highest
        raise InputError(
            f"tid2eid names expert {wrong} of {experts}: the checkpoint is damaged, fetch or convert it again"
        )
    return table.long().contiguous()


def _dense(parts: Parts, module: Any) -> GatedMlp | None:
    """Of an MLP whose own code may clamp, or have no gate."""
    if (activation := _activation_in(module)) is None:
        return None
    *firsts, down = (module.get_submodule(name) for name in _PROJECTIONS[not activation.gated :])
    return GatedMlp(parts.linear(*firsts), Linear([parts.use(down)], activation))


class _Input(nn.Module):
    """Stands in for a first layer, and answers with one of the inputs that are stacked in x."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number

    def forward(self, x: Tensor) -> Tensor:
        return x[self.number]


@remembered
def _activation_in(module: Any) -> Activation | None:
    gated = "gate_proj" in module._modules
    *firsts, down = _PROJECTIONS[not gated :]
    twin = stand_in(module, {name: _Input(number) for number, name in enumerate(firsts)} | {down: nn.Identity()})
    if twin.state_dict():
        return None
    return recognised(lambda *inputs: twin(torch.stack(inputs)), module, gated=gated)
