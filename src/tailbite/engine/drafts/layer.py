"""Drafts by the checkpoint's own draft layer. The runner has it write them; this keeps its shortlist up to date."""

from array import array
from collections.abc import Sequence

import numpy as np

from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.request import Request
from tailbite.layers.shortlist import Shortlist


class OwnLayer(Drafter):
    def __init__(self, most: int, cost: float, shortlist: Shortlist) -> None:
        super().__init__(most, cost)
        self._shortlist = shortlist
        self._seen: dict[Request, int] = {}

    def propose(self, requests: Sequence[Request], count: int) -> None:
        added = array("i")
        for request in requests:
            added += request.tokens[self._seen.get(request, 0) :]
            self._seen[request] = len(request.tokens)
        self._shortlist.follow(np.frombuffer(added, np.int32))

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._seen.pop(request, None)
