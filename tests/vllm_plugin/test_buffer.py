import pytest
import torch

from tailbite.attention import PagedKV, attend
from tailbite.attention.checks import describe
from tailbite.attention.decode import launch as decode
from tailbite.cache.pages import Pages
from tailbite.errors import InputError
from tailbite.vllm_plugin.batch import Batch
from tailbite.vllm_plugin.pages import pages_in, token_bytes
from tailbite.vllm_plugin.step import attend_pages


def buffer_of(size, bits, device="cpu", dtype=torch.float16):
    """The middle layer of three that share their blocks, full of what would decode to NaN."""
    if bits == 16:
        return torch.full((8, 3, 2, 16, 2 * size), torch.nan, dtype=dtype, device=device)[:, 1]
    return torch.full((8, 3, 2, 16, token_bytes(size, bits)), 255, dtype=torch.uint8, device=device)[:, 1]


@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("bits", range(2, 9))
def test_planes_fill_a_block_and_keep_to_it(size, bits):
    buffer = buffer_of(size, bits)
    pages = pages_in(buffer, size)
    assert pages.nbytes == buffer.numel()
    for tensor in pages.tensors:
        tensor[5] = 0
    assert not buffer[5].any() and int((buffer._base != 255).sum()) == buffer[5].numel()
    if size in decode.SIZES:  # the layout must not cost the quick decode kernel, which needs aligned rows
        q, index = torch.zeros(1, 2, size).half(), torch.zeros(1, 1, dtype=torch.int32)
        assert decode.serves(describe(q, PagedKV(pages, index, index[0])), q, None)


def test_another_layout_is_refused():
    with pytest.raises(InputError, match="each head's tokens together"):
        pages_in(torch.zeros(4, 16, 2, 72, dtype=torch.uint8).transpose(1, 2), 64)


@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize(
    ("queries", "most_pages"), [([1, 1, 9, 1], 2), ([1, 1, 1, 0], 2), ([1, 1, 1, 1], None), ([2, 2, 2, 2], None)]
)
def test_groups_give_what_one_native_call_does(device, bits, queries, most_pages):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    table = torch.nn.functional.pad(torch.randperm(8).view(4, 2), (0, 6)).int().to(device)
    lengths = torch.tensor([20, 3, 31, 17 * bool(queries[3])], dtype=torch.int32, device=device)
    slots = (table[:, :2, None].long() * 16 + torch.arange(16, device=device)).flatten(1)
    slots = slots.where(torch.arange(32, device=device) < lengths[:, None], -1).flatten()
    host_starts = [sum(queries[:r]) for r in range(5)]
    starts, tokens = torch.tensor(host_starts, dtype=torch.int32, device=device), host_starts[-1]
    q, k, v = torch.randn(128, 8, 64, device=device, dtype=dtype).split([4, 2, 2], 1)
    native = Pages.allocate(8, 16, 2, 64, bits=bits, dtype=dtype, device=device)
    pages = pages_in(buffer_of(64, bits, device, dtype), 64)
    for each in (native, pages):
        each.write(k, v, slots)
    out = torch.zeros_like(q)
    attend_pages(q, pages, Batch(table, lengths, starts, slots[:tokens], host_starts, most_pages), out)
    expected = attend(q[:tokens], PagedKV(native, table, lengths), query_starts=starts)
    torch.testing.assert_close(out[:tokens], expected, atol=4e-3 if q.is_cuda else 1e-5, rtol=0)
    assert not out[tokens:].any()


def test_groups_of_a_captured_step_serve_a_later_padded_one(device):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    table, lengths = (torch.ones(shape, dtype=torch.int32, device=device) for shape in ((3, 8), (3,)))
    starts = torch.arange(4, dtype=torch.int32, device=device)
    pages, slots = pages_in(buffer_of(64, 4, device), 64), torch.full((3,), -1, device=device)
    q, k, v = torch.randn(40, 8, 64, device=device, dtype=dtype).split([4, 2, 2], 1)
    batch, out = Batch(table, lengths, starts, slots, [0, 1, 2, 3], None), torch.empty_like(q[:3])

    def step():
        pages.write(k[:3], v[:3], slots)
        attend_pages(q[:3], pages, batch, out)

    if q.is_cuda:
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    pages.write(k[1:], v[1:], torch.arange(39, device=device))
    table[0], slots[0], lengths[0], lengths[1:] = torch.arange(8), 39, 40, 0  # vLLM pads with empty requests
    step()
    expected = attend(q[:1], pages.read(torch.arange(40, device=device), dtype=dtype))
    torch.testing.assert_close(out[:1], expected, atol=4e-3 if q.is_cuda else 1e-3, rtol=0)
    assert not out[1:].any()
