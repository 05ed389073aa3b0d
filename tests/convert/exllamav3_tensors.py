"""Holds a conversion to the tensors that ExLlamaV3 writes for the same source."""

import re
from pathlib import Path

import torch

from tailbite.checkpoint.files import DTYPES
from tailbite.checkpoint.folder import Checkpoint

TOWER = re.compile("vis(ion|ual)|projector")
# What the record lacks and we keep. GLM-5 was not recorded, and is held to GLM-4.7-Flash, which has its shapes.
KEPT = {
    "qwen3_next": r"mtp\.",
    "glm4_moe": r"model\.layers\.2\.",
    "minimax_m2": r".*\.e_score_correction_bias",
    "glm_moe_dsa": r".*\.indexer\.",
}


def recorded(family):
    """Each tensor's type and shape."""
    tensors = {}
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        own, module, *entries = line.split()
        for suffix, code, shape in (entry.split(":") for entry in entries if own == family):
            tensors[f"{module}.{suffix}".rstrip(".")] = DTYPES[code], [int(size) for size in shape.split("x") if size]
    return tensors


def whatever_the_rate(tensors):
    return {name: (kind, shape[: 2 if name.endswith(".trellis") else None]) for name, (kind, shape) in tensors.items()}


def assert_exllamav3s(family, source, folder):
    before, after = Checkpoint(source).tensors, Checkpoint(folder).tensors
    expected = recorded("glm4_moe_lite" if family == "glm_moe_dsa" else family)
    found = {name: (meta.dtype, list(meta.shape)) for name, meta in after.meta.items() if not TOWER.search(name)}
    kept = {name: found.pop(name) for name in list(found) if family in KEPT and re.match(KEPT[family], name)}
    assert bool(kept) == (family in KEPT)
    for block in (0, 2) if family == "glm_moe_dsa" else ():
        own = {name.partition(".indexer.")[2]: kind for name, (kind, _) in kept.items() if f".{block}." in name}
        assert own["wk.weight"] == own["weights_proj.weight"] == torch.float16 and "wq_b.trellis" in own
    for name in (name for name in expected if name.endswith(".ffn.gate.bias")):  # which ExLlamaV3 rounds to fp16
        expected[name] = torch.float32, expected[name][1]
    assert whatever_the_rate(found) == whatever_the_rate(expected)
    exact = [name for name in before if TOWER.search(name) or re.search(r"A_log|e_score|hc_|tid2eid", name)]
    assert all(torch.equal(before[name], after[name]) for name in exact)
