"""DeepSeek-V4's FP8 caches in the memory, and a step as its kernels take it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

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
        self.needs, self.table, self._block_size = needs, table, needs.paging[1] // needs.ratio
        # A block of an even number of records is a multiple of 16 bytes, which is all that the kernels ask for.
        block_bytes = self._block_size * (needs.kind.VALUE_BYTES + needs.kind.SCALE_BYTES)
        self.hold(torch.zeros(0, block_bytes, dtype=torch.uint8, device=device))

    def hold(self, storage: Tensor) -> None:
        self.storage = storage
        vars(self).pop("cache", None)

    @cached_property
    def cache(self) -> Any:
        """Of its kind. A memory that is only sized, on the meta device, has none."""
        return self.needs.kind(self.storage, block_size=self._block_size)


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
        self.layers, self.table, self.device = layers, table, layers[0].storage.device
        self._storage = layers[0].storage.new_zeros(len(layers), *layers[0].storage.shape)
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
            layer.hold(storage)


def _rows(step: Step, window: Records, last: Records) -> Rows:
    """The singles and then the prompts become one list of requests, in which an idle one has no rows or no seat."""
    shape, singles, prompts, is_idle = step.shape, step.singles, step.prompts, step.slots[window.table] < 0
    requests = torch.arange(shape.rows, dtype=torch.int32, device=is_idle.device)
    if shape.prompts:
        starts = torch.cat([requests[: shape.singles].minimum(prompts.starts[0]), prompts.starts])
        requests = torch.searchsorted(starts[1:], requests, right=True, out_int32=True)
        lengths = torch.cat([singles.lengths, prompts.lengths])
        seats = torch.cat([singles.seats, prompts.seats])
    else:
        starts, lengths, seats = None, singles.lengths, singles.seats.masked_fill(is_idle[:: shape.depth], -1)
        requests = requests // shape.depth if shape.depth > 1 else requests
    latest = _window_slots(step, window, requests, is_idle)
    # The prompts' pages are counted together, and may be the same ones many times over.
    width = (
        0
        if last is window
        else min(pages_for(max(shape.width, shape.entries) * PAGE_SIZE, PAGE_TOKENS), len(last.storage))
    )
    return Rows(
        positions=step.positions, requests=requests.masked_fill_(is_idle, -1), latest=latest, starts=starts,
        lengths=lengths, seats=seats, longest=width * PAGE_TOKENS, table=_table(step, last.table, width),
    )  # fmt: skip


def _window_slots(step: Step, window: Records, requests: Tensor, is_idle: Tensor) -> Tensor:
    assert window.needs.window is not None
    shape, pages = step.shape, step.singles.tables[window.table]
    seen = step.positions[:, None] + torch.arange(1 - window.needs.window, 1, dtype=torch.int32, device=pages.device)
    columns = (seen // PAGE_SIZE).clamp_(min=0)
    if shape.prompts:
        listed = torch.cat([pages.flatten(), step.prompts.tables[window.table]])
        firsts = torch.arange(shape.singles, device=pages.device) * shape.width
        firsts = torch.cat([firsts, step.prompts.table_starts + pages.numel()])
        pages = listed[(firsts[requests, None] + columns).clamp_(max=len(listed) - 1)]
    else:
        pages = pages.gather(1, columns.long().view(len(pages), -1)).view_as(columns)
    return (seen % PAGE_SIZE).add_(pages, alpha=PAGE_SIZE).masked_fill_((seen < 0) | is_idle[:, None], -1)


def _table(step: Step, number: int, width: int) -> Tensor:
    """[singles + prompts, width]. Past its own pages a row has any numbers, which nothing reads."""
    singles = step.singles.tables[number, :, :width]
    if not step.shape.prompts:
        return singles
    places = step.prompts.table_starts[:-1, None] + torch.arange(width, device=singles.device)
    prompts = step.prompts.tables[number][places.clamp_(max=step.shape.entries - 1)]
    return torch.cat([functional.pad(singles, (0, width - singles.shape[1])), prompts])
