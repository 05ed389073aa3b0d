import copy
import threading

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from offloading import as_card
from trellis_cases import random_layer

from tailbite.bench.random_experts import random_experts
from tailbite.checkpoint.placement import module_bytes
from tailbite.errors import UnsupportedError
from tailbite.runtime.capture import capture
from tailbite.runtime.pinned import Pinned
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import ops
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.offload import bank as bank_module
from tailbite.trellis.experts.offload.bank import offload, usage
from tailbite.trellis.experts.offload.plan import MOST_SLOTS, plan_pools

HIDDEN = 128


def pair(modules, device, slots):
    """The same experts on the device, and on the host with so many slots."""
    resident = torch.nn.ModuleList(copy.deepcopy(modules)).to(device)
    offload(modules, device, slots * module_bytes(modules[0]) // modules[0].num_experts)
    return resident, torch.nn.ModuleList(modules)


def blocks(device, slots, count=3, experts=8, **options):
    return pair([random_experts(experts, HIDDEN, HIDDEN, **options) for _ in range(count)], device, slots)


def inputs(ids, device):
    ids = torch.as_tensor(ids, device=device)
    return torch.randn(len(ids), HIDDEN, device=device).half(), ids, torch.rand(ids.shape, device=device)


def fetched(hosted, number, ids):
    """How many experts a call brings to the card."""
    before, bank = usage(hosted).fetched, hosted[number].banks[0]
    hosted[number](*inputs(ids, bank.numbers.device))
    return (usage(hosted).fetched - before) // bank.pool.expert_bytes


@pytest.fixture
def where(device, monkeypatch):
    return as_card(device, monkeypatch)


@pytest.fixture
def unmixed(where, monkeypatch):
    """In place of a result, each call gives what the products would read."""
    monkeypatch.setattr(bank_module, "mix", lambda x, ids, weights, experts, **options: experts)
    monkeypatch.setattr("tailbite.trellis.experts.module.refusing_gradient", lambda y, *inputs: y)
    return where


def test_the_cards_kernels_give_the_same_bits_from_slots(where, monkeypatch):
    def run(x, ids, weights, experts, *others):
        return experts_cuda.mix(x, ids, weights, experts, *others)

    monkeypatch.setattr(ops, "_run", run)  # also in the emulator
    resident, hosted = blocks(where, slots=11)
    for rows in (1, 40, 5, 1) if where.type == "cuda" else (5, 5):
        for ours, theirs in zip(hosted, resident, strict=True):
            call = inputs(torch.rand(rows, 8).topk(2).indices, where)
            assert torch.equal(ours(*call), theirs(*call))


@given(st.integers(6, 18), st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(-1, 6), min_size=1)), max_size=8))
def test_every_chosen_expert_is_in_the_slot_that_its_id_names(unmixed, slots, calls):
    resident, hosted = blocks(unmixed, slots, experts=6, biased=True)
    for number, ids in calls:
        found, (expected,) = hosted[number](*inputs([ids], unmixed)), resident[number].stacks()
        places = {name: slot for name, slot in enumerate(found.numbers.tolist()) if slot >= 0}
        assert places.keys() >= set(ids) - {-1, 6}
        for ours, theirs in zip(found.stacks, expected.stacks, strict=True):
            for part in "trellis", "suh", "svh", "bias":
                assert torch.equal(getattr(ours, part)[[*places.values()]], getattr(theirs, part)[[*places]])


def test_the_most_used_experts_stay(unmixed):
    _, hosted = blocks(unmixed, slots=12)
    assert [fetched(hosted, number, [[5, 6]] * 8) for number in (0, 1, 0, 1)] == [2, 2, 0, 0]
    assert fetched(hosted, 2, [[0, 1], [2, 3], [4, 5], [6, 7]]) == 8
    assert fetched(hosted, 0, [[0, 1], [2, 3], [4, 7]]) == 6
    assert [fetched(hosted, number, [[6, 5]]) for number in (0, 1)] == [0, 0]


def test_a_pool_of_the_most_slots_takes_a_bank_of_the_most_experts(unmixed):
    modules = [random_experts(MOST_SLOTS, HIDDEN, HIDDEN, bits=1, gated=False, activation=torch.relu) for _ in range(2)]
    resident, hosted = pair(modules, unmixed, MOST_SLOTS)
    for number, count in (0, 700), (1, MOST_SLOTS), (0, 3):
        ids = torch.randperm(MOST_SLOTS)[:count].to(unmixed)
        found = hosted[number](*inputs(ids[:, None], unmixed))
        assert torch.equal(found.down.trellis[found.numbers[ids]], resident[number].banks[0].down_trellis[ids])


def test_an_interrupted_call_leaves_no_slot_with_the_wrong_expert(where, monkeypatch):
    resident, hosted = blocks(where, slots=8)
    call = inputs([[0, 1, 2]], where)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr(bank_module, "_FETCH", None)
        hosted[0](*call)
    assert torch.equal(hosted[0](*call), resident[0](*call))


