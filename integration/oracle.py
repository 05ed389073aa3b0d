"""What vLLM should give, also on a packed cache."""

import torch
from transformers import AttentionInterface

from tailbite.cache.pages import Pages
from tailbite.vllm_plugin.step import LATEST


@torch.inference_mode()
def differences(model, prompt, tokens, log_probabilities):
    """How far the log-probability that vLLM gave each new token is from the model's."""
    ids = torch.tensor([*prompt, *tokens], device=model.device)
    expected = model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    return (expected.gather(1, ids[len(prompt) :, None])[:, 0].cpu() - torch.tensor(log_probabilities)).abs()


def round_keys_and_values(model, bits):
    """Has a transformers model attend to its latest tokens, and to what pages of this width would hold of the others.

    `model.config.cached_tokens` came from a shared prefix, and are all rounded.
    """

    def attention(module, q, k, v, mask, scaling, sliding_window=None, **options):
        pages = Pages.allocate(1, k.shape[2], *k.shape[1::2], bits=bits, device=k.device)
        positions = torch.arange(k.shape[2], device=k.device)
        pages.write(k[0].transpose(0, 1), v[0].transpose(0, 1), positions)
        rounded = (rows.transpose(0, 1)[None] for rows in pages.read(positions, dtype=k.dtype))
        k, v = (torch.cat(pair, 2) for pair in zip((k, v), rounded, strict=True))
        back, cached = positions[:, None] - positions, getattr(model.config, "cached_tokens", 0)
        seen = (back >= 0) & (back < (sliding_window or len(positions)))
        exact = (back < LATEST) & ((positions >= cached) | (positions[:, None] < cached))
        mask = torch.cat([seen & exact, seen & ~exact], 1)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register(name := f"rounded_{id(model)}", attention)
    model.set_attn_implementation(name)
    return model
