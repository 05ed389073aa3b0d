"""Vector code for numba kernels, written as Python that emits LLVM IR.

numba's own vectoriser gives up on shuffles, gathers of rows and mixed widths. A function decorated with `emitter` runs
once, at compile time: its Python loops unroll, and arithmetic on its `Value`s becomes instructions. Vectors have any
width, and LLVM splits them to fit the processor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(width) for width in (8, 16, 32, 64))
F32 = ir.FloatType()


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: ir.Type) -> str:
    """A type as it is spelt in the name of an LLVM intrinsic."""
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return lanes + ("f32" if _element(kind) == F32 else str(_element(kind)))


class Value:
    """A scalar or vector. Integers wrap and count as unsigned unless a method says otherwise; addresses are I64."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw, self.kind = code, raw, raw.type

    def _like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(self.kind, other)

    def _binary(self, name: str, other: Operand) -> Value:
        prefix = "f" if _element(self.kind) == F32 else ""
        return Value(self.code, getattr(self.code.builder, prefix + name)(self.raw, self._like(other).raw))

    def _intrinsic(self, name: str, *others: Operand) -> Value:
        return self.code.call(f"llvm.{name}.{_suffix(self.kind)}", self.kind, self, *map(self._like, others))

    def _convert(self, name: str, element: ir.Type) -> Value:
        kind = vector(element, self.kind.count) if isinstance(self.kind, ir.VectorType) else element
        return Value(self.code, getattr(self.code.builder, name)(self.raw, kind))

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("div", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("lshr", other)

    def shift_signed(self, count: Operand) -> Value:
        return self._binary("ashr", count)

    def funnel(self, low: Value, count: Operand) -> Value:
        """Shift left, bringing in the top bits of `low`."""
        return self._intrinsic("fshl", low, count)

    def min(self, other: Operand) -> Value:
        return self._intrinsic("umin", other)

    def max(self, other: Operand) -> Value:
        return self._intrinsic("umax", other)

    def multiply_high(self, factor: int) -> Value:
        """The upper halves of the products of I16 lanes."""
        return (self.widen(I32) * factor >> 16).narrow(I16)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        return self._intrinsic("fmuladd", factor, addend)

    def reduce(self, operation: str) -> Value:
        """Fold integer lanes with "add", "umin" or "umax"."""
        return self.code.call(f"llvm.vector.reduce.{operation}.{_suffix(self.kind)}", self.kind.element, self)

    def sum(self) -> Value:
        """Add float lanes, in a fixed order."""
        total = self
        while (half := total.kind.count // 2) >= 1:
            total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
        return total.reshape(F32)

    def if_below(self, limit: Operand, then: Value, otherwise: Value) -> Value:
        below = self.code.builder.icmp_unsigned("<", self.raw, self._like(limit).raw)
        return Value(self.code, self.code.builder.select(below, then.raw, otherwise.raw))

    def view(self, element: ir.Type) -> Value:
        """The same bits, as another element type of the same width."""
        return self._convert("bitcast", element)

    def reshape(self, kind: ir.Type) -> Value:
        """The same bits, as any type of the same total size."""
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def widen(self, element: ir.Type, *, signed: bool = False) -> Value:
        return self._convert("sext" if signed else "zext", element)

    def narrow(self, element: ir.Type) -> Value:
        return self._convert("trunc", element)

    def to_float(self) -> Value:
        """From signed integers."""
        return self._convert("sitofp", F32)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes; those of `other` are numbered after this vector's."""
        mask = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def splat(self, lanes: int) -> Value:
        single = ir.Constant(vector(self.kind, 1), ir.Undefined)
        return Value(self.code, self.code.builder.insert_element(single, self.raw, I32(0))).shuffle([0] * lanes)


Operand = Value | int | float | Sequence[int] | Sequence[float]


def concatenate(parts: Sequence[Value]) -> Value:
    """Join a power of two of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return left.shuffle(range(2 * left.kind.count), right)


class Variable:
    """A value that changes inside a loop. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._cell = cgutils.alloca_once(self._code.builder, initial.kind)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._cell))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.raw, self._cell)


@cache
def _features() -> frozenset[str]:
    """Of the processor that numba compiles for."""
    return features_of(*cpu_target.target_context.codegen().magic_tuple())


