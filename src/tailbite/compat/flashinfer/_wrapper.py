"""What the three batch wrappers share: a plan on the device, in the caller's buffers when CUDA graphs replay it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailbite.attention import Mask, PagedKV, RaggedKV
from tailbite.attention.checks import KV
from tailbite.compat.flashinfer._arguments import (
    LAYOUTS,
    Cache,
    Result,
    check_array,
    choice,
    pages_of,
    positive,
    shown,
    unpaged,
)
from tailbite.compat.flashinfer._batch import Array, Batch, Shapes
from tailbite.compat.flashinfer._variant import LOG2_E, Variant, capturing
from tailbite.errors import InputError
from tailbite.runtime.checks import checks_gpu_indices
from tailbite.runtime.replay import is_eager, replayed


class PlannedBatch(NamedTuple):
    batch: Batch
    shapes: Shapes
    variant: Variant
    split: bool
    tensors: dict[str, Tensor]  # batch.arrays on the device
    mask: Mask | None


class Wrapper:
    def __init__(
        self, workspace: Tensor, kv_layout: str, use_cuda_graph: bool, max_total_num_rows: int | None,
        **buffers: tuple[str, Tensor | None],
    ) -> None:  # fmt: skip
        """`buffers` gives, for each role in Batch.arrays, the caller's name for its buffer and the buffer."""
        if not isinstance(workspace, Tensor):
            raise InputError(f"the workspace buffer must be a tensor on the device to use, not {shown(workspace)}")
        self.device = workspace.device
        self._layout = choice("kv_layout", kv_layout, LAYOUTS)
        self._planned: PlannedBatch | None = None
        self._names = {role: name for role, (name, _) in buffers.items()}
        self._buffers = self._checked_buffers(buffers) if use_cuda_graph else {}
        self._most_rows = None if max_total_num_rows is None else positive("max_total_num_rows", max_total_num_rows)
        self._captured_count: int | None = None  # of the pages or tokens in the cache that a graph holds

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return bool(self._buffers)

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Does nothing: the kernels take their scratch memory from torch."""

    def end_forward(self) -> None:
        """Does nothing: a plan lasts until the next one."""

    @torch.inference_mode(False)  # or no plan outside that mode could write the lengths
    def _checked_buffers(self, given: dict[str, tuple[str, Tensor | None]]) -> dict[str, Tensor]:
        requests = max(len(check_array(*given["kv_indptr"])) - 1, 0)
        sizes = {"last_page_len": requests, "indices": None}
        buffers = {}
        for role, (name, buffer) in given.items():
            if buffer is None and role in ("mask", "mask_indptr"):
                continue
            if role != "mask":
                buffer = check_array(name, buffer, sizes.get(role, requests + 1))
            elif not isinstance(buffer, Tensor) or buffer.dtype != torch.uint8 or buffer.ndim != 1:
                raise InputError(f"{name} must be uint8 [bytes], not {shown(buffer)}")
            if buffer.device != self.device or not buffer.is_contiguous():
                raise InputError(f"{name} must be contiguous and on {self.device} like the workspace buffer")
            buffers[role] = buffer
        if "indices" in given:
            buffers["lengths"] = torch.zeros(requests, dtype=torch.int32, device=self.device)
        return buffers

    def _install(
        self, batch: Batch, shapes: Shapes, variant: Variant, split: bool, max_total_num_rows: int | None = None
    ) -> None:
        """All checks come before the first copy, so a refused plan leaves the last one as it was."""
        if self._buffers:
            most_rows = self._most_rows if self._planned else max_total_num_rows or self._most_rows or batch.rows
            self._check_fit(batch, most_rows or 0)
            self._most_rows = most_rows
            tensors = {role: self._buffers[role] for role in batch.arrays}
            for role, array in batch.arrays.items():
                tensors[role][: len(array)].copy_(_tensor(array), non_blocking=isinstance(array, np.ndarray))
        else:
            tensors = _upload(_with_room(batch.arrays), self.device)
        tensors.pop("last_page_len", None)  # the lengths say it
        mask = Mask(tensors["mask"], tensors["mask_indptr"]) if "mask" in tensors else None
        self._planned = PlannedBatch(batch, shapes, variant, split, tensors, mask)

    def _check_fit(self, batch: Batch, most_rows: int) -> None:
        requests = len(self._buffers["kv_indptr"]) - 1
        if len(batch.lengths) != requests:
            raise InputError(
                f"{self._names['kv_indptr']} fixes the batch size at {requests}, but the plan has {len(batch.lengths)}"
            )
        if batch.rows > most_rows:
            raise InputError(
                f"qo_indptr has {batch.rows} rows, but the graph has room for {most_rows}; "
                "plan the largest batch first, or give max_total_num_rows"
            )
        for role, array in batch.arrays.items():
            if role not in self._buffers:
                raise InputError(f"a mask with use_cuda_graph=True needs {self._names[role]} in the constructor")
            if len(array) > len(self._buffers[role]):
                raise InputError(
                    f"{self._names[role]} has {len(self._buffers[role])} entries, but the plan needs {len(array)}"
                )
        if self._captured_count is not None:
            batch.check_reach(self._captured_count)  # a replay passes through no check of ours

    def _plan(self) -> PlannedBatch:
        if self._planned is None:
            raise InputError("there is no plan yet; call plan() before run() or forward()")
        return self._planned

    def _overwrite(self, variant: Variant) -> None:
        self._planned = self._plan()._replace(variant=variant)

    def _run_paged(self, q: Tensor, cache: Cache, window_left: int | None, **options: Any) -> Result:
        plan = self._plan()
        if window_left is not None and max(window_left, -1) != plan.variant.window_left:
            raise InputError(f"window_left is {window_left}, but was planned as {plan.variant.window_left}")
        parts = cache if type(cache) is tuple and len(cache) == 2 else (cache,)
        return self._run(q, parts, 0, lambda: self._paged(cache), options)

    def _paged(self, cache: Cache) -> PagedKV:
        plan, pages = self._plan(), pages_of(cache, self._layout)
        shapes, tensors = plan.shapes, plan.tensors
        self._check_cache("paged_kv_cache", pages.keys.data, pages.values.data, (shapes.page_size, shapes.kv_heads))
        return PagedKV(pages, tensors["indices"], tensors["lengths"], table_starts=tensors["kv_indptr"])

    def _run_ragged(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Result:
        return self._run(q, (k, v), LAYOUTS.index(self._layout), lambda: self._ragged(k, v), options)

    def _ragged(self, k: Tensor, v: Tensor) -> RaggedKV:
        plan, (k, v) = self._plan(), unpaged(k, v, self._layout)
        self._check_cache("k and v", k, v, (plan.shapes.kv_heads,))
        return RaggedKV(k, v, plan.tensors["kv_indptr"])

    def _check_cache(self, name: str, k: Tensor, v: Tensor, middle: tuple[int, ...]) -> None:
        """k and v: [count, *middle, size]."""
        batch, shapes = self._plan()[:2]
        count = k.shape[0]
        if k.dtype != shapes.kv_type or v.dtype != shapes.kv_type:
            raise InputError(f"{name}: {k.dtype} and {v.dtype}, but kv_data_type was planned as {shapes.kv_type}")
        key_shape, value_shape = (count, *middle, shapes.key_size), (count, *middle, shapes.value_size)
        if k.shape != key_shape or v.shape != value_shape or k.device != self.device:
            raise InputError(
                f"{name}: the plan needs {list(key_shape)} and {list(value_shape)} on {self.device}, but kv_layout "
                f"{self._layout} gives {list(k.shape)} and {list(v.shape)} on {k.device} (all written as NHD)"
            )
        batch.check_reach(count)
        if self._buffers and capturing(self.device):
            self._captured_count = count

    def _run(
        self, q: Tensor, cache: tuple[Any, ...], axis: int, view: Callable[[], KV], options: dict[str, Any]
    ) -> Result:
        """`view` checks the cache's tensors, whose `axis` counts their pages or tokens."""
        batch, shapes, variant, split, tensors, _ = self._plan()
        # The base is changed last, since a replay holds kernels alone.
        in_base_2 = choice("lse_base", options.pop("lse_base", "log2"), ("log2", "ln")) == "log2"
        graphed = bool(self._buffers)
        if (
            is_eager(q)
            and not checks_gpu_indices()
            and not (graphed and capturing(self.device))
            and _has_room(cache, axis, batch.reach)
        ):
            key = (type(self), self._layout, graphed, batch.rows, shapes, variant.key, split, *tensors)
            inputs = (q, *cache, *tensors.values(), *options.values())
            result = replayed(key, inputs, lambda: self._attend(q, view(), options))
        else:
            result = self._attend(q, view(), options)
        lse = options["lse"] if isinstance(result, Tensor) else result[1]
        if lse is not None and in_base_2:
            lse *= LOG2_E
        return result

    def _attend(self, q: Tensor, kv: KV, options: dict[str, Any]) -> Result:
        batch, shapes, variant, split, tensors, mask = self._plan()
        query_starts = tensors.get("qo_indptr")
        shape = (batch.rows, shapes.qo_heads, shapes.key_size)
        if not isinstance(q, Tensor) or q.shape != shape:
            # A graph's q has room for its largest plan.
            padded = self._buffers and query_starts is not None and isinstance(q, Tensor)
            if not (padded and q.shape[1:] == shape[1:] and q.shape[0] > batch.rows):
                raise InputError(f"q must be {list(shape)}, as planned, not {shown(q)}")
        if q.dtype != shapes.q_type:
            raise InputError(f"q is {q.dtype}, but q_data_type was planned as {shapes.q_type}")
        return variant.attend(
            q, kv, shapes.out_type, query_starts=query_starts, mask=mask, split=split, lse_base="ln", **options
        )


