"""The trivial predictor's scores, against their definitions."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

from gacli.accumulation.objective import Losses
from gacli.assembly.build import assemble
from gacli.compat.compiled import give_loss_all_outputs
from gacli.scoring import baseline
from gacli.tasks.retrieval import chance_scores, retrieval_scores
from tests.harness import Recipe, configure, mlp, seeded, tokens, vectors
from tests.recipes.samples import f1

X, X_TEST = vectors(40)[0], vectors(10, seed=1)[0]
# The commonest class in training is not the commonest in validation.
Y, Y_TEST = np.repeat([0, 1, 2], [8, 20, 12]), np.repeat([0, 1, 2], [5, 3, 2])


def assembled(path, model, x, y, *keys, **arrays):
    parts = assemble(configure(Recipe(path, model, x, y, *keys, **arrays).overrides))
    parts.model.compile(optimizer=None, loss=parts.loss)
    give_loss_all_outputs(parts.model)
    return parts


def scored(parts):
    scope = getattr(parts.loss, "loss_scope", "example")
    splits = {"val_": parts.data.validation} if parts.data.validation else {"": parts.data.train}
    return baseline.score_baseline(parts, Losses(parts.model, [scope]), splits)


def ending_in(units, activation=None):
    return seeded(keras.Input((6,)), layers.Dense(units, activation))


def test_a_run_shows_and_records_the_commonest_training_class(tmp_path):
    arrays = {"x_test": X_TEST, "y_test": Y_TEST}
    keys = ["max_steps=1", "task.metrics=[macro_f1,auc]", "dataset.test_fraction=0.25"]
    run = Recipe(tmp_path, mlp(), X, Y, *keys, **arrays).train()
    found = run.result["baseline"]
    assert (found["predictor"], found["sampled"]) == ("the commonest class", False)
    expected = {
        "val_loss": -np.log(np.array([0.2, 0.5, 0.3])[Y_TEST]).mean(),
        "val_accuracy": 0.3,
        "val_macro_f1": f1(Y_TEST == 1, Y_TEST >= 0) / 3,
        "val_auc": 0.5,
        "test_accuracy": 0.5,
    }
    assert {name: found["metrics"][name] for name in expected} == pytest.approx(expected)
    assert f"val_accuracy {run.result['metrics']['val_accuracy']:.4g} vs 0.3 " in run.notices


@pytest.mark.parametrize("head", [(2, None), (2, "softmax"), (1, None), (1, "sigmoid")])
def test_every_head_gets_the_same_baseline_with_weights_and_a_users_metric(tmp_path, head):
    recall = "task.metrics=[{_target_: keras.metrics.Recall, name: recall}]"
    weights = np.linspace(0, 2, 40).astype("float32")
    keys = [recall, "dataset.validation_fraction=0"]
    found = scored(assembled(tmp_path, ending_in(*head), X, Y > 0, *keys, w_train=weights))
    loss = -np.mean(weights * np.log(np.where(Y > 0, 0.8, 0.2)))
    assert found.metrics == pytest.approx({"loss": loss, "accuracy": 0.8, "recall": 1})


def test_numbers_get_the_training_mean(tmp_path):
    arrays = {"x_test": X_TEST, "y_test": X_TEST[:, :2] + 3}
    found = scored(assembled(tmp_path, ending_in(2), X, X[:, :2], "task=regression", **arrays))
    errors = arrays["y_test"] - X[:, :2].mean(axis=0)
    expected = {"val_loss": np.mean(errors**2), "val_mae": np.mean(abs(errors))}
    assert (found.predictor, found.metrics) == ("the mean", pytest.approx(expected))


def test_each_label_gets_its_commoner_answer(tmp_path):
    y, y_test = (np.stack([one > 0, one == 2], axis=1).astype(int) for one in (Y, Y_TEST))
    arrays = {"x_test": X_TEST, "y_test": y_test}
    found = scored(assembled(tmp_path, ending_in(2), X, y, "task=multi_label", **arrays))
    assert found.metrics["val_accuracy"] == pytest.approx(np.mean(y_test == [1, 0]))


def test_masks_get_the_commonest_class_at_every_pixel(tmp_path):
    x, y = X.reshape(-1, 2, 2, 6), Y.reshape(-1, 2, 2)
    model = seeded(keras.Input((2, 2, 6)), layers.Dense(3))
    found = scored(
        assembled(tmp_path, model, x, y, "task=segmentation", x_test=x[1:6], y_test=y[1:6])
    )
    # Class 2 is absent from validation, and the loss spans the batch.
    expected = {"val_mean_iou": 16 / 20 / 2, "val_mean_dice": 32 / 36 / 2}
    assert found.metrics == pytest.approx(expected)


def test_a_language_model_gets_the_tokens_frequencies(tmp_path):
    (x, y), (x_test, y_test) = tokens(), tokens(9, seed=1)
    model = seeded(keras.Input((7,), dtype="int32"), layers.Embedding(11, 11))
    arrays = {"x_test": x_test, "y_test": y_test}
    found = scored(assembled(tmp_path, model, x, y, "task=language_model", **arrays))
    # Token 0 never occurs, and counts as half a token.
    shares = np.bincount(y[y >= 0])[y_test[y_test >= 0]] / ((y >= 0).sum() + 0.5)
    assert found.metrics["val_perplexity"] == pytest.approx(np.exp(-np.log(shares).mean()))


@pytest.mark.parametrize("shape", [(14,), (14, 2), (14, 3)])
def test_a_random_ranking_scores_as_random_vectors_do(shape):
    random = np.random.default_rng(0)
    for ids in (random.integers(-1, 6, 14), random.integers(0, 25, shape)):
        draws = [retrieval_scores(ids, random.normal(size=(*shape, 8))) for _ in range(400)]
        means = {name: np.mean([one[name] for one in draws]) for name in draws[0]}
        assert chance_scores(ids, np.prod(shape[1:], dtype=int)) == pytest.approx(means, abs=0.02)


def test_only_a_sample_of_a_streamed_split_is_read(tmp_path, monkeypatch):
    parts, read = assembled(tmp_path, mlp(), X, Y, x_test=X_TEST, y_test=Y_TEST), []

    def fetch(indices):
        read.append(len(indices))
        return parts.data.train.fetch(indices % len(Y))

    huge = replace(parts.data.train, size=10**9, fetch=fetch, targets=None)
    found = scored(replace(parts, data=replace(parts.data, train=huge, validation=huge)))
    assert sum(read) <= 2 * (baseline.MOST_FETCHED + 1)
    assert found.sampled
    assert found.metrics["val_accuracy"] == pytest.approx(0.5, abs=0.02)
