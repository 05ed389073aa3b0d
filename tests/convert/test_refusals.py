import errno
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, tiny_tokenizer, write_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import quantize
from tailbite.convert.output import shards
from tailbite.errors import CapacityError, TailbiteError

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")
LAST = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    return quantize(original, tmp_path_factory.mktemp("converted"), device="cpu").folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def assert_refused_early(source, folder, message, **options):
    def only_checks(stage, *_):
        assert stage == "Checking weights"

    existed = folder.exists()
    with pytest.raises(TailbiteError, match=message) as caught:
        quantize(source, folder, progress=only_checks, **options)
    assert "\n" not in str(caught.value)
    assert folder.exists() == existed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0.5}, "from 1 to 8"),
        ({"bits": 9}, "from 1 to 8"),
        ({"bits": float("nan")}, "from 1 to 8"),
        ({"head_bits": 4.5}, "the head cannot"),
        ({"head_bits": 2.5, "codebook": "mcg"}, "the head cannot"),
        ({"codebook": "nf4"}, "no codebook"),
        ({"size": "lots"}, "not a size"),
        ({"size": ".5  kB"}, "cannot be made as small as 500 bytes"),
        ({"size": "1GB", "bits": 4}, "not both"),
        ({"effort": "most"}, "no effort"),
        ({"seed": -1}, "seed"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"calibration": "absent.txt"}, "no calibration file"),
        ({"calibration": "~absent.txt"}, "no calibration file"),
    ],
)
def test_bad_options(original, tmp_path, options, message):
    assert_refused_early(original, tmp_path / "out", message, **options)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (LAST, lambda t: None, "is missing"),
        (LAST, lambda t: t[:100].clone(), r"shape \[100, 128\]"),
        (LAST, lambda t: t.to(torch.int8), "type torch.int8"),
        (LAST, lambda t: t.index_fill(0, torch.tensor(3), torch.nan), "NaN"),
        ("lm_head.weight", lambda t: t.index_fill(0, torch.tensor(3), -torch.inf), "infinity"),
        ("model.norm.weight", lambda t: t * 1e6, "above the limit of 65504"),
    ],
)
def test_bad_tensors_are_named(source, tmp_path, name, change, message):
    tensors = load_file(source / "model.safetensors")
    tensors[name] = change(tensors[name])
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, source / "model.safetensors")
    assert_refused_early(source, tmp_path / "out", f"{name} .*{message}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, r"already quantized \(gptq\)"),
        ({"model_type": "unheard_of"}, "does not know the architecture"),
        ({"model_type": "llama4_text", "rope_parameters": None}, "experts are not MLPs"),
        ({"model_type": "gpt2"}, "not made of linear layers"),
        ({"hidden_act": "unheard_of"}, "config.json"),
        ({"num_hidden_layers": 0}, "no single list of decoder blocks"),
    ],
)
def test_models_that_cannot_be_converted(source, tmp_path, fields, message):
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | fields))
    assert_refused_early(source, tmp_path / "out", message)


@pytest.mark.parametrize(
    ("architecture", "message"), [("mamba", "does not call .*dt_proj"), ("xlm", "between"), ("rwkv", "pass state")]
)
def test_models_that_cannot_be_driven(tmp_path, architecture, message):
    assert_refused_early(write_tiny_model(tmp_path / "source", architecture), tmp_path / "out", message)


def test_a_config_with_too_few_blocks_does_not_drop_the_rest(tmp_path):
    source = write_tiny_model(tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 1}
    (source / "config.json").write_text(json.dumps(config))
    assert_refused_early(source, tmp_path / "out", "model.layers.1.* no place")


def test_missing_and_damaged_files(source, converted, tmp_path):
    assert_refused_early(tmp_path / "absent", tmp_path / "out", "no model at")
    assert_refused_early(converted, tmp_path / "out", r"already quantized \(exl3\)")
    (source / "chat_template.jinja").write_text("{% if")
    assert_refused_early(source, tmp_path / "out", "chat template refuses.*plain text")
    (source / "tokenizer.json").unlink()
    assert_refused_early(source, tmp_path / "out", "no tokenizer")
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-10])
    assert_refused_early(source, tmp_path / "out", "truncated")


