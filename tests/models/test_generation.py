"""Drawing tokens, and writing them as they come."""

import io

import numpy as np
import pytest

from gacli.data.text.codec import ByteTokenizer
from gacli.runs.predictions import write
from gacli.tasks.generation import Completions, Sampler, as_text

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, CHANCES),
        ({"temperature": 1, "top_k": 99}, CHANCES),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        # Top-p sees the chances that top-k and the temperature leave.
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 0.5, "top_p": 0.7}, [0, 0.4**2, 0, 0.25**2, 0]),
    ],
)
def test_draws_follow_the_chances_that_are_left(options, weights):
    sampler, random = Sampler(**options), np.random.default_rng(0)
    draws = [sampler.draw(np.log(CHANCES), random) for _ in range(3000)]
    shares = np.bincount(draws, minlength=5) / len(draws)
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)
    np.testing.assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.025)


def test_pieces_hold_whole_characters_and_add_up_to_the_text():
    tokenizer, random = ByteTokenizer(), np.random.default_rng(0)
    assert list(as_text([98], tokenizer.encode("é日b"), tokenizer)) == ["é", "日", "b", ""]
    for _ in range(200):
        new = random.integers(90, 257, 8).tolist()
        assert "".join(as_text([98], new, tokenizer)) == tokenizer.decode(new)


def test_each_piece_is_flushed_before_the_next_is_drawn():
    written = io.BytesIO()
    file = io.TextIOWrapper(written)

    def pieces():
        assert written.getvalue() == b"a"
        yield "b"
        assert written.getvalue() == b"ab"
        yield "c"

    assert write([{"prompt": ["a"], "continuation": [pieces()]}], file, "text") == 1
    assert written.getvalue() == b"abc\n"


class Bigrams:
    """A model whose logits depend on the last token alone."""

    def __init__(self, room):
        self.table, self.room, self.batches = np.random.default_rng(0).normal(size=(9, 9)), room, []

    def has_room(self, texts, length):
        return texts <= self.room

    def __call__(self, texts):
        self.batches.append(len(texts))
        return self.table[[text[-1] for text in texts.values()]]


@pytest.mark.parametrize("room", [0, 3, 50])
def test_a_prompt_draws_the_same_whatever_runs_beside_it(room):
    model, prompts = Bigrams(room), [(str(n), [1] * (n % 4) + [1 + n % 8]) for n in range(17)]
    options = {"max_tokens": 7, "temperature": 1.5, "seed": 3}

    def alone(tokens):
        random, new = np.random.default_rng(3), []
        for _ in range(7):
            token = np.argmax(model.table[[*tokens, *new][-1]] + 1.5 * random.gumbel(size=9))
            if token == 4:
                break
            new.append(token)
        return new

    found = [(*one, list(new)) for *one, new in Completions(model, prompts, [4], **options)]
    assert found == [(prompt, tokens, alone(tokens)) for prompt, tokens in prompts]
    assert len({len(new) for *_, new in found}) > 1
    assert max(model.batches) == min(max(room, 1), len(prompts))


def test_a_text_whose_reader_has_stopped_is_not_continued():
    model = Bigrams(1)
    firsts = [next(new) for *_, new in Completions(model, [("", [1]), ("", [2])], ())]
    assert firsts == model.table[1:3].argmax(axis=1).tolist()
    assert model.batches == [1, 1]
