"""The plugin against vLLM's own wheel: all that can be shown there without an engine."""

import stand_in  # noqa: F401  # isort: skip

import contextlib
import inspect
import json
import pickle
import shutil
import subprocess
import sys
import tempfile

import checkpoints
import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, relative_error, remove_layer
from oracle import round_keys_and_values
from tiny_models import write_tiny_model
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups, plan_kv_cache
from vllm.v1.kv_cache_interface import is_quantized_kv_cache
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import allocate_kv_cache

import tailbite
from tailbite import vllm_plugin
from tailbite.errors import InputError, UnsupportedError
from tailbite.vllm_plugin.attention import TailbiteBackend, TailbiteBuilder, TailbiteImpl
from tailbite.vllm_plugin.config import Exl3Config
from tailbite.vllm_plugin.experts import Exl3ExpertsMethod
from tailbite.vllm_plugin.linear import Exl3LinearMethod

CPU = torch.device("cpu")


def configure(folder, *flags):
    """From a command line, as `vllm serve` does."""
    usual = f"--model {folder} --dtype float32 --enforce-eager --max-model-len 128 --max-num-seqs 2 --block-size 16"
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args([*usual.split(), "--attention-backend", "tailbite", *flags])
    return EngineArgs.from_cli_args(arguments).create_engine_config()


@contextlib.contextmanager
def loaded(folder, *flags):
    config = configure(folder, *flags)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # as a worker gets it
    with set_current_vllm_config(config), torch.inference_mode(), tempfile.TemporaryDirectory() as scratch:
        init_distributed_environment(1, 0, f"file://{scratch}/ranks", 0, "gloo")
        try:
            initialize_model_parallel()
            yield get_model(vllm_config=config), config
        finally:
            cleanup_dist_env_and_memory()


def plan_cache(config, memory):
    layers = get_kv_cache_layer_configs(config)
    config.cache_config.kv_cache_layout = TailbiteBackend.supported_kv_cache_layouts()[0].name
    return layers, plan_kv_cache(config, [layers], [memory], get_kv_cache_groups(config, layers))[1][0]


