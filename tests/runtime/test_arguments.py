"""The named arguments of a launch are those that the kernel's source declares or reads."""

import re
import struct
from importlib import import_module
from typing import get_args, get_origin, get_type_hints

import pytest
import torch

from tailbite.attention.decode import arguments as decode
from tailbite.attention.hopper import arguments as hopper
from tailbite.runtime.launch import Address, _pack
from tailbite.runtime.nvrtc import PACKAGE
from tailbite.trellis.linear.arguments import ProductArguments

KINDS = {int: "i64", float: "double", bytes: "TensorMap", Address: "*", torch.Tensor: "*", torch.Tensor | None: "*"}


def named(record):
    """Each field's name, whether it is an array, and its kind, which for a struct is such a list."""
    fields = []
    for name, hint in get_type_hints(record).items():
        array = get_origin(hint) is list
        element = get_args(hint)[0] if array else hint
        fields.append((name, array, KINDS.get(element) or named(element)))
    return fields


def declared(name, source):
    """The same of a struct whose fields stand ahead of its methods."""
    body = re.search(rf"struct {name} {{(.*?)(?:__device__|}})", source, re.DOTALL)[1]
    fields = []
    for kind, names in re.findall(r"(?:const )?(\w+)(?:<.*?>)?([^;]+);", body):
        for field in names.split(","):
            own = "*" if "*" in field.split("[")[0] else kind if kind in KINDS.values() else declared(kind, source)
            fields.append((re.search(r"\w+", field)[0], "[" in field, own))
    return fields


def read(files):
    return "".join((PACKAGE / file).read_text(encoding="utf-8") for file in files)


@pytest.mark.parametrize(
    ("record", "name", "files"),
    [
        (decode.Arguments, "Arguments", ["attention/decode/decode.cuh", "cache/tiles.cuh"]),
        (hopper.Arguments, "Arguments", ["attention/hopper/work.cuh"]),
        (ProductArguments, "Product", ["trellis/linear/product.cuh"]),
    ],
    ids=["decode", "hopper", "product"],
)
def test_a_record_has_the_fields_of_its_struct(record, name, files):
    assert named(record) == declared(name, re.sub("//.*", "", read(files)))


@pytest.mark.parametrize(
    ("module", "records", "files"),
    [
        (
            "attention.portable.launch",
            ["Arguments", "MergeArguments"],
            [f"attention/portable/{name}.py" for name in ("kernel", "schedule", "merge")],
        ),
        ("cache.gpu", ["Arguments"], ["cache/kernel.py"]),
        ("deepseek_v4.indexer.portable", ["Arguments"], ["deepseek_v4/indexer/portable.py"]),
    ],
    ids=["attention", "cache", "indexer"],
)
def test_a_triton_kernel_reads_every_field_and_no_other(module, records, files):
    pytest.importorskip("triton")
    fields = {field for record in records for field in getattr(import_module(f"tailbite.{module}"), record)._fields}
    assert fields == set(re.findall(r"\ba\.(\w+)", read(files)))


def test_nested_fields_are_packed_in_order():
    x, weight, tensor_map = torch.zeros(1), torch.nn.Parameter(torch.zeros(1)), bytes(range(128))
    fields = [decode.Rows(x, -2, 2**40), [None, (True, weight)], -0.5]
    expected = struct.pack("6qd", x.data_ptr(), -2, 2**40, 0, 1, weight.data_ptr(), -0.5)
    assert _pack(fields) == expected
    assert _pack([[tensor_map], fields]) == tensor_map + expected + bytes(8)
