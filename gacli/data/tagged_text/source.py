"""`dataset=tagged_text`. An example is a window of tokens, with a tag on one token of each word."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gacli.config.schema.datasets.tagged_text import TaggedTextConfig
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data.base import Data, Examples, Padding, Split
from gacli.data.holdout import Part, hold_out, read_splits, whole
from gacli.data.ids import refuse_twin_classes
from gacli.data.labels import listed
from gacli.data.splits import digest, from_reader
from gacli.data.tagged_text.codec import TaggedTextCodec
from gacli.data.tagged_text.files import read_tagged
from gacli.data.tagged_text.schemes import as_iob2, count_tags, find_scheme, iob2_names
from gacli.data.tagged_text.spans import OFFSETS, tag_words
from gacli.data.tagged_text.texts import Span, TaggedFile, Text
from gacli.data.targets import Request
from gacli.data.targets.tags import Tags
from gacli.data.text.length import sequence_length
from gacli.errors import UserError
from gacli.messages import counted, did_you_mean
from gacli.records import Shards

# With fewer, a tenth of the sentences could not be held out as whole documents.
FEWEST_DOCUMENTS = 20
# Past this share of spans that cut a word, the offsets mean something else.
MOST_WIDENED = 0.2
MOST_TAGS = 10_000
_NUMBER = re.compile(r"-?[0-9]{1,9}")


@dataclass(frozen=True, kw_only=True)
class Windows(Split):
    texts: np.ndarray
    """For each window, the number of its text. An entity may go on in its text's next window."""


def open_tagged_text(config: TaggedTextConfig, request: Request) -> Data:
    request.targets.expect(Tags, "dataset=tagged_text")
    learned = dict(request.saved.preprocessing) if request.saved else {}
    notices: list[str] = []

    def read(shards: Shards) -> Part[list[Text]]:
        file = read_tagged(shards, config, learned)
        if not learned:
            learned.update(config.read_options.to_keys(), **file.columns, subwords=config.subwords)
        notices.extend(file.notices)
        texts = [
            text for text in _with_own_tags(file, config, learned, notices) if text.text.strip()
        ]
        if not texts:
            raise UserError(f"'{shards.path}' has no words in it.")
        return whole(texts, len(texts), digest(*(digest(*_content(text)) for text in texts)))

    files = read_splits(config, request, read)
    documents = np.array([text.document for text in files.train.store])
    parts = hold_out(
        files.train,
        files.validation,
        config,
        request,
        lambda: np.zeros(len(documents)),
        test=files.test,
        # A document repeats its names, so its other sentences would give the answers away.
        groups=(lambda: documents) if len(np.unique(documents)) >= FEWEST_DOCUMENTS else None,
        contents=lambda texts: map(_content, texts),
        unit="text",
    )
    codec = TaggedTextCodec.fit(
        sequence_length(config.sequence_length, request), request, **learned
    )
    names = request.saved.class_names if request.saved else None
    names = names or _class_names(files.train.store, config, learned)
    widened: list[tuple[Text, Span]] = []
    splits = parts.splits(lambda part: _as_split(part, codec, names, config, widened))
    stores = [part.store for part in (files.train, files.validation, files.test) if part]
    if widened:
        total = sum(len(text.spans) for texts in stores for text in texts)
        notices.append(_describe_widened(widened, total, config))
    if long := np.count_nonzero(np.bincount(cast(Windows, splits["train"]).texts) > 1):
        notices.append(
            f"{long:,} of {counted(len(parts.train.indices), 'text')} pass dataset.sequence_length="
            f"{codec.length} tokens, and are read in overlapping windows."
        )
    info = replace(
        codec.info,
        target_shape=codec.info.input_shape,
        classes=len(names),
        class_names=names,
        fingerprint=files.train.fingerprint,
    )
    notices = [*files.notices, *dict.fromkeys(notices), *parts.notices]
    return Data(**splits, info=request.saved or info, notices=tuple(notices))


def _content(text: Text) -> tuple[str, str]:
    return text.text, ascii(text.spans if text.tags is None else text.tags)


def _with_own_tags(
    file: TaggedFile, config: TaggedTextConfig, learned: dict[str, Any], notices: list[str]
) -> list[Text]:
    """Give numbered tags their names, and rewrite entities as IOB2 if the training file has any."""
    texts, counts = file.texts, count_tags(file.texts)
    if counts and all(map(_NUMBER.fullmatch, counts)):
        names = config.tags or file.tag_names or learned.get("numbered_tags") or ()
        learned.setdefault("numbered_tags", list(names))
        texts = [_named(text, names) for text in texts]
        counts = count_tags(texts)
    is_wanted = config.scheme == "iob2" and learned.get("has_entities", True)
    found = find_scheme(counts, texts, "has_entities" in learned) if is_wanted and counts else None
    learned.setdefault("has_entities", bool(found) or not counts)
    if not found:
        return texts
    rewritten = as_iob2(texts, *found)
    if any(old.tags != new.tags for old, new in zip(texts, rewritten, strict=True)):
        notices.append("The entities' tags are rewritten as IOB2, in which each begins with B.")
    return rewritten


