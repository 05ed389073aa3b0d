"""Has the CPU stand in for a card whose experts lie on the host."""

import ctypes
from dataclasses import replace

from cuda_emulator import H100, emulate

from tailbite.runtime import pinned


def _allocate(size, _device):
    buffer = (ctypes.c_longdouble * (size // 16))()  # aligned to 16 bytes
    return buffer, ctypes.addressof(buffer)


def pin_nothing(monkeypatch):
    monkeypatch.setattr(pinned, "_allocate", _allocate)


def as_card(device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=6))
        pin_nothing(monkeypatch)
    return device
