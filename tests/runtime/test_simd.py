"""The vector instructions that have a name of their own, against their definition and compiled for other processors."""

import ctypes

import numpy as np
import pytest
from llvmlite import binding, ir

from tailbite.runtime import simd
from tailbite.runtime.simd import I16, I64, Code, PairSums, Value, vector

AVX2 = {"+avx", "+avx2"}
AVX512 = AVX2 | {"+avx512f", "+avx512bw"}


def compiled(monkeypatch, features, triple):
    """Stores byte_sums(a) after a and b, and then the sums of pairs of a b + b b."""
    monkeypatch.setattr(simd, "_features", lambda: features)
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64]), "probe")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    address, sums = Value(code, function.args[0]), PairSums(code)
    a, b = (code.load(address + at, vector(I16, 32)) for at in (0, 64))
    sums.add(a, b), sums.add(b, b)
    code.store(address + 128, code.byte_sums(a)), code.store(address + 192, sums.value)
    code.builder.ret_void()
    module = binding.parse_assembly(str(function.module))
    module.triple = triple
    return module


@pytest.mark.parametrize("features", [set(), AVX2, AVX512], ids=["plain", "AVX2", "AVX-512"])
def test_each_variant_that_can_run_here_follows_the_definition(monkeypatch, features):
    if not features <= simd._features():
        pytest.skip("this processor lacks the instructions")
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(features=",".join(features), jit=True)
    engine = binding.create_mcjit_compiler(compiled(monkeypatch, features, target.triple), machine)
    engine.finalize_object()
    memory = np.random.default_rng(0).integers(-(2**15), 2**15, (4, 32), dtype=np.int16)
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("probe"))(memory.ctypes.data)
    a, b = memory[:2].astype(np.int64)
    assert np.array_equal(memory[2], memory[0].view(np.uint8).reshape(32, 2).sum(1))
    assert np.array_equal(memory[3].view(np.int32), (a * b + b * b).reshape(16, 2).sum(1).astype(np.int32))


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instructions"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", AVX512, ["vpmaddubsw", "vpmaddwd", "zmm"]),
        ("aarch64-apple-darwin", "apple-m1", set(), ["smlal"]),
    ],
)
def test_other_processors_get_their_instructions(monkeypatch, triple, processor, features, instructions):
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(processor)
    assembly = machine.emit_assembly(compiled(monkeypatch, features, triple))
    assert [name for name in instructions if name not in assembly] == []
