"""A trimmed run against the same run with all its padding."""

import json
import re

import keras
import numpy as np
import pytest
from keras import layers

from gacli.assembly.build import assemble, load_data
from gacli.errors import UserError
from gacli.pipeline import cutting
from gacli.runs.events import Started
from gacli.training.checkpoints import Checkpoints
from tests.harness import LIMIT, Recipe, configure, drift, mlp, seeded, vectors
from tests.trimming.texts import KEYS, Texts

slow = pytest.mark.slow


@pytest.fixture
def texts(tmp_path):
    return lambda task, model=None: Texts(tmp_path, task, model)


def assert_same_training(run, padded, start):
    assert run.result["trim_padding"]
    assert not padded.result["trim_padding"]
    assert run.result["padding_share"] < padded.result["padding_share"]
    assert drift(run.weights, padded.weights, start) <= LIMIT
    assert run.result["metrics"] == pytest.approx(padded.result["metrics"], rel=1e-4, abs=1e-6)


def start_of(recipe):
    return assemble(configure(recipe.overrides)).saved_model.get_weights()


def sentence(run):
    return next(event.sentence for event in run.events if isinstance(event, Started))


@pytest.mark.parametrize(
    ("task", "layout", "replicas"),
    [
        ("language_model", "micro_batch_tokens=130", 1),
        pytest.param("preference", "micro_batch_tokens=700", 1, marks=slow),
        pytest.param("embedding", "micro_batch_size=5", 2, marks=slow),
    ],
)
def test_trimming_changes_no_weight_or_score(texts, task, layout, replicas):
    recipe = texts(task)
    run = recipe.train(*layout.split(), replicas=replicas)
    assert_same_training(run, recipe.train("trim_padding=false"), start_of(recipe))
    assert "trimmed" in sentence(run)
    assert run.result["split_invariant"]


@slow
def test_the_noise_scale_is_that_of_unsorted_micro_batches(texts):
    recipe, keys = texts("classification", pooled()), ("noise_scale=true", "accum_steps=4")
    run, padded = recipe.train(*keys), recipe.train(*keys, "trim_padding=false")
    assert "trimmed" in sentence(run)

    def variance(run):
        checkpoint = Checkpoints(run.folder.checkpoints, keep=1).read_newest(print)
        return json.loads(checkpoint["position"].tobytes())["noise_variance"]

    assert 0 < variance(run) == pytest.approx(variance(padded), rel=1e-3)


def pooled(*after, mask_zero=True, length=40):
    embedding = layers.Embedding(258, 6, mask_zero=mask_zero)
    before = keras.Input((length,), dtype="int32"), embedding, layers.Dropout(0.2)
    return seeded(*before, layers.GlobalAveragePooling1D(), *after, layers.Dense(2))


@slow
def test_xla_compiles_each_length_and_trains_the_same(texts, monkeypatch):
    monkeypatch.setattr(cutting, "COMPILE_COST", 0)
    monkeypatch.setattr(cutting, "MOST_LENGTHS", 2)
    model = pooled()
    recipe = texts("classification", model)
    recipe.overrides += ["dataset.drop_remainder=true", "global_batch_size=22"]
    run = recipe.train("micro_batch_size=11", "jit=true")
    assert_same_training(run, recipe.train("trim_padding=false"), model.get_weights())
    assert re.search(r"trimmed to \d+ or 40 tokens, of at most 11 examples", sentence(run))


@pytest.mark.parametrize("task", KEYS)
def test_the_known_lengths_are_those_of_the_fetched_texts(texts, task):
    data = load_data(configure(texts(task).overrides))
    for split in data.splits:
        tokens = split.fetch(np.arange(split.size))[0].numpy()
        np.testing.assert_array_equal(split.padding.lengths.ravel(), (tokens != 0).sum(-1).ravel())


@slow
def test_a_model_with_a_mask_is_trimmed_and_its_ghost_groups_stay_together(texts):
    model = pooled(layers.BatchNormalization())
    recipe = texts("classification", model)
    recipe.overrides += ["batch_norm.mode=ghost", "batch_norm.group_size=3"]
    run, padded = recipe.train("micro_batch_tokens=250"), recipe.train("trim_padding=false")
    assert_same_training(run, padded, model.get_weights())
    assert sentence(run).startswith(
        "23 examples per step = 1 replica × 4 micro-batches × at most 6,"
    )


def zero_padding_row():
    """Its outputs ignore the padding until the padding's embedding has trained."""
    tokens, embedding = keras.Input((40,), dtype="int32"), layers.Embedding(258, 6)
    model = keras.Model(tokens, layers.Dense(2)(keras.ops.sum(embedding(tokens), axis=1)))
    embedding.set_weights([embedding.get_weights()[0] * (np.arange(258) > 0)[:, None]])
    return model


def flattened():
    parts = layers.Embedding(258, 2), layers.Flatten(), layers.Dense(2)
    return seeded(keras.Input((40,), dtype="int32"), *parts)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: pooled(mask_zero=False), "outputs change with the amount of padding"),
        (zero_padding_row, "outputs change with the amount of padding"),
        (flattened, "fails on shorter texts"),
    ],
)
def test_true_is_refused_for_a_model_that_sees_the_padding(texts, build, cause):
    with pytest.raises(UserError, match=f"trim_padding=true cannot be used: .*{cause}"):
        texts("classification", build()).train("trim_padding=true")


def test_auto_leaves_such_a_model_padded_and_sizes_it_by_tokens(texts):
    recipe = texts("classification", pooled(mask_zero=False))
    run = recipe.train("micro_batch_tokens=239", "max_steps=3", "dataset.shuffle=false")
    assert "Texts stay padded to 40 tokens: the model's outputs change" in run.notices
    assert (run.result["trim_padding"], run.result["micro_batch_size"]) == (False, 5)

    lines = (recipe.path / "train.jsonl").read_text().splitlines()
    real = [min(len(json.loads(line)["text"]) + 2, 40) for line in lines]
    assert run.result["padding_share"] == pytest.approx(1 - sum(real) / (53 * 40))
    # The first step compiles, and is not timed.
    per_example = run.result["tokens_per_second"] / run.result["examples_per_second"]
    assert per_example == pytest.approx(np.mean(real[23:]))


def test_a_metric_that_counts_the_padding_is_found(texts):
    metric = "task.metrics=[{_target_: tests.trimming.test_training.mean_logit}]"
    with pytest.raises(UserError, match="a metric changes with the amount of padding"):
        texts("language_model").train("trim_padding=true", metric)


def mean_logit(y_true, y_pred):
    return keras.ops.mean(y_pred[..., 0], axis=-1)


def test_too_few_tokens_for_the_longest_example_are_refused(texts):
    with pytest.raises(UserError, match="cannot hold the longest example, which takes 40 tokens"):
        texts("classification", pooled()).train("micro_batch_tokens=39")


@pytest.mark.parametrize("key", ["trim_padding=true", "micro_batch_tokens=64"])
def test_the_keys_are_refused_for_data_that_is_not_text(tmp_path, key):
    with pytest.raises(UserError, match="needs texts whose lengths gacli knows"):
        Recipe(tmp_path, mlp(), *vectors()).train(key)