def test_experts_of_several_rates_have_a_pool_for_each(where):
    def block(rates):
        return TrellisExperts.of([[random_layer(HIDDEN, HIDDEN, bits, "mul1") for _ in range(3)] for bits in rates])

    resident, hosted = pair([block([4, 3, 4, 4]), block([3, 3, 4, 3])], where, 0)
    assert sorted(len(pool.owners) for pool in {bank.pool for each in hosted for bank in each.banks}) == [3, 3]
    for number in 0, 1, 0:
        call = inputs([[0, 1], [2, 3], [1, 2]], where)
        expected = resident[number](*call).float()  # a bank of one expert is planned otherwise, and rounds otherwise
        assert (hosted[number](*call) - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_is_that_of_resident_experts_and_loading_one_empties_the_slots(where, assign):
    def block():
        rates = 4, 3, 4, 3
        return TrellisExperts.of([[random_layer(HIDDEN, HIDDEN, bits, "mul1") for _ in range(3)] for bits in rates])

    resident, hosted = pair([block(), random_experts(4, HIDDEN, HIDDEN)], where, 0)
    torch.testing.assert_close(hosted.state_dict(), resident.state_dict(), rtol=0, atol=0, check_device=False)
    call = inputs([[0, 1], [2, 3]], where)
    before = [each(*call) for each in hosted]
    state = {name: -each if name.endswith("down_svh") else each for name, each in resident.state_dict().items()}
    hosted.load_state_dict(state, assign=assign)
    assert all(old.any() and torch.equal(each(*call), -old) for each, old in zip(hosted, before, strict=True))
    with pytest.raises(RuntimeError, match=r"Missing key.*up_trellis"):
        hosted.load_state_dict({})


def test_they_can_be_copied_and_cast_but_not_moved(where):
    resident, hosted = blocks(where, slots=8)
    hosted, call = copy.deepcopy(hosted).to(where, torch.bfloat16), inputs([[3, 7]], where)
    assert torch.equal(hosted[1](*call), resident[1](*call))
    with pytest.raises(UnsupportedError, match="load it again with device=meta"):
        hosted.to("meta")


@given(
    st.lists(st.tuples(st.integers(1, MOST_SLOTS), st.sampled_from([2, 4])), min_size=1, max_size=12), st.floats(0, 1.2)
)
def test_the_slots_fit_their_room_and_serve_every_bank(shapes, share):
    banks = [random_experts(count, HIDDEN, HIDDEN, bits=bits, device="meta").banks[0] for count, bits in shapes]
    room = int(share * sum(map(module_bytes, banks)))
    pools, least = plan_pools(banks, room), plan_pools(banks, 0)
    assert sorted(id(bank) for pool in pools for bank in pool.banks) == sorted(map(id, banks))
    assert sum(pool.nbytes for pool in pools) <= max(room, sum(pool.nbytes for pool in least))
    for pool in pools:
        members = [len(bank.up_suh) for bank in pool.banks]
        assert max(members) <= pool.slots <= min(sum(members), MOST_SLOTS)
        assert len({bank.up_trellis.shape[1:] for bank in pool.banks}) == 1


@pytest.mark.parametrize(("count", "experts"), [(48, 128), (48, 512), (32, 8)])
@pytest.mark.parametrize("share", [0.1, 0.3, 0.9])
def test_the_slots_use_their_room(count, experts, share):
    banks = [random_experts(experts, HIDDEN, HIDDEN, device="meta").banks[0] for _ in range(count)]
    assert sum(pool.slots for pool in plan_pools(banks, int(share * count * module_bytes(banks[0])))) > (
        0.88 * share * count * experts
    )


@pytest.mark.gpu
def test_threads_streams_and_graphs_share_a_pool():
    device = torch.device("cuda", 0)
    resident, hosted = blocks(device, slots=8, count=4)
    calls, wrong = [inputs(torch.arange(8).view(4, 2), device) for _ in hosted], []
    expected = [module(*call) for module, call in zip(resident, calls, strict=True)]
    hosted[0](*calls[0]), torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if number < 2 else None):
            y = torch.empty_like(expected[number])

            def once():
                y.copy_(hosted[number](*calls[number]))

            with capturing:
                run = capture(once, device) if number % 2 else once
            ready.wait(60)
            differences = [(run(), (y != expected[number]).sum())[1] for _ in range(300)]
            wrong.append(int(sum(differences)))

    capturing, ready = threading.Lock(), threading.Barrier(4)
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert wrong == [0] * 4


@pytest.mark.gpu
def test_pinned_memory_is_not_rounded_up_and_is_given_back():
    device, process, tensor = torch.device("cuda", 0), psutil.Process(), torch.ones(270 << 20, dtype=torch.uint8)
    Pinned([tensor[:256]], device)
    before, pinned = process.memory_info().rss, Pinned([tensor], device)
    assert pinned.tensors[0].is_pinned() and process.memory_info().rss - before < 1.1 * tensor.nbytes
    del pinned
    assert process.memory_info().rss - before < 0.1 * tensor.nbytes
