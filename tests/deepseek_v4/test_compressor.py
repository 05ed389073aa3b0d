from itertools import accumulate, pairwise

import pytest
import torch
from deepseek_v4.cache_backends import backend, guarded, ints, unchecked  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st

from tailbite import InputError
from tailbite.deepseek_v4 import Compressor, IndexerCache, KeyCache
from tailbite.deepseek_v4.compressor.compression import MAX_LENGTH
from tailbite.deepseek_v4.rotary import rope_frequencies, rotate_in_place, rotated
from tailbite.recurrent.log import Log

# ruff: noqa: F811

FORMS = [(KeyCache, 4, torch.bfloat16), (KeyCache, 128, torch.float32), (IndexerCache, 4, torch.float32)]
forms = pytest.mark.parametrize(("kind", "ratio", "dtype"), FORMS, ids=["keys-4", "keys-128", "indexer-4"])
FREQUENCIES = rope_frequencies(160000.0, factor=16.0)


def turned(rows, positions):
    """RoPE as a product of complex numbers, in float64."""
    angles = (positions.float()[:, None] * FREQUENCIES).double()
    pairs = torch.view_as_complex(rows[:, -64:].double().unflatten(1, (32, 2)).contiguous())
    return torch.cat([rows[:, :-64].double(), torch.view_as_real(pairs * (1j * angles).exp()).flatten(1)], 1)


