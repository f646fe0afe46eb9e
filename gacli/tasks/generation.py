"""Continuing a prompt, or replying to a chat, with a language model."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.data.base import DataInfo, Tokenizer
from gacli.data.chat import ChatCodec
from gacli.data.text import TextCodec
from gacli.data.text.files import TextFormat, read_new_texts
from gacli.errors import UserError
from gacli.models.pretrained.decoder import CachedPredictor, Decoder
from gacli.models.pretrained.tokenizer import PublishedTokenizer
from gacli.records import names_files
from gacli.runs.predictions import Record
from gacli.tasks.base import TrainedModel
from gacli.tasks.head import find_head

Complete = Callable[[list[int], Collection[int]], Iterator[int]]
"""From a prompt's tokens, and those that end a text, to the new tokens as they are drawn."""


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Applies the temperature, then top-k, then top-p, as `transformers` does."""

    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1

    def draw(self, logits: np.ndarray, random: np.random.Generator) -> int:
        # The largest of logits plus Gumbel noise is a draw from their softmax.
        noisy = logits + self.temperature * random.gumbel(size=len(logits))
        if not self.temperature or (self.top_k is None and self.top_p == 1):
            return int(np.argmax(noisy))
        likeliest = np.argsort(-logits, kind="stable")[: self.top_k]
        weights = np.exp((logits[likeliest].astype(float) - logits.max()) / self.temperature)
        totals = np.cumsum(weights)
        kept = likeliest[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return int(kept[np.argmax(noisy[kept])])


def continuations(trained: TrainedModel, source: str, **options: Any) -> Iterator[Record]:
    """Continue a prompt, or each in a file. A continuation is an iterator of its pieces."""
    complete = completer(trained, **options)
    # A run on `dataset=arrays` knows its tokens only as numbers.
    codec = trained.codec if isinstance(trained.codec, TextCodec) else None
    for prompt in prompts(source, trained.info):
        tokens = codec.tokenize_prompt(prompt) if codec else ids(prompt, trained)
        if not tokens:
            raise UserError("The prompt is empty, and this model has no token to start a text.")
        if codec:
            pieces = as_text(tokens, complete(tokens, stop_ids(codec.tokenizer)), codec.tokenizer)
        else:
            pieces = (f" {token}" for token in complete(tokens, ()))
        yield {"prompt": prompt, "continuation": pieces}


def replies(
    trained: TrainedModel, codec: ChatCodec, source: str, **options: Any
) -> Iterator[Record]:
    """Yield the assistant's next turn in each chat, as an iterator of its pieces."""
    complete, tokenizer = completer(trained, **options), codec.tokenizer
    for prompt, tokens in codec.prompts(source):
        pieces = as_text(tokens, complete(tokens, codec.stops.ids), tokenizer)
        yield {"prompt": prompt, "reply": codec.until_end_of_turn(pieces)}


def completer(
    trained: TrainedModel, *, max_tokens: int = 100, seed: int = 0, **sampling: Any
) -> Complete:
    next_logits, sampler = predictor(trained), Sampler(**sampling)

    def complete(prompt: list[int], stops: Collection[int]) -> Iterator[int]:
        tokens, random = list(prompt), np.random.default_rng(seed)
        for _ in range(max_tokens):
            if (token := sampler.draw(next_logits(tokens), random)) in stops:
                return
            tokens.append(token)
            yield token

    return complete


def stop_ids(tokenizer: Tokenizer) -> Collection[int]:
    if isinstance(tokenizer, PublishedTokenizer):
        return tokenizer.stop_ids
    return () if tokenizer.end_id is None else (tokenizer.end_id,)


def as_text(prompt: list[int], new: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """Decode new tokens as they come. The prompt is needed, as some drop a leading space."""
    tokens, text = list(prompt), tokenizer.decode(prompt)
    shown = len(text)
    for token in new:
        tokens.append(token)
        text = tokenizer.decode(tokens)
        # The next token may hold the rest of a character's bytes.
        if piece := text.rstrip("\N{REPLACEMENT CHARACTER}")[shown:]:
            shown += len(piece)
            yield piece
    yield text[shown:]


def predictor(trained: TrainedModel) -> Callable[[list[int]], np.ndarray]:
    """Return a function that gives the next token's logits, from as many tokens as fit."""
    if isinstance(trained.family, Decoder):
        cached = CachedPredictor(trained.family, trained.model)
        return lambda tokens: cached(tokens)[: trained.info.vocabulary_size]
    head, info = find_head(trained.outputs, trained.problem), trained.info
    if head is None or len(trained.outputs.shape) != 2:
        raise UserError("To continue a prompt, the model must score every token at each position.")
    (length,) = info.input_shape

    @tf.function
    def forward(window: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        return head.logits(trained.model(window, training=False))[0, last, : info.vocabulary_size]

    def next_logits(tokens: list[int]) -> np.ndarray:
        recent = tokens[-length:]
        window = recent + [info.pad_id or 0] * (length - len(recent))
        last = tf.constant(len(recent) - 1)
        return forward(tf.constant([window], info.input_dtype), last).numpy()

    return next_logits


def prompts(source: str, info: DataInfo) -> list[str]:
    if not names_files(source):
        return [source]
    keys = {key: value for key, value in info.preprocessing.items() if key != "encoding"}
    file = read_new_texts(Path(source), TextFormat.from_keys(keys, None), None)
    return file.texts


def ids(prompt: str, trained: TrainedModel) -> list[int]:
    words, size = prompt.replace(",", " ").split(), trained.info.vocabulary_size or 0
    if not all(word.isdecimal() and int(word) < size for word in words):
        raise UserError(
            f"This run trained on token numbers, so a prompt is numbers below {size}, as in "
            f"'1 2 3'; got '{prompt[:40]}'."
        )
    return [int(word) for word in words]
