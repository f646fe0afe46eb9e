"""Reports on long work other than training, which has a display of its own."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

Item = TypeVar("Item")


class Progress:
    """Says how far long work has come, in lines that suit a log as well as a terminal."""

    SECONDS = 15

    def __init__(self, announce: Callable[[str], None], total: int | None = None) -> None:
        self._announce, self._total, self._done = announce, total, 0
        self._started = self._said = time.monotonic()

    def over(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self.advance()

    @property
    def _is_over(self) -> bool:
        return self._total is not None and self._done >= self._total

    def advance(self, count: int = 1) -> None:
        self._done += count
        if (now := time.monotonic()) - self._said < self.SECONDS or self._is_over:
            return
        self._said = now
        if self._total is None:
            return self._announce(f"{self._done:,} done")
        left = timedelta(seconds=round((now - self._started) * (self._total / self._done - 1)))
        self._announce(f"{self._done:,} of {self._total:,} done, about {left} left")
