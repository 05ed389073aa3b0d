"""DeepSeek-V4's FP8 caches in the memory, and a step as its kernels take it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.deepseek_v4.rows import PAGE_TOKENS, Rows
from tailbite.memory.needs import Needs, RecordNeeds
from tailbite.memory.page_table import PAGE_SIZE, PageTable, pages_for
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step


class Records:
    """One cache of one layer, with a block for each page of its table. Its bank hands out the view."""

    def __init__(self, needs: RecordNeeds, device: torch.device, table: int) -> None:
        self.needs, self.table = needs, table
        self.cache = needs.kind.allocate(0, needs.paging[1] // needs.ratio, device=device)


class RecordState(LayerState):
    """Of a layer whose first records are those of its window. The others are its compressors'."""

    def __init__(self, needs: Needs, pagings: Sequence[tuple[int | None, int]]) -> None:
        super().__init__(needs)
        self.records = [Records(each, needs.device, pagings.index(each.paging)) for each in needs.records]

    def rows(self, step: Step) -> Rows:
        """Made by the first layer that has these tables."""
        window, last = self.records[0], self.records[-1]
        if (key := (Rows, window.table, last.table)) not in step.derived:
            step.derived[key] = _rows(step, window, last)
        return step.derived[key]


class RecordBank:
    """The caches of several layers that are alike, stacked, so that one launch copies a page of them all."""

    def __init__(self, layers: Sequence[Records], table: PageTable) -> None:
        self.layers, self.table, self.device = layers, table, layers[0].cache.device
        # A block of an even number of records is a multiple of 16 bytes, which is all that the kernels ask for.
        self._storage = layers[0].cache.storage.new_zeros(len(layers), *layers[0].cache.storage.shape)
        self.page_bytes = len(layers) * self._storage.shape[2]

    def __setstate__(self, state: dict[str, object]) -> None:
        """pickle parts views from their bases."""
        vars(self).update(state)
        self._hand_out()

    @property
    def count(self) -> int:
        return self._storage.shape[1]

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    @property
    def paged(self) -> list[Tensor]:
        """Views whose first two axes are the layers and the pages."""
        return [self._storage]

    def resize_pages(self, count: int) -> None:
        self._storage = functional.pad(self._storage, (0, 0, 0, count - self.count))
        self._hand_out()

    def _hand_out(self) -> None:
        for layer, storage in zip(self.layers, self._storage, strict=True):
            layer.cache = layer.needs.kind(storage, block_size=layer.cache.block_size)


def _rows(step: Step, window: Records, last: Records) -> Rows:
    """The singles and then the prompts become one list of requests, in which an idle one has no rows or no seat."""
    shape, singles, prompts, slots = step.shape, step.singles, step.prompts, step.slots[window.table]
    assert window.needs.window is not None
    width, is_idle = max(shape.width, shape.entries), slots < 0
    requests = torch.arange(shape.rows, dtype=torch.int32, device=slots.device)
    if shape.prompts:
        starts = torch.cat([requests[: shape.singles].minimum(prompts.starts[0]), prompts.starts])
        requests = torch.searchsorted(starts[1:], requests, right=True, out_int32=True)
        lengths = torch.cat([singles.lengths, prompts.lengths])
        seats = torch.cat([step.seats[: shape.singles], prompts.seats])
    else:
        starts, lengths, seats = None, singles.lengths, step.seats.masked_fill(is_idle, -1)
    return Rows(
        positions=step.positions, requests=requests.masked_fill_(is_idle, -1), slots=slots, starts=starts,
        lengths=lengths, seats=seats, longest=width * PAGE_SIZE, window=window.needs.window,
        window_table=_table(step, window.table, width),
        table=_table(step, last.table, pages_for(width * PAGE_SIZE, PAGE_TOKENS) if last is not window else 0),
    )  # fmt: skip


def _table(step: Step, number: int, width: int) -> Tensor:
    """[singles + prompts, width]. Past its own pages a row has any numbers, which nothing reads."""
    singles = step.singles.tables[number, :, :width]
    if not step.shape.prompts:
        return singles
    places = step.prompts.table_starts[:-1, None] + torch.arange(width, device=singles.device)
    prompts = step.prompts.tables[number][places.clamp_(max=step.shape.entries - 1)]
    return torch.cat([functional.pad(singles, (0, width - singles.shape[1])), prompts])
