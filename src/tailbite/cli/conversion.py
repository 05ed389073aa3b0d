"""What `tailbite quantize` shows: the plan and the closing table."""

import math
from collections import Counter

from tailbite.cli.meter import clock
from tailbite.cli.output import size, table
from tailbite.convert import Report, estimate
from tailbite.convert.effort import PRUNING_COST
from tailbite.convert.job import Job
from tailbite.convert.output.card import TABLE
from tailbite.convert.output.report import by_kind, mean_bits
from tailbite.convert.plan import DRAFT_BITS
from tailbite.convert.rounding.matrix import DAMPING

_FEW_TOKENS = 256  # of an expert's own, below which it is named
_MOST_NAMED = 5


def forecast(job: Job) -> list[tuple[str, str]]:
    plan, source, needs, ranks = job.plan, job.plan.source, job.needs, job.ranks.count
    rates = Counter(plan.rates[layer.key] for layers in source.blocks for layer in layers)
    listed = ", ".join(f"{count} layers at {rate:g}" for rate, count in sorted(rates.items()))
    memory = f"{size(needs.device)} on {source.device}" + (f", {size(needs.host)} on the host" if needs.host else "")
    origin = f"of {job.calibration}" if job.calibration else "written by the model"
    rows = [
        ("Model", f"{source.config.model_type}, {len(source.blocks)} blocks, {source.count(source.names()):,} weights"),
        ("Blocks", f"{plan.bits:.2f} bits a weight: {'rates by sensitivity' if plan.effort.weighs_rates else listed}"),
        ("Head", f"{plan.head_bits:g} bits"),
        *([("Embedding", f"{plan.embed_bits} bits")] if plan.packed_embedding else []),
        *([("Drafts", f"{len(source.drafts.layers)} layers at {DRAFT_BITS:g} bits")] if source.drafts.layers else []),
        ("Effort", f"{plan.effort.name}, codebook {plan.codebook}"),
        ("Calibration", f"{job.text.rows} x {job.text.length} tokens {origin}"),
        ("Output", f"{size(plan.folder_size)} in {job.folder}"),
        ("Memory", f"about {memory}" + (f", for each of {ranks} ranks" if ranks > 1 else "")),
        ("Disk", f"{size(needs.disk)} while it runs"),
        ("Time", f"about {math.ceil(estimate.seconds(plan, job.text, ranks) / 60)} min"),
    ]
    return rows + [("Warning", remark) for remark in job.remarks]


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more (see {TABLE})" if more > 0 else "")


def summary(report: Report, seconds: float) -> list[str]:
    rows = [("Layer", "Count", "Bits", "Size", "Mean error", "Worst error")]
    uncalibrated = {"draft layers": list(report.drafts), "embedding": [report.embedding] if report.embedding else []}
    kinds = by_kind(report.layers) | {kind: layers for kind, layers in uncalibrated.items() if layers}
    for kind, layers in kinds.items():
        bits, errors = mean_bits(layers), [layer.error for layer in layers]
        stored = size(sum(layer.size for layer in layers))
        mean = sum(errors) / len(errors)
        rows.append((kind, str(len(layers)), f"{bits:.2f}", stored, f"{mean:.5f}", f"{max(errors):.5f}"))
    packed = sum(layer.size for layers in kinds.values() for layer in layers)
    rows.append(("unquantized", "", "16.00", size(report.size - packed), "", ""))
    lines = table(rows, numbers=True)
    lines += ["", f"Error is the share of a layer's output energy, on {report.calibration_tokens} calibration tokens."]
    if damped := [f"{layer.key} ({layer.damping:g})" for layer in report.layers if layer.damping > DAMPING]:
        lines.append(f"These needed more damping than {DAMPING:g}: {_listed(damped)}.")
    few = min(_FEW_TOKENS, report.calibration_tokens)
    experts = {layer.key.rpartition(".")[0]: layer.tokens for layer in report.layers if layer.tokens < few}
    if idle := [f"{name} ({tokens})" for name, tokens in sorted(experts.items(), key=lambda item: item[1])]:
        lines.append(f"These experts got few tokens or none, and were calibrated on others' too: {_listed(idle)}.")
    if report.tuned_kl:
        lines.append("Tuning took the KL on held-out calibration text from {:.4f} to {:.4f}.".format(*report.tuned_kl))
    if held := report.held_out:
        perplexity = f"{held.perplexity:.3f} against the original's {held.reference_perplexity:.3f}"
        lines.append(f"On {held.tokens} held-out tokens the KL is {held.kl:.3g}, and the perplexity {perplexity}.")
    if report.resumed_blocks:
        lines.append(f"Blocks kept from an interrupted run: {report.resumed_blocks}.")
    if report.pruned:
        lines.append(f"--effort fast pruned the search, which {PRUNING_COST}; --effort normal does not.")
    sizes = f"{size(report.size)} from {size(report.source_size)}"
    return [*lines, f"Wrote {report.folder} at {report.bits:.2f} bits a weight: {sizes}, in {clock(seconds)}."]
