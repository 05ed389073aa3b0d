"""The gated delta rule over prompts, a chunk of tokens at a time, as four Triton kernels that run in their order here.

Within a chunk, let d_i be the decay from its start to token i, and S the matrix at its start. Token i adds k_i u_i' to
the matrix, where (I + A) U = strengths (V - d K S) and A_ij = strength_i (k_i . k_j) d_i / d_j for j < i. Only S passes
from chunk to chunk, so the inverses are found for all chunks at once. No ratio of decays that is formed exceeds 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tailbite.cache.tiles import dot
from tailbite.recurrent import rule
from tailbite.runtime.triton_launch import Strided

UNIT_EPSILON = tl.constexpr(rule.UNIT_EPSILON)
# A token that leaves e^-30 of the matrix has erased it. Larger logarithms would only cost their sums precision.
LEAST_LOG_DECAY = tl.constexpr(-30.0)


class Arguments(NamedTuple):
    q: Strided  # from here to `recent`, see rule.py
    k: Strided
    v: Strided
    z: Strided
    b: Strided
    a: Strided
    convolution: Strided
    rates: Tensor
    biases: Tensor
    norm_weight: Strided
    epsilon: float
    matrices: Strided
    recent: Strided
    starts: Tensor
    seats: Tensor
    prompts: int
    rows: int
    queries: Strided  # [key heads, rows, key block], of length 1
    keys: Strided
    entries: Strided  # [heads, rows, value block]: the values, and after `scan` its outputs
    inverses: Strided  # [heads, rows, chunk]: (I + A)^-1 strengths
    scores: Strided  # [heads, rows, chunk]: (q_i . k_j) d_i / d_j for j <= i
    decays: Strided  # fp32 [heads, chunks, 2, chunk]: from the chunk's start to each token, and from there to its end
    out: Strided  # [rows, heads, value]


@dataclass(frozen=True)
class Settings:
    key_heads: int
    group: int
    key_size: int
    value_size: int
    taps: int
    key_block: int  # powers of two that hold the two sizes and the taps
    value_block: int
    tap_block: int
    tile: int  # rows of a program of `convolve` or `finish`, at least `taps`
    chunk: int
    levels: int  # its logarithm
    columns: int  # of a matrix, for a program of `scan`
    stages: int
    undo: int  # the last tokens of each prompt, which are left to another kernel


@triton.jit
def _rows(a: tl.tuple, C: tl.constexpr, prompt: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start, stop = tl.load(a.starts + prompt), tl.load(a.starts + prompt + 1)
    if C.undo:
        stop = tl.maximum(stop - C.undo, start)
    return start, stop


@triton.jit
def _find(
    a: tl.tuple, C: tl.constexpr, piece: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A piece's prompt, that prompt's first row and end, and the piece's first row, which may lie beyond that end.

    Prompt p's pieces are numbered from its first row // SIZE + p, which leaves room for them all.
    """
    prompt, after = tl.zeros_like(piece), a.prompts + tl.zeros_like(piece)
    while after - prompt > 1:
        middle = (prompt + after) // 2
        reached = tl.load(a.starts + middle) // SIZE + middle <= piece
        prompt, after = tl.where(reached, middle, prompt), tl.where(reached, after, middle)
    start, stop = _rows(a, C, prompt)
    own = piece - start // SIZE - prompt
    return prompt, start, stop, tl.where(own < 0, stop, start + own * SIZE)


