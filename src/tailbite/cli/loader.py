"""From the options of loading to a model."""

from pathlib import Path
from typing import TYPE_CHECKING

from tailbite.cli.options import Loading
from tailbite.cli.output import note
from tailbite.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from tailbite.checkpoint.folder import Checkpoint
    from tailbite.engine.drafts.choice import Draft


class Loader:
    """Making it checks all that can be checked without reading a weight, so that a refusal comes at once."""

    def __init__(self, model: str, loading: Loading) -> None:
        from tailbite.cache.formats import parse_bits
        from tailbite.checkpoint.draft_layer import draft_layer_names
        from tailbite.checkpoint.folder import Checkpoint
        from tailbite.checkpoint.lora import Adapter
        from tailbite.checkpoint.placement import requested
        from tailbite.engine.drafts.choice import KINDS

        self._loading = loading
        self.cache_bits = parse_bits(16 if loading.cache_bits is None else loading.cache_bits)
        self.cache_tokens = loading.cache_tokens
        self._request = requested(loading.device, loading.device_map)
        self.checkpoint = Checkpoint(model)
        self.config = self.checkpoint.config  # an unsupported architecture is named before its tokenizer fails
        self._adapter = None if loading.lora is None else Adapter(loading.lora, self.config)
        self.tokenizer = self.checkpoint.tokenizer()
        self._drafter = None if loading.draft.lower() in KINDS else self._checked_drafter(loading.draft)
        if loading.draft.lower() == "mtp":
            draft_layer_names(self.checkpoint)

    def _checked_drafter(self, name: str) -> "Checkpoint":
        from tailbite.checkpoint.folder import Checkpoint
        from tailbite.checkpoint.origin import check_same_vocabulary

        if "/" not in name and not Path(name).exists():
            raise InputError(f"--draft takes auto, none, lookup, mtp or a model, and there is no folder {name!r:.80}")
        drafter = Checkpoint(name)
        check_same_vocabulary((self.config, self.checkpoint.folder), (drafter.config, drafter.folder))
        return drafter

    def load(self) -> "PreTrainedModel":
        from tailbite.checkpoint.loading import load
        from tailbite.cli.spilling import on_host, with_host

        request, keep_free = with_host(
            self.checkpoint, self._request, self.cache_bits, self.cache_tokens, self._drafter
        )
        model = load(self.checkpoint, device_map=request, lora=self._adapter, keep_free=keep_free)
        if line := on_host(model, was_asked=request is self._request):
            note(line)
        return model

    def load_draft(self, model: "PreTrainedModel") -> "Draft":
        from tailbite.checkpoint.loading import load

        return self._loading.draft.lower() if self._drafter is None else load(self._drafter, device=model.device)