def normalized(rows):
    return rows * (rows.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class Case:
    def __init__(self, kind, ratio, dtype, device, lengths):
        self.kind, self.ratio, self.device = kind, ratio, device
        width = kind.SIZE * (2 if ratio == 4 else 1)
        self.bias, self.weight = torch.randn(ratio, width), torch.rand(kind.SIZE) + 0.5
        self.compressor = Compressor(self.bias.to(device), self.weight.to(device))
        self.inputs = [(3 * torch.randn(n, 2 * width)).to(dtype) for n in lengths]  # values beside gates
        self.table = torch.randperm(len(lengths) * (max(lengths) // ratio // 2 + 1)).view(len(lengths), -1)

    def exact(self, request, first_entry=0):
        values, gates = self.inputs[request].double().chunk(2, 1)
        entries = len(values) // self.ratio
        values, gates = (t[: entries * self.ratio].unflatten(0, (entries, self.ratio)) for t in (values, gates))
        gates = (gates.float() + self.bias).double()
        if self.ratio == 4:
            values, gates = (torch.cat([t.chunk(2, 2)[0].roll(1, 0), t.chunk(2, 2)[1]], 1) for t in (values, gates))
            gates[:1, :4] = -torch.inf
        pooled = (gates.softmax(1) * values).sum(1)
        return turned(normalized(pooled) * self.weight, (torch.arange(entries) + first_entry) * self.ratio)

    def run(self, cuts):
        """cuts[r]: how many tokens request r has after each call. The state starts as NaN, its rows reversed."""
        cache, buffer = guarded(self.kind, self.table.numel(), 2, self.device, padding=8 * (self.kind is IndexerCache))
        state = self.compressor.new_state(len(cuts)).fill_(torch.nan)
        for before, after in pairwise([[0] * len(cuts), *zip(*cuts, strict=True)]):
            pieces = [rows[a:b] for rows, a, b in zip(self.inputs, before, after, strict=True)]
            self.compressor(
                *torch.cat(pieces).to(self.device).chunk(2, 1), state, cache, self.table.to(self.device),
                ints(after, self.device), query_starts=ints([0, *accumulate(map(len, pieces))], self.device),
                state_rows=torch.arange(len(cuts), device=self.device).flip(0),
            )  # fmt: skip
        return cache, buffer


def assert_holds(cache, slots, exact):
    """The cache has what the plain writer stores of `exact`, but for the rare value that lies next to a tie."""
    plain = type(cache).allocate(len(exact), 1, device="cpu")
    rows = torch.arange(len(exact))
    plain.insert(exact.bfloat16(), rows)
    stored, expected = cache.read(slots.to(cache.device)).cpu().float(), plain.read(rows).float()
    assert (stored != expected).sum() <= 2 + stored.numel() / 2000
    torch.testing.assert_close(stored, expected, rtol=1 / 8, atol=1e-4)


@forms
def test_entries_follow_the_definition(backend, kind, ratio, dtype):
    lengths = [3 * ratio + 2, ratio - 1, 0, 2 * ratio]
    case = Case(kind, ratio, dtype, backend, lengths)
    gates = case.inputs[0].chunk(2, 1)[1]
    gates[0], gates[ratio + 1], gates[2 * ratio : 3 * ratio] = -torch.inf, 3e4, -3e4
    cache, buffer = case.run([[n] for n in lengths])
    for request, length in enumerate(lengths):
        entries = torch.arange(length // ratio)
        assert_holds(cache, case.table[request, entries // 2] * 2 + entries % 2, case.exact(request))
    assert (buffer != 0xAB).sum() <= 5 * (kind.VALUE_BYTES + kind.SCALE_BYTES)


@forms
@settings(max_examples=8)
@given(data=st.data())
def test_any_cutting_gives_the_same_bytes(backend, kind, ratio, dtype, data):
    lengths = data.draw(st.lists(st.integers(1, 3 * ratio + 11), min_size=1, max_size=3))
    case = Case(kind, ratio, dtype, backend, lengths)
    cuts = [[*sorted(data.draw(st.lists(st.integers(0, n), min_size=4, max_size=4))), n] for n in lengths]
    assert torch.equal(case.run(cuts)[1], case.run([[n] for n in lengths])[1])


@forms
def test_token_by_token_gives_the_same_bytes(backend, kind, ratio, dtype):
    case = Case(kind, ratio, dtype, backend, [length := ratio + 14])
    assert torch.equal(case.run([range(1, length + 1)])[1], case.run([[length]])[1])


@forms
@settings(max_examples=6)
@given(data=st.data())
def test_tokens_that_a_log_takes_back_leave_no_trace(backend, kind, ratio, dtype, data):
    """Each call brings some true tokens and then a false draft. The log begins late, and is widened once."""
    lengths, draw = [2 * ratio + 16, ratio + 12], lambda most: data.draw(st.integers(0, most))
    case = Case(kind, ratio, dtype, backend, lengths)
    cache, buffer = guarded(kind, case.table.numel(), 2, backend, padding=8 * (kind is IndexerCache))
    state, log, done = case.compressor.new_state(2), None, [0, 0]
    for call in range(6):
        if call == 1:
            log = Log.empty(ints(done[::-1], backend), 2, 2048).widened(1 + draw(8))
        log = log.widened(log.undo + draw(3)) if call == 3 else log
        true = [
            n - at if call == 5 else draw(min(n - at, data.draw(st.sampled_from([2, n]))))
            for n, at in zip(lengths, done, strict=True)
        ]
        false = [draw(min(log.undo, n - at - t)) if log else 0 for n, at, t in zip(lengths, done, true, strict=True)]
        pieces = [
            torch.cat([x[at : at + t], -x[:f]]) for x, at, t, f in zip(case.inputs, done, true, false, strict=True)
        ]
        case.compressor(
            *torch.cat(pieces).to(backend).chunk(2, 1), state, cache, case.table.to(backend),
            ints([at + len(piece) for at, piece in zip(done, pieces, strict=True)], backend),
            query_starts=ints([0, *accumulate(map(len, pieces))], backend), state_rows=ints([1, 0], backend),
            log=log and Log(*(tensor[:, 1:] for tensor in log)),
        )  # fmt: skip
        done = [at + t for at, t in zip(done, true, strict=True)]
    assert torch.equal(buffer, case.run([[n] for n in lengths])[1])


def test_the_end_of_a_million_tokens(backend):
    case, entries = Case(KeyCache, 128, torch.float32, backend, [256]), 2**20 // 128
    cache, table = KeyCache.allocate(1, 2, device=backend), torch.full((1, entries // 2), -1, device=backend)
    table[0, -1] = 0
    state = case.compressor.new_state(1)
    case.compressor(*case.inputs[0].to(backend).chunk(2, 1), state, cache, table, ints([2**20], backend))
    assert_holds(cache, torch.arange(2), case.exact(0, entries - 2))


@pytest.mark.gpu
@forms
def test_a_long_prefill_is_right_and_allocates_nothing(kind, ratio, dtype):
    device = torch.device("cuda", 0)
    case = Case(kind, ratio, dtype, device, [4099])
    cache, state = kind.allocate(case.table.numel(), 2, device=device), case.compressor.new_state(1)
    arguments = *case.inputs[0].to(device).chunk(2, 1), state, cache, case.table.to(device), ints([4099], device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    case.compressor(*arguments)
    assert torch.cuda.max_memory_allocated(device) == before
    entries = torch.arange(4099 // ratio)
    assert_holds(cache, case.table[0, entries // 2] * 2 + entries % 2, case.exact(0))


def test_no_index_leads_outside_a_tensor(unchecked):
    case = Case(IndexerCache, 4, torch.float32, unchecked, [16])
    cache, buffer = guarded(IndexerCache, 2, 4, unchecked)
    state, inputs = case.compressor.new_state(3), case.inputs[0].to(unchecked).chunk(2, 1)
    good = {"block_table": [[0]], "lengths": [16], "query_starts": [0, 16], "state_rows": [0]}
    for name, values in {
        "block_table": [[[-1]], [[2]], [[2**32]], [[]]],
        "lengths": [[-1], [15], [4000], [MAX_LENGTH + 16], [2**32 + 16]],
        "query_starts": [[-4, 12], [4, 20], [16, 0], [2**40, 2**40 + 16]],
        "state_rows": [[-1], [1], [2**32]],
    }.items():
        for value in values:
            indices = {key: ints(v, unchecked, torch.int64) for key, v in (good | {name: value}).items()}
            case.compressor(*inputs, state[1:2], cache, **indices)
    assert buffer.eq(0xAB).all() and not state[::2].any()


def test_bad_input_names_its_cause_and_writes_nothing():
    bias, weight, rows = torch.zeros(4, 1024), torch.ones(512), torch.ones(8, 1024)
    for message, arguments in {
        "4 or 128": (torch.zeros(8, 512), weight),
        r"\[4, 1024\]": (bias[:, :512], weight),
        "512 values": (bias, weight[:256]),
    }.items():
        with pytest.raises(InputError, match=message):
            Compressor(*arguments)
    with pytest.raises(InputError, match="eps"):
        Compressor(bias, weight, eps=None)
    compressor, cache = Compressor(bias, weight), KeyCache.allocate(2, 2, device="cpu")
    good = {"values": rows, "gates": rows, "state": compressor.new_state(2), "cache": cache}
    good |= {"block_table": torch.tensor([[0], [1]]), "lengths": torch.tensor([4, 4])}
    for message, change in {
        "of type KeyCache": {"cache": IndexerCache.allocate(1, device="cpu")},
        "values must have the shape": {"values": rows[:, :512]},
        "gates must have the dtype": {"gates": rows.half()},
        "7 rows for 2 requests": {"values": rows[:7], "gates": rows[:7]},
        "state is too small": {"state": compressor.new_state(1)},
        "contiguous": {"state": compressor.new_state(4)[::2]},
        r"lengths\[1\] is 3": {"lengths": torch.tensor([4, 3])},
        "room for 2": {"lengths": torch.tensor([4, 12])},
        "lists block 2": {"block_table": torch.tensor([[0], [2]])},
        "never fall": {"query_starts": torch.tensor([0, 4, 9])},
        "to itself": {"state_rows": torch.tensor([1, 1])},
    }.items():
        with pytest.raises(InputError, match=message):
            compressor(**good | change)
    assert not cache.storage.any() and not good["state"].any()


def test_it_is_one_operator_of_a_compiled_graph(device):
    case, results = Case(IndexerCache, 4, torch.float32, device, [7]), []
    for call in case.compressor, torch.compile(case.compressor.__call__, fullgraph=True, backend="aot_eager"):
        cache, state = IndexerCache.allocate(1, device=device), case.compressor.new_state(1)
        call(*case.inputs[0].to(device).chunk(2, 1), state, cache, ints([[0]], device), ints([7], device))
        results.append((cache.storage, state))
    assert results[0][0].any() and all(map(torch.equal, *results))


def test_frequencies_are_yarn_without_a_change_of_magnitude():
    pairs = torch.arange(32.0)
    slowed = ((pairs - 15) / 10).clamp(0, 1)
    torch.testing.assert_close(FREQUENCIES, 160000 ** (-pairs / 32) * (1 - slowed + slowed / 16), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("size", "dtype"), [(512, torch.bfloat16), (128, torch.float32)])
def test_norm_and_rope(backend, size, dtype):
    rows, weight = torch.randn(3, 3, size).to(dtype), torch.rand(size) + 0.5
    positions, frequencies = ints([0, 77, MAX_LENGTH - 1], backend), FREQUENCIES.to(backend)
    out = rotated(rows.to(backend), positions, frequencies, weight=weight.to(backend), eps=1e-6)
    unturned = normalized(rows.double()) * weight
    exact = turned(unturned.flatten(0, 1), positions.cpu().repeat_interleave(3))
    torch.testing.assert_close(out.cpu().double().flatten(0, 1), exact, rtol=2**-8, atol=1e-5)
    rotate_in_place(out, positions, -frequencies)
    torch.testing.assert_close(out.cpu().double(), unturned, rtol=2**-7, atol=0.02)
