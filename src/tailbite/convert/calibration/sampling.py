"""Calibration text written by the model itself: the one phase that holds the whole model."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer

from tailbite.convert.calibration.openings import openings
from tailbite.convert.calibration.text import Rows, check_tokens, held_out_count
from tailbite.convert.source.coarse import coarsely_loaded
from tailbite.convert.source.model import Source
from tailbite.errors import CapacityError, InputError
from tailbite.runtime.device import free_bytes

# A model's own text lacks the rare tokens and odd turns of real text, so this share of the tokens is drawn blindly.
_RANDOM_SHARE = 1 / 16
_FEWEST_PIECES = 8  # below this batch, writing takes longer than all the rest


def writing_bytes(source: Source, piece: int) -> tuple[int, int]:
    """The memory for the model, and for each piece of `piece` tokens that it writes."""
    cached = sum(layer.outputs for layer in source.layers if layer.key.endswith(("k_proj", "v_proj")))
    cached = cached or 2 * source.head.inputs * len(source.blocks)
    each = 2 * piece * cached * source.dtype.itemsize + 16 * source.vocabulary  # twice, for windows' growing caches
    return source.count(source.text_names()) * source.dtype.itemsize, each


def pieces_at_once(source: Source, pieces: int, piece: int) -> int:
    """How many pieces can be written side by side, given the memory left beside the model."""
    (needed, each), free = writing_bytes(source, piece), free_bytes(source.device)
    least = needed + min(pieces, _FEWEST_PIECES) * each
    if least > 0.9 * free:
        raise CapacityError(
            f"writing calibration text needs the whole model, {least / 0.9e9:.1f} GB, and {source.device} has "
            f"{free / 1e9:.1f} GB free; give a text file with --calibration, which needs one block at a time"
        )
    fits = int((0.9 * free - needed) // each)
    # A power of two, so that a little more or less free memory does not change the batches, and so the text.
    return pieces if fits >= pieces else 1 << fits.bit_length() - 1


def write_rows(
    source: Source,
    tokenizer: PreTrainedTokenizerBase,
    *,
    rows: int,
    length: int,
    piece: int,
    seed: int,
    sparing: bool = False,
    advance: Callable[[int, int], None],
) -> Rows:
    """int64 [rows, length]: pieces sampled side by side, which is fast, then joined into rows, which are long.

    A few more pieces are held out, each as a row. A `sparing` effort writes so little that it holds out twice the
    share. It also lets the CPU round the weights, which changes the text but not its kind.
    """
    used = -(-rows * length // piece)
    pieces = used + held_out_count(2 * used if sparing else used)
    batch = pieces_at_once(source, pieces, piece)
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.full((pieces, piece), -1)  # -1 is left to the model
    for row, opening in zip(tokens, openings(tokenizer, pieces, source.vocabulary, seed), strict=True):
        check_tokens(opening, source.vocabulary)
        row[: len(opening[: piece // 2])] = torch.tensor(opening[: piece // 2])
    spare = torch.rand(pieces - used, piece, generator=torch.Generator().manual_seed(seed ^ 1 << 31))
    draws = torch.cat([torch.rand(used, piece, generator=generator), spare])

    # cuDNN's attention plans anew for each length, which takes longer than the step that it is for.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    names, layers = source.text_names(), [*source.layers, source.head]
    with coarsely_loaded(source, names, layers) if sparing else source.loaded(names), sdpa_kernel(backends):
        done = 0
        for given, luck in zip(tokens.split(batch), draws.split(batch), strict=True):
            text = given.to(source.device)
            for _ in _fill(source, text, luck.to(source.device)):
                done += len(text)
                advance(done, pieces * (piece - 1))
            given.copy_(text)
    joined = tokens.flatten()[: rows * length].view(rows, length)
    return Rows(_with_noise(joined, source.vocabulary, generator), tokens[used:])


def _fill(source: Source, text: torch.Tensor, draws: torch.Tensor) -> Iterator[None]:
    """Sample the entries of `text` that are -1, each from its own uniform draw. Yields after each position."""
    # Newer releases of transformers have renamed both the argument and the result.
    accepted = inspect.signature(source.model.forward).parameters
    keyword = "cache" if "cache" in accepted else "past_key_values"
    cache, finite = None, torch.ones((), dtype=torch.bool, device=text.device)
    for position in range(1, text.shape[1]):
        last = text[:, position - 1, None]
        # Some models, such as Bamba, do not count the cache's tokens, and would put every one at position 0.
        place = {"position_ids": torch.full_like(last, position - 1)} if "position_ids" in accepted else {}
        with source.blamed("to write text", "try --calibration"):
            output = source.model(input_ids=last, use_cache=True, **place, **{keyword: cache})
        if (cache := getattr(output, keyword, None)) is None:
            raise source.unsupported("it has no key-value cache to write text with; try --calibration")
        if position == 1:
            _reserve(cache, text.shape[1])
        cumulative = output.logits[:, -1].softmax(-1, dtype=torch.float32).cumsum_(-1)
        finite &= cumulative[:, -1].isfinite().all()
        drawn = torch.searchsorted(cumulative, draws[:, position, None] * cumulative[:, -1:])[:, 0]
        given = text[:, position]
        text[:, position] = torch.where(given < 0, drawn.clamp(max=source.vocabulary - 1), given)
        yield
    if not finite:
        raise InputError(f"{source.checkpoint.folder} computes NaN or infinite logits; restore the model")


class _ReservedLayer(DynamicLayer):
    """A cache layer that grows into memory set aside once. Its base copies all that it holds at every step."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self._keys, self._values = (x.new_empty(*x.shape[:2], length, x.shape[3]) for x in (keys, values))
        self.update(keys, values)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        self._keys[:, :, start:stop], self._values[:, :, start:stop] = keys, values
        self.keys, self.values = self._keys[:, :, :stop], self._values[:, :, :stop]
        return self.keys, self.values


def _reserve(cache: Any, length: int) -> None:
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _ReservedLayer(layer.keys, layer.values, length)


def _with_noise(rows: torch.Tensor, vocabulary: int, generator: torch.Generator) -> torch.Tensor:
    # At the end of each row, where no natural text has to follow them.
    count = int(rows.shape[1] * _RANDOM_SHARE)
    rows[:, rows.shape[1] - count :] = torch.randint(vocabulary, (len(rows), count), generator=generator)
    return rows
