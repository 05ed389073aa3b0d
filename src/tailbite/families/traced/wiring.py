"""What a recognised model computes, in the paths of its modules. It holds no tensor, so it outlives `model.to`.

x = embedding(tokens)
x = x + after(output(attend(rotate(head norms(qkv(before(x)))))))  \\ each block;
x = x + after(mlp(before(x)))                                      / any norm may be absent
logits = cap(head(norm(x)))
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NormWiring:
    path: str
    rms: tuple[float, float] | None  # epsilon, and what is added to the weight; None for any other kind of module


@dataclass(frozen=True)
class TableWiring:
    """cos, sin = module(x, positions, *arguments, **keywords)"""

    path: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class AttentionWiring:
    before: NormWiring | None
    inputs: tuple[str, ...]  # whose outputs, side by side, are the queries, keys and values
    heads: int
    key_heads: int
    size: int
    query_norm: NormWiring | None
    key_norm: NormWiring | None
    table: int | None  # among the model's; None for a block without positions
    options: dict[str, Any]  # numbers for `attend`
    sinks: str | None
    output: str
    after: NormWiring | None


@dataclass(frozen=True)
class GateWiring:
    """output(activation(first half) * second half), where the halves come from `inputs`, side by side."""

    inputs: tuple[str, ...]
    activation: str
    output: str


@dataclass(frozen=True)
class MlpWiring:
    before: NormWiring | None
    path: str
    gate: GateWiring | None  # None for any other kind of module
    after: NormWiring | None


@dataclass(frozen=True)
class Wiring:
    embedding: str
    tables: tuple[TableWiring, ...]
    blocks: tuple[tuple[AttentionWiring, MlpWiring], ...]
    norm: NormWiring | None
    head: str
    logit_cap: float | None
