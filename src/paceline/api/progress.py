"""The progress bar of `LLM.generate`."""

import time
from collections.abc import Callable
from typing import Any, Self

from paceline.requests.request import Request


class Progress:
    """Shown while entered. `use_tqdm` is a flag, or something to call in tqdm's place."""

    def __init__(self, total: int, use_tqdm: bool | Callable[..., Any]) -> None:
        self._total = total
        self._use_tqdm = use_tqdm
        self._bar: Any = None
        self._start = time.monotonic()
        self._prompt_tokens = self._output_tokens = 0

    def add(self, request: Request) -> None:
        if self._bar is None:
            return
        self._prompt_tokens += len(request.prompt_token_ids)
        self._output_tokens += request.metrics.num_generation_tokens
        elapsed = max(time.monotonic() - self._start, 1e-9)
        rates = f"{self._prompt_tokens / elapsed:.0f} in, {self._output_tokens / elapsed:.0f} out"
        self._bar.set_postfix_str(f"tok/s: {rates}", refresh=False)
        self._bar.update()

    def __enter__(self) -> Self:
        if self._use_tqdm:
            from tqdm.auto import tqdm

            make = self._use_tqdm if callable(self._use_tqdm) else tqdm
            self._bar = make(total=self._total, desc="Prompts", dynamic_ncols=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
