"""What a benchmark reports. A suite is a function from a device to an iterator of results."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tailbite.bench.timing import Ceilings, Eager
from tailbite.errors import TailbiteError
from tailbite.runtime.device import card

RECORDED_CARD = "H100 80GB HBM3"


@dataclass(frozen=True)
class Rival:
    name: str
    microseconds: float
    recorded: bool = False  # on an H100 at another time, and not measured in this run


@dataclass(frozen=True)
class Result:
    case: str
    microseconds: float
    error: float  # relative to the reference; for a quantizer, its mean squared error
    bytes: int = 0  # that any implementation must move
    flops: int = 0
    rivals: tuple[Rival, ...] = ()
    note: str = ""  # the figure in the job's own unit, or which kernel ran
    eager: Eager | None = None

    def share(self, limits: Ceilings) -> float | None:
        """The time that bytes or arithmetic would take at the ceiling, whichever is longer, over the time taken."""
        floor = max(self.bytes / limits.bytes_per_second, self.flops / limits.flops_per_second)
        return floor * 1e6 / self.microseconds or None


def checked(case: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    """The relative error. A wrong result stops the benchmark: its time would mean nothing."""
    error = float((actual.double() - expected.double()).norm() / expected.double().norm())
    if not error < limit:
        raise TailbiteError(f"{case} is wrong on this device (error {error:.1e}, limit {limit:.0e}): please report it")
    return error


def peer(
    name: str, package: str, device: torch.device, measure: Callable[[], float] | None, recorded: float | None
) -> tuple[Rival, ...]:
    """A peer's time: measured if `package` is installed, else the recorded one if this is the card that it is for."""
    if device.type != "cuda":
        return ()
    if measure is not None and importlib.util.find_spec(package):
        try:
            return (Rival(name, measure()),)
        except Exception as error:  # another project's interface and build, which any release may change
            name = f"{name} (the installed one failed: {type(error).__name__})"
    return (Rival(name, recorded, recorded=True),) if recorded and RECORDED_CARD in card(device).name else ()
