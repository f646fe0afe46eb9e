"""One pass over files of chats, which checks each record and stores its tokens on disk."""

import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data.chat.codec import ChatCodec, reading
from gacli.data.chat.messages import BadChat
from gacli.data.chat.replies import Rendered
from gacli.errors import GacliError, UserError
from gacli.messages import counted
from gacli.records import Record

Render = Callable[[Any, int], list[list[Rendered]]]
"""From a record, and the characters to keep of a text, to the record's examples. Each is one text,
or a chosen and a rejected one."""

NO_REPLY = "no reply by the assistant to train on. Give each chat an assistant's turn with text"
SAME_REPLIES = "the same tokens in 'chosen' and 'rejected'. Give each record two different replies"
PROMPT_TOO_LONG = (
    "no reply within dataset.sequence_length={length} tokens. Raise that, or shorten the prompts"
)
# A tokenizer takes over 100 bytes for each character, so it gets only the start of a huge text.
# That start is many times what is kept, which leaves the kept tokens as they are in the whole.
FEWEST_CHARACTERS, CHARACTERS_PER_TOKEN = 2**16, 32


class TokenFile:
    """Rows of tokens in an unnamed temporary file. A trained token has its bits flipped."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._hasher = hashlib.sha256()

    @property
    def fingerprint(self) -> str:
        return self._hasher.hexdigest()[:32]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._offsets) // 4

    def append(self, tokens: np.ndarray, trained: np.ndarray) -> None:
        content = np.where(trained, ~tokens, tokens).astype("<i4").tobytes()
        self._hasher.update(b"%d:%b" % (len(content), content))
        self._offsets.append(self._offsets[-1] + len(content))
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise GacliError(
                f"Cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
                "to a disk with 4 bytes free for each token."
            ) from error

    def read(self, rows: np.ndarray, length: int, pad_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return rows in any shape as padded tokens, and each token's trained successor."""
        inputs = np.full((*rows.shape, length), pad_id, np.int32)
        targets = np.full_like(inputs, IGNORED_LABEL)
        for index, row in np.ndenumerate(rows):
            start, end = self._offsets[row : row + 2]
            stored = np.frombuffer(os.pread(self._file.fileno(), end - start, start), "<i4")
            inputs[index][: len(stored)] = np.where(stored < 0, ~stored, stored)
            targets[index][: len(stored) - 1] = np.where(stored < 0, ~stored, IGNORED_LABEL)[1:]
        return inputs, targets


@dataclass
class LeftOut:
    """The examples that are left out for one reason."""

    first_place: str
    count: int = 0


class ChatIndex:
    def __init__(self, path: Path, codec: ChatCodec, too_long: str | None) -> None:
        """An example over the codec's length is cut, or refused with the remedy `too_long`."""
        self.path, self._codec, self._too_long = path, codec, too_long
        self.tokens = TokenFile()
        self.record_count = 0
        """The records that gave an example."""
        self.records = array("i")
        """For each example, which of those it comes from."""
        self.sizes = array("i")
        """For each example: its tokens, its trained tokens, and its longest text before the cut."""
        self.has_untokenized_ends = False
        """Whether a text was too long to count all its tokens."""
        self.has_token = np.zeros(codec.tokenizer.vocabulary_size, bool)
        self.left_out: dict[str, LeftOut] = {}

    def examples_of(self, records: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.records, records))

    def warnings(self) -> list[str]:
        return [
            f"Leaving out {counted(each.count, 'example')} of '{self.path}', first at "
            f"{each.first_place}, with {reason}."
            for reason, each in self.left_out.items()
        ]

    def fill(self, records: Iterable[Record], render: Render, form: str) -> None:
        """`form` is a sentence that shows a proper record, for errors."""
        characters = max(FEWEST_CHARACTERS, CHARACTERS_PER_TOKEN * self._codec.length)
        for record in records:
            with reading(record) as value:
                reasons = [self._add(texts) for texts in render(value, characters)] or [NO_REPLY]
            for reason in filter(None, reasons):
                shard = "" if record.path == self.path else f" of '{record.path.name}'"
                self.left_out.setdefault(reason, LeftOut(record.place + shard)).count += 1
            self.record_count += None in reasons
        if not self.record_count:
            causes = [f"{each.first_place} has {reason}" for reason, each in self.left_out.items()]
            cause = "; ".join(causes) or f"it has no records. {form[:-1]}"
            raise UserError(f"There is nothing to train on in '{self.path}': {cause}.")

    def _add(self, texts: list[Rendered]) -> str | None:
        """Store an example, or return the reason to leave it out."""
        length, rows, longest = self._codec.length, [], 0
        for text in texts:
            # The last span comes first.
            is_reached, is_whole = (
                text.spans[-1][0] < len(text.text),
                text.spans[0][1] <= len(text.text),
            )
            tokens, trained = self._codec.tokenize_rendered(
                text if is_reached else Rendered("", [])
            )
            # A line break after the last end-of-turn token is no loss.
            needed = len(tokens) - int(trained[::-1].argmax()) if is_whole and len(tokens) else 0
            needed = needed or max(len(tokens), length + 1)
            if needed > length and self._too_long:
                size = f"{needed:,}" if is_whole else f"at least {needed:,}"
                raise BadChat(f"it has {size} tokens, and {self._too_long}")
            rows.append((tokens[:length], trained[:length]))
            longest = max(longest, needed)
            self.has_untokenized_ends |= is_reached and not is_whole
        counts = [int(np.count_nonzero(trained)) for _, trained in rows]
        if not all(counts):
            return PROMPT_TOO_LONG.format(length=length)
        if len(rows) == 2 and np.array_equal(rows[0][0], rows[1][0]):
            return SAME_REPLIES
        for tokens, trained in rows:
            self.tokens.append(tokens, trained)
            self.has_token[tokens] = True
        self.records.append(self.record_count)
        self.sizes.extend((sum(len(tokens) for tokens, _ in rows), sum(counts), longest))
        return None
