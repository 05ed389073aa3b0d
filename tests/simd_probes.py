"""Running emitted vector code without numba: on this processor, or for Arm under QEMU."""

import ctypes
import subprocess

import numpy as np
from llvmlite import binding, ir

from tailbite.runtime import simd
from tailbite.runtime.simd import I64, Code, Value

AVX2 = {"+avx", "+avx2"}
AVX512 = AVX2 | {"+avx512f", "+avx512bw"}
ARM = "aarch64-unknown-linux-gnu"

# Reads `size` bytes, has the probe work on them, and writes them out.
_ARM_START = """
.text
.globl _start
_start: mov x0, 0; ldr x1, =memory; mov x2, {size}; mov x8, 63; svc 0
ldr x0, =memory; bl probe
mov x0, 1; ldr x1, =memory; mov x2, {size}; mov x8, 64; svc 0
mov x0, 0; mov x8, 93; svc 0
.comm memory, {size}, 64
"""


def emitted(monkeypatch, emit, features, triple):
    """A module whose function `probe(address)` is what `emit(code, address)` makes for such a processor."""
    with monkeypatch.context() as patch:
        patch.setattr(simd, "_features", lambda: features)
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64]), "probe")
        code = Code(ir.IRBuilder(function.append_basic_block()))
        emit(code, Value(code, function.args[0]))
        code.builder.ret_void()
    module = binding.parse_assembly(str(function.module))
    module.triple = triple
    return module


def machine_for(triple, processor):
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(processor, reloc="static", codemodel="small")


def run_here(monkeypatch, emit, features, memory):
    """A copy of the array `memory`, after the probe has had it."""
    target, memory = binding.Target.from_triple(binding.get_process_triple()), memory.copy()
    machine = target.create_target_machine(features=",".join(features), jit=True)
    engine = binding.create_mcjit_compiler(emitted(monkeypatch, emit, features, target.triple), machine)
    engine.finalize_object()
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("probe"))(memory.ctypes.data)
    return memory


def run_on_arm(monkeypatch, emit, processor, memory, folder):
    """The same, with the features that the library finds for that processor."""
    machine = machine_for(ARM, processor)
    module = emitted(monkeypatch, emit, simd.features_of(ARM, processor, ""), ARM)
    (folder / "probe.o").write_bytes(machine.emit_object(module))
    (folder / "start.s").write_text(_ARM_START.format(size=memory.nbytes))
    (folder / "memory").write_bytes(memory.tobytes())
    subprocess.run(["llvm-mc", f"-triple={ARM}", "-filetype=obj", "start.s", "-o", "start.o"], cwd=folder, check=True)
    subprocess.run(["ld.lld", "start.o", "probe.o", "-o", "probe"], cwd=folder, check=True)
    with (folder / "memory").open("rb") as given:
        command = ["qemu-aarch64", "-cpu", processor, folder / "probe"]
        output = subprocess.run(command, stdin=given, stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(output, memory.dtype).reshape(memory.shape)
