"""A replay on a CPU gives what the work would have given, or there is none."""

import pytest
import torch
from torch.nn import functional
from trellis_cases import random_layer

from tailbite.layers.linear import Linear
from tailbite.runtime.recording import record, unrecorded, whole


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], autouse=True)
def mode(request):
    """In inference mode an operator such as `reshape` is seen whole, and otherwise in its parts."""
    with request.param():
        yield


def test_kernels_and_operators_are_replayed_in_their_order():
    linear, x, rows = Linear([random_layer(128, 128, 4, "mul1")]), torch.randn(5, 128), torch.tensor([3, 0])
    total = torch.zeros(2, 128)

    def work():
        (y,) = linear([functional.rms_norm(x, [128]).T.reshape(5, 128)])
        (y,) = linear([y.mul_(2).sort(1).values[rows].half()])
        total.add_(y)
        return torch.cat([y.float(), torch.zeros(2, 1).add_(1)], 1)

    y, replay = record(work)
    for _ in range(2):
        x.normal_(), rows.random_(5), total.zero_()
        replay()
        assert torch.equal(total, y[:, :128]) and torch.equal(y, work())


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x[0]),
        lambda x: x * x.numpy()[0],
        lambda x: x + 1 if x[0] > 0 else x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1.0, 2.0, 3.0]).add_(x),
    ],
)
def test_work_that_depends_on_values_has_no_replay_unless_it_is_run_whole(work):
    x = torch.tensor([1.0, -2.0, 3.0])
    y, replay = record(lambda: work(x))
    assert replay is None and torch.equal(y, work(x))
    y, replay = record(lambda: whole(lambda: work(x)) * 2)
    x.copy_(torch.tensor([4.0, 5.0, -6.0]))
    replay()
    assert torch.equal(y, work(x) * 2)


def test_a_check_is_left_out():
    x, seen = torch.ones(2), []
    _, replay = record(unrecorded()(lambda: seen.append(x.tolist())))
    replay()
    assert seen == [[1, 1]]


def test_a_recording_lends_its_memory_again():
    linear, x, addresses = Linear([random_layer(128, 128, 4, "mul1")]), torch.randn(3, 128), set()

    def work():
        y = x
        for _ in range(10):
            (y,) = linear([y])
            addresses.add(y.data_ptr())
        return y

    y, replay = record(work)
    assert len(addresses) == 2
    x.normal_()
    replay()
    assert torch.equal(y, work())
