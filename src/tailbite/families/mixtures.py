"""Reads the router and the shared expert from transformers' modules for a mixture."""

from typing import Any

from torch import Tensor, nn

from tailbite.trellis.experts.cuda import MAX_GROUPS, MAX_TOP_K
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.plain import Router, Rule

SHARED_GATE = "shared_expert_gate"
# The children that a mixture may have beside `gate` and `experts`.
_OTHERS: tuple[set[str], ...] = (set(), {"shared_experts"}, {"shared_expert"}, {"shared_expert", SHARED_GATE})


def is_usual(module: Any) -> bool:
    """Whether it has just packed `experts`, a router `gate` with a plain weight, and perhaps a shared expert."""
    others = module._modules.keys() - {"gate", "experts"}
    if not isinstance(module.experts, TrellisExperts) or others not in _OTHERS:
        return False
    gate = module._modules.get(SHARED_GATE)
    return (gate is None or (type(gate) is nn.Linear and gate.bias is None)) and module.gate.top_k <= MAX_TOP_K


def shared_expert(module: nn.Module) -> nn.Module | None:
    return module._modules.get("shared_expert", module._modules.get("shared_experts"))


def softmax_router(module: Any) -> Router:
    gate = module.gate
    return Router(gate.weight, gate.top_k, getattr(gate, "norm_topk_prob", True), Rule(), _shared_gate(module))


def sigmoid_router(module: Any) -> Router | None:
    """DeepSeek-V3's and GLM's, or one like it. None if the kernels do not take its groups.

    MiniMax keeps the bias in the mixture and not in the router, and Laguna does so with the scale.
    """
    gate = module.gate

    def setting(name: str, *default: object) -> Any:
        return getattr(gate if hasattr(gate, name) else module, name, *default)

    groups, top_groups = setting("num_group", 1), setting("topk_group", 1)
    if not 1 <= top_groups <= groups <= MAX_GROUPS:
        return None
    size, left_over = divmod(len(gate.weight), groups)
    if left_over or size < 2 or top_groups * size < gate.top_k:
        return None
    bias = in_fp32(setting("e_score_correction_bias"))
    scale, cap = setting("routed_scaling_factor", 1.0), setting("router_logit_softcapping", 0.0)
    rule = Rule("sigmoid", bias, float(scale), groups, top_groups, float(cap))
    return Router(gate.weight, gate.top_k, bool(setting("norm_topk_prob", True)), rule, _shared_gate(module))


def in_fp32(tensor: Tensor) -> Tensor:
    """A small parameter as the kernels read it."""
    return tensor.detach().float().contiguous()


def _shared_gate(module: Any) -> Any:
    return module._modules[SHARED_GATE].weight if SHARED_GATE in module._modules else None
