"""The cache without a model: queries, keys and values are given, and attention over them is the measure."""

import copy
import random
from itertools import pairwise

import pytest
import torch
from exl3_checkpoints import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

import tailbite
from tailbite.hosted.batch import Batch
from tailbite.memory.centring import Drift, estimate
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.runtime.device import resolve_device

HEADS, SIZE = 2, 64
RATES = 1e6 ** -(torch.arange(SIZE // 2) / (SIZE // 2))
CPU = torch.device("cpu")


def make(device=CPU, windows=(None,), dtype=None, context=None, **options):
    device = resolve_device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    drift = context and Drift.of(RATES, SIZE, context, device)
    return Batch([Needs(device, PageNeeds(HEADS, SIZE, SIZE, dtype, window, drift)) for window in windows], **options)


def text(batch, length):
    """Queries, keys and values [3, batch, length, heads, size]; each sequence has means of its own."""
    return torch.randn(3, batch, length, HEADS, SIZE) + torch.randn(3, batch, 1, HEADS, SIZE) / 2


def run_layers(core, x):
    layers = core.memory.pools.paged
    rows = x.flatten(1, 2).to(layers[0].device, layers[0].needs.dtype)
    outs = [core.attend(i, *rows, window=layer.needs.window) for i, layer in enumerate(layers)]
    return torch.stack(outs, 1).unflatten(0, x.shape[1:3])


def feed(core, x, cuts=(), mask=None):
    """[batch, length, layers, heads, size]"""
    outs = []
    for piece in x.tensor_split(list(cuts), 2):
        core.begin(*piece.shape[1:3], None if mask is None else mask[:, : core.columns + piece.shape[2]])
        outs.append(run_layers(core, piece))
        core.commit()
    return torch.cat(outs, 1).float().cpu()


def exact(x, windows=(None,)):
    q, k, v = x.double().transpose(2, 3)
    age = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    masks = [(age >= 0) & (age < (window or len(age))) for window in windows]
    outs = [torch.nn.functional.scaled_dot_product_attention(q, k, v, mask) for mask in masks]
    return torch.stack(outs, 1).permute(0, 3, 1, 2, 4).float()


def assert_same(found, expected, device=CPU):
    """Far below what one token at 2 bits, or a wrong statistic, would change."""
    torch.testing.assert_close(found, expected, atol=1e-4 if device.type == "cpu" else 1e-2, rtol=0)


@pytest.mark.parametrize(
    "options", [{"bits": 2}, {"bits": ("fp8", 3), "exact_tokens": 20}, {"bits": (16, 2), "exact_tokens": 3}], ids=str
)
def test_a_text_gives_the_same_however_it_is_cut(device, options):
    x = text(2, 130)
    whole = feed(make(device, **options), x)
    assert relative_error(whole, exact(x)) > 0.02
    for cuts in (range(1, 130), range(5, 130, 9), [2, 36, 46, 128]):
        assert_same(feed(make(device, **options), x, cuts), whole, device)


def test_no_later_token_is_looked_at():
    x = text(1, 100)
    for length in (20, 36, 37, 60):
        other = torch.cat([x[:, :, :length], 50 * text(1, 100 - length)], 2)
        assert torch.equal(feed(make(bits=2), other)[:, :length], feed(make(bits=2), x)[:, :length])


def test_36_tokens_are_exact_and_no_more():
    x = text(1, 37)
    errors = (feed(make(bits=2), x) - exact(x)).abs().flatten(2).amax(2)[0]
    assert errors[:36].max() < 5e-3 < errors[36]


def test_each_bit_halves_the_error_and_the_defaults_beat_plain_pages():
    x = text(1, 200)
    errors = [relative_error(feed(make(bits=bits), x), exact(x)) for bits in range(2, 9)]
    assert all(1.7 < wide / narrow < 2.6 for wide, narrow in pairwise(errors))
    assert errors[2] < 0.6 * relative_error(feed(make(bits=4, exact_tokens=0), x), exact(x))


def test_padded_sequences_are_as_if_alone(device):
    x, mask = text(4, 110), torch.ones(4, 110, dtype=torch.bool)
    mask[1, :105] = mask[2, :30] = mask[2, 50:58] = mask[3, 45:] = mask[:, 60:62] = mask[:, :2] = False
    found = feed(make(device, bits=2), x, [2, 20, 41, 60, 62, 70, 75, 76, 108], mask)
    for row, real in enumerate(mask):
        assert_same(found[row, real], feed(make(device, bits=2), x[:, row, real][:, None])[0], device)


ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["feed", "abandon", "take back"]), st.sampled_from([1, 2, 8, 9, 10, 27, 35, 64, 150])),
    st.tuples(st.just("select"), st.lists(st.integers(0, 2), min_size=1, max_size=3)),
    st.tuples(st.sampled_from(["reset", "copy", "drafts"]), st.none()),
)


