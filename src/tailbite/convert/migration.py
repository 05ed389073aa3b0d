"""Taking over saved work, which an earlier release may have begun with more layers packed than are now.

Such layers leave the saved pieces and are copied from the source. No other layer depends on them, since that release
rounded each on the original model's activations. Every step can be interrupted and repeated.
"""

import torch

from tailbite.convert.output.work import Work
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.rounding.tuning import factor_sizes


def adopt_blocks(plan: ConversionPlan, work: Work) -> dict[str, float]:
    """Make the pieces fit the plan's layers. Returns the rates of the finished blocks, by key."""
    names = [f"block-{index}" for index in range(len(plan.source.blocks))]
    saved = {name: piece[1]["reports"] for name in names if (piece := work.load(name))}
    _trim_tuning(plan, work, [report["key"] for reports in saved.values() for report in reports])
    rates: dict[str, float] = {}
    for name, layers in zip(names, plan.source.blocks, strict=True):
        keys, found = {layer.key for layer in layers}, {each["key"]: each["bits"] for each in saved.get(name, ())}
        if found.keys() > keys:
            _trim_block(work, name, keys)
        if found.keys() >= keys:
            rates |= {layer.key: found[layer.key] for layer in layers}
        elif found:
            work.drop(name)
    return rates


def _trim_block(work: Work, name: str, keys: set[str]) -> None:
    tensors, facts = work.load(name) or ({}, {})
    tensors, facts["checksums"] = (
        {own: value for own, value in each.items() if own.rpartition(".")[0] in keys}
        for each in (tensors, facts["checksums"])
    )
    facts["reports"] = [report for report in facts["reports"] if report["key"] in keys]
    work.save(name, (tensors, facts))


def _trim_tuning(plan: ConversionPlan, work: Work, keys: list[str]) -> None:
    """keys: the blocks' layers as they were when the tuning began. The head's factors follow theirs."""
    sizes, piece = factor_sizes(plan), work.load("tuning")
    if piece is None or (state := piece[0]["state"]).shape[1] == sum(sizes.values()):
        return
    shapes = {plan.source.output_name(name): meta.shape for name, meta in plan.copied.items()}
    kept: list[bool] = []
    for key in keys:
        if f"{key}.suh" in sizes:
            kept += [True] * (sizes[f"{key}.suh"] + sizes[f"{key}.svh"])
        else:
            kept += [False] * sum(shapes.get(f"{key}.weight", ()))
    kept += [True] * sizes.get(f"{plan.source.head.key}.suh", 0)
    if len(kept) == state.shape[1] and sum(kept) == sum(sizes.values()):
        work.save("tuning", ({"state": state[:, torch.tensor(kept)]}, piece[1]))
    else:  # a block's piece is damaged, so the factors cannot be told apart
        work.drop("tuning")
