"""What the calls on caches share: the choice of an implementation, and the checks on what index tensors hold."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from tailbite.deepseek_v4 import reference
from tailbite.deepseek_v4.caches import cuda as cache_cuda
from tailbite.deepseek_v4.caches.pool import Pool
from tailbite.errors import InputError
from tailbite.runtime.checks import checks_indices


def implementation(device: torch.device) -> ModuleType:
    return cache_cuda if device.type == "cuda" else reference


def check_entries(cache: Pool, table: Tensor, request: int, first: int, stop: int) -> None:
    """That the table has room for a request's entries from `first` to `stop` and, where it can be read, blocks."""
    if first >= stop:
        return
    if stop > (room := table.shape[1] * cache.block_size):
        raise InputError(f"request {request} has {stop} entries, but block_table has room for {room}")
    if checks_indices(cache.device):
        for block in map(int, table[request, first // cache.block_size : -(-stop // cache.block_size)].aminmax()):
            if not 0 <= block < cache.blocks:
                raise InputError(f"block_table lists block {block} for request {request}, but there are {cache.blocks}")


def run_and_check(run: Callable[[], None], check: Callable[..., None], lengths: list[Tensor], *, fits: bool) -> None:
    """Gives `check` the tensors' contents as lists; on a GPU only if the output might be too small for them.

    It `fits` if it has room for all that the table can list. Otherwise the kernel is queued before the host waits, so
    that the GPU does not idle. It stays inside its tensors whatever they hold.
    """
    device = lengths[0].device
    if checks_indices(device):
        check(*(tensor.tolist() for tensor in lengths))
        run()
    elif fits or torch.cuda.is_current_stream_capturing():
        run()
    else:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in lengths]
        copied = torch.cuda.current_stream(device).record_event()
        run()
        copied.synchronize()
        check(*(tensor.tolist() for tensor in copies))
