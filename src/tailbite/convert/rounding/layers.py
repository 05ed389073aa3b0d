"""Quantizing one block after another. Each is saved when it is done, and what an earlier run saved is kept."""

from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch

from tailbite.convert.blocks import BlockRunner, InputGroup, batch_tokens
from tailbite.convert.output.report import LayerReport
from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.output.work import Piece, Work, pack, unpack
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounding import matrix
from tailbite.convert.rounding.sensitivity import Measured
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.source.stored import checksum
from tailbite.errors import InputError
from tailbite.trellis.linear.tensors import layer_tensors


class Ledger:
    """The leader's record of finished blocks.

    Trellises go straight to their places in the output, so nothing is on disk twice. A block's piece holds their
    checksums, and the small tensors themselves, which tuning may overwrite in the output.
    """

    def __init__(self, work: Work, writer: ShardWriter) -> None:
        self._work, self._writer = work, writer

    def commit(self, name: str, tensors: dict[str, torch.Tensor], reports: list[dict[str, object]]) -> None:
        self._writer.write(tensors)
        self._writer.flush(tensors)
        checksums = {key: checksum([tensors.pop(key)]) for key in list(tensors) if key.endswith(".trellis")}
        self._work.save(name, (tensors, {"checksums": checksums, "reports": reports}))

    def restore(self, name: str) -> list[dict[str, object]] | None:
        """A block's reports, if all of it is intact."""
        piece = self._work.load(name)
        if piece is None or not self._writer.keep(piece[1]["checksums"]):
            return None
        self._writer.write(piece[0])
        return piece[1]["reports"]


def round_model(
    plan: ConversionPlan,
    driver: Driver,
    rows: torch.Tensor,
    ranks: Ranks,
    ledger: Ledger | None,
    recall: Callable[[int], Measured],
    advance: Callable[[int, int], None],
) -> tuple[list[LayerReport], int]:
    """Returns every layer's report, and how many blocks were done already. Only the leader has a ledger."""
    source, sizes = plan.source, [sum(layer.padded_weights for layer in unit) for unit in plan.units]
    reports = ranks.share_json([ledger and ledger.restore(f"block-{index}") for index in range(len(plan.units))])
    left = [index for index, done in enumerate(reports) if done is None]
    resumed = sum(done is not None for done in reports[: len(source.blocks)])

    def finish(index: int, groups: list[InputGroup], measured: Measured) -> None:
        tensors, reports[index] = _round_unit(plan, index, groups, measured, ranks, rows.numel())
        if ledger:
            ledger.commit(f"block-{index}", tensors, reports[index])
        advance(sum(size for size, done in zip(sizes, reports, strict=True) if done), sum(sizes))

    advance(sum(sizes) - sum(sizes[index] for index in left), sum(sizes))
    if left:
        # Hidden states are not saved: running the finished blocks again takes less time than writing them would.
        runner = BlockRunner(driver, rows, ranks, batch_tokens(source))
        for index in source.in_turn(range(min(left[-1] + 1, len(source.blocks)))):
            with source.loaded(source.names(source.block_paths[index])):
                if index not in left:
                    runner.advance(index)
                    continue
                measured = recall(index)
                groups = runner.gather(index, measured.emphasis)
            finish(index, groups, measured)
        if left[-1] == len(source.blocks):
            finish(left[-1], [runner.gather_head()], recall(left[-1]))
    return [LayerReport(**report) for unit in reports for report in unit], resumed


def stored_layer(
    plan: ConversionPlan, layer: SourceLayer, result: matrix.Quantized, block: int | None, tokens: int
) -> Piece:
    """A rounded layer's tensors and its report."""
    if not (result.suh.isfinite().all() and result.svh.isfinite().all()):
        raise InputError(f"the weights of {layer.key} span more than fp16 scales can hold; check the model")
    tensors = layer_tensors(layer.key, result.layer(plan.source.bias(layer)))
    sizes = plan.rates[layer.key], layer.padded_weights, sum(tensor.nbytes for tensor in tensors.values())
    return tensors, asdict(LayerReport(layer.key, block, *sizes, result.error, result.damping, tokens))


def _round_unit(
    plan: ConversionPlan, index: int, groups: list[InputGroup], measured: Measured, ranks: Ranks, seen: int
) -> Piece:
    """A block's or the head's tensors and reports, from all ranks. `groups` is emptied, to free each in turn.

    seen: the tokens of the calibration text.
    """
    layers = plan.units[index]
    owners = dict(zip(layers, ranks.owners([layer.padded_weights for layer in layers]), strict=True))
    mine = {layer: group for group in groups for layer in group.layers if owners[layer] == ranks.rank}
    tokens = {layer: group.tokens for layer, group in mine.items()}
    groups.clear()
    tensors: dict[str, torch.Tensor] = {}
    reports = {}
    for layer, result in _round_layers(plan, mine, measured, seen):
        block = None if layer is plan.source.head else index
        own, reports[layer.key] = stored_layer(plan, layer, result, block, tokens[layer])
        tensors |= own
    if ranks.count > 1:
        packed = pack((tensors, reports))
        for owner in range(ranks.count):
            theirs = unpack(ranks.share(packed, owner)) or ({}, {})
            tensors, reports = tensors | theirs[0], reports | theirs[1]
    return tensors, [reports[layer.key] for layer in layers]


def _round_layers(
    plan: ConversionPlan, groups: dict[SourceLayer, InputGroup], measured: Measured, seen: int
) -> Iterator[tuple[SourceLayer, matrix.Quantized]]:
    source = plan.source

    def problem(layer: SourceLayer) -> matrix.RoundingProblem:
        hessians = groups.pop(layer).hessian(), measured.output_hessian(layer.key, source.device)
        bits, seed, doubt = plan.rates[layer.key], plan.layer_seed(layer), plan.effort.doubt(layer.inputs, seen)
        return matrix.RoundingProblem(source.weight(layer), *hessians, bits, seed, doubt=doubt)

    layers = list(groups)
    for batch in matrix.batches([matrix.working_bytes(layer.inputs, layer.outputs) for layer in layers], source.device):
        results = matrix.solve(map(problem, layers[batch]), plan.codebook, prune=plan.effort.prune)
        yield from zip(layers[batch], results, strict=True)