@settings(max_examples=30)
@given(st.lists(ACTIONS, min_size=4, max_size=14), st.sampled_from([None, 3000]))
def test_any_history_gives_what_a_fresh_cache_would(actions, max_tokens):
    windows, undo = (None, 50), 8
    core, x = make(windows=windows, bits=2, max_tokens=max_tokens), text(2, 0)
    for action, argument in actions:
        if action == "feed":
            x = torch.cat([x, text(x.shape[1], argument)], 2)
            feed(core, x[:, :, -argument:])
        elif action == "abandon":
            core.begin(x.shape[1], argument)
            run_layers(core, text(x.shape[1], argument) * torch.nan)
        elif action == "take back":
            feed(core, text(x.shape[1], min(argument, undo)) * torch.nan)
            core.truncate(x.shape[2])
        elif action == "select" and x.shape[2]:
            rows = [row % x.shape[1] for row in argument]
            x = x[:, rows]
            core.select(rows)
        elif action == "reset":
            x, undo = text(3, 0), 8
            core.reset()
        elif action == "copy":
            core = copy.deepcopy(core)
        elif action == "drafts":
            core.allow_undo(undo := 64)
    x = torch.cat([x, text(x.shape[1], 40)], 2)
    assert_same(feed(core, x[:, :, -40:], [1]), feed(make(windows=windows, bits=2), x)[:, -40:])
    core.reset()
    assert not any(table.used for table in core.memory.pools.tables)


@pytest.mark.parametrize("length", [2, 20, 36, 70, 180])
def test_a_deep_crop_refills_the_exact_tokens_from_the_pages(device, length):
    core, x = make(device, bits=8), text(2, 250)
    feed(core, torch.cat([x[:, :, :length], text(2, 200 - length)], 2))
    core.truncate(length)
    assert relative_error(feed(core, x[:, :, length:], [1, 2]), exact(x)[:, length:]) < 0.01


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.sampled_from([None, 0, 12]))
def test_padding_crops_and_selections_in_any_order(seed, exact_tokens):
    choose, windows = random.Random(seed), (None, 40)
    core, x, mask = make(windows=windows, bits=8, exact_tokens=exact_tokens), text(2, 0), torch.ones(2, 0).bool()
    for _ in range(8):
        new = choose.choice([1, 1, 7, 20, 36, 130])
        real = torch.rand(len(mask), new) < torch.tensor([[choose.choice([0, 0.5, 1, 1])] for _ in mask])
        x, mask = torch.cat([x, text(len(mask), new)], 2), torch.cat([mask, real], 1)
        found = feed(core, x[:, :, -new:], mask=mask)
        for row in real.any(1).nonzero()[:, 0]:
            expected = exact(x[:, row, mask[row]][:, None], windows)[0, -int(real[row].sum()) :]
            assert relative_error(found[row, real[row]], expected) < 0.015
        if choose.random() < 0.3:
            rows = choose.choices(range(len(mask)), k=choose.randint(1, 3))
            x, mask = x[:, rows], mask[rows]
            core.select(rows)
        if choose.random() < 0.4 and core.can_truncate(kept := choose.randint(0, core.columns)):
            x, mask = x[:, :, :kept], mask[:, :kept]
            core.truncate(kept)


