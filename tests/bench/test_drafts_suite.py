import torch

from tailbite.bench import drafts, shapes


def test_the_suite_constructs_the_acceptance_that_it_names(monkeypatch):
    hybrid = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    }
    monkeypatch.setitem(shapes.SHAPES, "smollm2-135m", ("llama", (1, 128, 128, 4, 2, 32, 256, 512), {}))
    monkeypatch.setitem(shapes.SHAPES, "hybrid", ("qwen3_5_text", (2, 128, 128, 4, 2, 32, 256, 512), hybrid))
    monkeypatch.setitem(drafts.LOADS, "cpu", drafts.Load("smollm2-135m", "hybrid", 2, 48))
    with torch.inference_mode():
        per_step = {result.case: float(result.note.split()[2]) for result in drafts.drafts(torch.device("cpu"))}
    assert 2.7 < per_step.pop("4 drafts, 2 accepted by construction") <= 3
    assert per_step.pop("lookup, always right by construction") > 1.5
    assert len(per_step) == 7 and max(per_step.values()) < 1.1
