"""All that `inspect` finds out about a model, on this machine or on the hub, from its headers."""

from dataclasses import dataclass, field

import torch

from tailbite.checkpoint import hub, summary
from tailbite.checkpoint.folder import Checkpoint, is_hub_id
from tailbite.checkpoint.loading import weight_bytes
from tailbite.convert.source.model import Source
from tailbite.convert.source.stored import is_narrow
from tailbite.errors import UnsupportedError
from tailbite.evaluate.fit import CACHE_BITS, Fit, Hollow, HostFit, converted_bytes

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Survey:
    model: str  # with the branch that was taken, if the main one has no weights
    summary: summary.Summary
    not_fused: str | None  # the reason
    context: int
    branches: dict[str, int]  # the bytes of each one's weights
    weights: dict[str, int] = field(default_factory=dict)  # the memory that each edition takes
    fits: list[Fit] = field(default_factory=list)
    host_fits: list[HostFit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why some rates or cache widths are not listed


def survey(model: str, memory: int | None, kind: str) -> Survey:
    """memory: the bytes of a device of this `kind`, "cuda" or "cpu"."""
    branches = hub.rate_branches(model) if is_hub_id(model) else {}
    if branches and "@" not in model and "main" not in branches:
        model = f"{model}@{hub.usual_branch(branches)}"
    checkpoint = Checkpoint(model, headers_only=True)
    source = Source(checkpoint, _CPU) if is_narrow(checkpoint) else None
    described = summary.summarize(checkpoint, source.left_out) if source else summary.summarize(checkpoint)
    hollow = Hollow(checkpoint, kind)
    found = Survey(model, described, hollow.not_fused, hollow.context, branches)
    if memory is None:
        return found
    own = weight_bytes(checkpoint, hollow.dtype)
    experts: dict[str, list[int]] = {}  # by edition
    if not checkpoint.is_exl3:
        try:
            sizes = converted_bytes(source or Source(checkpoint, _CPU), hollow.dtype)
            found.weights.update({f"--bits {rate:g}": size for rate, size in sizes.items()})
            experts = dict(zip(found.weights, map(hollow.expert_bytes, sizes), strict=True))
        except UnsupportedError as error:
            found.notes.append(f"No lower rate is listed, since {error}")
    if checkpoint.is_exl3 and branches:  # they differ in the packed tensors, which are loaded as they are stored
        stored = branches.get(model.partition("@")[2] or "main", described.bytes)
        found.weights.update({f"@{branch}": own + size - stored for branch, size in branches.items()})
    elif source is None:
        found.weights["as it is"] = own
    if checkpoint.is_exl3 and (blocks := hollow.expert_bytes()):  # nearly all of a difference lies in the experts
        experts = {
            name: [each + (size - own) // len(blocks) for each in blocks] for name, size in found.weights.items()
        }
    refusals = {}
    for bits in CACHE_BITS:
        try:
            found.fits.extend(hollow.fits(found.weights, memory, bits))
        except UnsupportedError as error:
            refusals[bits] = error
    for name in experts if kind == "cuda" else ():
        widths = (bits for bits in CACHE_BITS if bits not in refusals)
        if fit := hollow.host_fit(name, found.weights[name], experts[name], memory, widths):
            found.host_fits.append(fit)
    if refusals:
        listed = ", ".join(map(str, refusals))
        found.notes.append(f"Caches of {listed} bits are not listed, since {next(iter(refusals.values()))}")
    return found