def _named(text: Text, names: Sequence[str]) -> Text:
    """Negative numbers, such as Hugging Face's -100, mark words that have no label."""
    numbers = [-1 if tag is None else int(tag) for tag in text.tags or ()]
    if numbers and max(numbers) >= len(names):
        tag = (text.tags or ())[int(np.argmax(numbers))]
        known = f"there are names only for 0 to {len(names) - 1}" if names else "it has no name"
        raise UserError(
            f"{text.place_of(str(tag))}: the tag is the number {tag}, and {known}. List the tags "
            "in the order of their numbers, as in 'dataset.tags=[O,B-PER,I-PER]'."
        )
    return replace(text, tags=[None if number < 0 else names[number] for number in numbers])


def _class_names(
    texts: Sequence[Text], config: TaggedTextConfig, learned: dict[str, Any]
) -> tuple[str, ...]:
    source, counts = f"'{config.path}'", count_tags(texts)
    declared = config.tags or learned.get("numbered_tags") or ()
    if learned["has_entities"]:
        types = {tag[2:] for tag in counts if tag[2:]}
        types |= {span.label for text in texts for span in text.spans}
        if not types:
            raise UserError(f"{source} marks no entity. Check dataset.label.")
        found = find_scheme(dict.fromkeys(declared, 1), (), is_expected=True)
        types.update(found[1].types if found else ())
        refuse_twin_classes(sorted(types), source)
        names = iob2_names(types)
    else:
        names = tuple(sorted({*counts, *declared}))
        if len(counts) < 2:
            raise UserError(f"{source} has only the tag {listed(names)}. Check dataset.label.")
    if len(names) > MOST_TAGS:
        raise UserError(
            f"{source} has {len(names):,} different tags, such as {listed(names[-3:])}, and the "
            f"limit is {MOST_TAGS:,}. Choose the tags' column with dataset.label."
        )
    return names


def _as_split(
    part: Part[list[Text]],
    codec: TaggedTextCodec,
    names: Sequence[str],
    config: TaggedTextConfig,
    widened: list[tuple[Text, Span]],
) -> Split:
    """Each span that cuts a word is added to `widened`."""
    texts = [part.store[index] for index in part.indices]
    tokenized = list(map(codec.find_words, texts))
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    numbers[None] = IGNORED_LABEL
    targets = []
    for text, (_, words, _) in zip(texts, tokenized, strict=True):
        tags: Sequence[str | None] | None = text.tags
        if tags is None:
            tags, cutting = tag_words(text, words)
            widened += [(text, span) for span in cutting]
        if unknown := next((tag for tag in tags if tag not in numbers), None):
            raise UserError(
                f"{text.place}: the tag {unknown[:80]!r} is not in the training data."
                f"{did_you_mean(unknown[:80], names)} Correct it, or list it in dataset.tags."
            )
        targets.append(np.array([numbers[tag] for tag in tags], np.int32))

    windows = [w for w in codec.windows(tokenized) if (targets[w.text][w.words] >= 0).any()]
    if not windows:
        raise UserError(f"{texts[0].place}: no word from here on has a tag. Check dataset.label.")
    owners = np.array([window.text for window in windows])

    def read(indices: np.ndarray) -> Examples:
        chosen = [windows[index] for index in indices]
        tags = np.full((len(chosen), codec.length), IGNORED_LABEL, np.int32)
        for row, window in zip(tags, chosen, strict=True):
            row[window.anchors] = targets[window.text][window.words]
        return codec.pad([window.tokens for window in chosen]), tags, None

    split = from_reader(read, np.arange(len(windows)), part.fingerprint, config.cache)
    lengths = np.array([[len(window.tokens)] for window in windows])
    split = replace(split, padding=Padding(length=codec.length, lengths=lengths, in_targets=True))
    return Windows(**vars(split), texts=owners)


def _describe_widened(
    widened: Sequence[tuple[Text, Span]], total: int, config: TaggedTextConfig
) -> str:
    text, (start, end, _) = widened[0]
    finding = (
        f"{len(widened):,} of {counted(total, 'span')} begin or end inside a word, such as "
        f"{text.text[start:end][:80]!r} in {text.place}"
    )
    remedy = "To tag parts of words, set dataset.subwords=true."
    # A few spans are too few to show a share.
    if len(widened) > max(2, MOST_WIDENED * total) or len(widened) == total:
        raise UserError(f"{finding}. {OFFSETS} {remedy}")
    if config.cut_words == "refuse":
        raise UserError(
            f"{finding}. Correct them, or set dataset.cut_words=widen to train and score them as "
            f"whole words. {remedy}"
        )
    return f"{finding}. They are widened to whole words."