def features_of(triple: str, processor: str, listed: str) -> frozenset[str]:
    """LLVM leaves Arm's dot products out of its list, and knows them by the processor's name. So it is tried."""
    features = frozenset(listed.split(","))
    if not triple.startswith(("aarch64", "arm64")):
        return features
    function = ir.Function(ir.Module(), ir.FunctionType(I32, [vector(I8, 16)] * 2), "dot")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    a, b = (Value(code, argument).widen(I32) for argument in function.args)
    code.builder.ret((a * b).reduce("add").raw)
    machine = binding.Target.from_triple(triple).create_target_machine(processor, listed)
    has_dots = "udot" in machine.emit_assembly(binding.parse_assembly(str(function.module)))
    return features | {"+dotprod"} if has_dots else features


def vector_bits() -> int:
    """The width of the multiply-adds of neighbouring lanes on this processor, or 0 if it has none."""
    if not {"+avx", "+avx2"} <= _features():
        return 0
    return 512 if {"+avx512f", "+avx512bw"} <= _features() else 256


def has_bit_fields() -> bool:
    """Whether there is `Code.bit_fields`, which came with AVX-512's VBMI."""
    return vector_bits() == 512 and "+avx512vbmi" in _features()


def has_byte_dots() -> bool:
    """Whether there is `Code.add_bytes`, which is one of Arm's dot products."""
    return "+dotprod" in _features()


