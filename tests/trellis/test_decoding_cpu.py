"""The decoders of processors other than the one that runs the tests."""

import shutil

import numpy as np
import pytest
import torch
from simd_probes import ARM, AVX512, emitted, machine_for, run_here, run_on_arm

from tailbite.runtime import simd
from tailbite.runtime.simd import I16, I64, Code, PairSums, vector
from tailbite.trellis.format.packing import allowed_rates, unpack_states
from tailbite.trellis.linear import cpu_decoding
from tailbite.trellis.linear.cpu_tiles import input_pair

VBMI = AVX512 | {"+avx512vbmi"}
INPUTS, DECODED, SUMS, SIZE = 2048, 2304, 6400, 6464  # bytes, after 8 tiles
MEMORY = np.random.default_rng(0).integers(-(2**15), 2**15, SIZE // 2, dtype=np.int16)


def product(codebook, bits):
    """Decodes a column of tiles, and multiplies it by a row."""

    def emit(code, address):
        stride, shift, sums = code.constant(I64, int(32 * bits)), code.constant(I64, 2), PairSums(code)
        variant = cpu_decoding.variant_of(codebook, int(8 * bits))
        for index, pair, weights in cpu_decoding.decoded_column(code, variant, address, stride, shift, address):
            code.store(address + DECODED + (index * 8 + pair) * 64, weights)
            sums.add(weights, input_pair(code, address + INPUTS + (index * 8 + pair) * 4))
        code.store(address + SUMS, sums.value)

    return emit


@pytest.mark.parametrize("bits", allowed_rates("mul1"))
def test_the_windows_of_vbmi_hold_the_states(monkeypatch, bits):
    def bit_fields(code, windows, lowest):
        assert 0 <= min(lowest) <= max(lowest) <= 48
        return (windows.reshape(vector(I64, 8)).shuffle([lane // 4 for lane in range(32)]) >> lowest).narrow(I16)

    def emit(code, address):
        windows = cpu_decoding._Windows(code, address, int(8 * bits))
        for pair, position in enumerate(firsts):
            code.store(address + DECODED + 64 * pair, windows.states(position))

    features, firsts = VBMI if simd.has_bit_fields() else set(), [first for first in range(32) if not first & 5]
    if not features:
        monkeypatch.setattr(Code, "bit_fields", bit_fields)
    found = run_here(monkeypatch, emit, features, MEMORY)[DECODED // 2 :][:256]
    places = [run + first + step for first in firsts for run in range(0, 256, 32) for step in (0, 1, 4, 5)]
    assert np.array_equal(found, unpack_states(torch.from_numpy(MEMORY[: int(16 * bits)]))[places])


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instruction", "count"),
    [
        ("x86_64-unknown-linux-gnu", "icelake-server", VBMI, "vpmultishiftqb", 8),
        (ARM, "apple-m1", {"+dotprod"}, "udot", 64),
    ],
)
def test_other_processors_decode_with_their_instructions(monkeypatch, triple, processor, features, instruction, count):
    module = emitted(monkeypatch, product("mul1", 4), features, triple)
    assert machine_for(triple, processor).emit_assembly(module).count(instruction) == count


@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "ld.lld", "llvm-mc"])), reason="needs QEMU and LLVM's tools"
)
@pytest.mark.parametrize(
    ("processor", "codebook", "bits"),
    [*(("neoverse-n1", "mul1", bits) for bits in (2.5, 3, 4, 6)), ("neoverse-n1", "mcg", 4), ("cortex-a72", "mul1", 4)],
)
def test_arm_agrees_with_the_plain_code_under_qemu(monkeypatch, tmp_path, processor, codebook, bits):
    found = run_on_arm(monkeypatch, product(codebook, bits), processor, MEMORY, tmp_path)
    assert np.array_equal(found, run_here(monkeypatch, product(codebook, bits), set(), MEMORY))
    assert (found != MEMORY)[DECODED // 2 :].mean() > 0.99
