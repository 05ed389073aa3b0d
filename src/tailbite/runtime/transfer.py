"""Results on their way to the host."""

from collections.abc import Callable

import torch
from torch import Tensor


def fetch(results: Tensor) -> Callable[[], Tensor]:
    """Queues the copy to the host. The function waits for it, and not for what has been queued since."""
    if not results.is_cuda:
        return lambda: results
    copy = torch.empty(results.shape, dtype=results.dtype, device="cpu", pin_memory=True)
    copy.copy_(results, non_blocking=True)
    done = torch.cuda.current_stream(results.device).record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait
