"""Which device to use, and the facts about it from which launches are chosen."""

import functools
import logging
import os
from dataclasses import dataclass

import psutil
import torch

from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime import driver, toolchain

OLDEST_CAPABILITY = (8, 0)
# What TAILBITE_CARD may name: the capability, and the shared memory of a block in KiB.
STAND_IN_CARDS = {"sm_80": ((8, 0), 163), "sm_86": ((8, 6), 99), "sm_89": ((8, 9), 99), "sm_120": ((12, 0), 99)}


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most shared memory that one block can ask for

    @property
    def is_hopper(self) -> bool:
        """Has wgmma, which later cards lack, and is the card that launch settings were measured on."""
        return self.capability == (9, 0)

    @property
    def overlaps(self) -> bool:
        """Can start a kernel before the one ahead of it has ended."""
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Converts FP8 in one instruction, and multiplies it."""
        return self.capability >= (8, 9)


@functools.cache
def _remark(line: str) -> None:
    """Once in a process."""
    logging.getLogger("tailbite").warning("%s", line)


def _too_old(index: int) -> str:
    facts = torch.cuda.get_device_properties(index)
    return f"{facts.name} (cuda:{index}) is sm_{facts.major}{facts.minor}, and tailbite needs sm_80 or later"


def _instead() -> str:
    cards = enumerate(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    return next((f"cuda:{index}" for index, facts in cards if (facts.major, facts.minor) >= OLDEST_CAPABILITY), "cpu")


@functools.cache
def _card(index: int) -> Card:
    if torch.version.hip:
        raise UnsupportedError(f"{driver.AMD}: use --device cpu")
    facts = torch.cuda.get_device_properties(index)
    capability = (facts.major, facts.minor)
    if capability < OLDEST_CAPABILITY:
        raise UnsupportedError(f"{_too_old(index)}: use --device {_instead()}")
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    if stand_in := os.environ.get("TAILBITE_CARD", "").strip().lower():
        if capability != (9, 0) or stand_in not in STAND_IN_CARDS:
            raise InputError(
                f"TAILBITE_CARD={stand_in!r} cannot be run here: unset it, or on sm_90 use {', '.join(STAND_IN_CARDS)}"
            )
        capability, shared_bytes = STAND_IN_CARDS[stand_in][0], STAND_IN_CARDS[stand_in][1] << 10
    return Card(facts.name, capability, facts.multi_processor_count, shared_bytes)


def card(device: torch.device) -> Card:
    """The facts that launches are chosen from. TAILBITE_CARD has an H100 take the kernels of another card."""
    toolchain.check_imports()
    return _card(torch.cuda.current_device() if device.index is None else device.index)


def _serves(index: int) -> bool:
    try:
        _card(index)
    except UnsupportedError:
        return False
    return True


def _has_gpu() -> bool:
    available, obstacle = driver.availability()
    if obstacle:
        _remark(f"using the CPU, since {obstacle}")
    return available


def usable_gpus() -> list[int]:
    """Their indices, with a remark on any GPU that is left out. If all are too old for tailbite, it refuses."""
    present = range(torch.cuda.device_count() if _has_gpu() else 0)
    usable = list(filter(_serves, present))
    for index in present:
        if not usable:
            _card(index)
        elif index not in usable:
            _remark(f"{_too_old(index)}, so it is left out")
    return usable


def _default_index() -> int:
    current = torch.cuda.current_device()
    return current if _serves(current) else next(iter(usable_gpus()), current)


def resolve_device(device: str | int | torch.device | None = None) -> torch.device:
    """The device that a user named, checked and with its index; by default a GPU if there is one."""
    if device is None:
        device = "cuda" if _has_gpu() else "cpu"
    if isinstance(device, int):
        device = f"cuda:{device}"
    try:
        chosen = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except RuntimeError:
        raise InputError(f"{device!r} is not a device: use cpu, cuda or cuda:N") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise UnsupportedError(f"tailbite has no kernels for {chosen.type}: use cpu, cuda or cuda:N")
    available, obstacle = driver.availability()
    if not available:
        mend = f"{obstacle}; or" if obstacle and obstacle != driver.AMD else f"{obstacle or 'torch finds no CUDA GPU'}:"
        raise UnsupportedError(f"{chosen} was asked for, but {mend} use --device cpu")
    index = _default_index() if chosen.index is None else chosen.index
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no {chosen}: the last GPU is cuda:{torch.cuda.device_count() - 1}")
    _card(index)
    if missing := toolchain.missing_compiler():
        _remark(missing)  # no refusal: a conversion needs no Triton
    return torch.device("cuda", index)


def shares_host_memory(device: torch.device) -> bool:
    """Whether it is a GPU with no memory of its own."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: torch.device) -> int:
    """Memory that new tensors can take, counting what torch's allocator holds unused."""
    if device.type == "meta":  # where sizes are worked out
        return 1 << 62
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if shares_host_memory(device):  # the driver would count the page cache as taken
        return free_bytes(torch.device("cpu")) + unused
    return torch.cuda.mem_get_info(device)[0] + unused
