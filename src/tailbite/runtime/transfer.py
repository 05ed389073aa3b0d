"""Results on their way to the host, and the host's memory that kernels use."""

import threading
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_lent: deque[tuple[torch.Event, Tensor]] = deque()
_lending = threading.Lock()


def fetch(results: Tensor) -> Callable[[], Tensor]:
    """Queues the copy to the host. The function waits for it, and not for what has been queued since."""
    if not results.is_cuda:
        return lambda: results
    copy = torch.empty(results.shape, dtype=results.dtype, device="cpu", pin_memory=True)
    return lend(copy.copy_(results, non_blocking=True), results.device)


def lend(pinned: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """Keeps a tensor of the host until all that has been queued on `device` has ended. The function waits for that."""
    if device.type != "cuda":
        return lambda: pinned
    done = torch.cuda.current_stream(device).record_event()
    with _lending:
        while _lent and _lent[0][0].query():
            _lent.popleft()
        _lent.append((done, pinned))

    def wait() -> Tensor:
        done.synchronize()
        return pinned

    return wait
