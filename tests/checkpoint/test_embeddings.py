"""Quantized embeddings, against the format spelled out a bit at a time."""

import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, relative_error, remove_layer, write_exl3
from transformers import AutoModelForCausalLM

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.summary import summarize
from tailbite.families.choice import fused
from tailbite.trellis import embedding
from tailbite.trellis.format.codebooks import codebook_values

KEY = "model.embed_tokens"
TOKENS = torch.arange(3, 243, 20)[None]


def random_table(tokens, width, bits):
    """The stored trellis and signs, and the rows that they mean."""
    generator, groups = torch.Generator().manual_seed(bits), -(-width // 256)
    fresh = torch.randint(2**bits, (tokens, groups, 256), generator=generator)
    scales = (0.02 + 0.02 * torch.rand(tokens, groups, 1, generator=generator)).half()
    signs = (1 - 2 * torch.randint(2, (groups, 256), generator=generator)).half()
    stream = (fresh[..., None] >> torch.arange(bits) & 1).view(tokens, groups, -1, 16)
    words = (stream << torch.arange(16)).sum(-1).short()
    states, state = torch.empty_like(fresh), 0
    for position in range(-16, 256):
        states[..., position] = state = (state * 2**bits + fresh[..., position]) % 2**16
    sylvester = torch.ones(1, 1)
    for _ in range(8):
        sylvester = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), sylvester)
    rows = signs * (scales.float() * codebook_values("mul1")[states] @ sylvester / 16)
    return torch.cat([scales.view(torch.int16), words], -1).flatten(1), signs, rows.flatten(1)[:, :width]


def write_quantized(folder, architecture="llama"):
    twin = write_exl3(folder, architecture)
    table = twin.get_input_embeddings()
    trellis, signs, rows = random_table(*table.weight.shape, 5)
    table.weight = torch.nn.Parameter(rows, requires_grad=False)
    stored = {f"{KEY}.trellis": trellis, f"{KEY}.signs": signs}
    edit_tensors(folder, lambda tensors: (tensors.pop(f"{KEY}.weight"), tensors.update(stored)))
    return twin


@pytest.mark.parametrize("bits", range(1, 9))
def test_rows_decode_to_what_the_format_says(bits, device, monkeypatch):
    monkeypatch.setattr(embedding, "_DECODED_AT_ONCE", 2048)  # four rows a turn
    trellis, signs, rows = random_table(7, 320, bits)
    table = embedding.TrellisEmbedding(trellis, signs, 320, dtype=torch.float32).to(device)
    ids = torch.tensor([[6, 0, 3], [3, 1, 5]])
    torch.testing.assert_close(table(ids.to(device)).cpu(), rows[ids], rtol=0, atol=1e-6)
    assert table(ids[:, :0].to(device)).shape == (2, 0, 320)
    assert table.bfloat16()(ids.to(device)).dtype == table.weight.dtype == torch.bfloat16
    assert table.signs.dtype == torch.float16


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "stablelm"])
def test_a_model_runs_on_a_quantized_embedding(tmp_path, architecture, device):
    twin, dtype = write_quantized(tmp_path, architecture), torch.float32 if device.type == "cpu" else torch.float16
    own, tokens = tailbite.load(tmp_path, device=device, dtype=dtype), TOKENS.to(device)
    for model in own, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(device):
        assert relative_error(model(tokens).logits, twin(TOKENS).logits) < 6e-3
    assert fused(own).embedding is own.get_input_embeddings()
    new = torch.stack(list(tailbite.generate(own, tokens, max_new_tokens=6, temperature=0, stop_tokens=())), -1)
    logits = twin(torch.cat([TOKENS, new.cpu().view(1, -1)], 1)).logits[0, TOKENS.shape[1] - 1 : -1]
    assert (logits.amax(1) - logits[range(6), new.cpu().flatten()]).max() < 0.02 * logits.std()


def test_it_is_listed_and_saved_as_it_is_stored(tmp_path):
    twin = write_quantized(tmp_path / "first")
    summary = summarize(Checkpoint(tmp_path / "first"))
    assert (summary.bits, summary.groups()[KEY][0].bits, summary.unread) == (4, 5, [])
    tailbite.load(tmp_path / "first", device="cpu").save_pretrained(tmp_path / "second")
    assert relative_error(tailbite.load(tmp_path / "second", device="cpu")(TOKENS).logits, twin(TOKENS).logits) < 2e-3


DAMAGE = {
    "signs is missing": lambda t: t.pop(f"{KEY}.signs"),
    "embed_tokens: signs must be float16": lambda t: t.update({f"{KEY}.signs": torch.ones(2, 256).half()}),
    "embed_tokens: trellis must be int16": lambda t: t.update({f"{KEY}.trellis": t[f"{KEY}.trellis"][:, 1:].clone()}),
    "has 258 rows, not 259": lambda t: t.update({f"{KEY}.trellis": t[f"{KEY}.trellis"][1:].clone()}),
    "lm_head.trellis .* missing": lambda t: remove_layer(t, "lm_head"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    write_quantized(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, DAMAGE[message])
    with pytest.raises(tailbite.InputError, match=message):
        tailbite.load(tmp_path, device="cpu")
