"""What a conversion will take: memory and disk from the shapes, and time from a moment's trial of the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tailbite.convert.blocks import batch_tokens, states_stay_on_device
from tailbite.convert.calibration.sampling import writing_bytes
from tailbite.convert.calibration.text import held_out_count
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.rounding import matrix
from tailbite.convert.rounding.hessian import panel_width
from tailbite.convert.rounding.sensitivity import panel_limit, stashed_runs
from tailbite.convert.rounding.tuning import STASH_ON_DEVICE, STEP_TOKENS, factor_sizes
from tailbite.convert.source.driver import LOGITS_AT_ONCE
from tailbite.convert.source.layer import SourceLayer
from tailbite.errors import CapacityError
from tailbite.runtime.device import free_bytes
from tailbite.trellis.format.packing import POSITIONS, TILE
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.search import search_tiles

_SEARCH_BYTES = {"cpu": 2**26, "cuda": 2**30}
_USEFUL_SHARE = 0.5  # of a large product's speed, that a whole block reaches
_CALL_SECONDS = 1.5e-3  # that Python takes to run one block, however few the tokens
_STEP_SECONDS = 4e-4  # of one step of the rounding on a GPU, beyond its share of the search
_READ_BYTES_A_SECOND = 1e9


@dataclass(frozen=True)
class Text:
    """The calibration text."""

    rows: int
    length: int
    probed_rows: int
    piece: int  # tokens that the model writes in one go; 0 if the text is given


@dataclass(frozen=True)
class Needs:
    """Bytes, for each rank."""

    device: int
    host: int  # beside the device's, if that is a GPU
    disk: int  # of the leader: the output, and the temporary files of all ranks, which may share its disk
    scratch: int  # on the disk of any other


def needs(plan: ConversionPlan, text: Text, ranks: int) -> Needs:
    source, effort, item = plan.source, plan.effort, plan.source.dtype.itemsize
    width, where = source.head.inputs, source.device
    layers = max(source.blocks, key=lambda layers: sum(layer.padded_weights for layer in layers))
    block = max(source.count(source.names(path)) for path in source.block_paths)
    ends = source.count(source.end_names()) * item
    logits = 16 * min(LOGITS_AT_ONCE[where.type], text.rows * text.length * source.vocabulary)
    states = text.rows * text.length * source.state_width * item // ranks
    streams = 1 + effort.corrects
    stays = states_stay_on_device(streams * states, where)

    hessians = sum(4 * inputs**2 for _, inputs in {(layer.path.rpartition(".")[0], layer.inputs) for layer in layers})
    widest = max(layer.outputs for layer in layers) + (8 * width if any(layer.is_expert for layer in layers) else 0)
    batch = min(max(batch_tokens(source), text.length), text.rows * text.length) * (3 * widest + 6 * width) * item
    sizes = [matrix.working_bytes(layer.inputs, layer.outputs) for layer in layers]
    waiting = hessians - 4 * max(layer.inputs for layer in layers) ** 2  # the largest is among the working bytes
    rounding = waiting + max(*sizes, min(sum(sizes), matrix.BATCH_BYTES[where.type]))
    gathering = block * item + hessians + batch
    if effort.corrects:  # beside the rounded block, with a correction's sums in fp64, or its result and the new weights
        sums = max(16 * layer.inputs * min(layer.inputs, layer.outputs) for layer in layers)
        gathering, rounding = gathering + block * item + sums, rounding + block * item + sums // 4
    stages = [streams * states * stays + max(gathering, rounding + _search_bytes(layers, where), ends)]
    if plan.heads:
        stages.append(ends + source.head.padded_weights * item + logits)  # both heads, on the held-out rows
        stages.append(8 * source.head.padded_weights + 8 * width**2 + _search_bytes([source.head], where))

    probed = text.probed_rows * text.length * source.state_width * item
    stash = probed * max(number + len(run) for number, run in enumerate(stashed_runs(len(source.blocks), probed)))
    saved = sum(2 * _output_hessian_entries(plan, layer) for layer in plan.layers)
    moments = sum(14 * _output_hessian_entries(plan, layer) for layer in layers)
    stages.append(2 * probed // ranks + max(ends + logits, block * item + moments + batch))
    size = plan.folder_size
    if effort.tuning_steps:
        inputs = min(STEP_TOKENS, text.rows * text.length) * source.state_width * item * len(source.blocks)
        in_memory = inputs if inputs <= STASH_ON_DEVICE else 0
        work = max(source.head.padded_weights * item + logits, block * item + 3 * batch)
        stages.append(ends + in_memory + states * ranks * stays + work)
        size += inputs - in_memory
    if text.piece:  # which makes do with less, in smaller batches
        model, each = writing_bytes(source, text.piece)
        stages.append(min(model + text.rows * text.length // text.piece * each, int(0.8 * free_bytes(where))))
    host = 2 * block * source.meta(f"{layers[0].path}.weight").itemsize + streams * states * (not stays)
    host += min(text.rows * text.length, source.vocabulary) * source.token_input_width * item
    host += 16 * sum(factor_sizes(plan).values()) if effort.tuning_steps else 0
    memory = (max(stages) + host, 0) if where.type == "cpu" else (max(stages), host)
    return Needs(*memory, saved + max(size, stash), stash // ranks)


def check_memory(plan: ConversionPlan, needed: Needs) -> None:
    for device, size in (plan.source.device, needed.device), (torch.device("cpu"), needed.host):
        if size > (free := free_bytes(device)):
            mend = "free some, or try --effort normal, which needs less" if plan.effort.tuning_steps else "free some"
            raise CapacityError(
                f"the conversion needs about {size / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free; {mend}"
            )


def seconds(plan: ConversionPlan, text: Text, ranks: int) -> float:
    """A rough figure: the stages' arithmetic over the speeds that the device shows now."""
    source, effort, on_gpu = plan.source, plan.effort, plan.source.device.type == "cuda"
    size, blocks = 4096 if on_gpu else 512, len(source.blocks)
    square = torch.ones(size, size, dtype=source.dtype, device=source.device)
    flops = _USEFUL_SHARE * 2 * size**3 / _timed(lambda: square @ square, source.device)
    tiles = torch.randn(2048 if on_gpu else 32, POSITIONS, generator=torch.Generator().manual_seed(0)).to(source.device)
    rate = plan.rates[source.blocks[0][0].key]
    searched = tiles.numel() / _timed(
        lambda: search_tiles(tiles, rate, plan.codebook, prune=effort.prune), source.device
    )

    layers = source.layers
    chosen = getattr(source.config, "num_experts_per_tok", None) or getattr(source.config, "top_k_experts", None) or 1
    experts = max((len(module.routed) for i in range(blocks) for module in source.experts(i).values()), default=1)
    shares = [min(1, chosen / experts) if layer.is_expert else 1 for layer in layers]
    forward = sum(2 * layer.inputs * layer.outputs * share for layer, share in zip(layers, shares, strict=True)) / flops
    hessians = sum(0.7 * layer.inputs**2 * share for layer, share in zip(layers, shares, strict=True)) / flops
    head, calls = 2 * source.head.padded_weights / flops, blocks * _CALL_SECONDS
    tokens, probed = text.rows * text.length, text.probed_rows * text.length

    rounding = 5 * forward + 3 * hessians if effort.corrects else forward + hessians
    shared = tokens * rounding + probed * (4 * forward + 2 * head + hessians * effort.weighs_rates)
    shared += sum(layer.padded_weights for layer in plan.layers) / searched
    alone = 5 * source.count(source.names()) * 2 / _READ_BYTES_A_SECOND
    uncalibrated = sum(layer.padded_weights for layer in source.drafts.layers)
    alone += (uncalibrated + plan.packed_embedding * source.count([source.embedding])) / searched
    alone += on_gpu * sum(max(layer.inputs for layer in unit) / 16 for unit in plan.units) * _STEP_SECONDS
    alone += text.piece and tokens * (forward + head) + text.piece * calls
    alone += effort.tuning_steps * max(min(STEP_TOKENS, tokens // 8) * (3 * forward + 3 * head), 8 * calls)
    alone += held_out_count(tokens) * 2 * (forward + head)
    return shared / ranks + alone


def _search_bytes(layers: list[SourceLayer], device: torch.device) -> int:
    """The search's scratch: about 2 MB for each tile of a step, up to its limit."""
    return min(_SEARCH_BYTES[device.type], sum(padded(layer.outputs) for layer in layers) // TILE * 2**21)


def _output_hessian_entries(plan: ConversionPlan, layer: SourceLayer) -> int:
    return padded(layer.outputs) * panel_width(layer.outputs, panel_limit(plan, layer))


def _timed(call: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(3):  # the first may compile
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