@triton.jit
def _at(scratch: tl.tuple, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return scratch.data + head.to(tl.int64) * scratch.stride0 + row[:, None] * scratch.stride1 + column[None, :]


@triton.jit
def _convolve_part(
    a: tl.tuple, C: tl.constexpr, source: tl.tuple, target: tl.tuple, index: tl.tensor, PART: tl.constexpr
) -> None:
    """One head of the queries (PART 0), the keys (1) or the values (2)."""
    SIZE: tl.constexpr = C.value_size if PART == 2 else C.key_size
    BLOCK: tl.constexpr = C.value_block if PART == 2 else C.key_block
    COPIES: tl.constexpr = 1 if PART == 2 else C.group
    prompt, start, stop, first = _find(a, C, tl.program_id(1), C.tile)
    if first < stop:
        head, row, column = index * COPIES, first + tl.arange(0, C.tile), tl.arange(0, BLOCK)
        inputs = source.data + head // C.group * source.stride1 + head % C.group * SIZE + column[None, :]
        taps = a.convolution.data + head * a.convolution.stride0 + PART * C.key_size + column
        real, sums = (column < SIZE)[None, :], tl.zeros((C.tile, BLOCK), tl.float32)
        for tap in tl.static_range(C.taps):
            earlier = (row + (tap + 1 - C.taps))[:, None]
            x = tl.load(
                inputs + earlier.to(tl.int64) * source.stride0, (earlier >= start) & (earlier < stop) & real, 0.0
            )
            sums += x.to(tl.float32) * tl.load(taps + tap * a.convolution.stride1, column < SIZE, 0.0)[None, :]
        if first == start:  # no other program reads these of the recent inputs, so this one replaces them
            seat = tl.load(a.seats + prompt).to(tl.int64)
            recent = (
                a.recent.data + seat * a.recent.stride0 + head * a.recent.stride1 + PART * C.key_size + column[None, :]
            )
            for old in tl.static_range(C.taps - 1):
                met = (old - tl.arange(0, C.tile))[:, None]  # the tap that each row lays on it
                weights = tl.load(taps[None, :] + met * a.convolution.stride1, (met >= 0) & real, 0.0)
                sums += weights * tl.load(recent + old * a.recent.stride2, (met >= 0) & real, 0.0)
            slot = tl.arange(0, C.tap_block)[:, None]
            last, kept = stop + slot + (1 - C.taps), (slot < C.taps - 1) & real
            new = tl.load(inputs + last.to(tl.int64) * source.stride0, kept & (last >= start), 0.0).to(tl.float32)
            new += tl.load(recent + (slot + stop - start) * a.recent.stride2, kept & (last < start), 0.0)
            tl.debug_barrier()
            for copy in tl.static_range(COPIES):
                tl.store(recent + copy * a.recent.stride1 + slot * a.recent.stride2, new, kept)
        y = sums * tl.sigmoid(sums)
        if PART != 2:
            y *= tl.rsqrt(tl.sum(y * y, 1) + UNIT_EPSILON)[:, None]
        tl.store(_at(target, index, row, column), y.to(target.data.dtype.element_ty), (row < stop)[:, None])


@triton.jit
def convolve(a: tl.tuple, C: tl.constexpr) -> None:
    """Grid: (heads of queries, keys and values, tiles)."""
    index = tl.program_id(0)
    if index < C.key_heads:
        _convolve_part(a, C, a.q, a.queries, index, 0)
    elif index < 2 * C.key_heads:
        _convolve_part(a, C, a.k, a.keys, index - C.key_heads, 1)
    else:
        _convolve_part(a, C, a.v, a.entries, index - 2 * C.key_heads, 2)


@triton.jit
def _gate(gate: tl.tuple, head: tl.tensor, row: tl.tensor, real: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    at = gate.data + row.to(tl.int64) * gate.stride0 + head // GROUP * gate.stride1 + head % GROUP
    return tl.load(at, real, 0.0).to(tl.float32)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """1 + e^x would round a small e^x away, so that case takes the logarithm's series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def solve(a: tl.tuple, C: tl.constexpr) -> None:
    """Grid: (heads, chunks)."""
    head, chunk = tl.program_id(0), tl.program_id(1)
    _, _, stop, first = _find(a, C, chunk, C.chunk)
    if first >= stop:
        return
    token, channel = tl.arange(0, C.chunk), tl.arange(0, C.key_block)
    row, i, j = first + token, token[:, None], token[None, :]
    real = row < stop
    TYPE: tl.constexpr = a.keys.data.dtype.element_ty
    k = tl.load(_at(a.keys, head // C.group, row, channel), real[:, None], 0.0)
    q = tl.load(_at(a.queries, head // C.group, row, channel), real[:, None], 0.0)
    strengths = tl.where(real, tl.sigmoid(_gate(a.b, head, row, real, C.group)), 0.0)
    logs = -tl.load(a.rates + head) * _softplus(_gate(a.a, head, row, real, C.group) + tl.load(a.biases + head))
    logs = tl.cumsum(tl.where(real, tl.maximum(logs, LEAST_LOG_DECAY), 0.0), 0)
    decays = a.decays.data + head * a.decays.stride0 + chunk * a.decays.stride1 + token
    tl.store(decays, tl.exp(logs))
    tl.store(decays + C.chunk, tl.exp(tl.min(logs, 0) - logs))
    ratios = tl.where(j <= i, tl.exp(tl.minimum(logs[:, None] - logs[None, :], 0.0)), 0.0)
    tl.store(_at(a.scores, head, row, token), (dot(q, tl.trans(k)) * ratios).to(TYPE), real[:, None])

    # Each level joins the inverses of two blocks on the diagonal. Unlike the powers of A, which grow as binomials when
    # keys repeat, the inverse of a block has no entry above 1. So fp16 serves, and has three more bits than bf16.
    WORK: tl.constexpr = tl.float32 if TYPE.is_fp32() else tl.float16
    lower = tl.where(j < i, dot(k, tl.trans(k)) * ratios * -strengths[:, None], 0.0)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, lower, 0.0))
    for level in tl.static_range(1, C.levels):
        blocks, between = inverse.to(WORK), tl.where((i ^ j) >> level == 1, lower, 0.0).to(WORK)
        inverse = dot(blocks, dot(between, blocks).to(WORK), inverse)
    tl.store(_at(a.inverses, head, row, token), (inverse * strengths[None, :]).to(TYPE), real[:, None])


@triton.jit
def scan(a: tl.tuple, C: tl.constexpr) -> None:
    """Grid: (runs of columns, heads, prompts).

    Everything is transposed, so that what one product gives is the left side of the next, and stays in registers.
    """
    head, prompt = tl.program_id(1), tl.program_id(2)
    start, stop = _rows(a, C, prompt)
    if start >= stop:
        return
    token, channel = tl.arange(0, C.chunk), tl.arange(0, C.key_block)
    column = tl.program_id(0) * C.columns + tl.arange(0, C.columns)
    TYPE: tl.constexpr = a.keys.data.dtype.element_ty
    stored = a.matrices.data + tl.load(a.seats + prompt).to(tl.int64) * a.matrices.stride0 + head * a.matrices.stride1
    stored += column[:, None] + channel[None, :] * C.value_size
    inside = (column < C.value_size)[:, None] & (channel < C.key_size)[None, :]
    matrix = tl.load(stored, inside, 0.0)
    all_decays = a.decays.data + head * a.decays.stride0 + (start // C.chunk + prompt) * a.decays.stride1
    for chunk in tl.range(0, tl.cdiv(stop - start, C.chunk), num_stages=C.stages):
        row, decays = start + chunk * C.chunk + token, all_decays + chunk * a.decays.stride1
        real = (row < stop)[:, None]
        k = tl.load(_at(a.keys, head // C.group, row, channel), real, 0.0)
        q = tl.load(_at(a.queries, head // C.group, row, channel), real, 0.0)
        v = tl.load(_at(a.entries, head, row, column), real, 0.0)
        inverse = tl.load(_at(a.inverses, head, row, token), real, 0.0)
        scores = tl.load(_at(a.scores, head, row, token), real, 0.0)
        since, until = tl.load(decays + token)[None, :], tl.load(decays + C.chunk + token)[None, :]
        whole = tl.load(decays + (C.chunk - 1))
        rounded = matrix.to(TYPE)
        recalled = (dot(rounded, tl.trans(k)) * -since).to(TYPE)
        read = dot(rounded, tl.trans(q)) * since
        changes = dot(recalled, tl.trans(inverse), dot(tl.trans(v), tl.trans(inverse)))
        read = dot(changes.to(TYPE), tl.trans(scores), read)
        matrix = dot((changes * until).to(TYPE), k, matrix * whole)
        tl.store(_at(a.entries, head, row, column), tl.trans(read.to(TYPE)), real)
    tl.store(stored, matrix, inside)


@triton.jit
def finish(a: tl.tuple, C: tl.constexpr) -> None:
    """The gated norm, and zeros for the idle rows after the last prompt. Grid: (heads, tiles of all rows)."""
    head, row, column = tl.program_id(0), tl.program_id(1) * C.tile + tl.arange(0, C.tile), tl.arange(0, C.value_block)
    ours, inside = ((row >= tl.load(a.starts)) & (row < a.rows))[:, None], (column < C.value_size)[None, :]
    real, wide = ours & (row < tl.load(a.starts + a.prompts))[:, None], row.to(tl.int64)[:, None]
    o = tl.load(_at(a.entries, head, row, column), real, 0.0).to(tl.float32) * C.key_size**-0.5
    z = a.z.data + wide * a.z.stride0 + head // C.group * a.z.stride1 + head % C.group * C.value_size + column[None, :]
    z = tl.load(z, real & inside, 0.0).to(tl.float32)
    o *= tl.rsqrt(tl.sum(o * o, 1) / C.value_size + a.epsilon)[:, None]
    o *= tl.load(a.norm_weight.data + column[None, :], inside, 0.0) * z * tl.sigmoid(z)
    out = a.out.data + wide * a.out.stride0 + head * a.out.stride1 + column[None, :]
    tl.store(out, tl.where(real, o, 0.0).to(a.out.data.dtype.element_ty), ours & inside)
