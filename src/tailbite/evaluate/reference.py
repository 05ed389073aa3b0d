"""The original model's predictions on some rows, for any number of models to be compared with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.placement import check_fits
from tailbite.convert.blocks import BlockRunner
from tailbite.convert.ranks import Ranks
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source

_BATCH = 1024  # tokens


class Recorded:
    """The last block's outputs in fp32, found with one block in memory at a time. Logits are made from them anew.

    Raises UnsupportedError for a model that the converter cannot drive, and CapacityError for rows that are too long.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device, length: int) -> None:
        self._source = source = Source(checkpoint, device, torch.float32)
        self._ends = source.end_names()
        self.nbytes = 4 * source.count(self._ends)  # while it gives logits
        block = 4 * max(source.count(source.names(path)) for path in source.block_paths)
        # A row passes a block whole. A CPU's fused attention holds only its mask; any other may hold all scores.
        is_fused = device.type == "cpu" and source.config._attn_implementation == "sdpa"
        scores = (
            12 * max(length, _BATCH) * length * (1 if is_fused else getattr(source.config, "num_attention_heads", 1))
        )
        check_fits(f"a block of the reference and rows of {length} tokens", block + self.nbytes + scores, device)
        self._driver = Driver(source)
        self._driver.check_length(length)
        self._states: list[torch.Tensor] = []  # for each row

    @torch.no_grad()
    def record(self, rows: torch.Tensor, advance: Callable[[float], None]) -> None:
        """`advance` is told of tokens done."""
        source = self._source
        runner = BlockRunner(self._driver, rows, Ranks(source.device).alone(), _BATCH)
        for index in source.in_turn(range(len(source.blocks))):
            with source.loaded_block(index):
                runner.advance(index)
            advance(rows.numel() / len(source.blocks))
        self._states = [row for batch in runner.hidden for row in batch.split(1)]

    @contextmanager
    def at_hand(self) -> Iterator["Recorded"]:
        with self._source.loaded(self._ends):
            yield self

    def logits(self, row: int, columns: slice) -> torch.Tensor:
        return self._driver.logits(self._states[row][:, columns].to(self._source.device))
