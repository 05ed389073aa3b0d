"""When the commands leave a mixture's experts on the host, and what they then say."""

import torch
from transformers import PreTrainedModel

from tailbite.cache import Bits
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import has_packed_experts, weight_bytes
from tailbite.checkpoint.offloading import HOST, WORK_BYTES, usually_kept
from tailbite.checkpoint.placement import Request
from tailbite.cli.output import size
from tailbite.evaluate.fit import Hollow
from tailbite.runtime.device import free_bytes, shares_host_memory
from tailbite.trellis.experts.offload.bank import usage


def with_host(
    checkpoint: Checkpoint, request: Request, bits: Bits, tokens: int | None, drafter: Checkpoint | None
) -> tuple[Request, int | None]:
    """The `device_map` and the `keep_free` to load with. The host is added if a mixture would leave no room to work."""
    if isinstance(request, dict) or request[0] == HOST or not has_packed_experts(checkpoint):
        return request, None
    free = [free_bytes(device) for device in request if device != HOST]
    later = Hollow(checkpoint, "cuda").cache_bytes(bits, tokens) if tokens else 0
    later += weight_bytes(drafter, torch.bfloat16) if drafter else 0
    if HOST not in request:
        needed = weight_bytes(checkpoint, torch.bfloat16) + later + len(free) * WORK_BYTES
        if needed <= sum(free) or any(map(shares_host_memory, request)):
            return request, None
        request = [*request, HOST]
    usual = usually_kept(min(free))
    return request, (min(usual, 2 * WORK_BYTES) if tokens else usual) + later // len(free)


def on_host(model: PreTrainedModel, *, was_asked: bool) -> str | None:
    """A line on what a loaded model has there."""
    if (found := usage(model)).pinned:
        return (
            f"This mixture does not fit the GPU, so {size(found.pinned)} of its experts stay on the host. The GPU "
            f"fetches those that it needs, and keeps the most used in {size(found.slots)}."
        )
    if not was_asked and (blocks := list(getattr(model, "hf_device_map", {}).values()).count("cpu")):
        return f"This mixture does not fit the GPU, so the CPU runs {blocks} of its blocks."
    return None
