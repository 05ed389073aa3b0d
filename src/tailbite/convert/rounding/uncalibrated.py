"""What is packed from its weights alone: the draft layers and the embedding. Each is saved when it is done."""

from collections.abc import Callable
from dataclasses import asdict

import torch

from tailbite.convert.output.report import LayerReport
from tailbite.convert.output.work import Piece
from tailbite.convert.plan import DRAFT_BITS, ConversionPlan
from tailbite.convert.rounding import matrix
from tailbite.convert.rounding.embedding import pack_embedding
from tailbite.convert.rounding.layers import Ledger, stored_layer
from tailbite.convert.source.layer import SourceLayer


def round_uncalibrated(
    plan: ConversionPlan, ledger: Ledger, draft_checksum: int, notify: Callable[[str, int, int], None]
) -> list[dict[str, object]]:
    """Returns the reports. The job's checksum need not cover the drafts' weights, so their piece bears its own."""
    parts: dict[str, Callable[[], Piece]] = {}
    if plan.source.drafts.layers:
        parts[f"drafts-{draft_checksum}"] = lambda: _drafts(plan, notify)
    if plan.packed_embedding:
        parts["embedding"] = lambda: _embedding(plan, notify)
    reports: list[dict[str, object]] = []
    for name, make in parts.items():
        if (done := ledger.restore(name)) is None:
            tensors, done = make()
            ledger.commit(name, tensors, done)
        reports += done
    return reports


def _drafts(plan: ConversionPlan, notify: Callable[[str, int, int], None]) -> Piece:
    source, layers = plan.source, plan.source.drafts.layers

    def problem(layer: SourceLayer) -> matrix.RoundingProblem:
        white = torch.eye(layer.inputs, device=source.device)
        return matrix.RoundingProblem(source.weight(layer), white, None, DRAFT_BITS, plan.layer_seed(layer))

    tensors: dict[str, torch.Tensor] = {}
    reports = []
    notify("Quantizing draft layers", 0, len(layers))
    for batch in matrix.batches([matrix.working_bytes(layer.inputs, layer.outputs) for layer in layers], source.device):
        results = matrix.solve(map(problem, layers[batch]), plan.codebook, prune=plan.effort.prune)
        for layer, result in zip(layers[batch], results, strict=True):
            own, report = stored_layer(plan, layer, result, None, 0)
            tensors |= own
            reports.append(report)
        notify("Quantizing draft layers", batch.stop, len(layers))
    return tensors, reports


def _embedding(plan: ConversionPlan, notify: Callable[[str, int, int], None]) -> Piece:
    source, key, bits = plan.source, plan.embedding_key, plan.embed_bits
    table = source.read(source.embedding)

    def advance(rows: int) -> None:
        notify("Quantizing the embedding", rows, len(table))

    advance(0)
    tensors, error = pack_embedding(
        key, table, bits, source.device, seed=plan.seed, prune=plan.effort.prune, advance=advance
    )
    size = sum(tensor.nbytes for tensor in tensors.values())
    weights = len(table) * tensors[f"{key}.signs"].numel()
    return tensors, [asdict(LayerReport(key, None, bits, weights, size, error, 0.0, 0))]