@pytest.mark.parametrize("indent", [None, 2])
def test_one_list_of_records_is_named(original, tmp_path, indent):
    (file := tmp_path / "texts.json").write_text(json.dumps([{"text": "a"}, {"text": "b"}], indent=indent))
    assert_refused_early(original, tmp_path / "out", "line 1 .* not one list of them", calibration=file)


def test_a_later_block_that_cannot_be_driven_is_found_at_once(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    kinds = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 0, "num_experts": 1}
    config = AutoConfig.for_model("jamba", vocab_size=VOCABULARY, num_experts_per_tok=1, **sizes, **kinds)
    for each in AutoModelForCausalLM.from_config(config), tiny_tokenizer():
        each.save_pretrained(tmp_path / "source")
    assert_refused_early(tmp_path / "source", tmp_path / "out", "does not call model.layers.1.mamba")


def test_too_little_disk(original, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused_early(original, tmp_path / "out", "the disk")


def test_only_a_conversion_is_overwritten_and_only_when_asked(source, converted, tmp_path):
    before, folder = contents(source), shutil.copytree(converted, tmp_path / "out")
    assert_refused_early(source, folder, "--overwrite")
    assert_refused_early(source, source, "no whole EXL3 model", overwrite=True)
    assert_refused_early(source, source / "config.json", "is a file", overwrite=True)
    assert (contents(source), contents(folder)) == (before, contents(converted))

    (folder / "my results.json").write_text("{}")
    (source / "chat_template.jinja").unlink()
    quantize(source, folder, bits=3, overwrite=True)
    assert Checkpoint(folder).quantization["bits"] == 3
    assert set(contents(folder)) == set(contents(converted)) - {"chat_template.jinja"} | {"my results.json"}


def test_a_full_disk_leaves_the_old_model(original, converted, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(converted, tmp_path / "out")
    monkeypatch.setattr(shards.ShardWriter, "write", fail)
    with pytest.raises(CapacityError, match="No space left"):
        quantize(original, folder, overwrite=True)
    assert contents(folder) == contents(converted)


@pytest.mark.parametrize("name", ["lm_head.bias", "model.norm.bias", "model.layers.0.self_attn.sinks"])
def test_a_tensor_that_load_refuses_is_not_left_out(source, tmp_path, name):
    save_file(load_file(source / "model.safetensors") | {name: torch.ones(4)}, source / "model.safetensors")
    assert_refused_early(source, tmp_path / "out", f"{name} has no place")


@pytest.mark.parametrize(
    ("name", "field"), [("generation_config.json", "eos_token_id"), ("tokenizer_config.json", "model_max_length")]
)
def test_settings_that_the_output_could_not_be_loaded_with(source, tmp_path, name, field):
    (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | {field: "</s>"}))
    assert_refused_early(source, tmp_path / "out", f"{field} in .*{name}")


def test_a_model_that_transformers_builds_but_cannot_run(tmp_path):
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1, num_key_value_heads=3)
    assert_refused_early(source, tmp_path / "out", r"fails on its first tokens \(.+\); check config.json")


@pytest.mark.parametrize("kind", [StopIteration, AttributeError, RuntimeError, MemoryError])
def test_a_model_that_fails_with_a_cache(original, tmp_path, monkeypatch, kind):
    """Qwen4 without a layer of full attention raises StopIteration. A lack of memory is not the model's fault."""

    def fail(*_, **__):
        raise kind

    monkeypatch.setattr(DynamicCache, "update", fail)
    expected = (kind, None) if kind is MemoryError else (TailbiteError, rf"text \({kind.__name__}\); try --calibration")
    with pytest.raises(expected[0], match=expected[1]):
        quantize(original, tmp_path / "out", device="cpu")
