"""numba's disk cache serves a kernel only while it is whole, and while all of the kernel's sources are the same."""

import logging
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import tailbite
from tailbite.runtime import cpu

KERNEL = """
import numpy as np
from tailbite.runtime.cpu import ARGUMENTS, Kernel, pointer
{source}

def _store(job):
    pointer(job[ARGUMENTS], np.int64)[0] = NUMBER

kernel, result = Kernel(_store), np.zeros(1, np.int64)
kernel.run(result.ctypes.data, microseconds=0)
print(result[0])
"""


@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
@pytest.mark.parametrize("files", ["*.nbi", "*.nbc", "*.nb?"])
def test_damaged_kernels_are_compiled_again_and_kept(tmp_path, monkeypatch, capsys, files, kept):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    script = tmp_path / "kernel.py"
    script.write_text(KERNEL.format(source="NUMBER = 7"))

    def hits():
        return runpy.run_path(str(script), run_name="__main__")["kernel"]._compiled.cache_hits

    assert hits() == 0
    for file in tmp_path.rglob(files):
        os.truncate(file, int(file.stat().st_size * kept))
    assert [hits(), hits()] == [0, 1]
    assert capsys.readouterr().out.split() == ["7"] * 3


def test_one_line_says_that_kernels_are_being_compiled(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(logging.getLogger("tailbite"), "filters", [])
    (script := tmp_path / "kernel.py").write_text(KERNEL.format(source="NUMBER = 7") + "Kernel(_store, 1)")
    for lines in 1, 0:
        monkeypatch.setattr(cpu._Notice, "given", False)  # as in a new process
        caplog.clear()
        runpy.run_path(str(script), run_name="__main__")
        assert caplog.text.count("compiling kernels") == lines


def test_a_change_in_any_source_of_a_kernel_compiles_it_again(tmp_path):
    package = tmp_path / "tailbite"
    shutil.copytree(Path(tailbite.__file__).with_name("runtime"), package / "runtime")
    for name, source in {
        "__init__.py": "",
        "top/inner/kernel.py": KERNEL.format(source="from tailbite.middle import NUMBER"),
        "middle/__init__.py": "from tailbite.low.inner import (\n    numbers,\n)\nNUMBER = numbers.NUMBER",
        "low/inner/numbers.py": "",
    }.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(source)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for number in 7, 88:
        (package / "low/inner/numbers.py").write_text(f"NUMBER = {number}")
        command = [sys.executable, "-m", "tailbite.top.inner.kernel"]
        assert int(subprocess.check_output(command, env=environment)) == number
