"""DeepSeek-V4's grouped projection in one launch, against its layers' references."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, emulate
from trellis_cases import assert_matches_reference, random_layer

from tailbite.checkpoint.split_linear import GroupedLinear
from tailbite.layers.grouped import Groups


def grouped(rates, device="cpu"):
    return GroupedLinear([random_layer(256, 136, bits, "mul1") for bits in rates], 256, 136 * len(rates)).to(device)


@pytest.mark.parametrize(("rows", "calls"), [(1, 0), (4, 0), (5, 1)])
def test_each_group_goes_through_its_own_layer(device, monkeypatch, rows, calls):
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=6))
    module, x, seen = grouped([4, 4, 4], device), torch.randn(rows, 3, 256).to(device, torch.float16), []
    module.register_forward_hook(lambda *_: seen.append(1))
    (y,) = Groups.of(module)([x])
    assert len(seen) == calls
    for number, layer in enumerate(module.parts):
        assert_matches_reference(y[:, number], x[:, number], layer)


def test_the_weights_move_once_and_keep_their_values():
    """A graph of an earlier decoder holds their addresses."""
    module = grouped([4, 4])
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with torch.inference_mode():
        Groups.of(module)
        addresses = [tensor.data_ptr() for tensor in module.buffers()]
        Groups.of(module)
    assert addresses == [tensor.data_ptr() for tensor in module.buffers()]
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not any(tensor.is_inference() for tensor in module.buffers())
    assert Groups.of(grouped([4, 3])) is None