class Code:
    """The function being emitted."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, kind: ir.Type, value: Any) -> Value:
        if isinstance(kind, ir.VectorType):
            value = list(value) if isinstance(value, Sequence) else [value] * kind.count
        return Value(self, ir.Constant(kind, value))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.kind for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [argument.raw for argument in arguments]))

    def pointer(self, address: Value, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def load(self, address: Value, kind: ir.Type) -> Value:
        return Value(self, self.builder.load(self.pointer(address, kind), align=1))

    def load_again(self, address: Value, kind: ir.Type) -> Value:
        """Load an aligned scalar from memory even if a vector register holds it, since extracting it is slower."""
        return Value(self, self.builder.load_atomic(self.pointer(address, kind), "monotonic", kind.width // 8))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.pointer(address, value.kind), align=1)

    def prefetch(self, address: Value) -> None:
        """Ask for a cache line. The address need not be valid."""
        read, keep, data = (self.constant(I32, flag) for flag in (0, 3, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), Value(self, self.pointer(address, I8)), read, keep, data)

    @contextmanager
    def loop(self, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A run-time loop over range(0, stop, step)."""
        end, stride = (bound.raw if isinstance(bound, Value) else I64(bound) for bound in (stop, step))
        with cgutils.for_range_slice(self.builder, I64(0), end, stride) as (index, _):
            yield Value(self, index)

    def load_halves(self, address: Value, lanes: int) -> Value:
        """fp16 in memory as F32. LLVM's own conversion needs a library routine on processors without F16C."""
        if {"+avx", "+f16c"} <= _features():
            return self.load(address, vector(I16, lanes)).view(ir.HalfType())._convert("fpext", F32)
        half = self.load(address, vector(I16, lanes)).widen(I32)
        magnitude = (half & 0x7FFF) << 13
        finite = (magnitude.view(F32) * 2.0**112).view(I32)
        return (magnitude.if_below(0x7C00 << 13, finite, magnitude | 0x7F800000) | (half & 0x8000) << 16).view(F32)

    def store_below(self, address: Value, words: Value, limit: Value) -> Value:
        """Store in a row those of 8 I32 lanes that are below `limit`, as signed numbers, and return their bytes.

        All 32 bytes at `address` may be overwritten.
        """
        mask = Value(self, self.builder.icmp_signed("<", words.raw, limit.raw)).reshape(I8).widen(I64)
        if vector_bits() >= 256:
            orders = [lane for bits in range(256) for lane in sorted(range(8), key=lambda i: not bits >> i & 1)]
            table = ir.Constant(ir.ArrayType(I32, len(orders)), orders)
            base = self.builder.ptrtoint(cgutils.global_constant(self.builder, "lane_orders", table), I64)
            order = self.load(Value(self, base) + mask * 32, words.kind)
            self.store(address, self.call("llvm.x86.avx2.permd", words.kind, words, order))
        else:
            for lane in range(8):
                self.store(address, words.shuffle([lane]))
                address += (mask >> lane & 1) * 4
        return self.call("llvm.ctpop.i64", I64, mask) * 4

    def in_parts(self, names: dict[int, str], element: ir.Type, a: Value, b: Value) -> Value:
        """An instruction that makes one `element` of each two lanes, on each of the processor's vectors in turn."""
        lanes = vector_bits() // a.kind.element.width
        parts = [range(first, first + lanes) for first in range(0, a.kind.count, lanes)]
        name, kind = f"llvm.x86.{names[vector_bits()]}", vector(element, lanes // 2)
        return concatenate([self.call(name, kind, a.shuffle(part), b.shuffle(part)) for part in parts])

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """With AVX2 only: 16 bytes by the low halves of a multiple of 32 I8 lanes, whose top bits are clear."""
        entries = self.constant(vector(I8, 32), [*table, *table])
        parts = (indices.shuffle(range(first, first + 32)) for first in range(0, indices.kind.count, 32))
        return concatenate([self.call("llvm.x86.avx2.pshuf.b", entries.kind, entries, part) for part in parts])

    def bit_fields(self, windows: Value, lowest: Sequence[int]) -> Value:
        """With VBMI only: 32 I16 lanes, four from each of 8 I64 lanes, which begin at these bits."""
        starts = self.constant(vector(I8, 64), [bit + byte for bit in lowest for byte in (0, 8)])
        fields = self.call("llvm.x86.avx512.pmultishift.qb.512", starts.kind, starts, windows.reshape(starts.kind))
        return fields.reshape(vector(I16, 32))

    def add_bytes(self, sums: Value, words: Value) -> Value:
        """With Arm's dot products only: `sums` plus the four bytes of each of `words`, for a multiple of 4 lanes."""
        ones, name = self.constant(vector(I8, 16), 1), "llvm.aarch64.neon.udot.v4i32.v16i8"
        parts = [range(first, first + 4) for first in range(0, sums.kind.count, 4)]
        operands = [(sums.shuffle(part), words.shuffle(part).reshape(ones.kind), ones) for part in parts]
        return concatenate([self.call(name, vector(I32, 4), *each) for each in operands])

    def add_pairs(self, sums: Value, a: Value, b: Value) -> Value:
        """With VNNI only: the step of `PairSums`. LLVM would split its own instruction in two, at half the pace."""
        binding.initialize_native_asmparser()
        text, kinds = ("vpdpwssd", "=v,0,v,v") if vector_bits() == 512 else ("{vex} vpdpwssd", "=x,0,x,x")
        kind, results = vector(I32, vector_bits() // 32), []
        for first in range(0, 16, kind.count):
            parts = [each.reshape(sums.kind).shuffle(range(first, first + kind.count)).raw for each in (sums, a, b)]
            raw = self.builder.asm(ir.FunctionType(kind, [kind] * 3), f"{text} $3, $2, $0", kinds, parts, False)
            results.append(Value(self, raw))
        return concatenate(results)

    def byte_sums(self, halves: Value) -> Value:
        """For a multiple of 32 I16 lanes, the sum of each lane's two bytes."""
        if not vector_bits():
            return (halves & 0xFF) + (halves >> 8)
        ones = self.constant(vector(I8, 2 * halves.kind.count), 1)
        names = {256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
        return self.in_parts(names, I16, halves.reshape(ones.kind), ones)


class PairSums:
    """16 running sums, in I32, of a[2i] b[2i] + a[2i + 1] b[2i + 1] for 32 signed I16 lanes."""

    def __init__(self, code: Code) -> None:
        # A processor without the instruction, such as Arm, adds each product to a lane of its own.
        self._code, self._sums = code, Variable(code.constant(vector(I32, 16 if vector_bits() else 32), 0))

    def add(self, a: Value, b: Value) -> None:
        if {256: "+avxvnni", 512: "+avx512vnni"}.get(vector_bits()) in _features():
            self._sums.value = self._code.add_pairs(self._sums.value, a, b)
        elif vector_bits():
            self._sums.value += self._code.in_parts({256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}, I32, a, b)
        else:
            self._sums.value += a.widen(I32, signed=True) * b.widen(I32, signed=True)

    @property
    def value(self) -> Value:
        sums = self._sums.value
        return sums if vector_bits() else sums.shuffle(range(0, 32, 2)) + sums.shuffle(range(1, 32, 2))


def emitter(emit: Callable[..., Value | None]) -> Any:
    """Turn `emit(code, variant, *values)` into `f(variant, (integers, ...))`, to be called from numba code.

    `variant` is an integer known at compile time. The integers arrive as I64 values, and an I64 or nothing goes back.
    """

    def declare(_: Any, variant: Any, arguments: Any) -> Any:
        if not isinstance(variant, types.IntegerLiteral):
            return None

        def generate(context: Any, builder: ir.IRBuilder, _: Any, raw: Any) -> ir.Value:
            code = Code(builder)
            items = zip(cgutils.unpack_tuple(builder, raw[1]), arguments, strict=True)
            values = [Value(code, context.cast(builder, item, kind, types.int64)) for item, kind in items]
            result = emit(code, variant.literal_value, *values)
            return I64(0) if result is None else result.raw

        return types.int64(variant, arguments), generate

    return intrinsic(prefer_literal=True)(declare)
