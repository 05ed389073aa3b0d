"""NVIDIA's driver, and why torch may be unable to use a GPU that the machine has."""

import ctypes
import functools
import os
import re
import shutil
import sys
import warnings

import torch

AMD = "this torch is built for AMD's ROCm, and tailbite's GPU kernels need an NVIDIA card"
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_BUILDS = "https://pytorch.org/get-started/locally"


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def version() -> int:
    """The latest CUDA that the driver serves, such as 12040 for 12.4; 0 with no driver. It starts nothing on a GPU."""
    found = ctypes.c_int()
    try:
        library().cuDriverGetVersion(ctypes.byref(found))
    except OSError:
        return 0
    return found.value


def availability() -> tuple[bool, str | None]:
    """Whether torch has an NVIDIA GPU. If not, and the machine seems to have a GPU, the cause and the mend."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    complaint = " ".join(" ".join(str(each.message) for each in caught).split())
    if torch.version.hip:
        return False, AMD if available else None
    if available or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return available, None
    return False, _obstacle(complaint)


def _obstacle(complaint: str) -> str | None:
    """`complaint` is torch's warning, which it gives only to the first caller in a process."""
    reported = re.search(r"too old \(found version (\d+)", complaint)
    latest = int(reported[1]) if reported else version()
    if torch.version.cuda is None:
        if not (latest or shutil.which("nvidia-smi")):
            return None
        return (
            f"there is an NVIDIA driver, but torch {torch.__version__} is built without CUDA: "
            f"pip uninstall torch, then install a CUDA build from {_BUILDS}"
        )
    served, needed = latest // 1000, int(torch.version.cuda.partition(".")[0])
    if reported or 0 < served < needed:
        wanted = f" to {_FIRST_DRIVERS[needed]} or later" if served < needed and needed in _FIRST_DRIVERS else ""
        return (
            f"the NVIDIA driver is too old, as it serves CUDA {served}.{latest % 1000 // 10} and torch is built for "
            f"{torch.version.cuda}: update the driver{wanted}, or install a torch for an older CUDA from {_BUILDS}"
        )
    if complaint:
        return f"torch cannot start CUDA ({complaint.partition(' (Triggered')[0]}): check the driver with nvidia-smi"
    return None
