"""The gated delta rule in plain torch, token by token: the definition that every kernel follows."""

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.recurrent.rule import UNIT_EPSILON, Batch, Gates, Rule, States, Tokens, by_head


def advance(rule: Rule, tokens: Tokens, gates: Gates, states: States, batch: Batch) -> Tensor:
    """The gated and normed outputs, [rows, heads * value], with zeros in idle rows. It works in the states' type."""
    sizes, dtype, starts = rule.sizes, states.matrices.dtype, batch.prompt_starts.tolist()
    owners = [(row, int(batch.seats[row])) for row, length in enumerate(batch.lengths.tolist()) if length]
    owners += [(row, seat) for i, seat in enumerate(batch.prompt_seats.tolist()) for row in range(*starts[i : i + 2])]
    inputs, z = by_head(*tokens[:3], sizes).to(dtype), tokens.z.reshape(-1, sizes.heads, sizes.value).to(dtype)
    strengths = gates.b.flatten(1).to(dtype).sigmoid()
    decays = torch.exp(-rule.rates * functional.softplus(gates.a.flatten(1).to(dtype) + rule.biases))
    out = torch.zeros_like(z)
    for row, seat in owners:
        window = torch.cat([states.recent[seat], inputs[row, :, None]], 1)
        states.recent[seat] = window[:, 1:]
        q, k, v = functional.silu((window * rule.convolution).sum(1)).split([sizes.key, sizes.key, sizes.value], 1)
        q, k = _unit(q) * sizes.key**-0.5, _unit(k)
        matrix = states.matrices[seat].mul_(decays[row, :, None, None])
        error = v - torch.einsum("hk,hkv->hv", k, matrix)
        matrix += k[:, :, None] * (strengths[row, :, None] * error)[:, None]
        o = torch.einsum("hk,hkv->hv", q, matrix)
        o = o * torch.rsqrt(o.square().mean(1, keepdim=True) + rule.epsilon)
        out[row] = o * rule.norm_weight * functional.silu(z[row])
    return out.flatten(1).to(tokens.z.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(1, keepdim=True) + UNIT_EPSILON)
