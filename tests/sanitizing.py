"""The pytest plugin of `.ci/sanitize`. It names the CUDA kernels that no test launched, and skips tests of graphs."""

import re

import pytest
import torch

from tailbite.runtime import launch, nvrtc

launched = set()


def kernels_of(path):
    """The entry points of a .cu file, each behind the name of the file that defines it."""
    source = (nvrtc.PACKAGE / path).read_bytes()
    files = {path.encode(): source} | nvrtc._headers(source)
    entry = re.compile(rb"__global__ void.*?(\w+)\((?:const |u32)", re.DOTALL)
    return {
        name.decode(): (file + b" " + name).decode() for file, text in files.items() for name in entry.findall(text)
    }


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    def note(kernel, *arguments, real=launch._launch):
        launched.add((kernel.program.path, kernel.name))
        real(kernel, *arguments)

    monkeypatch.setattr(launch, "_launch", note)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "__new__", lambda _: pytest.skip("a graph needs the caching allocator"))


def pytest_terminal_summary(terminalreporter):
    paths = [str(file.relative_to(nvrtc.PACKAGE)) for file in nvrtc.PACKAGE.rglob("*.cu")]
    every = {kernel for path in paths for kernel in kernels_of(path).values()}
    missed = every - {kernels_of(path)[name] for path, name in launched}
    terminalreporter.line(f"{len(every) - len(missed)} of {len(every)} CUDA kernels were launched")
    for kernel in sorted(missed):
        terminalreporter.line(f"not launched: {kernel}")
