from types import SimpleNamespace

import pytest
import torch

from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime import device
from tailbite.runtime.device import Card


def card_of(monkeypatch, major, minor, stand_in):
    facts = SimpleNamespace(
        name="A card", major=major, minor=minor, multi_processor_count=9, shared_memory_per_block_optin=227 << 10
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setenv("TAILBITE_CARD", stand_in)
    return device._card.__wrapped__(0)


def test_an_h100_can_stand_in_for_another_card(monkeypatch):
    assert card_of(monkeypatch, 9, 0, "") == device.Card("A card", (9, 0), 9, 227 << 10)
    assert card_of(monkeypatch, 9, 0, " SM_86") == device.Card("A card", (8, 6), 9, 99 << 10)


@pytest.mark.parametrize(("major", "stand_in"), [(9, "sm_75"), (8, "sm_89")])
def test_a_stand_in_that_cannot_run_is_refused(monkeypatch, major, stand_in):
    with pytest.raises(InputError, match="TAILBITE_CARD"):
        card_of(monkeypatch, major, 0, stand_in)


def test_a_card_that_is_too_old_is_refused(monkeypatch):
    with pytest.raises(UnsupportedError, match="sm_75"):
        card_of(monkeypatch, 7, 5, "")


@pytest.mark.parametrize(
    ("capability", "facts"),
    [((8, 6), (0, 0, 0)), ((8, 9), (1, 0, 0)), ((9, 0), (1, 1, 1)), ((10, 0), (1, 1, 0)), ((12, 0), (1, 1, 0))],
)
def test_what_a_card_can_do(capability, facts):
    card = Card("any", capability, 80, 99 << 10)
    assert (card.has_fp8, card.overlaps, card.is_hopper) == facts
