"""Mixtures whose experts stay on the host: where all goes, and that every family then answers as before."""

import copy
import gc
import json
import weakref
from functools import partial

import pytest
import torch
from exl3_checkpoints import edit_tensors, relative_error, write_exl3
from fused_models import TOKENS, fused_logits, runner_for
from hypothesis import given, settings
from hypothesis import strategies as st
from lora_adapters import save, updates
from offloading import as_card, pin_nothing

import tailbite
from tailbite.bench.random_experts import random_experts
from tailbite.checkpoint import loading, placement
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.offloading import HOST, Offload, plan_offload
from tailbite.checkpoint.placement import device_of, module_bytes
from tailbite.cli import spilling
from tailbite.engine import runner
from tailbite.evaluate import fit
from tailbite.runtime import pinned
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.offload.bank import offload, usage

GB, META = 10**9, torch.device("meta")
GPUS = [torch.device("cuda", index) for index in range(2)]
EXPERTS = random_experts(128, 2048, 768, device=META)
FAMILIES = ("qwen3_moe", "glm4_moe", "glm4_moe_lite", "gemma4_moe", "laguna", "qwen3_5_moe", "qwen3_next", "gpt_oss")
FAMILIES += ("nemotron_h", "deepseek_v4", "minimax_m2")


def planned(free, keep_free=None):
    """For Qwen3-30B-A3B at 4 bits, which takes 15.9 GB."""
    sizes = {"": 856_000_000} | {f"layers.{i}": 10_000_000 + module_bytes(EXPERTS) for i in range(48)}
    free = {device: int(size * GB) for device, size in free.items()}
    return plan_offload(sizes, {f"layers.{i}.experts": EXPERTS for i in range(48)}, free, keep_free), sizes


def test_slots_take_all_that_is_not_kept_free():
    for free, keep_free, slots in (7.5, None, 4.16), (7.5, 4 * GB, 2.16), (17, None, 13.1):
        plan, _ = planned({GPUS[0]: free, HOST: 64}, keep_free)
        assert len(plan.hosted) == 48 and plan.slots[GPUS[0]] / GB == pytest.approx(slots, abs=0.05)
    assert planned({GPUS[0]: 20, HOST: 64})[0] is None  # it fits
    assert planned({GPUS[0]: 2, HOST: 64})[0] is None  # not even one block's experts do


def test_a_small_host_holds_only_the_experts_that_it_can():
    plan, _ = planned({GPUS[0]: 11.5, HOST: 10})
    assert len(plan.hosted) == 27 and plan.slots[GPUS[0]] >= module_bytes(EXPERTS)
    assert planned({GPUS[0]: 7.5, HOST: 10})[0] is None


@settings(max_examples=40)
@given(st.lists(st.floats(0, 20), min_size=1, max_size=2), st.floats(0, 30), st.none() | st.integers(0, 5 * GB))
def test_no_device_is_given_more_than_it_has(gpus, host, keep_free):
    free = dict(zip(GPUS, gpus, strict=False)) | {HOST: host}
    plan, sizes = planned(free, keep_free)
    for device in free if plan else ():
        taken = sum(size for path, size in sizes.items() if plan[path] == device) + plan.slots.get(device, 0)
        taken += sum(size * ((device == HOST) - (plan[path] == device)) for path, size in plan.hosted.items())
        assert taken <= (
            0.85 * free[device] * GB + 1 if keep_free is None or device == HOST else free[device] * GB - keep_free
        )


@pytest.fixture
def folder(tmp_path):
    write_exl3(tmp_path, "qwen3_moe", num_hidden_layers=4)
    return tmp_path


def with_free(monkeypatch, folder, share, host=100 * GB):
    """The GPU has room for that share of the weights."""
    room = int(share * loading.weight_bytes(Checkpoint(folder), torch.float16))
    for module in loading, placement, spilling:
        monkeypatch.setattr(module, "free_bytes", lambda device: host if device == HOST else room)


