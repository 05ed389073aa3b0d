import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tailbite.cli import main
from tailbite.runtime import replay

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

# Whichever test first compiles a kernel would find one more line in its output.
logging.getLogger("tailbite").addFilter(lambda record: "compiling kernels" not in record.getMessage())

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared():
    """The folder with the peers' recorded outputs, which is not part of the project."""
    folder = Path(os.environ.get("TAILBITE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "golden").is_dir():
        pytest.skip("the peers' recorded outputs are not here (set TAILBITE_SHARED)")
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unrecorded():
    replay._known.calls.clear()  # another test may have patched the choice of kernels


@pytest.fixture
def command(capsys):
    """Runs `tailbite` with the arguments, and gives its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    log = logging.getLogger("transformers")
    level = log.level
    yield run
    log.setLevel(level)
