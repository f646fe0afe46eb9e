"""`dataset=chat` and `dataset=preferences`."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gacli.config.schema.datasets.chats import ChatConfig
from gacli.config.schema.tasks import TrainOn
from gacli.data import checks
from gacli.data.base import Data, Examples, Padding, Request, Split
from gacli.data.chat.codec import ChatCodec
from gacli.data.chat.forms import CHAT_FORM, PREFERENCE_FORM, read_chat, read_preference
from gacli.data.chat.index import ChatIndex, Render, index_file
from gacli.data.chat.messages import BadChat
from gacli.data.chat.spans import Rendered, ReplyFinder
from gacli.data.chat.template import ANOTHER_TEMPLATE, read_template
from gacli.data.holdout import Part, hold_out, whole
from gacli.data.splits import from_reader
from gacli.data.targets import NextTokens, Preferences
from gacli.errors import UserError
from gacli.messages import counted

# A larger file takes some seconds to tokenize.
SLOW_BYTES = 5 * 10**6


def open_chat(config: ChatConfig, request: Request) -> Data:
    targets = request.targets
    if not isinstance(targets, NextTokens) or isinstance(targets, Preferences):
        raise targets.cannot_use("dataset=chat")
    codec = _fit_codec(config, request)
    render = functools.partial(_chat_examples, codec.finder, targets.train_on)
    return _open(config, request, codec, render, CHAT_FORM, texts_per_example=None)


def open_preferences(config: ChatConfig, request: Request) -> Data:
    if not isinstance(request.targets, Preferences):
        raise request.targets.cannot_use("dataset=preferences")
    codec = _fit_codec(config, request)
    render = functools.partial(_preference_examples, codec.finder)
    return _open(config, request, codec, render, PREFERENCE_FORM, texts_per_example=2)


def _chat_examples(finder: ReplyFinder, train_on: TrainOn, record: Any) -> list[list[Rendered]]:
    chat = read_chat(record)
    if train_on == "all":
        return [[finder.whole(chat)]] if any(m["content"] for m in chat.messages) else []
    if train_on == "last":
        chat = replace(chat, replies=chat.replies[-1:])
    return [[text] for text in finder.replies(chat)]


def _preference_examples(finder: ReplyFinder, record: Any) -> list[list[Rendered]]:
    chosen, rejected = map(finder.replies, read_preference(record))
    if len(chosen) > 1 or len(rejected) > 1:
        raise BadChat(
            "the chat template rewrites earlier turns, so a reply of several turns has no single "
            f"probability. Move all but the last turn to 'prompt', or {ANOTHER_TEMPLATE}."
        )
    return [chosen + rejected] if chosen and rejected else []


def _fit_codec(config: ChatConfig, request: Request) -> ChatCodec:
    fitted = ChatCodec.fit(config.sequence_length, request)
    tokenizer = ChatCodec(fitted.info, request.tokenizer).tokenizer
    kept = request.saved.preprocessing["chat_template"] if request.saved else None
    source = read_template(config.template) if config.template else kept or tokenizer.chat_template
    if source is None:
        model = f"'{tokenizer.name}'" if request.tokenizer else "A model that reads bytes"
        raise UserError(f"{model} has no chat template. To name one, {ANOTHER_TEMPLATE}.")
    if kept not in (None, source):
        raise UserError(
            "The run was trained with another chat template, and keeps it. To use that, set "
            "dataset.template=null."
        )
    info = replace(
        fitted.info,
        target_shape=fitted.info.input_shape,
        classes=tokenizer.vocabulary_size,
        preprocessing=fitted.info.preprocessing | {"chat_template": source},
    )
    checks.require_like_saved(info, request.saved)
    return ChatCodec(info, request.tokenizer)


def _open(
    config: ChatConfig,
    request: Request,
    codec: ChatCodec,
    render: Render,
    form: str,
    texts_per_example: int | None,
) -> Data:
    def read_file(path: Path) -> Part[ChatIndex]:
        if path.stat().st_size > SLOW_BYTES:
            request.announce(f"Checking and tokenizing '{path}'.")
        index = index_file(path, config.encoding, codec, render, form)
        for warning in index.warnings():
            request.warn(warning)
        # Records are held out whole, as the examples of one chat share its first turns.
        return whole(index, index.record_count, index.tokens.fingerprint)

    def as_split(part: Part[ChatIndex]) -> Split:
        def read(rows: np.ndarray) -> Examples:
            if texts_per_example:
                rows = rows[:, None] * texts_per_example + np.arange(texts_per_example)
            return *part.store.tokens.read(rows, codec.length, codec.tokenizer.pad_id), None

        examples = part.store.examples_of(part.indices)
        lengths = part.store.tokens.lengths.reshape(-1, texts_per_example or 1)[examples]
        padding = Padding(length=codec.length, lengths=lengths, in_targets=True)
        return replace(from_reader(read, examples, part.fingerprint, config.cache), padding=padding)

    file = read_file(config.path)
    second = read_file(config.validation_path) if config.validation_path else None
    test = read_file(config.test_path) if config.test_path else None
    parts = hold_out(file, second, config, request, lambda: np.zeros(len(file.indices)), test=test)
    scored = (parts.validation or parts.train) if request.saved else parts.train
    return Data(
        **parts.splits(as_split),
        info=request.saved or replace(codec.info, fingerprint=file.fingerprint),
        inputs_per_example=texts_per_example,
        notices=(*parts.notices, *_notices(scored, codec.length, is_scored=bool(request.saved))),
    )


def _notices(part: Part[ChatIndex], length: int, is_scored: bool) -> list[str]:
    examples = part.store.examples_of(part.indices)
    tokens, trained, uncut = np.reshape(part.store.sizes, (-1, 3))[examples].T
    cut = f"{(uncut > length).sum():,} of {counted(len(examples), 'example')}"
    notices = [
        f"{'Scoring' if is_scored else 'Training on'} {trained.sum():,} of {tokens.sum():,} tokens "
        f"({trained.sum() / tokens.sum():.0%}). dataset.sequence_length={length} cuts "
        f"{cut if uncut.max() > length else 'no example'}; the longest has {uncut.max():,} tokens."
    ]
    if len(examples) > len(part.indices):
        notices.append(
            f"The chat template rewrites earlier replies, so {len(part.indices):,} chats become "
            f"{len(examples):,} examples, with each reply as the model would generate it."
        )
    return notices
