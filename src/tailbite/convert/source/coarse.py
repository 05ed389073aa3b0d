"""A CPU's integer products in the place of linear layers, where an error of a hundredth does no harm."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tailbite.convert.source.driver import replaced
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.source.model import Source


@contextmanager
def coarsely_loaded(source: Source, names: list[str], layers: Iterable[SourceLayer]) -> Iterator[None]:
    """As `source.loaded`, but these layers' weights are held in 10 bits, if the processor multiplies those quickly."""
    from tailbite.runtime.simd import vector_bits  # not before, since these bring numba
    from tailbite.trellis.linear.cpu_dense import CoarseLinear

    paths = [layer.path for layer in layers] if vector_bits() else []
    modules: dict[str, Any] = {f"{path}.weight": source.model.get_submodule(path) for path in paths}
    with (
        source.loaded([name for name in names if name not in modules]),
        replaced({module: CoarseLinear(source.read(name), module.bias) for name, module in modules.items()}),
    ):
        yield
