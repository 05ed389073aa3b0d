"""The processes that share a conversion under torchrun. Only tensors pass between them; nothing is pickled."""

import copy
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from tailbite.checkpoint.files import first_line
from tailbite.errors import CapacityError, InputError
from tailbite.runtime.device import resolve_device, usable_gpus

T = TypeVar("T")
_PATIENCE = timedelta(days=1)  # the others wait while the leader writes calibration text or tunes scales


class Ranks:
    """This process's place. The leader, rank 0, alone touches the output folder, so no disk need be shared."""

    def __init__(self, device: str | torch.device | None = None) -> None:
        self._joined = distributed.is_available() and distributed.is_initialized()
        launched = all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        self.rank, self.count = 0, 1
        if self._joined:
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        elif launched:
            self.rank, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        any_gpu, local = device is None or str(device).strip().lower() == "cuda", os.environ.get("LOCAL_RANK", "")
        if any_gpu and self.count > 1 and local.isdecimal() and (gpus := usable_gpus()):
            if int(local) >= len(gpus):
                raise InputError(f"this machine has more ranks than its {len(gpus)} usable GPUs; start fewer")
            device = f"cuda:{gpus[int(local)]}"
        self.device = resolve_device(device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def together(self) -> Iterator[None]:
        if self.count == 1 or self._joined:
            yield
            return
        on_gpu = self.device.type == "cuda"
        backend = "nccl" if on_gpu and distributed.is_nccl_available() else "gloo"
        self._call(
            distributed.init_process_group, backend, timeout=_PATIENCE, device_id=self.device if on_gpu else None
        )
        yield
        distributed.destroy_process_group()  # not after a failure, when it could wait for ranks that are gone

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]

    def owners(self, costs: Sequence[float]) -> list[int]:
        """A rank for each job: the dearest first, each to whoever has least."""
        loads, result = [0.0] * self.count, [0] * len(costs)
        for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
            result[job] = loads.index(min(loads))
            loads[result[job]] += costs[job]
        return result

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace a tensor on the device by its sum over all ranks."""
        if self.count > 1:
            self._call(distributed.all_reduce, tensor)

    def share(self, content: bytes, owner: int = 0) -> bytes:
        """The owner's bytes."""
        if self.count == 1:
            return content
        length = torch.tensor([len(content)], device=self.device)
        self._call(distributed.broadcast, length, owner)
        buffer = torch.zeros(int(length) + 1, dtype=torch.uint8)
        if self.rank == owner:
            buffer.numpy().data[:-1] = content
        self._call(distributed.broadcast, buffer := buffer.to(self.device), owner)
        return buffer[:-1].cpu().numpy().tobytes()

    def share_json(self, value: Any) -> Any:
        """The leader's value."""
        return json.loads(self.share(json.dumps(value).encode()))

    def alone(self) -> "Ranks":
        """For work that the others take no part in."""
        single = copy.copy(self)
        single.rank, single.count = 0, 1
        return single

    def _call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            raise CapacityError(
                f"rank {self.rank} lost the others ({first_line(error)[:120]}); run the same command again to resume"
            ) from error
