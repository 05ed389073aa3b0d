"""The gated delta rule in plain torch, token by token: the definition that every kernel follows."""

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import UNIT_EPSILON, Batch, Gates, Rule, States, Tokens, by_head


def advance(rule: Rule, tokens: Tokens, gates: Gates, states: States, batch: Batch, log: Log | None = None) -> Tensor:
    """The gated and normed outputs, [rows, heads * value], with zeros in idle rows. It works in the states' type."""
    sizes, dtype, starts = rule.sizes, states.matrices.dtype, batch.prompt_starts.tolist()
    owners = [(row, row + 1, batch.seats[row], length) for row, length in enumerate(batch.lengths.tolist()) if length]
    owners += zip(starts, starts[1:], batch.prompt_seats, batch.prompt_lengths.tolist(), strict=False)
    inputs, z = by_head(*tokens[:3], sizes).to(dtype), tokens.z.reshape(-1, sizes.heads, sizes.value).to(dtype)
    strengths = gates.b.flatten(1).to(dtype).sigmoid()
    decays = torch.exp(-rule.rates * functional.softplus(gates.a.flatten(1).to(dtype) + rule.biases))
    out = torch.zeros_like(z)
    for first, stop, seat, length in (owner for owner in owners if owner[0] < owner[1]):
        matrix, recent, start = states.matrices[seat].clone(), states.recent[seat].clone(), length - (stop - first)
        settled = int(log.settled[seat, 0]) if log else start
        kept = max(settled, length - log.undo) if log else length
        for token in range(settled, length):
            row = first + token - start
            if log and token < start:
                record = log.records[seat, :, token % log.undo]
                x, k, change, decay = record.split([sizes.channels, sizes.key, sizes.value, 1], 1)
            else:
                x, decay = inputs[row], decays[row, :, None]
                mixed = functional.silu((torch.cat([recent, x[:, None]], 1) * rule.convolution).sum(1))
                q, k, v = mixed.split([sizes.key, sizes.key, sizes.value], 1)
                q, k = _unit(q) * sizes.key**-0.5, _unit(k)
                change = strengths[row, :, None] * (v - decay * torch.einsum("hk,hkv->hv", k, matrix))
            matrix = decay[..., None] * matrix + k[:, :, None] * change[:, None]
            recent = torch.cat([recent, x[:, None]], 1)[:, 1:]
            if token + 1 == kept:
                states.matrices[seat], states.recent[seat] = matrix, recent
            if token >= start:
                o = torch.einsum("hk,hkv->hv", q, matrix)
                o = o * torch.rsqrt(o.square().mean(1, keepdim=True) + rule.epsilon)
                out[row] = o * rule.norm_weight * functional.silu(z[row])
                if log:
                    log.records[seat, :, token % log.undo] = torch.cat([x, k, change, decay], 1)
        if log:
            log.settled[seat] = kept
    return out.flatten(1).to(tokens.z.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(1, keepdim=True) + UNIT_EPSILON)
