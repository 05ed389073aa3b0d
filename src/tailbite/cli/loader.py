"""From the options of loading to a model."""

from typing import TYPE_CHECKING

from tailbite.cli.options import Loading

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Loader:
    """Making it checks all that can be checked without reading a weight, so that a refusal comes at once."""

    def __init__(self, model: str, loading: Loading) -> None:
        from tailbite.cache.formats import parse_bits
        from tailbite.checkpoint.folder import Checkpoint
        from tailbite.checkpoint.lora import Adapter
        from tailbite.checkpoint.placement import requested

        self._loading = loading
        self.cache_bits = parse_bits(16 if loading.cache_bits is None else loading.cache_bits)
        self.cache_tokens = loading.cache_tokens
        requested(loading.device, loading.device_map)
        self.checkpoint = Checkpoint(model)
        self.config = self.checkpoint.config  # an unsupported architecture is named before its tokenizer fails
        self._adapter = None if loading.lora is None else Adapter(loading.lora, self.config)
        self.tokenizer = self.checkpoint.tokenizer()

    def load(self) -> "PreTrainedModel":
        from tailbite.checkpoint.loading import load

        loading = self._loading
        return load(self.checkpoint, device=loading.device, device_map=loading.device_map, lora=self._adapter)
