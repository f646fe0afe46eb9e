"""Make tfds's downloads fail promptly.

By itself tfds sets no timeout and retries ten times in silence, and it has no option for either.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from tensorflow_datasets.core.download import downloader

PATIENCE_SECONDS = 15.0
RETRIES = 2


@contextlib.contextmanager
def impatient_downloads() -> Iterator[None]:
    """Fail when a server is silent for `PATIENCE_SECONDS`, and stop the other downloads too."""
    open_url, retries = downloader._open_url, downloader.MAX_RETRIES
    failures: list[str] = []

    def until_a_failure(blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            if failures:
                raise ConnectionError
            yield block

    @contextlib.contextmanager
    def open_impatiently(url: str, **options: Any) -> Iterator[tuple[Any, Iterable[bytes]]]:
        try:
            if failures:
                raise ConnectionError
            with contextlib.ExitStack() as stack:
                opening = open_url(url, timeout=PATIENCE_SECONDS, **options)
                response, blocks = _enter_in_time(stack, opening)
                yield response, until_a_failure(blocks)
        except Exception as error:
            failures.append(f"downloading {url} failed: {_root_cause(error)}")
            raise ConnectionError(failures[0]) from error

    downloader._open_url, downloader.MAX_RETRIES = open_impatiently, RETRIES
    try:
        yield
    finally:
        failures.append("the download was abandoned")
        downloader._open_url, downloader.MAX_RETRIES = open_url, retries


def _enter_in_time(stack: contextlib.ExitStack, opening: Any) -> Any:
    """A socket's timeout does not cover the name lookup, and restarts for each address."""
    entered: Future[Any] = Future()

    def enter() -> None:
        try:
            entered.set_result(stack.enter_context(opening))
        except Exception as error:
            entered.set_exception(error)

    threading.Thread(target=enter, daemon=True).start()
    return entered.result(PATIENCE_SECONDS)


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return f"no answer for {PATIENCE_SECONDS:g} seconds."
    return f"{str(error).rstrip('.')}."
