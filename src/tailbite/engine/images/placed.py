"""An image among the tokens of a prompt, and what it changes for the chunks of that prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tailbite.layers.decoder import Decoder
from tailbite.memory.sequence import Chunk
from tailbite.memory.step import ImageRows, Step, send


@dataclass(eq=False)
class PlacedImage:
    places: np.ndarray  # of the tokens that its embeddings replace
    mark: int  # below zero, and the same only for the same pixels; it stands for those tokens in the index of prefixes
    embed: Callable[[], list[Tensor]]  # see Vision.embed
    grid: tuple[int, int] | None
    two_way: bool
    shift: int  # Chunk.shift after it
    _embedded: list[Tensor] | None = None

    def __post_init__(self) -> None:
        self.start, self.stop = int(self.places[0]), int(self.places[-1]) + 1

    def take(self, first: int, last: int) -> list[Tensor]:
        """Those rows of its embeddings. The tower runs for the first chunk, and the last one frees its results."""
        embedded = self._embedded or self.embed()
        assert len(embedded[0]) == len(self.places), "the tower and the image processor disagree"
        self._embedded = embedded if last < len(self.places) else None
        return [tensor[first:last] for tensor in embedded]


def with_images(chunk: Chunk, images: Sequence[PlacedImage]) -> Chunk:
    stop = chunk.start + len(chunk.tokens)
    shift = next((image.shift for image in reversed(images) if image.stop <= chunk.start), 0)
    return chunk._replace(
        shift=shift, images=[each for each in images if each.start < stop and chunk.start < each.stop]
    )


def uncut(images: Sequence[PlacedImage], start: int, count: int) -> int:
    """The nearest count of tokens from `start` whose last does not leave an image that looks both ways unfinished."""
    for image in images:
        if image.two_way and image.start < start + count < image.stop:
            return (image.start if image.start > start else image.stop) - start
    return count


def inputs_with_images(decoder: Decoder, step: Step, chunks: Sequence[Chunk]) -> tuple[list[Tensor], Step]:
    """`Decoder.inputs` for a step that has no idle rows, and the step with its `images`."""
    device, total = decoder.device, step.shape.rows
    positions, ahead = np.zeros((total, 3), np.int32), np.zeros(total, np.int32)
    rows, embedded, row = [], [], 0
    for chunk in chunks:
        count = len(chunk.tokens)
        own = positions[row : row + count]
        own[:] = (indices := np.arange(chunk.start, chunk.start + count))[:, None] + chunk.shift
        for image in chunk.images:
            first, last = np.searchsorted(image.places, [chunk.start, chunk.start + count])
            inside = image.places[first:last] - chunk.start
            rows.append(row + inside)
            embedded.append(image.take(first, last))
            if image.two_way:
                ahead[row + inside] = image.stop - 1 - indices[inside]
            if image.grid:
                own[inside] = image.stop + image.shift - max(image.grid)
                own[inside, 1:] += np.stack(np.divmod(np.arange(first, last), image.grid[1]), 1)
                own[indices >= image.stop] = indices[indices >= image.stop, None] + image.shift
        row += count
    has_grid = any(image.grid for chunk in chunks for image in chunk.images)
    inputs = decoder.inputs(replace(step, positions=send(positions, device)) if has_grid else step)
    embeddings, *added = (torch.cat(parts).to(inputs[0]) for parts in zip(*embedded, strict=True))
    images = ImageRows(send(np.concatenate(rows), device), added, send(ahead, device) if ahead.any() else None)
    inputs[0].index_copy_(0, images.rows, embeddings)
    return inputs, replace(step, images=images)
