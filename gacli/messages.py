"""Parts of messages."""

import difflib
import re
from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    suffix = "" if count == 1 else "es" if noun.endswith(("tch", "ss")) else "s"
    return f"{count:,} {noun}{suffix}"


def readable_size(count: int) -> str:
    from pydantic import ByteSize  # `gacli --help` does without its import.

    return ByteSize(count).human_readable(decimal=True, separator=" ")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest known word, or "" when none is close."""
    return offer(next(iter(difflib.get_close_matches(word, list(known), n=1)), None))


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known key or argument of which `name` is a typing slip.

    Stricter than `did_you_mean`: a name with another word in it, or one more, means something else.
    """

    def words(text: str) -> list[str]:
        return re.findall(r"[a-z]+|\d+", text.lower())

    def is_slip(typed: str, meant: str) -> bool:
        swapped = sorted(typed) == sorted(meant)
        close = difflib.SequenceMatcher(None, typed, meant).ratio() >= 0.8
        return typed == meant or (typed.isalpha() and (swapped or close))

    typed = words(name)
    found = [
        each
        for each in known
        if "".join(typed) == "".join(meant := words(each))
        or (len(typed) == len(meant) and all(map(is_slip, typed, meant)))
    ]
    return next(iter(difflib.get_close_matches(name, found, n=1, cutoff=0)), None)


def offer(name: str | None) -> str:
    return f" Did you mean '{name}'?" if name else ""
