import torch

from tailbite.bench import server, shapes


def test_the_suite_runs_every_load(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "small", ("llama", (1, 128, 128, 4, 2, 32, 384, 512), {}))
    monkeypatch.setitem(server.LOADS, "cpu", ("small", 2, [server.Case(1, 1, 8, 4), server.Case(3, 4, 8, 4)]))
    results = list(server.server(torch.device("cpu")))
    assert [result.case for result in results] == [f"{n} x 8 in and 4 out, batch 2" for n in (1, 3)]
    assert [[rival.name for rival in result.rivals] for result in results] == [["the engine alone"], []]
    assert all("tokens/s" in result.note for result in results)
