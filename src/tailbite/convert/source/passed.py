"""What Gemma 4 E2B and E4B pass to their blocks besides the hidden states."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn


class SharedKeys:
    """The keys and values that later blocks read. They travel behind the hidden states, as more channels.

    So whatever stores a batch's states, or sends a gradient back through them, serves these too.
    """

    def __init__(self, blocks: list[nn.Module], config: Any) -> None:
        mixers: list[Any] = [block.self_attn for block in blocks] if getattr(config, "num_kv_shared_layers", 0) else []
        read = {mixer.layer_type for mixer in mixers if mixer.is_kv_shared_layer}
        self._shapes = {  # by the kind of layer: keys and values, heads, size
            mixer.layer_type: (2, mixer.k_proj.out_features // mixer.head_dim, mixer.head_dim)
            for mixer in mixers
            if mixer.layer_type in read and not mixer.is_kv_shared_layer
        }
        self._widths = [both * heads * size for both, heads, size in self._shapes.values()]
        self.width = sum(self._widths)

    def first(self, hidden: torch.Tensor) -> torch.Tensor:
        """The state before any block has left its keys."""
        return nn.functional.pad(hidden, (0, self.width)) if self.width else hidden

    def hidden(self, state: torch.Tensor) -> torch.Tensor:
        return state[..., : -self.width].contiguous() if self.width else state

    def unpack(self, state: torch.Tensor, into: MutableMapping[str, Any]) -> None:
        """As the blocks want them: by the kind of layer, two tensors [rows, heads, tokens, size]."""
        parts = state[..., -self.width :].split(self._widths, -1) if self.width else ()
        for (kind, shape), part in zip(self._shapes.items(), parts, strict=True):
            into[kind] = part.unflatten(-1, shape).permute(2, 0, 3, 1, 4).contiguous().unbind()

    def pack(self, hidden: torch.Tensor, shared: Mapping[str, Any]) -> torch.Tensor:
        parts = [tensor.transpose(1, 2).flatten(2) for kind in self._shapes for tensor in shared[kind]]
        return torch.cat([hidden, *parts], -1) if parts else hidden


class TokenInputs:
    """Each block's own embedding of a token. It depends on nothing else, so the host keeps it once a distinct token."""

    def __init__(self, vocabulary: int) -> None:
        self._rows, self._count = torch.full((vocabulary,), -1), 0
        self._tables: dict[int, torch.Tensor] = {}  # by block

    def note(self, tokens: torch.Tensor, inputs: Mapping[int, torch.Tensor]) -> None:
        """inputs: by block, [rows, tokens, size]. They replace older ones, so no earlier stage leaves its rounding."""
        if not inputs:
            return
        distinct, which = tokens.cpu().flatten().unique(return_inverse=True)
        places = torch.zeros_like(distinct).scatter_reduce(0, which, torch.arange(len(which)), "amax")
        new = distinct[self._rows[distinct] < 0]
        self._rows[new] = torch.arange(len(new)) + self._count
        self._count += len(new)
        for index, values in inputs.items():
            found = values.flatten(0, 1)[places.to(values.device)].cpu()
            table = self._tables.get(index, found[:0])
            if len(table) < self._count:
                table = self._tables[index] = nn.functional.pad(table, (0, 0, 0, self._count - len(table)))
            table[self._rows[distinct]] = found

    def of(self, index: int, tokens: torch.Tensor) -> torch.Tensor:
        return self._tables[index][self._rows[tokens.cpu()]]
