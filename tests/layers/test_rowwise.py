import pytest
import torch
from cuda_emulator import H100, emulate
from torch.nn import functional

from tailbite.rowwise import kernels as rowwise
from tailbite.rowwise.reference import ACTIVATIONS, Norm
from tailbite.runtime.nvrtc import compile_program


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 72), (torch.bfloat16, 8200)])
def test_the_norm_and_the_gate_alone(dtype, width, device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, H100)
    x, weight, residual = torch.randn(3, 2, 2 * width, device=device).to(dtype)[..., :width]
    weight, residual, close = weight[0], residual.contiguous(), {"rtol": torch.finfo(dtype).eps, "atol": 1e-4}
    expected = functional.rms_norm(x.double(), [width], weight.double() + 1, 0.5) + residual
    torch.testing.assert_close(rowwise.rms_norm(x, Norm(weight, 0.5, 1.0), residual).double(), expected, **close)
    gain = torch.tensor([-0.75]).to(x)
    found = rowwise.rms_norm(x, Norm(weight, 0.5, 1.0), residual, gain)
    torch.testing.assert_close(found.double(), -0.75 * expected, **close)
    name = "silu" if dtype == torch.bfloat16 else "gelu_tanh"
    expected = ACTIVATIONS[name](x.double()) * residual
    torch.testing.assert_close(rowwise.gate(x, residual, name).double(), expected, **close)
    heads, gates = residual.view(2, 1, -1).repeat(1, 3, 1), torch.randn(2, 3, 2 * width).to(residual)[..., width:]
    expected = heads.double() * gates.double().sigmoid()
    torch.testing.assert_close(rowwise.gate_heads(heads, gates).double(), expected, **close)


@pytest.mark.parametrize(
    ("capability", "dtype", "activation"), [((8, 0), torch.float16, "gelu_tanh"), ((9, 0), torch.bfloat16, "silu")]
)
def test_the_kernels_compile(capability, dtype, activation):
    pytest.importorskip("cuda.bindings")
    assert compile_program(rowwise.kernel("gate", dtype, activation, False).program, capability)
