"""Published tokenizers whose files, read as they are, cut a text otherwise than in their models' training."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tailbite.checkpoint.folder import Checkpoint


@pytest.mark.parametrize(("kind", "size", "word"), [("mistral", 131072, ["e", "B"]), ("llama", 300, ["eB"])])
def test_a_vocabulary_of_bytes_keeps_its_spaces_and_its_rule_for_words(tmp_path, kind, size, word):
    """As in Mistral Small 3, which cuts a word before a capital, and in DeepSeek-R1-Distill-Llama."""
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "eB"]
    symbols += [f"x{number}" for number in range(size - len(symbols))]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, [("e", "B")]))
    steps = pre_tokenizers.Split(Regex(r" ?\p{L}+"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(list(steps)), decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": kind, "vocab_size": size, "num_hidden_layers": 1, "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"}))
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    tokenizer = Checkpoint(tmp_path).tokenizer()
    assert tokenizer.tokenize("a eB") == ["a", "Ġ", *word]
    assert tokenizer.decode(tokenizer.encode("a b\né", add_special_tokens=False)) == "a b\né"
