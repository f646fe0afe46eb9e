"""`loss_chunk_tokens` in real runs, against plain Keras with whole logits."""

import keras
import numpy as np
import pytest

from gacli.errors import UserError
from tests.harness import LIMIT, Recipe, configure, cross_entropy, drift, seeded, tokens
from tests.lora.test_preference import Pairs

layers = keras.layers
KEYS = ["task=language_model", "global_batch_size=9", "max_steps=8", "optimizer=sgd"]
KEYS += ["optimizer.learning_rate=0.3"]


def language_model(*after, vocabulary=11, length=7):
    first = keras.Input((length,), dtype="int32"), layers.Embedding(11, 4)
    return seeded(*first, layers.Dense(4, "tanh"), layers.Dense(vocabulary), *after)


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    """The last step has one example, so a second replica has none."""
    (x, y), (x_test, y_test) = tokens(19), tokens(5, seed=1)
    y[:, 1], y[4] = -1, -1
    weights = np.random.default_rng(0).uniform(0, 2, y.shape).astype("float32")
    arrays = {"w_train": weights, "x_test": x_test, "y_test": y_test}
    recipe = Recipe(tmp_path_factory.mktemp("chunks"), language_model(), x, y, *KEYS, **arrays)
    reference = recipe.plain_keras(keras.optimizers.SGD(0.3), cross_entropy(), 9, 8)
    return recipe, *reference, (x_test, y_test)


@pytest.mark.parametrize(
    ("keys", "replicas"),
    [
        ("accum_steps=2", 2),
        pytest.param("accum_steps=2 jit=true", 1, marks=pytest.mark.slow),
    ],
)
def test_chunks_give_the_weights_and_figures_of_whole_logits(weighted, keys, replicas):
    recipe, weights, losses, (x, y) = weighted
    run = recipe.train("loss_chunk_tokens=4", *keys.split(), replicas=replicas)
    assert run.result["loss_chunk_tokens"] == 4
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    by_step = {record["step"]: record["loss"] for record in run.records}
    assert list(by_step.values()) == pytest.approx(losses, rel=1e-5)
    loss = float(cross_entropy()(y, run.model(x)))
    assert run.result["metrics"]["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert run.result["metrics"]["val_perplexity"] == pytest.approx(np.exp(loss), rel=1e-5)


@pytest.mark.slow
def test_the_loss_scale_reaches_the_chunks(weighted):
    recipe, weights, *_ = weighted
    run = recipe.train("loss_chunk_tokens=4", "precision=mixed_float16", "accum_steps=2")
    whole = recipe.train("loss_chunk_tokens=null", "precision=mixed_float16", "accum_steps=2")
    assert run.records[0]["loss_scale"] > 1
    assert drift(run.weights, weights, recipe.start) <= 3 * drift(
        whole.weights, weights, recipe.start
    )


def test_logits_that_no_machine_could_hold_are_never_formed(tmp_path):
    """A step's, and the validation's, would take 550 GB."""
    x = np.ones((2**15, 16), "int32")
    y = np.full_like(x, -1)
    y[::1000, 3] = 7
    model = language_model(vocabulary=2**18, length=16)
    keys = [*KEYS, f"global_batch_size={len(x)}", "max_steps=1"]
    run = Recipe(tmp_path, model, x, y, *keys, x_test=x[1:], y_test=y[1:]).train()
    assert run.result["loss_chunk_tokens"] == 64
    assert run.records[0]["loss"] == pytest.approx(
        float(cross_entropy()(y[:1], model(x[:1]))), rel=1e-4
    )


@pytest.mark.slow
def test_preferences_get_the_weights_of_whole_logits(tmp_path):
    recipe = Pairs(tmp_path, "lora.rank=2", "lora.dropout=0.2", "lora.targets=[head,query]")
    whole, run = recipe.train(), recipe.train("loss_chunk_tokens=3", "accum_steps=3")
    assert (whole.result["loss_chunk_tokens"], run.result["loss_chunk_tokens"]) == (None, 3)
    assert drift(run.weights, whole.weights, recipe.start) <= LIMIT
    assert run.result["metrics"] == pytest.approx(whole.result["metrics"], abs=1e-4)


ACCURACY = "task.metrics=[{_target_: keras.metrics.SparseCategoricalAccuracy}]"
OWN_LOSS = (
    "task.loss={_target_: keras.losses.SparseCategoricalCrossentropy, from_logits: true, "
    "ignore_class: -1}"
)


@pytest.mark.parametrize(
    ("after", "key", "cause"),
    [
        ([], ACCURACY, "task.metrics needs whole logits"),
        ([], OWN_LOSS, "task.loss needs whole logits"),
        ([layers.LayerNormalization()], "seed=0", "does not end in a linear layer"),
    ],
)
def test_a_count_is_refused_where_logits_must_be_whole(tmp_path, after, key, cause):
    recipe = Recipe(tmp_path, language_model(*after), *tokens(9), *KEYS, key)
    with pytest.raises(UserError, match=f"{cause}.*loss_chunk_tokens=auto"):
        recipe.train("loss_chunk_tokens=4")


def test_auto_gives_a_users_metric_whole_logits(tmp_path):
    x, y = tokens(9)
    model = language_model(vocabulary=2048)
    model.layers[-1].bias.assign(9 * (np.arange(2048) == 3))
    result = Recipe(tmp_path, model, x, y, *KEYS, ACCURACY, "max_steps=1").train().result
    assert result["loss_chunk_tokens"] is None
    hits = (np.argmax(model(x), axis=-1) == y)[y >= 0]
    assert result["metrics"]["sparse_categorical_accuracy"] == pytest.approx(hits.mean())


def test_a_count_is_refused_for_another_task():
    with pytest.raises(ValueError, match="applies only to task=language_model"):
        configure(["model=mlp", "dataset=fashion_mnist_small", "loss_chunk_tokens=4"])
