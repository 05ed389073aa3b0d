"""A Decoder with its checkpoint's draft layer, which the model's own family builds."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel

from tailbite.checkpoint.draft_layer import read_draft_layer
from tailbite.checkpoint.origin import source_of
from tailbite.errors import UnsupportedError
from tailbite.families.choice import fused
from tailbite.families.parts import NotFused, Parts
from tailbite.layers.decoder import Decoder
from tailbite.layers.draft import DraftLayer
from tailbite.layers.shortlist import Shortlist

draft_layers: "WeakKeyDictionary[PreTrainedModel, PreTrainedModel]" = WeakKeyDictionary()  # by model


def with_draft_layer(model: PreTrainedModel, decoder: Decoder) -> Decoder:
    """The layer's weights are read once, and stay for as long as the model does."""
    if set(decoder.devices) != {decoder.device}:
        raise UnsupportedError('a model on several devices cannot run its draft layer; use the draft "lookup"')
    draft = draft_layers.get(model)
    if draft is None or (draft.model.norm.weight.device, draft.model.norm.weight.dtype) != (model.device, model.dtype):
        draft = read_draft_layer(model, source_of(model))
    draft.model.embed_tokens, draft.lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    try:
        own, parts = fused(draft), Parts(draft)
    except NotFused as reason:
        raise UnsupportedError(f'the draft layer cannot be run, since {reason}; use the draft "lookup"') from None
    draft_layers[model] = draft
    (block,), norms = own.blocks, (parts.norm(draft.embedding_norm), parts.norm(draft.state_norm))
    mixer: Any = block.mixer
    block = replace(block, mixer=replace(mixer, rope=decoder.ropes[0]))
    joint, norm = parts.linear(draft.joint), parts.norm(draft.model.norm)
    shortlist = Shortlist(decoder.head, decoder.device)
    return replace(decoder, draft=DraftLayer(*norms, joint, block, norm, shortlist))
