"""Picks a replica for each request: the one that has its prefix, unless that one is too busy."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from paceline.messages import EngineInfo, EngineRequest

# A replica may have this many times the sequences of the least busy one, plus a few.
_LOAD_RATIO = 1.25
_LOAD_SLACK = 4
_MIN_PIECE_TOKENS = 16
_MAX_PIECES = 2**17  # for each replica, which is about 16 MiB


class Router:
    """It guesses what a cache holds from the prompts sent there. A wrong guess costs only time."""

    def __init__(self, infos: Sequence[EngineInfo], prefix_caching: bool) -> None:
        self._piece_tokens = max(infos[0].block_size, _MIN_PIECE_TOKENS)
        self._uses_prefixes = prefix_caching and len(infos) > 1 and not infos[0].whole_prompts
        self._capacities = [
            min(info.num_blocks * info.block_size // self._piece_tokens, _MAX_PIECES)
            for info in infos
        ]
        self._known = [OrderedDict[int, None]() for _ in infos]  # least recently used first
        self._turns = itertools.count(1)
        self._last_turn = [0] * len(infos)

    def choose(self, sequence: EngineRequest, loads: Mapping[int, int]) -> int:
        """`loads` has the open sequences of each replica that may be chosen."""
        pieces = self._pieces(sequence) if self._uses_prefixes else []
        most = _LOAD_RATIO * min(loads.values()) + _LOAD_SLACK
        chosen = min(
            (replica for replica, load in loads.items() if load <= most),
            key=lambda r: (-self._num_known(r, pieces), loads[r], self._last_turn[r]),
        )
        self._last_turn[chosen] = next(self._turns)
        self._remember(chosen, pieces)
        return chosen

    def forget(self, replica: int) -> None:
        self._known[replica].clear()

    def _pieces(self, sequence: EngineRequest) -> list[int]:
        """Each names a stretch of the prompt and all before it."""
        size, token_ids = self._piece_tokens, sequence.prompt_token_ids
        name, names = hash((sequence.cache_salt, sequence.adapter)), []
        digests: dict[int, list[bytes]] = {}  # by the end of the piece in which each item starts
        for item in sequence.media:
            digests.setdefault((item.start // size + 1) * size, []).append(item.digest)
        for end in range(size, len(token_ids), size):
            if end in digests:
                name = hash((name, *digests[end]))
            names.append(name := hash((name, *token_ids[end - size : end])))
        if rest := digests.get((len(names) + 1) * size):  # a short prompt may share its encoding
            names.append(hash((name, *rest)))
        return names

    def _num_known(self, replica: int, pieces: list[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self._known[replica].__contains__, pieces))

    def _remember(self, replica: int, pieces: list[int]) -> None:
        known = self._known[replica]
        for piece in reversed(pieces):  # as in the cache, a prefix outlives its tail
            known[piece] = None
            known.move_to_end(piece)
        while len(known) > self._capacities[replica]:
            known.popitem(last=False)
