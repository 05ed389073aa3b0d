import pytest
import torch
from attention.batches import poison

from tailbite.cache import Centring, Pages, Rotary, Store, codes
from tailbite.cache.formats import parse_bits
from tailbite.errors import InputError

# Mean squared error on unit Gaussian data of ExLlamaV3's format, which costs the same bytes.
PEER_ERROR = {2: 0.124, 3: 0.0314, 4: 0.00784, 5: 0.00196, 6: 4.90e-4, 7: 1.23e-4, 8: 3.05e-5}


def filled(device, bits, *, tokens=21, size=128, dtype=torch.float16, page_size=8):
    """Poisoned pages, the rows written to them, and their slots. Row 1 is padding."""
    pages = poison(Pages.allocate(5, page_size, 3, size, bits=bits, dtype=dtype, device=device))
    k, v = torch.randn(tokens, 2, 3, size).to(device, dtype).unbind(1)
    slots = torch.randperm(5 * page_size)[:tokens].to(device)
    slots[1] = -1
    pages.write(k, v, slots)
    return pages, k, v, slots


@pytest.mark.parametrize("bits", range(2, 9))
def test_gaussian_error_is_below_the_peers(bits):
    x = torch.randn(4096, 128)
    assert 0.8 < (codes.decode(*codes.encode(x, bits), 128) - x).square().mean() / PEER_ERROR[bits] < 1


@pytest.mark.parametrize(("bits", "share"), [(2, 0.79), (3, 0.67), (4, 0.65), (8, 0.65)])
@pytest.mark.parametrize("strengths", [(1, 0.3), (0.3, 1), (1, 1)])
def test_steering_spares_the_stronger_half_of_a_group(bits, share, strengths):
    """With few levels it is more often at their end. With equal halves it only costs."""
    strength = torch.tensor(strengths).repeat_interleave(16)
    x = torch.randn(4096, 32) * strength
    plain, steered = (
        ((codes.decode(*codes.encode(x, bits, steered=each), 32) - x) * strength).square().mean()
        for each in (False, True)
    )
    assert steered / plain == pytest.approx(share if min(strengths) < 1 else 1.03, abs=0.03)


def test_the_bit_layout():
    """Value 2p + h of a group lies in half h of a word; the widest plane comes first and holds the lowest bits."""
    values = torch.zeros(64, dtype=torch.int32)
    values[32 + 11] = 0b1_0110
    words = codes.pack(values, 5)
    assert words.tolist() == [0, 0, 0, 0, 0, 0b0110 << 20, 0, 0, 0, 1 << 21]
    assert torch.equal(codes.unpack(words, 5), values)


@pytest.mark.parametrize(
    ("bits", "size", "dtype"),
    [
        ((2, 3), 128, torch.float16),
        ((4, 5), 80, torch.bfloat16),
        ((6, 7), 64, torch.float32),
        ((8, 4), 20, torch.float16),
    ],
)
def test_packed_pages_hold_the_references_codes(backend, bits, size, dtype):
    pages, k, v, slots = filled(backend, bits, size=size, dtype=dtype)
    real = slots >= 0
    where = slots[real] // 8, slots[real] % 8
    for store, rows, restored in zip(
        (pages.keys, pages.values), (k, v), pages.read(slots, dtype=torch.float32), strict=True
    ):
        words, scales = codes.encode(rows[real], store.bits)
        # Sums in another order, or a fused multiply-add, may move a value that lies on the edge of a cell.
        moved = codes.unpack(store.data[where], store.bits) - codes.unpack(words, store.bits)
        assert moved.abs().max() <= 1 and moved.count_nonzero() <= moved.numel() / 500
        assert (store.scales[where] != scales).float().mean() < 0.03
        expected = codes.decode(store.data[where], store.scales[where], size)
        torch.testing.assert_close(restored[real], expected, atol=2e-3, rtol=0)
        assert not restored[1].any()
        assert store.scales.isnan().all(-1).all(-1).sum() == 40 - 20  # no other slot was touched


def test_all_49_pairs_of_widths_gain_6_db_a_bit():
    for key_bits in range(2, 9):
        for value_bits in range(2, 9):
            pages, k, v, slots = filled("cpu", (key_bits, value_bits), dtype=torch.float32)
            for bits, rows, restored in zip(
                (key_bits, value_bits), (k, v), pages.read(slots, dtype=k.dtype), strict=True
            ):
                assert 0.8 < (restored - rows)[2:].square().mean() / PEER_ERROR[bits] < 1.1


def test_16_bit_pages_are_exact(backend):
    pages, k, v, slots = filled(backend, 16, size=40, dtype=torch.bfloat16, page_size=5)
    out = torch.full_like(k, 9), torch.full_like(v, 9)
    pages.read(slots, out=out)
    k[1] = v[1] = 9
    assert torch.equal(out[0], k) and torch.equal(out[1], v)