def logits_of(model, config, ids, cuts=(20, -1), memory=1 << 25):
    """Of one request, by default in two chunks and a decode step, in a cache that vLLM has planned and allocated."""
    layers, plan = plan_cache(config, memory)
    for name, cache in allocate_kv_cache(plan, CPU, config.cache_config.get_resolved_kv_cache_layout()).items():
        config.compilation_config.static_forward_context[name].kv_cache = cache
    groups, results = plan.kv_cache_groups, []
    builders = [TailbiteBuilder(layers[each.layer_names[0]].spec, each.layer_names, config, CPU) for each in groups]
    blocks = 1 + torch.randperm(len(groups) * -(-len(ids) // 16)).int().view(len(groups), 1, -1)
    for positions in torch.arange(len(ids)).tensor_split(cuts):
        metadata, slots, count, length = {}, {}, len(positions), int(positions[-1]) + 1
        for group, builder, table in zip(groups, builders, blocks, strict=True):
            size = group.kv_cache_specs[group.layer_names[0]].block_size
            own = table[0, positions // size].long() * size + positions % size
            starts, lengths = torch.tensor([0, count], dtype=torch.int32), torch.tensor([length], dtype=torch.int32)
            batch = CommonAttentionMetadata(starts, starts, lengths, 1, count, count, length, table, own)
            metadata |= dict.fromkeys(group.layer_names, builder.build(0, batch))
            slots |= dict.fromkeys(group.layer_names, own)
        with set_forward_context(metadata, config, count, slot_mapping=slots):
            axes = positions.expand(3, -1) if config.model_config.uses_mrope else positions
            results.append(model.compute_logits(model(torch.tensor(ids)[positions], axes)))
    return torch.cat(results)


def test_entry_point_registers_the_method_once():
    load_general_plugins()
    vllm_plugin.register()
    assert get_quantization_config("exl3") is Exl3Config


def test_registration_loads_no_kernel_and_warns_of_nothing():
    code = (
        "import sys, vllm.engine.arg_utils, vllm.plugins, torch; before = set(sys.modules);"
        "vllm.plugins.load_general_plugins(); assert not torch.cuda.is_initialized();"
        "print('loaded', *set(sys.modules) - before)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = done.stdout.rpartition("loaded")[2].split()
    assert "tailbite.vllm_plugin.config" in modules
    assert not [name for name in modules if name.startswith(("numba", "tailbite.trellis", "tailbite.attention"))]
    assert "tailbite is tested" not in done.stdout + done.stderr and "not available" not in done.stdout + done.stderr


def test_configuration_reaches_a_spawned_process(tmp_path):
    """`vllm serve` spawns its engine, which unpickles its arguments before it loads any plugin."""
    config = configure(checkpoints.write(tmp_path), "--kv-cache-dtype", "tailbite_4bit")
    code = (
        "import pickle, sys, vllm.plugins; config = pickle.load(sys.stdin.buffer); vllm.plugins.load_general_plugins();"
        "print(config.attention_config.backend.get_class().__name__, config.cache_config.cache_dtype)"
    )
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(config), capture_output=True)
    assert done.stdout.split()[-2:] == [b"TailbiteBackend", b"tailbite_4bit"], done.stderr.decode()
    assert b"not available" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "ours", [Exl3Config, Exl3LinearMethod, Exl3ExpertsMethod, TailbiteBackend, TailbiteBuilder, TailbiteImpl]
)
def test_overrides_keep_vllms_signatures(ours):
    assert not inspect.isabstract(ours)
    base = ours.__mro__[1]
    own = {"__init__"} if ours in (Exl3LinearMethod, Exl3ExpertsMethod) else set()  # vLLM never constructs these
    public = {name for name in vars(ours) if not name.startswith("_") or name in ("__init__", "_cudagraph_support")}
    for name in public - own:
        assert hasattr(base, name), name
        if callable(getattr(base, name)):
            mine, theirs = (_parameters(getattr(each, name)) for each in (ours, base))
            assert mine[: len(theirs)] == theirs, name
            assert all(optional for _, optional in mine[len(theirs) :]), name


def _parameters(function):
    given = inspect.signature(function).parameters.values()
    return [(p.name, p.default is not p.empty or p.kind is p.VAR_KEYWORD) for p in given if p.name != "self"]


@pytest.mark.parametrize("size", [64, 128])
def test_four_bits_hold_3_4_times_the_tokens(tmp_path, size):
    blocks = {}
    for cache_type in ("auto", "tailbite_4bit"):
        flags = "--dtype", "float16", "--kv-cache-dtype", cache_type
        with loaded(checkpoints.write(tmp_path, head_dim=size), *flags) as (_, config):
            blocks[cache_type] = plan_cache(config, 1 << 30)[1].num_blocks
    assert blocks["auto"] == (1 << 30) // (2 * 16 * 2 * 2 * size * 2)  # layers, tokens, heads, sides, bytes
    print(f"{blocks['tailbite_4bit'] / blocks['auto']:.3f} times the tokens")
    assert blocks["tailbite_4bit"] >= 3.4 * blocks["auto"]


def tied(folder):
    edit_tensors(checkpoints.write(folder, tie_word_embeddings=True), lambda tensors: remove_layer(tensors, "lm_head"))
    return folder


SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 200,
}
MODELS = {
    "awkward llama": checkpoints.dense,
    "tied llama": tied,
    "gemma3": lambda folder: checkpoints.write(folder, "gemma3_text", sliding_window=16),
    "qwen2_moe": lambda folder: checkpoints.write(folder, "qwen2_moe", **SHARED_EXPERT),
    "qwen3_moe": checkpoints.mixture,
    "mixtral": lambda folder: checkpoints.mixture(folder, "mixtral"),
    **{
        name: lambda folder, name=name: checkpoints.write(folder, name)
        for name in ("mistral", "qwen2", "qwen3", "phi3")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_models_give_the_logits_of_load(tmp_path, name):
    (ids,) = checkpoints.prompts(40)
    expected = tailbite.load(MODELS[name](tmp_path))(torch.tensor([ids])).logits[0]
    with loaded(tmp_path) as (model, config):
        assert max(map(relative_error, logits_of(model, config, ids), expected)) < 3e-3


@pytest.mark.skipif(not checkpoints.GOLDEN.is_dir(), reason="ExLlamaV3's checkpoints are not here")
@pytest.mark.parametrize("family", checkpoints.FAMILIES[:-4])  # the others need kernels of vLLM's own
def test_families_give_the_logits_of_load(tmp_path, family):
    (ids,), folder = checkpoints.prompts(70), checkpoints.GOLDEN / "families" / family
    expected = tailbite.load(folder)(torch.tensor([ids])).logits[0]
    with loaded(folder, *["--language-model-only"] * family.startswith("gemma")) as (model, config):
        assert max(map(relative_error, logits_of(model, config, ids), expected)) < 3e-3


@pytest.mark.skipif(not checkpoints.GOLDEN.is_dir(), reason="ExLlamaV3's checkpoints are not here")
def test_a_model_without_its_tower_serves_only_text(tmp_path):
    for file in (checkpoints.GOLDEN / "families/qwen3_5").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    edit_tensors(tmp_path, lambda tensors: remove_layer(tensors, "model.visual"))
    with pytest.raises(UnsupportedError, match="start it with --language-model-only"), loaded(tmp_path):
        pass
    with loaded(tmp_path, "--language-model-only"):
        pass


def test_gemma_2_has_its_soft_cap_and_takes_the_embedding_for_a_head(tmp_path):
    (ids,) = checkpoints.prompts(40)
    with loaded(checkpoints.write(tmp_path, "gemma2", sliding_window=16, attn_logit_softcapping=0.5)) as both:
        logits = logits_of(*both, ids)
    edit_tensors(tmp_path, lambda tensors: remove_layer(tensors, "lm_head"))
    reference = tailbite.load(tmp_path)
    reference.set_attn_implementation("eager")  # sdpa leaves the cap out
    assert relative_error(logits, reference(torch.tensor([ids])).logits[0]) < 1e-3


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_cache_type_serves_a_model_that_is_not_exl3(tmp_path, bits):
    (ids,) = checkpoints.prompts(100)
    plain = tailbite.load(write_tiny_model(tmp_path, num_hidden_layers=1))
    unrounded = plain(torch.tensor([ids])).logits[0]
    expected = round_keys_and_values(plain, bits)(torch.tensor([ids]), use_cache=False).logits[0]
    with loaded(tmp_path, "--kv-cache-dtype", f"tailbite_{bits}bit") as (model, config):
        assert config.quant_config is None
        # Keys that differ in their last bit may round to other codes.
        assert relative_error(logits_of(model, config, ids), expected) < relative_error(unrounded, expected) / 10


def divergence(folder, ids):
    """The KL that the 4-bit cache adds."""
    expected = tailbite.load(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)
    with loaded(folder, "--kv-cache-dtype", "tailbite_4bit") as (model, config):
        found = logits_of(model, config, ids).log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize("channel", [0, 1, 15, 44])
@pytest.mark.parametrize("window", [{}, {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}])
def test_a_key_bias_of_100_at_most_doubles_the_divergence(tmp_path, channel, window):
    (ids,) = checkpoints.prompts(128)
    usual = divergence(write_tiny_model(tmp_path, "qwen2", **window), ids)
    for layers in ([0], [1], [0, 1]):

        def bias(tensors, layers=layers):
            for layer in layers:
                tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][channel] = 100

        edit_tensors(write_tiny_model(tmp_path, "qwen2", **window), bias)
        found = divergence(tmp_path, ids)
        print(f"layers {layers}: {found / usual:.2f} times the KL")
        assert found < 2 * usual


def test_a_key_offset_past_the_range_of_fp16_leaves_its_layer_unrounded(tmp_path):
    def bias(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"][15] = 400
        tensors["model.layers.0.input_layernorm.weight"] *= 0.1

    edit_tensors(write_tiny_model(tmp_path, "qwen2"), bias)
    with loaded(tmp_path, "--kv-cache-dtype", "tailbite_4bit", "--dtype", "float16") as (_, config):
        biased, usual = (layer.spec.page_size_bytes for layer in plan_cache(config, 1 << 25)[0].values())
    assert biased / usual == pytest.approx(16 / 4.5)


def test_other_rates_at_the_same_path_are_compiled_anew(tmp_path):
    factors = []
    for rates in ((4, 3), (3, 4)):
        checkpoints.write(tmp_path, "mixtral", expert_rates=rates)
        factors.append(configure(tmp_path).model_config.compile_factors())
    assert factors[0] != factors[1]


@pytest.mark.parametrize(
    "option", ["--enable-lora", "--cpu-offload-gb 1", "--load-format dummy", "--moe-backend deep_gemm_mega_moe"]
)
def test_unsupported_option_is_named(tmp_path, option):
    flags = option.split()
    with pytest.raises(UnsupportedError, match=flags[0]), loaded(checkpoints.write(tmp_path), *flags):
        pass


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.k_proj.svh", "lm_head.trellis"])
def test_missing_tensor_stops_the_configuration(tmp_path, name):
    edit_tensors(checkpoints.write(tmp_path), lambda tensors: tensors.pop(name))
    with pytest.raises((InputError, ValueError), match=name):
        configure(tmp_path)


@pytest.mark.parametrize("given", [{}, {"indexer_rope_interleave": False}, {"rope_interleave": False}])
def test_glm_5_has_its_indexer_turn_neighbours_whatever_its_config_says(tmp_path, given):
    """transformers' GLM-5 reads neither setting. vLLM reads the first, and without it turns halves."""
    settings = json.loads((checkpoints.published(tmp_path, "glm_moe_dsa") / "config.json").read_text())
    del settings["indexer_rope_interleave"]
    (tmp_path / "config.json").write_text(json.dumps(settings | given))
    assert configure(tmp_path).model_config.hf_config.indexer_rope_interleave is True


def test_latent_attention_whose_rope_turns_halves_stops_the_configuration(tmp_path):
    configure(checkpoints.published(tmp_path, "glm4_moe_lite"))
    edit_config(tmp_path, rope_interleave=False)
    with pytest.raises(UnsupportedError, match="rope_interleave"):
        configure(tmp_path)


@pytest.mark.parametrize("backend", ["TAILBITE", "FLASHINFER_MLA_SPARSE_DSV4"])
@pytest.mark.parametrize("weights", [{}, {"quantization_config": None}], ids=["exl3", "plain"])
def test_deepseek_v4_refuses_a_cache_type_before_it_chooses_its_backend(tmp_path, backend, weights):
    edit_config(checkpoints.published(tmp_path, "deepseek_v4"), **weights)
    configure(tmp_path, "--attention-backend", backend)
    with pytest.raises(UnsupportedError, match="tailbite_4bit cannot hold the cache of latent attention"):
        configure(tmp_path, "--attention-backend", backend, "--kv-cache-dtype", "tailbite_4bit")


@pytest.mark.parametrize("family", ["glm4_moe_lite", "glm_moe_dsa"])
def test_a_cache_type_refuses_the_layers_of_latent_attention_that_ask_about_it(tmp_path, family):
    """Each asks this as it is built, and one that was handed a sparse backend would take a yes to mean fp8."""
    config = configure(checkpoints.published(tmp_path, family), "--kv-cache-dtype", "tailbite_4bit")
    with set_current_vllm_config(config), pytest.raises(UnsupportedError, match="cache of latent attention"):
        is_quantized_kv_cache("tailbite_4bit")
