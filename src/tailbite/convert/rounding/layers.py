"""Quantizing one block after another. Each is saved when it is done, and what an earlier run saved is kept."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial

import torch

from tailbite.convert.blocks import BlockRunner, InputGroup, batch_tokens
from tailbite.convert.output.report import LayerReport
from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.output.work import Piece, Work, pack, unpack
from tailbite.convert.passage import CoarsePassage, CorrectingPassage, Passage
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounded import written
from tailbite.convert.rounding import matrix
from tailbite.convert.rounding.sensitivity import Measured
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.source.stored import checksum
from tailbite.errors import InputError
from tailbite.trellis.linear.tensors import layer_tensors

_WARY_DOUBT = 0.05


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

    def tensors(self, layers: list[SourceLayer]) -> dict[str, torch.Tensor]:
        """Of layers that are restored."""
        return written(self._writer, layers)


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

    def finish(index: int, stages: Iterable[list[InputGroup]], measured: Measured) -> None:
        tensors: dict[str, torch.Tensor] = {}
        found: dict[str, object] = {}
        for groups in stages:
            grouped = {layer for group in groups for layer in group.layers}
            layers = [layer for layer in plan.units[index] if layer in grouped]
            own = _round_stage(plan, layers, groups, index, measured, ranks, rows.numel())
            tensors, found = tensors | own[0], found | own[1]
            if index < len(source.blocks):
                passage.take(layers, tensors)
        reports[index] = [found[layer.key] for layer in plan.units[index]]
        if ledger:
            ledger.commit(f"block-{index}", tensors, reports[index])
        advance(sum(size for size, done in zip(sizes, reports, strict=True) if done), sum(sizes))

    def saved(index: int) -> dict[str, torch.Tensor]:
        piece = unpack(ranks.share(pack((ledger.tensors(source.blocks[index]), None)) if ledger else b""))
        assert piece is not None
        return piece[0]

    advance(sum(sizes) - sum(sizes[index] for index in left), sum(sizes))
    if left:
        # Hidden states are not saved: running the finished blocks again takes less time than writing them would.
        if plan.effort.corrects:
            passage: Passage = CorrectingPassage(plan, driver, rows, ranks)
        else:
            kind = CoarsePassage if plan.effort.coarse else Passage
            passage = kind(driver, BlockRunner(driver, rows, ranks, batch_tokens(source)))
        for index in source.in_turn(range(min(left[-1] + 1, len(source.blocks)))):
            if index in left:
                measured = recall(index)
                finish(index, passage.stages(index, measured.emphasis), measured)
            else:
                passage.skip(index, partial(saved, index))
        if left[-1] == len(source.blocks):
            finish(left[-1], [[passage.head()]], recall(left[-1]))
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


def _round_stage(
    plan: ConversionPlan,
    layers: list[SourceLayer],
    groups: list[InputGroup],
    index: int,
    measured: Measured,
    ranks: Ranks,
    seen: int,
) -> Piece:
    """These layers' tensors, and their reports by key, from all ranks. `groups` is emptied, to free each in turn.

    seen: the tokens of the calibration text.
    """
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
    return tensors, reports


def _round_layers(
    plan: ConversionPlan, groups: dict[SourceLayer, InputGroup], measured: Measured, seen: int
) -> Iterator[tuple[SourceLayer, matrix.Quantized]]:
    source = plan.source

    def problem(layer: SourceLayer) -> matrix.RoundingProblem:
        group = groups.pop(layer)
        hessians = group.hessian(), measured.output_hessian(layer.key, source.device)
        weight = group.correction.applied(source.weight(layer)) if group.correction else source.weight(layer)
        bits, seed, doubt = plan.rates[layer.key], plan.layer_seed(layer), plan.effort.doubt(layer.inputs, seen)
        doubt += _WARY_DOUBT * plan.effort.wary
        return matrix.RoundingProblem(weight, *hessians, bits, seed, doubt=doubt)

    layers = list(groups)
    for batch in matrix.batches([matrix.working_bytes(layer.inputs, layer.outputs) for layer in layers], source.device):
        results = matrix.solve(map(problem, layers[batch]), plan.codebook, prune=plan.effort.prune)
        yield from zip(layers[batch], results, strict=True)
