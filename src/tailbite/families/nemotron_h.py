"""Nemotron-H: each block is only one of Mamba-2, attention without RoPE, an MLP and a mixture."""

from typing import Any

from torch import Tensor

from tailbite.families.mlps import nemotron_mlp
from tailbite.families.parts import NotFused, Parts
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder
from tailbite.layers.mamba import MambaMixer
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs
from tailbite.recurrent.mamba import Mamba

MODEL_TYPES = ("nemotron_h",)


class _Absent:
    """The half that a block lacks."""

    @property
    def ropes(self) -> list[Rope]:
        return []

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        return Needs(like.device)

    def __call__(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer) for layer in parts.layers], norm=parts.body.norm_f)


def _block(parts: Parts, layer: Any) -> Block:
    module, norm = layer.mixer, parts.norm(layer.norm)
    if layer.block_type == "linear_attention":
        return Block(parts.replacing(module, _mamba(parts, module)), _Absent(), norm, None)
    if layer.block_type == "full_attention":
        return Block(parts.attention(module, None), _Absent(), norm, None)
    return Block(_Absent(), nemotron_mlp(parts, module), None, norm)


def _mamba(parts: Parts, module: Any) -> MambaMixer:
    if module.activation not in ("silu", "swish"):
        raise NotFused(f"its convolution is followed by {module.activation}")
    parts.use(module, "A_log", "dt_bias", "D")
    convolution, norm = parts.use(module.conv1d, "weight", "bias"), parts.use(module.norm, "weight")
    taps, a_log, biases, skips, gains = (
        each.detach().float() for each in (convolution.weight, module.A_log, module.dt_bias, module.D, norm.weight)
    )
    bias = None if convolution.bias is None else convolution.bias.detach().float()
    least, most = parts.config.time_step_limit
    constants = Mamba(
        module.n_groups, taps[:, 0], bias, a_log.exp(), biases, skips, (least, most), gains, norm.variance_epsilon
    )
    return MambaMixer(parts.linear(module.in_proj), parts.linear(module.out_proj), constants)