def test_a_window_keeps_its_memory_and_says_how_far_it_can_go_back():
    core, x = make(windows=(100,), bits=8), text(1, 900)
    found, sizes = [], set()
    for piece in x.split(9, 2):
        found.append(feed(core, piece))
        sizes.add(core.memory.pools.paged[0].pages.count)
    assert max(sizes) <= 5
    assert relative_error(torch.cat(found, 1), exact(x, (100,))) < 0.01
    with pytest.raises(tailbite.CapacityError, match="sliding window"):
        core.truncate(500)
    core.truncate(900 - 64)
    assert relative_error(feed(core, x[:, :, -64:]), exact(x, (100,))[:, -64:]) < 0.01
    core.begin(1)
    with pytest.raises(tailbite.UnsupportedError, match="sliding_window"):
        core.attend(0, *x[:, 0, :1])


def turned(x, rates):
    angles = (torch.arange(x.shape[1])[:, None] * rates).repeat(1, 2)[:, None]
    return x * angles.cos() + torch.cat([-x[..., len(rates) :], x[..., : len(rates)]], -1) * angles.sin()


@pytest.mark.parametrize("rope", ["none", "expected but absent", "present"])
@pytest.mark.parametrize("prompt", [5, 256])
def test_a_large_offset_of_all_keys_costs_little(device, rope, prompt):
    x, offset = torch.randn(3, 1, 256, HEADS, SIZE), torch.randn(HEADS, 2, SIZE // 2)
    if rope == "present":
        offset[..., :-3] = 0  # as in Qwen2.5, where it lies in the channels that turn slowest
    shifted = x.clone()
    shifted[1] += 600 * torch.nn.functional.normalize(offset.flatten(1), dim=1)
    errors = []
    for each in (x, shifted):
        each[1] = (turned(each[1], RATES) if rope == "present" else each[1]).half()
        core = make(device, context=None if rope == "none" else 32768)
        errors.append(relative_error(feed(core, each, range(prompt, 256, 9)), exact(each)))
    assert errors[1] < 1.25 * errors[0]


@pytest.mark.parametrize("turning", [SIZE, SIZE // 2], ids=["whole head", "half a head"])
def test_a_mean_that_turns_slowly_is_taken_off_ahead_and_its_channels_are_stretched(turning):
    keys, rates, channel = torch.randn(1, 512, HEADS, SIZE), RATES[:: SIZE // turning], 14 * turning // SIZE
    keys[..., channel] += 9  # as in SmolLM2, where it turns by about one radian over the context
    keys[..., :turning] = turned(keys[..., :turning], rates)
    sample, pair = keys[:, 4:36], [channel, channel + turning // 2]
    mean, spread, _ = estimate(sample, sample, keys[:, 0], Drift.of(rates, SIZE, 512, CPU))
    left, at_first = ((keys - each[:, None])[..., pair].square().mean() for each in (mean, sample.mean(1)))
    assert left < 0.6 * at_first
    assert (spread[..., pair] < 0.75 * spread.median()).all()


def test_tokens_that_draw_attention_by_lacking_the_mean_are_not_rounded_worse_for_it():
    """As in SmolLM2's early layers: the first token and a few delimiters take all the attention."""
    x, channel = torch.randn(3, 1, 300, HEADS, SIZE), SIZE // 2 - 1
    x[0, ..., channel] -= 12
    x[1, ..., channel] += 12
    x[1, :, ::50] /= 20
    x[:2] = turned(x[:2, 0], RATES)[:, None]
    lacking = x.clone()
    x[1, :, 0] = x[1, :, 1]  # so the mean passes for a bias
    errors = [
        relative_error(feed(make(bits=(3, 8), context=512), each)[:, 200:], exact(each)[:, 200:])
        for each in (lacking, x)
    ]
    assert errors[0] < 0.6 * errors[1]


def test_channels_of_unequal_strength_are_evened_out():
    x = torch.randn(3, 1, 200, HEADS, SIZE)
    x[0, ..., :2] /= 30
    x[1, ..., :2] *= 30
    plain, scaled = (relative_error(feed(make(exact_tokens=count), x), exact(x)) for count in (0, None))
    assert scaled < 0.4 * plain


@pytest.mark.parametrize("token", [10, 50])
def test_a_bf16_value_past_the_range_of_fp16_harms_no_other_token(device, token):
    x = torch.randn(3, 1, 150, HEADS, SIZE)
    x[2] = torch.rand_like(x[2]) * 5 - 1
    x[2, 0, token, :, 7] = -120000
    x = x.bfloat16()
    found = feed(make(device, (None, 60), torch.bfloat16, bits=8), x, [149])
    expected = exact(x, (None, 60))
    assert relative_error(found[:, :, 0], expected[:, :, 0]) < 0.02
    assert relative_error(found[:, 120:, 1], expected[:, 120:, 1]) < 0.02


def test_packed_values_get_most_of_their_length_back():
    x = torch.randn(3, 1, 300, HEADS, SIZE)
    x[0] = 0
    found, expected = feed(make(bits=2), x)[:, 200:], exact(x)[:, 200:]
    assert 0.93 < (found * expected).sum() / expected.square().sum() < 1  # 0.89 as the format leaves them


def test_a_start_of_equal_tokens_does_no_harm():
    x = torch.randn(3, 1, 200, HEADS, SIZE)
    x[:, :, :40] = x[:, :, :1] * (torch.arange(SIZE) % 2) + 1e-3 * x[:, :, :40] * (torch.arange(SIZE) % 3 == 0)
    plain, centred = (
        relative_error(feed(make(exact_tokens=count), x)[:, 100:], exact(x)[:, 100:]) for count in (0, 36)
    )
    assert centred < 1.25 * plain


def test_nan_reaches_no_other_sequence_and_no_later_one(device):
    x, core, cuts = text(3, 90), make(device), [40, 88, 89]
    expected = feed(make(device), x, cuts)
    x[:, 1, 3:] = torch.nan
    assert torch.equal(feed(core, x, cuts)[::2], expected[::2])
    core.reset()
    assert torch.equal(feed(core, x[:, [0, 2, 0]], cuts), expected[[0, 2, 0]])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("cuts", [[8191], [100, 3000]], ids=["decoded", "grown"])
def test_memory_at_8192_tokens(bits, cuts):
    core = make(bits=bits)
    feed(core, text(1, 1))
    for end in (*cuts, 8192):
        core.begin(1, end - core.columns)
        core.commit()
    (layer,), nbytes = core.memory.pools.paged, core.memory.pools.nbytes
    assert nbytes == sum(
        t.untyped_storage().nbytes() for t in (*layer.pages.tensors, layer.exact, *layer.centring.tensors)
    )
    assert 1.01 < nbytes * 8 / (8192 * 2 * HEADS * SIZE) / (bits + 0.5) < 1.04


def test_running_out_of_memory_half_way_leaves_the_cache_usable(monkeypatch):
    core, x = make(windows=(None, None), bits=8), text(1, 70)
    feed(core, x[:, :, :60])

    def fail(count):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(tailbite.CapacityError, match="only 64 fit"):
        patch.setattr(core.memory.pools.banks[1], "resize_pages", fail)
        core.begin(1, 500)
    assert relative_error(feed(core, x[:, :, 60:], [4]), exact(x, (None, None))[:, 60:]) < 0.01
