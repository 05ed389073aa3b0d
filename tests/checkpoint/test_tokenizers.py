"""Published tokenizers whose files, read as they are, cut a text otherwise than in their models' training."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tailbite.checkpoint.folder import Checkpoint


def tokenizer_of(folder, kind, size, named):
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "eB"]
    symbols += [f"x{number}" for number in range(size - len(symbols))]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, [("e", "B")]))
    words = pre_tokenizers.Split(Regex(r" ?[\p{L}\p{M}]+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    config = {"model_type": kind, "vocab_size": size, "num_hidden_layers": 1, "transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    save_file({"weight": torch.zeros(1)}, folder / "model.safetensors")
    return Checkpoint(folder).tokenizer()


@pytest.mark.parametrize(("kind", "size", "word"), [("mistral", 131072, ["e", "B"]), ("llama", 300, ["eB"])])
def test_a_vocabulary_of_bytes_keeps_its_spaces_and_its_rule_for_words(tmp_path, kind, size, word):
    """As in Mistral Small 3, which cuts a word before a capital, and in DeepSeek-R1-Distill-Llama."""
    tokenizer = tokenizer_of(tmp_path, kind, size, "LlamaTokenizerFast")
    assert tokenizer.tokenize("a eB") == ["a", "Ġ", *word]
    assert tokenizer.decode(tokenizer.encode("a b\né", add_special_tokens=False)) == "a b\né"


@pytest.mark.parametrize(("kind", "pieces"), [("qwen3_5_text", 1), ("qwen3", 3)])
def test_qwen3_5_keeps_a_word_with_vowel_signs_whole(tmp_path, kind, pieces):
    tokenizer = tokenizer_of(tmp_path, kind, 300, "Qwen2Tokenizer")
    assert len(tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("किताब")) == pieces
