"""Fuzzes config.json and safetensors headers, through `tailbite inspect`, `tailbite.load` and two generated tokens.

    pip install atheris
    python fuzz/checkpoint.py -max_total_time=600 -timeout=60 -rss_limit_mb=1700

An input picks a tiny checkpoint and a few edits to it. Anything but a result or a one-line `TailbiteError` is a
finding: each distinct one is printed once with its edits, and the run goes on. libFuzzer stops at a hang, or
at 1700 MB, of which the imports take 950.
"""

import contextlib
import copy
import io
import json
import random
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris
import torch
import transformers

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

with atheris.instrument_imports(include=["tailbite"]):
    from exl3_checkpoints import write_exl3
    from tiny_models import write_tiny_model

    import tailbite
    import tailbite.checkpoint.loading
    from tailbite.cli.inspect import inspect

NUMBERS = [0, -1, 1, 2, 3, 7, 64, 1000, 10**4, 10**6, 10**8, 10**9, 2**31, 2**62, 2**63 + 5, 10**30]
VALUES = [
    *NUMBERS,
    *(None, True, False, 0.0, 0.5, -0.5, 1e-320, 1e30, 1e308, float("inf"), float("nan")),
    *("", "4096", "\x1b[2J", "yarn", "linear", "dynamic", "longrope", "llama3", "sliding_attention", "int8", "exl2"),
    *("llama", "mistral", "qwen2", "gemma3", "gpt2", "mixtral", "mamba"),
    *([], [0], [1, 2], ["a"], [[]], [None], {}, {"a": 1}, {"rope_type": "yarn", "factor": 4.0}, {"0": {"head_dim": 8}}),
]
FIELDS = """
    rope_scaling rope_parameters rope_theta rope_type type factor partial_rotary_factor original_max_position_embeddings
    attention_factor beta_fast sliding_window use_sliding_window layer_types attention_chunk_size num_kv_shared_layers
    per_layer_config num_labels id2label text_config quantization_config quantization use_return_dict return_dict
    output_attentions output_hidden_states output_router_logits is_encoder_decoder is_causal torch_dtype to_dict
    auto_map transformers_weights configuration_files tie_word_embeddings eos_token_id max_length top_k
""".split()  # noqa: SIM905
DTYPES = ["F64", "F32", "F16", "BF16", "I64", "I32", "I16", "U16", "U32", "U8", "BOOL", "F8_E4M3", "F4", "C64", ""]
ROOT = Path(tempfile.mkdtemp(prefix="tailbite-fuzz-"))
seen = set()


def read(folder):
    content = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads((folder / "config.json").read_text()), json.loads(content[8:end]), content[end:]


def originals():
    for architecture in ("llama", "qwen2", "gemma3_text", "phi3", "qwen3_moe"):
        yield read(write_tiny_model(ROOT / f"plain-{architecture}", architecture))
        write_exl3(ROOT / architecture, architecture)
        yield read(ROOT / architecture)
    yield from (read(TESTS / "released/f5f485b" / name) for name in ("gemma3", "qwen3_5"))


def edit_config(source, config):
    while (inner := [each for each in config.values() if isinstance(each, dict)]) and source.ConsumeBool():
        config = source.PickValueInList(inner)
    key = source.PickValueInList(list(config) if config and source.ConsumeBool() else FIELDS)
    if source.ConsumeIntInRange(0, 9) == 9:
        config.pop(key, None)
        return f"no {key}"
    config[key] = copy.deepcopy(source.PickValueInList(VALUES))
    return f"{key} = {config[key]!r}"


def edit_header(source, header):
    name = source.PickValueInList([name for name in header if name != "__metadata__"])
    entry, kind = header[name], source.ConsumeIntInRange(0, 5)
    if kind == 0:
        entry["dtype"] = source.PickValueInList(DTYPES)
    elif kind == 1:
        entry["shape"] = source.PickValueInList([entry["shape"][::-1], [1, *entry["shape"]], entry["shape"][1:]])
    elif kind == 2:
        entry["data_offsets"] = [source.PickValueInList(NUMBERS) for _ in range(2)]
    elif kind == 3:
        parts = name.split(".")
        parts[source.ConsumeIntInRange(0, len(parts) - 1)] = source.PickValueInList(
            ["", "0", "9" * 30, "bias", "trellis", "weight", "su", "mcg", "signs", "slice.0", "experts", "\n"]
        )
        header[name := ".".join(parts)] = header.pop(next(key for key in header if header[key] is entry))
    else:  # an empty tensor needs no bytes, so that any shape passes for it
        if kind == 4:
            header["mtp." + name] = entry
        else:
            name += ".extra"
        shape = [0, *(source.PickValueInList(NUMBERS) for _ in range(source.ConsumeIntInRange(0, 3)))]
        header[name] = {"dtype": entry["dtype"], "shape": shape, "data_offsets": [0, 0]}
    return f"{name} = {header[name]}"


def spliced(source, text):
    start = source.ConsumeIntInRange(0, len(text))
    return text[:start] + source.ConsumeBytes(source.ConsumeIntInRange(0, 4)) + text[start + 1 :]


def use(folder):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(tailbite.TailbiteError):
        inspect(str(folder))
    model = tailbite.load(folder, device="cpu")
    list(tailbite.generate(model, torch.tensor([[5, 6, 7]]), max_new_tokens=2))


def run_one(data):
    source = atheris.FuzzedDataProvider(data)
    number = source.ConsumeIntInRange(0, len(ORIGINALS) - 1)
    config, header = copy.deepcopy(ORIGINALS[number][:2])
    edits = [
        edit_config(source, config) if source.ConsumeIntInRange(0, 3) else edit_header(source, header)
        for _ in range(source.PickValueInList([1, 1, 1, 2, 3]))
    ]
    texts = [json.dumps(config).encode(), json.dumps(header).encode()]
    if (which := source.ConsumeIntInRange(0, 19) - 18) >= 0:
        texts[which] = spliced(source, texts[which])
        edits.append("bytes spliced in")
    folder = ROOT / "case"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_bytes(texts[0])
    (folder / "model.safetensors").write_bytes(len(texts[1]).to_bytes(8, "little") + texts[1] + ORIGINALS[number][2])
    try:
        use(folder)
    except Exception as error:
        if isinstance(error, tailbite.TailbiteError) and "\n" not in str(error):
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := (type(error), frame.filename, frame.lineno)) not in seen:
            seen.add(place)
            print(f"FINDING in checkpoint {number} with {edits}: {error!r:.200} at {frame.filename}:{frame.lineno}")
            sys.stdout.flush()


def mutate(data, max_size, seed):
    """Runs are too slow for small mutations to reach every field, so half of the inputs are drawn afresh."""
    draw = random.Random(seed)
    return draw.randbytes(max_size) if draw.random() < 0.5 else atheris.Mutate(data, max_size)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ORIGINALS = list(originals())
    for name in ("llama", "qwen3_moe"):
        use(ROOT / name)  # compiles the kernels, which must not count as a hang
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=64"], run_one, custom_mutator=mutate)
    atheris.Fuzz()
