from dataclasses import replace

import pytest
import torch
from tiny_models import ARCHITECTURES, MIXTURES, VOCABULARY, tiny_model, write_tiny_model

from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert.blocks import BlockRunner
from tailbite.convert.effort import EFFORTS
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounding.sensitivity import Measured, measure
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source

CPU = torch.device("cpu")


def runner_of(folder, rows):
    source = Source(Checkpoint(folder), CPU)
    return source, BlockRunner(Driver(source), rows, Ranks("cpu"), 80)  # batches of two rows of 40


def gathered(source, runner, emphasis=None):
    groups = []
    for index in source.in_turn(range(len(source.blocks))):
        with source.loaded(names := source.block_names(index)):
            assert [name for name, p in source.model.named_parameters() if not p.is_meta] == names
            groups += runner.gather(index, emphasis or {})
    return [*groups, runner.gather_head()]


def inputs_of(model, rows):
    inputs = {}
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args, path=path: inputs.update({path: args[0].flatten(0, 1)}))
    model(rows)
    return inputs


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *MIXTURES])
def test_one_block_at_a_time_sees_what_the_whole_model_sees(tmp_path, architecture):
    options = {"sliding_window": 8} if architecture in ("mistral", "gemma3_text") else {}
    rows = torch.randint(VOCABULARY, (5, 40))
    groups = gathered(*runner_of(write_tiny_model(tmp_path, architecture, **options), rows))
    inputs, mlps = inputs_of(tiny_model(architecture, **options), rows), 4 if architecture in MIXTURES else 1
    assert sorted(len(group.layers) for group in groups) == [1] * (3 + 2 * mlps) + [2] * 2 * mlps + [3, 3]
    for group in groups:
        for x in (inputs[layer.path] for layer in group.layers if not layer.is_expert):
            torch.testing.assert_close(group.hessian(), x.T @ x / len(x), rtol=1e-4, atol=1e-4)
    routed = sum(group.tokens for group in groups if group.layers[0].is_expert)
    assert routed == (2 * 2 * 2 * 200 if architecture in MIXTURES else 0)  # blocks, groups, choices, tokens


def test_first_tokens_count_by_their_emphasis(tmp_path):
    rows, key = torch.randint(VOCABULARY, (3, 40)), "model.layers.0.self_attn.o_proj"
    groups = gathered(*runner_of(write_tiny_model(tmp_path), rows), {key: torch.tensor([100, 0.25])})
    x = inputs_of(tiny_model(), rows)[key]
    weights = torch.tensor([100, 0.25] + [1] * 38).repeat(3)
    torch.testing.assert_close(groups[1].hessian(), x.T * weights @ x / len(x), rtol=1e-4, atol=1e-4)


def test_the_output_hessians_foretell_the_kl(tmp_path):
    options = {"final_logit_softcapping": 2.0, "sliding_window": 8}
    source = Source(Checkpoint(write_tiny_model(tmp_path, "gemma3_text", **options)), CPU)
    plan = ConversionPlan(source, replace(EFFORTS["normal"], panel=128), 4, 6, "mul1", 0)
    rows, model = torch.randint(VOCABULARY, (24, 64)), tiny_model("gemma3_text", **options)
    files = set(tmp_path.iterdir())
    pieces = dict(measure(plan, Driver(source), rows, Ranks("cpu"), tmp_path, lambda *_: None))
    assert set(tmp_path.iterdir()) == files
    original = model(rows).logits.log_softmax(-1)
    for index, layer in (0, source.blocks[0][3]), (1, source.blocks[1][4]), (1, source.blocks[1][2]):
        measured, mixing = Measured(pieces[index][0]), torch.randn(8, layer.outputs) * 0.003
        noise = torch.randn(24, 64, 8) @ mixing
        with model.get_submodule(layer.path).register_forward_hook(lambda _m, _x, y, noise=noise: y + noise):
            kl = (original.exp() * (original - model(rows).logits.log_softmax(-1)).double()).sum(-1).mean()
        hessian = measured.output_hessian(layer.key, CPU)[0, : layer.outputs, : layer.outputs]
        tokens = (measured.emphasis[layer.key].sum() + 48) / 64
        assert float(kl) == pytest.approx(float((mixing @ hessian * mixing).sum() / 2 * tokens), rel=0.2)