def test_loading_leaves_the_experts_on_the_host(folder, monkeypatch, caplog):
    """The meta device stands in for the GPU."""
    load = partial(loading.load_checkpoint, Checkpoint(folder), [META, HOST], torch.float16, keep_free=0)
    with_free(monkeypatch, folder, 0.8), pin_nothing(monkeypatch)
    model = load()
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {META}
    stored, stack = Checkpoint(folder).tensors, model.model.layers[3].mlp.experts.stacks()[0].up
    assert torch.equal(stack.trellis[2], stored["model.layers.3.mlp.experts.2.up_proj.trellis"])

    def refuse(size, device):
        raise pinned.NotPinned("the system would not pin more")

    monkeypatch.setattr(pinned, "_allocate", refuse)
    assert [device_of(block) for block in load().model.layers][::3] == [META, HOST]
    assert "the CPU runs whole blocks, which is slow, since the system would not pin more" in caplog.text


def hosted_here(folder, monkeypatch, **options):
    """The CPU stands in for the GPU."""
    paths = {f"model.layers.{i}.mlp.experts": 0 for i in range(4)}
    monkeypatch.setattr(
        loading, "_offload_for", lambda *_: Offload(HOST, hosted=paths, slots={as_card(HOST, monkeypatch): 0})
    )
    return tailbite.load(folder, device="cpu", **options)


@torch.no_grad()
def test_no_copy_of_the_model_lacks_its_experts(folder, monkeypatch, caplog):
    resident = tailbite.load(folder, device="cpu")
    expected = resident(TOKENS[:1, :3]).logits
    model = hosted_here(folder, monkeypatch)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(folder / "saved")
    assert not (folder / "saved").exists() and "copy its folder" in caplog.text
    torch.testing.assert_close(model.state_dict(), resident.state_dict(), rtol=0, atol=0)
    twin = copy.deepcopy(model)
    model.load_state_dict({name: torch.zeros_like(each) for name, each in model.state_dict().items()})
    torch.testing.assert_close(twin(TOKENS[:1, :3]).logits, expected)
    assert usage(twin).fetched and not usage(model).fetched


@torch.no_grad()
def test_an_adapter_is_applied_and_not_saved(tmp_path, monkeypatch):
    twin = write_exl3(tmp_path, "qwen3_moe", num_hidden_layers=4)
    model = hosted_here(tmp_path, monkeypatch, lora=save(tmp_path / "lora", updates(twin)))
    assert relative_error(model(TOKENS[:1, :3]).logits, twin(TOKENS[:1, :3]).logits) < 2e-3
    monkeypatch.setattr(runner, "_RECORDED_ROWS", 0)
    assert relative_error(fused_logits(runner_for(model, 1), (3,), 1), twin(TOKENS[:1, :4]).logits[:, 2:]) < 2e-3
    with pytest.raises(tailbite.UnsupportedError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "saved")


def test_a_move_is_refused_before_anything_has_moved(folder, monkeypatch):
    model = copy.deepcopy(original := hosted_here(folder, monkeypatch))
    for whole in model, model.model:
        with pytest.raises(tailbite.UnsupportedError, match="cannot be moved"):
            whole.to(META)
        assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {HOST}
    assert model.to(HOST, torch.bfloat16) is model
    assert (model.dtype, original.dtype) == (torch.bfloat16, torch.float32)
    gc.collect()
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_a_command_names_one_cause_when_pinning_is_refused(folder, monkeypatch, caplog):
    def refuse(size, device):
        raise pinned.NotPinned("the system would not pin more")

    with_free(monkeypatch, folder, 0.8), monkeypatch.setattr(pinned, "_allocate", refuse)
    model = loading.load_checkpoint(Checkpoint(folder), [META, HOST], torch.float16, keep_free=0)
    line = spilling.on_host(model, was_asked=False)
    assert "would not pin" in caplog.text and "the CPU runs" in line and "experts" not in line


