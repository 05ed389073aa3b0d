"""From the option `draft` to a drafter."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from transformers import PreTrainedModel

from tailbite.attention.checks import MAX_LENGTH
from tailbite.cache import Bits
from tailbite.checkpoint.origin import check_same_vocabulary, origin_of
from tailbite.checkpoint.placement import module_bytes
from tailbite.engine.buckets import DEPTHS
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.drafts.drafting import Drafting
from tailbite.engine.drafts.layer import OwnLayer
from tailbite.engine.drafts.lookup import Lookup
from tailbite.engine.drafts.smaller import SmallerModel
from tailbite.engine.runner import FusedRunner, shared_memory
from tailbite.errors import CapacityError, InputError, TailbiteError, UnsupportedError
from tailbite.families.choice import decoder_of
from tailbite.families.draft_layer import with_draft_layer
from tailbite.families.lengths import context_length, rotary_switch
from tailbite.layers.decoder import Decoder
from tailbite.memory.shared import SharedMemory

KINDS = ("auto", "none", "lookup", "mtp")
_MOST_COMPUTED = 7  # drafts of a smaller model
# Drafts of a draft layer; and with recurrent states, which go through so many tokens again at each step.
_MOST_LOGGED = 4
_BLOCKS_SHARE = 0.35  # of a step on a GPU that goes to launches, whatever the size of the weights


class Room(NamedTuple):
    """That of the model's own cache, which a smaller model's follows."""

    bits: Bits
    tokens: int | None
    batch: int
    longest: int


class Drafts(NamedTuple):
    """`decoder` is the one to run, and its memory must be able to take back `most` tokens."""

    decoder: Decoder
    most: int
    drafter: Callable[[Room], Drafter]
    own_memory: Callable[[Bits, int | None, int], SharedMemory] | None = None  # by bits, tokens and batch

    def start(self, runner: FusedRunner, model: PreTrainedModel, room: Room) -> Drafting:
        return Drafting(runner, self.drafter(room), Costs.of(self.decoder), rotary_switch(model.config))


Draft: TypeAlias = str | PreTrainedModel | Drafts | None


@torch.inference_mode()
def drafts_for(model: PreTrainedModel, decoder: Decoder | None, draft: Draft) -> Drafts | None:
    """ "auto" takes the best that needs no other model, or none. What it has made is given back as it is."""
    if isinstance(draft, Drafts):
        return draft
    if not (draft is None or isinstance(draft, PreTrainedModel) or draft in KINDS):
        raise InputError(f'draft must be None, "auto", "lookup", "mtp" or a loaded model, not {draft!r:.80}')
    if draft is None or draft == "none" or (draft == "auto" and decoder is None):
        return None
    if decoder is None:
        raise UnsupportedError("drafts need a model that is fused, with a KVCache or no cache; leave out draft")
    most = _most_drafts(decoder, DEPTHS[-1] - 1)
    if isinstance(draft, PreTrainedModel):
        return _by_smaller(model, decoder, draft, most)
    if draft == "mtp":
        return _by_layer(model, decoder)
    if draft == "auto" and decoder.device.type == "cuda":  # a CPU pays too much for each row
        with suppress(TailbiteError):
            return _by_layer(model, decoder)
    return Drafts(decoder, most, lambda _: Lookup(most, decoder.device))


def _most_drafts(decoder: Decoder, most: int) -> int:
    return min(most, _MOST_LOGGED) if any(each.recurrent for each in decoder.needs(trials=0)) else most


def _by_layer(model: PreTrainedModel, decoder: Decoder) -> Drafts:
    decoder = with_draft_layer(model, decoder)
    assert decoder.draft is not None
    shortlist, head = decoder.draft.shortlist, module_bytes(model.get_output_embeddings()) / _step_bytes(model)
    cost = 1.5 / len(decoder.blocks) + shortlist.share * head
    return Drafts(decoder, _MOST_LOGGED, lambda _: OwnLayer(_MOST_LOGGED, cost, shortlist))


def _by_smaller(model: PreTrainedModel, decoder: Decoder, smaller: PreTrainedModel, most: int) -> Drafts:
    check_same_vocabulary(origin_of(model), origin_of(smaller))
    if (own := decoder_of(smaller)) is None:
        raise UnsupportedError(f"{type(smaller).__name__} is not fused, so it cannot draft; use another drafter")
    if own.device != decoder.device:
        raise InputError(f"the drafter is on {own.device}, but the model on {decoder.device}; load both onto one")
    launches = _BLOCKS_SHARE * len(own.blocks) / len(decoder.blocks) if decoder.device.type == "cuda" else 0
    most = _most_drafts(own, min(most, _MOST_COMPUTED))
    maker = partial(
        SmallerModel, most=most, cost=launches + _step_bytes(smaller) / _step_bytes(model),
        context=context_length(smaller.config) or MAX_LENGTH, vocabulary=min(own.vocabulary, decoder.vocabulary),
    )  # fmt: skip

    own_memory = partial(shared_memory, own, undo=most + 1)

    def drafter(room: Room) -> Drafter:
        try:
            memory = own_memory(room.bits, room.tokens, room.batch)
        except CapacityError as error:
            raise CapacityError(f"the drafter does not fit beside the model: {error}") from None
        return maker(FusedRunner(own, memory, batch=room.batch, longest=room.longest, drafts=1), memory)

    return Drafts(decoder, most, drafter, own_memory)


def _step_bytes(model: PreTrainedModel) -> int:
    body = module_bytes(model.get_decoder()) - module_bytes(model.get_input_embeddings())
    return body + module_bytes(model.get_output_embeddings())
