"""Drawing tokens, and writing them as they come."""

import io

import numpy as np
import pytest

from gacli.data.text.codec import ByteTokenizer
from gacli.runs.predictions import write
from gacli.tasks.generation import Sampler, as_text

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

    assert write([{"prompt": "a", "continuation": pieces()}], file, "text") == 1
    assert written.getvalue() == b"abc\n"
