import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tailbite.trellis.linear.cpu_dense import CoarseLinear


@given(st.integers(0, 19), st.integers(1, 300), st.sampled_from([1, 15, 48, 1030]), st.booleans(), st.integers(-20, 20))
def test_any_shape_and_size_is_within_the_grids_rounding(rows, inputs, outputs, has_bias, exponent):
    generator = torch.Generator().manual_seed(inputs)
    weight = (torch.randn(outputs, inputs, generator=generator) * 2.0**exponent).bfloat16()
    x = torch.randn(rows, 1, 2 * inputs, generator=generator)[..., ::2]
    bias = weight[:, 0].float() if has_bias else None
    found, wanted = CoarseLinear(weight, bias)(x), functional.linear(x, weight.float(), bias)
    assert found.shape == wanted.shape
    half_step = weight.float().abs().amax(1) / 1000
    assert ((found - wanted).abs() <= 1.1 * half_step * x.abs().sum(-1, keepdim=True)).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(sign):
    found = CoarseLinear(torch.full((16, 256), 3.0 * sign), None)(torch.ones(2, 256))
    torch.testing.assert_close(found, torch.full((2, 16), 768.0 * sign), rtol=1e-3, atol=0)


def test_zero_weights_give_zero_and_a_nan_stays_in_its_row():
    weight, x = torch.randn(20, 130), torch.randn(3, 130)
    weight[7], x[1, 129] = 0, torch.nan
    found = CoarseLinear(weight, None)(x)
    assert found[1].isnan().all()
    assert found[::2].isfinite().all()
    assert not found[::2, 7].any()
