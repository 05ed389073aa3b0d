"""The vector instructions that have a name of their own, against their definition and compiled for other processors."""

import platform

import numpy as np
import pytest
from simd_probes import ARM, AVX2, AVX512, emitted, machine_for, run_here

from tailbite.runtime import simd
from tailbite.runtime.simd import I16, PairSums, vector

X86 = "x86_64-unknown-linux-gnu"
VARIANTS = {
    "plain": set(),
    "AVX2": AVX2,
    "AVX-VNNI": AVX2 | {"+avxvnni"},
    "AVX-512": AVX512,
    "AVX-512 VNNI": AVX512 | {"+avx512vnni"},
}


def probe(code, address):
    """Stores byte_sums(a) after a and b, and then the sums of pairs of a b + b b."""
    sums = PairSums(code)
    a, b = (code.load(address + at, vector(I16, 32)) for at in (0, 64))
    sums.add(a, b), sums.add(b, b)
    code.store(address + 128, code.byte_sums(a)), code.store(address + 192, sums.value)


@pytest.mark.parametrize("features", VARIANTS.values(), ids=VARIANTS)
def test_each_variant_that_can_run_here_follows_the_definition(monkeypatch, features):
    if not features <= simd._features():
        pytest.skip("this processor lacks the instructions")
    memory = np.random.default_rng(0).integers(-(2**15), 2**15, (4, 32), dtype=np.int16)
    memory = run_here(monkeypatch, probe, features, memory)
    a, b = memory[:2].astype(np.int64)
    assert np.array_equal(memory[2], memory[0].view(np.uint8).reshape(32, 2).sum(1))
    assert np.array_equal(memory[3].view(np.int32), (a * b + b * b).reshape(16, 2).sum(1).astype(np.int32))


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instructions"),
    [
        (X86, "skylake-avx512", AVX512, ["vpmaddubsw", "vpmaddwd", "zmm"]),
        (X86, "cascadelake", VARIANTS["AVX-512 VNNI"], ["vpdpwssd\t%zmm"]),
        (X86, "alderlake", VARIANTS["AVX-VNNI"], ["{vex}\tvpdpwssd\t%ymm"]),
        ("aarch64-apple-darwin", "apple-m1", set(), ["smlal"]),
    ],
)
def test_other_processors_get_their_instructions(monkeypatch, triple, processor, features, instructions):
    if any("vnni" in name for name in features) and platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("llvmlite reads inline assembly only for its own architecture")
    assembly = machine_for(triple, processor).emit_assembly(emitted(monkeypatch, probe, features, triple))
    assert [name for name in instructions if name not in assembly] == []


@pytest.mark.parametrize(
    ("triple", "processor", "has_dots"),
    [
        ("arm64-apple-darwin", "apple-m1", True),
        (ARM, "neoverse-n1", True),
        (ARM, "cortex-a76", True),
        (ARM, "cortex-a72", False),
        (ARM, "generic", False),
    ],
)
def test_arms_dot_products_are_found_by_the_processors_name(triple, processor, has_dots):
    machine_for(triple, processor)  # This loads the target.
    assert ("+dotprod" in simd.features_of(triple, processor, "+neon")) == has_dots
