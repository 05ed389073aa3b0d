"""What pyproject.toml asks for, on the platforms and beside the releases that users have."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
REQUIREMENTS = list(map(Requirement, PROJECT["dependencies"]))


def test_every_requirement_has_a_lower_bound_and_no_other():
    assert all([each.operator for each in requirement.specifier] == [">="] for requirement in REQUIREMENTS)


@pytest.mark.parametrize(
    ("platform", "python", "expected"),
    [
        ("linux", "3.14", set()),  # torch brings both
        ("linux", "3.15", {"cuda-bindings"}),
        ("win32", "3.11", {"cuda-bindings", "triton-windows"}),
        ("win32", "3.15", set()),  # triton-windows has no wheel
        ("darwin", "3.15", set()),
    ],
)
def test_each_platform_gets_what_its_torch_leaves_out(platform, python, expected):
    environment = {"sys_platform": platform, "python_version": python}
    assert {each.name for each in REQUIREMENTS if each.marker and each.marker.evaluate(environment)} == expected


def test_the_pins_of_vllm_0_36_are_admitted():
    pins = {"torch": "2.14.0", "numba": "0.65.0", "llguidance": "1.7.6", "transformers": "5.27.1"}
    assert all(pins[each.name] in each.specifier for each in REQUIREMENTS if each.name in pins)
