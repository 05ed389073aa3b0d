"""A tokenizer with byte fallback, and models that write what a test dictates."""

import string

import torch
from tiny_models import tiny_model
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<pad>", "<s>", "</s>", "<turn>", "[THINK]", "[/THINK]"]
SYMBOLS = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_letters, *"!:\n "]
ID = {symbol: number for number, symbol in enumerate(SYMBOLS)}
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}\n{% endif %}!"
)


def fallback_tokenizer(template=TEMPLATE, around="<s> $A"):
    backend = Tokenizer(models.BPE(ID, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(SPECIALS[3:], special_tokens=True)
    return tokenizer


def bytes_of(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def scripted_model(*chain, **overrides):
    """Writes each symbol of `chain` after the one before it, and z after any other."""
    sizes = {"vocab_size": len(SYMBOLS), "hidden_size": 384, "num_hidden_layers": 1, "tie_word_embeddings": False}
    model, following = tiny_model(**sizes, **overrides), torch.full((len(SYMBOLS),), ID["z"])
    following[[ID[symbol] for symbol in chain[:-1]]] = torch.tensor([ID[symbol] for symbol in chain[1:]], dtype=int)
    block = model.model.layers[0]
    for layer in (block.self_attn.o_proj, block.mlp.down_proj):
        layer.weight *= 1e-4
    model.model.embed_tokens.weight.copy_(torch.eye(len(SYMBOLS), 384))
    model.lm_head.weight.zero_()[following, torch.arange(len(SYMBOLS))] = 2
    return model


def write_scripted(folder, *chain, tokenizer=None, **overrides):
    scripted_model(*chain, **overrides).save_pretrained(folder)
    (tokenizer or fallback_tokenizer()).save_pretrained(folder)
    return folder
