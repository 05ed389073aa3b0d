"""The written model against the original on held-out rows, with one block in memory at a time."""

from collections.abc import Callable

import torch

from tailbite.convert.blocks import BlockRunner, batch_tokens
from tailbite.convert.divergence import Divergence, Tally
from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounded import decoded, in_place, rounded_block, written
from tailbite.convert.source.driver import Driver, replaced
from tailbite.trellis.embedding import TrellisEmbedding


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
        with source.loaded_block(index):
            original.advance(index)
        weights = decoded(plan, source.blocks[index], written(writer, source.blocks[index]))
        with rounded_block(source, index, weights):
            rounded.advance(index)
        weights.clear()
        shares = [_error_shares(driver, *pair) for pair in zip(rounded.hidden, original.hidden, strict=True)]
        drift.append(float(torch.cat(shares).median().nan_to_num(0, 0)))
        advance(index + 1, count + 1)

    weights = decoded(plan, plan.heads, written(writer, plan.heads))
    tally = Tally(source.device)
    with source.loaded(source.end_names()):
        for tokens, own, theirs in zip(original.batches, rounded.hidden, original.hidden, strict=True):
            for piece in driver.logit_pieces(own):
                with in_place(source, weights):
                    logits = driver.logits(own[piece].to(source.device))
                tally.add(logits, driver.logits(theirs[piece].to(source.device)), tokens[:, 1:][piece])
    advance(count + 1, count + 1)
    return tally.result(), drift


def _embedding(plan: ConversionPlan, writer: ShardWriter) -> TrellisEmbedding:
    source = plan.source
    trellis, signs = (writer.read(f"{plan.embedding_key}.{name}").to(source.device) for name in ("trellis", "signs"))
    scale = float(getattr(source.model.get_input_embeddings(), "scalar_embed_scale", 1))
    return TrellisEmbedding(trellis, signs, source.meta(source.embedding).shape[1], dtype=source.dtype, scale=scale)


def _error_shares(driver: Driver, *states: torch.Tensor) -> torch.Tensor:
    source = driver.source
    found, wanted = (source.shared_keys.hidden(state.to(source.device)).flatten(2).float() for state in states)
    return ((found - wanted).square().sum(-1) / wanted.square().sum(-1)).flatten()
