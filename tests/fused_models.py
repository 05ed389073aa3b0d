"""Tiny models with packed layers, and their logits by the fused route and by their own code."""

import torch
from tiny_models import VOCABULARY
from torch import nn
from trellis_cases import random_layer

import tailbite
from tailbite.checkpoint.split_linear import JoinedLinear
from tailbite.engine.runner import FusedRunner
from tailbite.families.choice import fused
from tailbite.hosted.forward import Forward
from tailbite.memory.reach import trials_for
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory

TOKENS = torch.randint(3, VOCABULARY, (6, 400), generator=torch.Generator().manual_seed(0))


def packed(model, device, rates=(4,), codebook="mul1"):
    """The linear layers become random packed ones, whose rates go round `rates`."""
    linears = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    for i, (path, old) in enumerate(linears):
        widths = [128, 64, 64] if path.endswith("qkv_proj") else [old.out_features]
        bits = rates[i % len(rates)]
        parts = [random_layer(old.in_features, n, bits, codebook, old.bias is not None) for n in widths]
        model.set_submodule(path, JoinedLinear(parts, old.in_features, old.out_features) if parts[1:] else parts[0])
    return placed(model.eval(), device)


def placed(model, device):
    return model.to(device, torch.float16) if device.type == "cuda" else model


def runner_for(model, batch, bits=16, decoder=None):
    decoder = decoder or fused(model)
    return FusedRunner(decoder, Memory(decoder.needs(trials=trials_for(bits)), bits=bits), batch=batch, longest=400)


@torch.inference_mode()
def fused_logits(runner, prompts, steps, chunk=400):
    """[sequences, 1 + steps, vocabulary] for rows of TOKENS. One whose prompt is short answers beside the others'."""
    memory, found = runner.memory, [[] for _ in prompts]
    sequences = memory.open(len(prompts))
    while chunks := [
        (row, Chunk(s, s.length, TOKENS[row, s.length :][:count].tolist(), 1, max(prompt, s.length + count)))
        for row, (s, prompt) in enumerate(zip(sequences, prompts, strict=True))
        if s.length < prompt + steps and (count := min(max(prompt - s.length, 1), memory.most_at_once(s) or 400, chunk))
    ]:
        rows, chunks = zip(*sorted(chunks, key=lambda each: len(each[1].tokens) > 1), strict=True)
        active, counts = [each.sequence for each in chunks], [len(each.tokens) for each in chunks]
        memory.extend(active, [each.start + len(each.tokens) for each in chunks])
        logits = runner.forward(chunks, None).float().cpu().clone()
        memory.commit(active, counts)
        for row, own in zip(rows, logits, strict=False):
            found[row] += [own] if sequences[row].length >= prompts[row] else []
    return torch.stack([torch.stack(each) for each in found])


@torch.inference_mode()
def own_logits(model, prompts, steps, bits=16):
    """The same, for unequal prompts one at a time. With 16 bits it has transformers' own cache too."""
    found, tokens = [], TOKENS[: len(prompts)].to(model.device)
    for rows, prompt in zip(tokens.split(len(prompts) if len(set(prompts)) == 1 else 1), prompts, strict=False):
        forward = Forward(model, None if bits == 16 else tailbite.KVCache(model, bits=bits))
        pieces = rows[:, : prompt + steps].split([prompt] + [1] * steps, 1)
        found.append(torch.cat([forward.logits(piece, last=1) for piece in pieces], 1))
    return torch.cat(found).float().cpu()


def assert_agrees(model, prompts=(20, 20), steps=4, *, chunk=400, bits=16, limit=None, batch=None, oracle=None):
    runner = runner_for(model, batch or len(prompts), bits)
    actual, expected = fused_logits(runner, prompts, steps, chunk), own_logits(oracle or model, prompts, steps, bits)
    limit = limit or {torch.float32: 1e-3, torch.float16: 1e-2}[model.dtype]
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < limit, f"{errors.max():.4f} at step {int(errors.amax(0).argmax())}"
    return runner
