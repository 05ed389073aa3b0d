"""Images in the engine, against the models' own code."""

import copy
import functools
import io
import json

import numpy as np
import published_models
import pytest
import torch
from exl3_checkpoints import edit_tensors
from PIL import Image
from tiny_models import tiny_model, tiny_tokenizer
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import tailbite
from tailbite import Engine, InputError, UnsupportedError
from tailbite.engine.images.reading import read_image
from tailbite.memory.step import CHUNK_ROWS

FAMILIES = "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "small gemma4", "mistral3"
IMAGE_TOKEN = 259
GREEDY = {"temperature": 0, "stop_tokens": (), "max_new_tokens": 4, "logprobs": 0}


def picture(seed, size=(40, 24), kind="PNG"):
    pixels, file = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def chat(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def written(family):
        spec = copy.deepcopy(published_models.FAMILIES[family.removeprefix("small ")])
        if family == "small gemma4":
            text = spec["config"]["text_config"]
            text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": text["layer_types"] * 2}
            text |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": text["vocab_size"]}
        if family.endswith("gemma4"):  # the least that its image processor allows, which is more than its window
            spec["config"]["vision_config"]["position_embedding_size"] = 48
            spec["files"]["processor_config.json"]["image_processor"]["max_soft_tokens"] = 70
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(published_models.FAMILIES, family, spec)
            return published_models.write(family, tmp_path_factory.mktemp(family), plain=True)

    return written


def engine_for(folder, device="cpu", **options):
    dtype = torch.float16 if torch.device(device).type == "cuda" else None
    return Engine(tailbite.load(folder, device=device, dtype=dtype), AutoTokenizer.from_pretrained(folder), **options)


@torch.inference_mode()
def own_logprobs(folder, tokens, files):
    """Of each token from the second on, by transformers' whole model."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, ids = AutoImageProcessor.from_pretrained(folder, backend="pil"), torch.tensor([tokens])
    kind = model.config.model_type
    options = {"patch_size": 8} if kind == "mistral3" else {}
    inputs = dict(processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt", **options))
    inputs = {name: value for name, value in inputs.items() if not name.startswith("num_")}
    if kind != "mistral3":
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
    return model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def assert_right(engine, folder, messages, answer, limit):
    files = [part["image"] for each in messages for part in each.get("content", ()) if "image" in part]
    expected = own_logprobs(folder, engine.tokenize(messages) + answer.tokens, files)
    found = torch.tensor([each.logprob for each in (*answer.prompt_logprobs, *answer.logprobs)])
    limit = limit if engine.device.type == "cpu" else max(limit, 0.05)
    assert (found - expected[-len(found) :]).abs().max() < limit


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_images_in_chunks_and_batches_give_transformers_scores(folders, device, family, bits, monkeypatch):
    monkeypatch.setitem(CHUNK_ROWS, device.type, 29)
    folder, limit = folders(family), 1e-3 if bits == 16 else 0.05
    first = chat("Tell me all that is here:", picture(0), " and in", picture(1, (24, 48)), picture(2), "?")
    with engine_for(folder, device, cache_bits=bits) as engine:
        assert_right(engine, folder, first, engine.generate(first, prompt_logprobs=0, **GREEDY)[0], limit)
        others = [chat(picture(3), "What?"), chat("A much longer text before it. " * 3, picture(4, (32, 32)))]
        for messages, answer in zip(others, engine.generate([*others, "Text alone"], **GREEDY), strict=False):
            assert_right(engine, folder, messages, answer, limit)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_a_prefix_is_reused_for_the_same_image_and_no_other(folders, family):
    folder, question = folders(family), "Describe this, and take your time. " * 4
    with engine_for(folder) as engine:
        engine.generate(chat(picture(0), question), **GREEDY)
        for seed in 0, 1:
            messages = chat(picture(seed), question + "Why?")
            (answer,) = engine.generate(messages, **GREEDY)
            tokens = engine.tokenize(messages)
            start, count = tokens.index(IMAGE_TOKEN), tokens.count(IMAGE_TOKEN)
            assert answer.cached_tokens <= start if seed else answer.cached_tokens > start + count
            assert_right(engine, folder, messages, answer, 1e-3)


@pytest.mark.parametrize(("family", "bits"), [("qwen3_5", 2), ("qwen3_vl", 16), ("small gemma4", 4)])
def test_later_turns_and_results_of_tools_with_set_backs_and_drafts_answer_as_they_would_alone(folders, family, bits):
    folder, options = folders(family), GREEDY | {"max_new_tokens": 70}
    call = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    first = [*chat("See ", picture(0)), {"role": "assistant", "content": "Yes."}]
    result = chat(picture(1, (24, 48)))[0] | {"role": "tool", "tool_call_id": "call"}
    talks = [first + chat(picture(2), "And?"), [first[0], {"role": "assistant", "tool_calls": [call]}, result]]
    talks += [first + chat(picture(3), "Or?")]
    with engine_for(folder, cache_bits=bits) as engine:
        room = sum(-(-len(engine.tokenize(each)) // 64) for each in talks[:2]) * 64
    with engine_for(folder, cache_bits=bits, cache_tokens=room + 64, draft="lookup") as engine:
        together = engine.generate(talks, **options)
        assert engine.statistics().set_backs
        for messages, answer in zip(talks, together, strict=True) if bits == 16 else ():
            assert_right(engine, folder, messages, answer, 1e-3)
    for messages, answer in zip(talks, together, strict=True):
        with engine_for(folder, cache_bits=bits) as engine:
            (alone,) = engine.generate(messages, **options)
        found, expected = (torch.tensor([each.logprob for each in own.logprobs]) for own in (answer, alone))
        assert answer.tokens == alone.tokens and (found - expected).abs().max() < 0.01


def test_a_template_that_knows_images_places_them(folders):
    folder = folders("qwen3_vl")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '(<extra_0>)' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    with Engine(tailbite.load(folder, device="cpu"), tokenizer) as engine:
        tokens = engine.tokenize(chat("a<extra_0>", picture(0, (8, 8)), "b"))
    assert tokenizer.decode(tokens) == f"a<extra_0>({'<extra_0>' * 4})b" and tokens.count(IMAGE_TOKEN) == 4


def test_models_that_cannot_see_say_so(folders, tmp_path):
    with Engine(tiny_model(), tiny_tokenizer()) as engine, pytest.raises(InputError, match="no tower for images"):
        engine.stream(chat(picture(0)))
    folder = published_models.write("qwen3_5", tmp_path, plain=True)
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".visual." in name])
    with engine_for(folder) as engine, pytest.raises(InputError, match="no tower for images"):
        engine.stream(chat(picture(0)))
    model = tailbite.load(folders("qwen3_vl"), device="cpu")
    model.lm_head.register_forward_hook(lambda *_: None)
    engine = Engine(model, AutoTokenizer.from_pretrained(folders("qwen3_vl")))
    with engine, pytest.raises(UnsupportedError, match="not fused"):
        engine.stream(chat(picture(0)))


def test_an_image_processor_never_runs_a_checkpoints_code(tmp_path):
    folder = published_models.write("qwen3_vl", tmp_path, plain=True)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    settings = {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with engine_for(folder) as engine, pytest.raises(InputError):
        engine.stream(chat(picture(0)))
    assert not (folder / "ran").exists()


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("photo.png", "bytes of its file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of PNG"),
        (picture(0)[:200], "cannot be read"),
        (bytes(33 << 20), "larger than 32 MiB"),
        (saved(Image.new("1", (9000, 8000))), "more than 64,000,000 pixels"),
        (Image.new("RGB", (0, 5)), "no pixels"),
    ],
    ids=range(6),
)
def test_an_image_that_cannot_be_read_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_image(given)


def test_an_image_is_read_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x112] = 6
    assert read_image(saved(Image.new("RGB", (4, 2)), "JPEG", exif=turned)).size == (2, 4)
    assert read_image(saved(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert read_image(saved(Image.new("I;16", (2, 2), 128 * 257))).getpixel((0, 0)) == (128, 128, 128)


def test_a_shape_that_the_processor_refuses_gets_one_line(folders):
    with engine_for(folders("qwen3_vl")) as engine, pytest.raises(InputError, match=r"image 2: .*aspect ratio"):
        engine.stream(chat(picture(0), picture(0, (900, 2))))