def test_fp8_pages_round_as_torch_does_and_saturate(backend):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(128, 1, 512).to(backend)
    types = (torch.float8_e4m3fn, torch.float8_e5m2)
    pages = Pages(*(torch.zeros(8, 16, 1, 512, device=backend).to(dtype) for dtype in types))
    slots = torch.arange(128, device=backend)
    pages.write(every, every, slots)
    for dtype, data, restored in zip(types, pages.tensors, pages.read(slots), strict=True):
        expected = every.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).half()
        torch.testing.assert_close(data.half().view_as(every), expected, atol=0, rtol=0, equal_nan=True)
        torch.testing.assert_close(restored, expected, atol=0, rtol=0, equal_nan=True)


def test_centring_is_taken_off_by_request(backend):
    pages = Pages.allocate(1, 8, 2, 48, bits=(8, 16), device=backend)
    k, v, means = torch.randn(3, 5, 2, 48).to(backend)
    centring = Centring(100 * means[:2], 1 + torch.rand(2, 2, 48).to(backend), means[2:4])
    requests, slots = torch.tensor([1, 0, 0, 1, 1], device=backend), torch.arange(5, device=backend)
    keys, values = k * centring.key_spread[requests] + centring.key_mean[requests], v + centring.value_mean[requests]
    pages.write(keys, values, slots, centring=centring, requests=requests)
    for restored, expected in zip(pages.read(slots, dtype=torch.float32), (k, v), strict=True):
        torch.testing.assert_close(restored, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(("bits", "size"), [(2, 64), (3, 128), (5, 80)])
def test_centred_keys_are_steered_and_values_are_not(backend, bits, size):
    rows = torch.randn(40, 2, size) * torch.rand(40, 2, size // 16).repeat_interleave(16, -1)
    rows[0] = 0
    pages, zeros = Pages.allocate(1, 40, 2, size, bits=bits, device=backend), torch.zeros(1, 2, size, device=backend)
    slots, given = torch.arange(40, device=backend), rows.to(backend)
    pages.write(given, given, slots, centring=Centring(zeros, zeros + 1, zeros), requests=slots * 0)
    for store in pages.keys, pages.values:
        words, scales = codes.encode(rows, bits, steered=store is pages.keys)
        moved = codes.unpack(store.data[0].cpu(), bits) - codes.unpack(words, bits)
        assert moved.abs().max() <= 1 and moved.count_nonzero() <= moved.numel() / 500
        assert (store.scales[0].cpu() != scales).float().mean() < 0.03


@pytest.mark.parametrize(("size", "turned", "normed"), [(128, 128, False), (80, 32, True)])
def test_one_write_turns_queries_and_keys_and_makes_the_copy(backend, size, turned, normed):
    q, k, v = torch.randn(19, 10, size).to(backend, torch.float16).split([6, 2, 2], 1)
    angles, weights = torch.rand(19, turned // 2).to(backend) * 6, torch.rand(2, size).to(backend) + 0.5
    expected = [x.double() for x in (q, k)]
    for x, weight in zip(expected, weights, strict=True):
        if normed:
            x.copy_(torch.nn.functional.rms_norm(x, (size,), weight.double(), 1e-3))
        pairs = torch.complex(*x[..., :turned].chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
        x[..., :turned] = torch.cat([pairs.real, pairs.imag], -1)

    pages, copy = (Pages.allocate(4, rows, 2, size, bits=bits, device=backend) for rows, bits in ((8, 8), (5, 16)))
    slots, copy_slots = torch.arange(-1, 18, device=backend), torch.arange(17, -2, -1, device=backend)
    norms = {"query_norm": weights[0], "key_norm": weights[1], "eps": 1e-3} if normed else {}
    rotary = Rotary(q, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2), **norms)
    pages.write(k, v, slots, copy=(copy, copy_slots), rotary=rotary)
    torch.testing.assert_close(q, expected[0].half())
    for packed, exact, rows in zip(pages.read(slots), copy.read(copy_slots), (expected[1].half(), v), strict=True):
        torch.testing.assert_close(exact[:-1], rows[:-1])
        torch.testing.assert_close(packed[1:], rows[1:], atol=0.03, rtol=0)


@pytest.mark.parametrize(("size", "turned", "adjacent"), [(512, 512, False), (64, 64, True), (40, 24, True)])
def test_one_write_norms_values_and_turns_adjacent_pairs(backend, size, turned, adjacent):
    q, k = torch.randn(5, 3, size).to(backend, torch.float16).split([2, 1], 1)
    v, weights = (3 * torch.randn(5, 1, 512)).to(q), torch.rand(512).to(backend) + 0.5
    angles, key_norm = torch.rand(5, turned // 2).to(backend) * 6, weights[:size] if turned == size else None
    expected = [q.double(), k.double(), torch.nn.functional.rms_norm(v.double(), (512,), weights.double(), 1e-6)]
    for x, weight in zip(expected, (None, key_norm), strict=False):
        if adjacent:
            x[..., :turned] = x[..., :turned].unflatten(2, (-1, 2)).mT.flatten(2).clone()
        if weight is not None:
            x.copy_(torch.nn.functional.rms_norm(x, (size,), weight.double(), 1e-6))
        pairs = torch.complex(*x[..., :turned].chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
        x[..., :turned] = torch.cat([pairs.real, pairs.imag], -1)

    waves = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    rotary = Rotary(q, *waves, key_norm=key_norm, value_norm=weights, adjacent=adjacent)
    defined = rotary.apply(q, None), rotary.apply(k, key_norm), rotary.normed(v, weights)
    pages, copy = (Pages.allocate(1, 8, 1, size, value_size=512, bits=bits, device=backend) for bits in (8, 16))
    slots = torch.arange(5, device=backend)
    pages.write(k, v, slots, copy=(copy, slots), rotary=rotary)
    torch.testing.assert_close([(q, *copy.read(slots)), defined], [[x.half() for x in expected]] * 2)
    torch.testing.assert_close(pages.read(slots), defined[1:], atol=0.05, rtol=0)


def test_extreme_rows(backend):
    """A bf16 outlier beyond fp16, a constant, zeros, and a NaN that stays in its own group."""
    rows = torch.rand(4, 1, 64) * 5 - 1
    rows[0, 0, 3], rows[1], rows[2], rows[3, 0, 40] = -120000, 36, 0, torch.nan
    rows, slots = rows.to(backend, torch.bfloat16), torch.arange(4, device=backend)
    pages = Pages.allocate(1, 4, 1, 64, bits=(8, 4), device=backend)
    pages.write(rows, rows, slots)
    for bits, restored in zip((8, 4), pages.read(slots, dtype=torch.float32), strict=True):
        assert (restored[0] - rows[0]).norm() < 120000 / 2**bits * 2
        torch.testing.assert_close(restored[1:3], rows[1:3].float(), atol=0, rtol=1e-3)
        assert restored[3, 0].isnan().tolist() == [False] * 32 + [True] * 32


def test_resizing_and_copying_keep_the_contents(device):
    pages, _, _, slots = filled(device, (4, "fp8"))
    larger = pages.resized(10)
    larger.copy_pages(torch.arange(5, device=device), torch.arange(5, 10, device=device))
    assert larger.nbytes == 10 * 8 * 3 * (64 + 8 + 128)
    for before, after in zip(pages.read(slots[2:]), larger.read(slots[2:] + 40), strict=True):
        assert torch.equal(before, after)


def test_widths_are_parsed_or_refused():
    assert [parse_bits(bits) for bits in (4, (5, 3), " 5, 3", "FP8", 16)] == [
        (4, 4),
        (5, 3),
        (5, 3),
        ("fp8",) * 2,
        (16, 16),
    ]
    for bits in (1, 9, 4.5, "", "4,4,4", None, True, ()):
        with pytest.raises(InputError, match="2 to 8"):
            parse_bits(bits)


def test_bad_tensors_are_refused():
    pages, k, v, slots = filled("cpu", 4)
    words, scales = pages.keys.tensors
    for call, cause in [
        (lambda: pages.write(k[:, :2], v, slots), "keys must be"),
        (lambda: pages.write(k, v.int(), slots), "values must be fp16"),
        (lambda: pages.write(k, v, slots.float()), "slots must be"),
        (lambda: pages.write(k, v, slots + 40), "40 slots"),
        (lambda: pages.write(k, v, slots, copy=(pages, slots)), "copy must be"),
        (lambda: pages.write(k, v, slots, rotary=Rotary(k, k[:, 0], k[1:, 0])), "rotary.sin"),
        (lambda: pages.write(k, v, slots, rotary=Rotary(k[:, :2], k[:, 0], k[:, 0])), "rotary.queries"),
        (lambda: pages.read(slots + 40), "40 slots"),
        (lambda: Store(words[..., :15], scales), "2 to 8 bits"),
        (lambda: Store(words, scales[1:]), "must agree"),
        (lambda: Store(words, scales, size=64), "size is 64"),
        (lambda: Store(words), "codes with scales"),
        (lambda: Pages.allocate(1, 1, 1, 513), "at most 512"),
        (lambda: Pages(k[None], v[None, :3]), "must agree"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