def _has_room(cache: tuple[Any, ...], axis: int, reach: int) -> bool:
    """The one check of a cache that differs between plans of one shape."""
    shape = cache[0].shape if cache and isinstance(cache[0], Tensor) else ()
    return len(shape) > axis and shape[axis] >= reach


def may_split(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Both options ask for bits that do not depend on the batch, which an undivided request has."""
    return not disable_split_kv and (fixed_split_size is None or fixed_split_size <= 0)


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)) if isinstance(array, np.ndarray) else array


def _with_room(arrays: dict[str, Array]) -> dict[str, Array]:
    """A decode's table is rounded up by at most a sixteenth, so that step after step has the shapes of one replay."""
    if "qo_indptr" in arrays:
        return arrays
    table = arrays["indices"]
    spare = -len(table) % (1 << max(len(table).bit_length() - 5, 0))
    padded = np.pad(table, (0, spare)) if isinstance(table, np.ndarray) else torch.nn.functional.pad(table, (0, spare))
    return arrays | {"indices": padded}


def _upload(arrays: dict[str, Array], device: torch.device) -> dict[str, Tensor]:
    """Copies that the caller cannot change. Those from the host travel together."""
    host = {role: array for role, array in arrays.items() if isinstance(array, np.ndarray)}
    joined = _tensor(np.concatenate(list(host.values()))).to(device, non_blocking=True)
    tensors = dict(zip(host, joined.split([len(array) for array in host.values()]), strict=True))
    for role, array in arrays.items():
        if isinstance(array, Tensor):
            tensors[role] = array.to(device, copy=True, memory_format=torch.contiguous_format)
    return tensors
