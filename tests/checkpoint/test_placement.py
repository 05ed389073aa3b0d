import pytest
import torch
from exl3_checkpoints import relative_error, write_exl3
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_model, write_tiny_model

import tailbite
from tailbite.checkpoint import loading, placement
from tailbite.checkpoint.placement import Placement, device_of, place, requested

TOKENS = torch.arange(3, 243, 20)[None]
CPU, META, GB = torch.device("cpu"), torch.device("meta"), 10**9
GPUS = [torch.device("cuda", index) for index in range(4)]


def placed(free, blocks, rest=GB):
    """The device of each block of 1 GB."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "free_bytes", lambda device: free[device] * GB)
        sizes = {"": rest} | {f"layers.{i}": GB for i in range(blocks)}
        return list(place("the weights", sizes, list(free)).blocks.values())


def test_blocks_are_shared_by_free_memory():
    assert placed({GPUS[0]: 25, GPUS[1]: 12}, 18) == [GPUS[0]] * 12 + [GPUS[1]] * 6


def test_the_cpu_takes_only_what_would_crowd_the_gpus():
    assert placed({GPUS[0]: 21, CPU: 500}, 10) == [GPUS[0]] * 10
    assert placed({GPUS[0]: 21, CPU: 500}, 30) == [GPUS[0]] * 17 + [CPU] * 13


@settings(max_examples=300)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.booleans(), st.data())
def test_whatever_fits_is_placed_in_runs(sizes, with_cpu, data):
    free = dict(zip([*GPUS[: len(sizes) - with_cpu], CPU], sizes, strict=False))
    devices, first = placed(free, data.draw(st.integers(0, sum(sizes) - 1))), next(iter(free))
    assert devices == sorted(devices, key=list(free).index)
    assert all(devices.count(device) + (device == first) <= size for device, size in free.items())


def test_too_large_a_model_is_refused_with_the_sizes():
    with pytest.raises(tailbite.CapacityError, match=r"need 41\.00 GB, but cuda:0 and cuda:1 have 36\.00 GB free"):
        placed({GPUS[0]: 24, GPUS[1]: 12}, 40)
    with pytest.raises(tailbite.CapacityError, match=r"go to cuda:0 need 3\.00 GB, but cuda:0 has 2\.00 GB"):
        placed({GPUS[0]: 2, GPUS[1]: 20}, 4, rest=3 * GB)


def test_ways_to_name_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("tailbite.runtime.device._card", lambda index: None)
    for device_map in "auto", " Auto", [0, 1], "0, 1", "cuda:0,CUDA:1", ("cuda", GPUS[1]):
        assert requested(None, device_map) == GPUS[:2]
    assert requested(None, 1) == [GPUS[1]]
    assert requested(None, {"model.layers.1": "cpu"}) == {"": GPUS[0], "model.layers.1": CPU}
    for bad in [], [0, "cuda"], [2], "balanced", {"": "disk"}, [None], 1.5, "0,":
        with pytest.raises(tailbite.InputError):
            requested(None, bad)
    with pytest.raises(tailbite.InputError, match="not both"):
        requested("cpu", "auto")


def test_a_map_is_checked_against_the_model_before_any_weight_is_read(tmp_path, monkeypatch):
    twin = write_exl3(tmp_path, "mixtral")
    model = tailbite.load(tmp_path, device_map={"": "cpu", "model.layers.1": "cpu"})
    assert relative_error(model(TOKENS).logits, twin(TOKENS).logits) < 2e-3
    sizes = loading._block_bytes(loading.Checkpoint(tmp_path), torch.float32)
    held = sum(tensor.nbytes for tensor in model.model.layers[1].state_dict().values())
    assert sizes["model.layers.1"] == pytest.approx(held, rel=1e-3)
    monkeypatch.delattr(loading, "_load_exl3")
    with pytest.raises(tailbite.InputError, match=r"'lm_head'.*'model\.layers\.0'"):
        tailbite.load(tmp_path, device_map={"": "cpu", "lm_head": "cpu"})
    monkeypatch.setattr(placement, "free_bytes", lambda device: sum(sizes.values()) - 1)
    with pytest.raises(tailbite.CapacityError, match="GB free"):
        tailbite.load(tmp_path, device_map={"": "cpu"})


def test_hooks_carry_every_tensor_to_its_block():
    """The meta device stands in for a second card: torch refuses to mix it with the CPU, and to copy out of it."""
    model = tiny_model("gemma3_text", sliding_window=4)
    Placement(CPU, {"model.layers.0": CPU, "model.layers.1": META}).apply(model)
    assert [device_of(module) for module in (model.lm_head, *model.model.layers)] == [CPU, CPU, META]
    assert model.hf_device_map == {"": "cpu", "model.layers.0": "cpu", "model.layers.1": "meta"}
    outputs = []
    model.model.layers[1].register_forward_hook(lambda block, args, output: outputs.append(output), prepend=True)
    with pytest.raises(NotImplementedError, match="copy out of meta"):
        model(TOKENS)
    assert [(output.device, output.shape) for output in outputs] == [(META, (1, 12, 128))]


@pytest.mark.gpu
@pytest.mark.parametrize("cache_bits", [None, 16, 8])
@pytest.mark.parametrize(("packed", "home", "away"), [(True, 0, "cpu"), (False, "cpu", 0)])
def test_a_model_on_two_devices_decodes_as_on_one(tmp_path, packed, home, away, cache_bits):
    twin = write_exl3(tmp_path, "qwen3_moe") if packed else write_tiny_model(tmp_path) and tiny_model()
    model = tailbite.load(tmp_path, device_map={"": home, "model.layers.1": away}, dtype=torch.float16)
    assert device_of(model.model.layers[1]) != device_of(model.model.layers[0]) == model.device
    cache, logits = cache_bits and tailbite.KVCache(model, bits=cache_bits), []
    for piece in TOKENS.to(model.device).split([9, 1, 1, 1], 1):
        output = model(piece, past_key_values=cache)
        cache = output.past_key_values
        logits.append(output.logits)
    assert relative_error(torch.cat(logits, 1), twin(TOKENS).logits) < 1e-2
    cache = cache_bits and tailbite.KVCache(model, bits=cache_bits)
    tokens = torch.stack(list(tailbite.generate(model, TOKENS, cache=cache, max_new_tokens=4, temperature=0)), 1)
    expected = twin(torch.cat([TOKENS, tokens], 1)).logits[:, 11:-1]
    assert (expected.amax(2) - expected.gather(2, tokens[..., None])[..., 0]).max() < 0.05
