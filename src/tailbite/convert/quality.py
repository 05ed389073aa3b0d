"""The written model against the original on held-out rows, with one block in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from tailbite.convert.blocks import BlockRunner, batch_tokens
from tailbite.convert.divergence import Divergence, Tally
from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.source.driver import Driver, replaced
from tailbite.convert.source.layer import SourceLayer
from tailbite.trellis.embedding import TrellisEmbedding
from tailbite.trellis.linear.tensors import read_layer


def measure_quality(
    plan: ConversionPlan,
    driver: Driver,
    rows: torch.Tensor,
    ranks: Ranks,
    writer: ShardWriter,
    advance: Callable[[int, int], None],
) -> tuple[Divergence | None, list[float]]:
    """Also returns, for each block, the error of its output at the median token, as a share of that one's energy."""
    source, count, drift = plan.source, len(plan.source.blocks), []
    advance(0, count + 1)
    original = BlockRunner(driver, rows, ranks, batch_tokens(source))
    with replaced({source.model.get_input_embeddings(): _embedding(plan, writer)} if plan.packed_embedding else {}):
        rounded = BlockRunner(driver, rows, ranks, batch_tokens(source))
    for index in source.in_turn(range(count)):
        with source.loaded(source.names(source.block_paths[index])):
            original.advance(index)
            for module, weight in _decoded(plan, source.blocks[index], writer):
                module.weight = nn.Parameter(weight, False)
            rounded.advance(index)
        shares = [_error_shares(driver, *pair) for pair in zip(rounded.hidden, original.hidden, strict=True)]
        drift.append(float(torch.cat(shares).median().nan_to_num(0, 0)))
        advance(index + 1, count + 1)

    heads = _decoded(plan, [source.head] if source.head in plan.units[-1] else [], writer)
    forwards = {module: partial(_linear, module, weight) for module, weight in heads}
    tally = Tally(source.device)
    with source.loaded(source.outside_names() + source.names(source.head.path)):
        for tokens, own, theirs in zip(original.batches, rounded.hidden, original.hidden, strict=True):
            for piece in driver.logit_pieces(own):
                with replaced(dict(forwards)):
                    logits = driver.logits(own[piece].to(source.device))
                tally.add(logits, driver.logits(theirs[piece].to(source.device)), tokens[:, 1:][piece])
    advance(count + 1, count + 1)
    return tally.result(), drift


def _decoded(
    plan: ConversionPlan, layers: list[SourceLayer], writer: ShardWriter
) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    """Each module of these layers, and its weight as the output holds it."""
    source, parts = plan.source, defaultdict(list)
    for layer in layers:
        parts[layer.path].append(layer)

    def weight(layer: SourceLayer) -> torch.Tensor:
        tensors = {name: writer.read(name).to(source.device) for name in plan.modules[layer.key]}
        return read_layer(layer.key, tensors).weight_matrix(source.dtype)[: layer.inputs, : layer.outputs].T

    for path, own in parts.items():
        yield source.model.get_submodule(path), torch.cat(list(map(weight, own))) if own[1:] else weight(own[0])


def _linear(module: nn.Module, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(x, weight, module.bias)  # type: ignore[arg-type]


def _embedding(plan: ConversionPlan, writer: ShardWriter) -> TrellisEmbedding:
    source = plan.source
    trellis, signs = (writer.read(f"{plan.embedding_key}.{name}").to(source.device) for name in ("trellis", "signs"))
    scale = float(getattr(source.model.get_input_embeddings(), "scalar_embed_scale", 1))
    return TrellisEmbedding(trellis, signs, source.meta(source.embedding).shape[1], dtype=source.dtype, scale=scale)


def _error_shares(driver: Driver, *states: torch.Tensor) -> torch.Tensor:
    source = driver.source
    found, wanted = (source.shared_keys.hidden(state.to(source.device)).flatten(2).float() for state in states)
    return ((found - wanted).square().sum(-1) / wanted.square().sum(-1)).flatten()
