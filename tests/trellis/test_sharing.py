import torch
from trellis_cases import random_layer

from tailbite.trellis.linear.sharing import shared_launches


def test_up_to_three_neighbours_of_one_format_share_a_launch():
    formats = {"a": (2, "mul1"), "b": (3, "mul1"), "c": (3, "mcg")}
    layers = {name: random_layer(128, 128, *form) for name, form in formats.items()} | {"-": torch.eye(128)}
    order = "aaaabbc--a"
    runs = shared_launches([layers[name] for name in order])
    assert [order[run] for run in runs] == ["aaa", "a", "bb", "c", "-", "-", "a"]
    assert shared_launches([]) == []
