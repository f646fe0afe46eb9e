"""`share_prefixes`: which tokens are computed, and that the weights are those of a run without."""

import numpy as np
import pytest
import tensorflow as tf

from gacli.accumulation.patches.shared_prefixes import packings
from gacli.errors import UserError
from gacli.layout import xla
from tests.harness import LIMIT
from tests.hub.with_peft import EXPECTED
from tests.streaming.bases import Chats
from tests.streaming.test_training import assert_trained_as_peft, distance


@pytest.mark.parametrize("jit", [False, True])
def test_each_prefix_that_a_target_needs_is_computed_once(jit):
    draws = np.random.default_rng(0)
    for _ in range(40):
        shape = rows, length = draws.integers(1, 7, 2)
        tokens, has_target = draws.integers(2, size=shape), draws.random(shape) < draws.random()
        prefix = [tuple(text[: end + 1]) for text in tokens for end in range(length)]
        targets = np.flatnonzero(has_target)
        needed = {at - back for at in targets for back in range(at % length + 1)}

        found = packings(tf.constant(tokens), tf.constant(has_target), jit)
        kept, places, last, last_places = (one.numpy().ravel() for pair in found for one in pair)
        assert all(prefix[kept[places[at]]] == prefix[at] for at in needed)
        assert set(kept[places[list(needed)]]) <= needed
        assert [last[last_places[places[at]]] for at in targets] == list(places[targets])
        step = -(-rows * length // 4) if jit else 1
        for chosen, wanted in ((kept, needed), (last, targets)):
            distinct = max(len({prefix[at] for at in wanted}), 1)
            assert len(chosen) % step == 0 and distinct <= len(chosen) < distinct + step


@pytest.mark.parametrize(
    ("task", "replicas", "keys"),
    [
        ("dpo", 1, ["accum_steps=2"]),
        pytest.param("sft", 2, ["recompute=true", "loss_chunk_tokens=4"], marks=pytest.mark.slow),
        pytest.param("dpo", 1, ["stream_weights=true", "accum_steps=2"], marks=pytest.mark.slow),
        pytest.param("sft", 1, ["jit=true"], marks=pytest.mark.slow),
    ],
)
def test_steps_match_peft(tmp_path, monkeypatch, task, replicas, keys):
    monkeypatch.setattr(xla, "_MANY_BLOCKS", 2)
    recipe = Chats(tmp_path, "llama", f"lora.path={EXPECTED}", task=task)
    run = recipe.train(*keys, *["share_prefixes=true"] * (task == "sft"), replicas=replicas)
    assert run.result["share_prefixes"]
    assert_trained_as_peft(run, task)


@pytest.mark.slow
def test_a_window_and_validation_are_those_of_a_run_without(tmp_path):
    keys = ("lora.rank=2", "optimizer.learning_rate=0.1", "dataset.validation_fraction=0.4")
    recipe = Chats(tmp_path, "mistral", *keys, "fast_layers=false")
    plain, shared = (recipe.train(f"share_prefixes={key}") for key in ("false", "true"))
    assert (plain.result["share_prefixes"], shared.result["share_prefixes"]) == (False, True)
    assert distance(shared, plain) < LIMIT
    assert shared.result["metrics"] == pytest.approx(plain.result["metrics"], rel=1e-4)


@pytest.mark.parametrize(
    ("key", "reason"),
    [("lora.dropout=0.1", "dropout gives"), ("jit=true", "XLA compiles this model's step as one")],
)
def test_true_is_refused_with_the_cause(tmp_path, key, reason):
    with pytest.raises(UserError, match=f"share_prefixes=true cannot be used: {reason}"):
        Chats(tmp_path, "llama", "lora.rank=2").train("share_prefixes=true", key)