def test_planning_does_not_repeat_a_warning(shared, monkeypatch, caplog):
    with_free(monkeypatch, folder := shared / "golden/families/minimax_m2", 10)
    for loads in 1, 2:
        spilling.with_host(checkpoint := Checkpoint(folder), [META], 16, 256, None)
        loading.load_checkpoint(checkpoint, [META, HOST], torch.float16)
        assert caplog.text.count("routing biases") == loads


def test_what_fits_neither_is_refused_with_the_sizes_before_any_weight_is_read(folder, monkeypatch):
    monkeypatch.delattr(loading, "_load_exl3")
    monkeypatch.setattr(loading, "weight_bytes", None)
    monkeypatch.setattr(loading, "_loaded_bytes", lambda checkpoint, dtype: dict.fromkeys(checkpoint.tensors, GB // 10))
    for module in loading, placement:
        monkeypatch.setattr(module, "free_bytes", lambda device: 5 * GB if device == HOST else 3 * GB)
    with pytest.raises(tailbite.CapacityError, match=r"need \d+\.\d0 GB, .* have 8\.00 GB free \(3\.00 and 5\.00\)"):
        loading.load_checkpoint(Checkpoint(folder), [META, HOST], torch.float16)


@pytest.mark.parametrize("options", [{"keep_free": -1}, {"keep_free": "2GB"}, {"keep_free": 0, "device": "cpu"}])
def test_keep_free_is_checked(options):
    with pytest.raises(tailbite.InputError, match="keep_free"):
        tailbite.load("anything", **options)


def test_the_commands_add_the_host_only_for_a_mixture_that_leaves_no_room(folder, tmp_path_factory, monkeypatch):
    def chosen(folder, free, tokens=None, request=(META,)):
        monkeypatch.setattr(spilling, "free_bytes", lambda device: free)
        return spilling.with_host(Checkpoint(folder), list(request), 16, tokens, None)

    write_exl3(dense := tmp_path_factory.mktemp("dense"))
    assert chosen(folder, 2 * GB) == chosen(dense, 1000) == ([META], None)
    assert chosen(folder, 3000) == chosen(folder, 3000, request=(META, HOST)) == ([META, HOST], 1000)
    devices, keep_free = chosen(folder, 9 * GB, tokens=2**23)  # of 1 KB each
    assert devices == [META, HOST] and keep_free == pytest.approx(2 * GB + 2**33, rel=0.01)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_answers_as_with_its_experts_on_the_device(shared, device, monkeypatch, family):
    if (where := as_card(device, monkeypatch)).type == "cpu":
        monkeypatch.setattr(runner, "_RECORDED_ROWS", 0)  # a recording would not hold the emulator's launches
    dtype = torch.float16 if where.type == "cuda" else torch.float32
    model = tailbite.load(shared / "golden/families" / family, device=where, dtype=dtype)

    def logits():
        own = model(TOKENS[:1, :9].to(model.device), use_cache=False).logits[0].float().cpu()
        return torch.cat([own, *fused_logits(runner_for(model, 2), (3, 40), 3, chunk=37)])

    expected = logits()
    offload([each for each in model.modules() if isinstance(each, TrellisExperts)], model.device, 0)
    errors = (logits() - expected).norm(dim=1) / expected.norm(dim=1)
    assert usage(model).fetched and errors.max() <= (0.01 if where.type == "cuda" else 0)


@pytest.mark.gpu
def test_the_engine_batches_drafts_and_replays(tmp_path, monkeypatch):
    twin = write_exl3(tmp_path, "qwen3_moe", num_hidden_layers=4)
    with monkeypatch.context() as patch:
        with_free(patch, tmp_path, 0.8)
        model = tailbite.load(tmp_path, device_map=[0, "cpu"], dtype=torch.float16, keep_free=0)
    assert 0 < usage(model).slots < usage(model).pinned
    assert relative_error(model(TOKENS[:1, :12].cuda()).logits, twin(TOKENS[:1, :12]).logits) < 1e-2
    prompts = [TOKENS[row, :10].repeat(5 + row).tolist() for row in range(3)]
    with tailbite.Engine(model, max_batch=3, cache_tokens=1024, draft="lookup") as engine:
        answers = engine.generate(prompts, max_new_tokens=60, temperature=0, stop_tokens=(), logit_bias={5: 100})
        answers += engine.generate(prompts, max_new_tokens=20, temperature=0, stop_tokens=())
    assert any(answer.accepted for answer in answers)
    for prompt, answer in zip(prompts, answers[3:], strict=True):
        tokens = torch.tensor(answer.tokens)
        expected = twin(torch.tensor([prompt + list(answer.tokens)])).logits[0, len(prompt) - 1 : -1]
        assert (expected.amax(1) - expected.gather(1, tokens[:, None])[:, 0]).median() < 0.01


@pytest.mark.gpu
def test_a_command_says_that_it_uses_the_host(folder, monkeypatch, command):
    with_free(monkeypatch, folder, 1.2)
    status, _, said = command("generate", folder, "--prompt", "Hello", "--max-new-tokens", 8)
    assert not status and "of its experts stay on the host" in said, said


def test_inspect_shows_what_loading_would_leave_on_the_host(folder, monkeypatch, command):
    monkeypatch.setattr(fit, "_LIBRARY_BYTES", 10**6)
    weights = loading.weight_bytes(checkpoint := Checkpoint(folder), torch.bfloat16)
    (found,) = json.loads(command("inspect", folder, "--memory", f"{10**6 + weights}B", "--json")[1])["host_fits"]
    with_free(monkeypatch, folder, 1)
    sizes = loading._block_bytes(checkpoint, torch.bfloat16)
    plan = loading._offload_for(checkpoint, torch.bfloat16, sizes, [META, HOST], None)
    assert found["host_bytes"] == sum(plan.hosted.values())
    assert found["slot_bytes"] == pytest.approx(plan.slots[META], rel=0.15)
    assert "with their experts on the host" in command("inspect", folder, "--memory", f"{10**6 + weights}B")[1]
    assert "on the host" not in command("inspect", folder, "--memory", "2GB")[1]


def test_inspect_and_loading_agree_on_mixed_rates_in_a_tight_card(tmp_path, monkeypatch):
    """The blocks have three rates, and each needs slots of its own."""
    write_exl3(tmp_path, "qwen3_moe", num_hidden_layers=4)
    for block, bits in enumerate((2, 3)):

        def cut(tensors, block=block, bits=bits):
            for name in tensors:
                if f"layers.{block}.mlp.experts" in name and name.endswith(".trellis"):
                    tensors[name] = tensors[name][..., : 16 * bits].contiguous()

        edit_tensors(tmp_path, cut)
    monkeypatch.setattr(fit, "_LIBRARY_BYTES", 0)
    hollow = fit.Hollow(checkpoint := Checkpoint(tmp_path), "cuda")
    sizes, experts = loading._block_bytes(checkpoint, torch.bfloat16), hollow.expert_bytes()
    weights, outcomes = sum(sizes.values()), set()
    for blocks in 1.2, 2, 2.5:
        free = int(1.5 * (weights - sum(experts) + blocks * max(experts)))  # a third is kept
        monkeypatch.setattr(loading, "free_bytes", lambda device, free=free: GB if device == HOST else free)
        plan = loading._offload_for(checkpoint, torch.bfloat16, sizes, [META, HOST], None)
        found = hollow.host_fit("", weights, experts, free, ())
        assert (found and found.slot_bytes) == (plan and plan.slots[META])
        outcomes.add(plan is None)
    assert outcomes == {False, True}
