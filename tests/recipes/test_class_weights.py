"""Class weights and smoothing against plain Keras; macro F1, AUC and mistakes against NumPy."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.assembly.build import assemble
from gacli.config.compose import compose
from gacli.config.metric_names import direction_of
from gacli.errors import UserError
from gacli.runs.mistakes import Mistakes
from gacli.tasks.class_weights import WeightedCrossEntropy, Weighting, by_name
from gacli.tasks.head import Head
from gacli.tasks.metrics import area_under_roc
from gacli.tasks.segmentation.dice import DiceCrossEntropy
from tests.harness import LIMIT, Recipe, drift, mlp, plain_keras, vectors
from tests.recipes.samples import BATCH, RATE, SGD, STEPS, auc, f1, softmax

KEYS = ("task.class_weights=balanced", "task.label_smoothing=0.2", "task.metrics=[macro_f1,auc]")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    (x, _), (x_test, y_test) = vectors(25), vectors(23, seed=1)
    y = np.random.default_rng(0).permutation([0] * 17 + [1] * 6 + [2] * 2)
    y_test[4] = -1
    folder, arrays = tmp_path_factory.mktemp("weights"), {"x_test": x_test, "y_test": y_test}
    found = Recipe(folder, mlp(), x, y, *SGD, *KEYS, "validation.metric=val_auc", **arrays)
    found.validation = x_test, y_test
    return found


@pytest.fixture(scope="module")
def run(recipe):
    return recipe.train("accum_steps=3", replicas=2)


def keras_weights(recipe, class_weights):
    model = keras.saving.load_model(recipe.path / "model.keras")
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2)
    data = recipe.x, np.eye(3)[recipe.y], np.array(class_weights)[recipe.y]
    return plain_keras(model, keras.optimizers.SGD(RATE), loss, data, BATCH, STEPS)[0]


def test_balanced_weights_and_smoothing_match_keras(recipe, run):
    balanced = [25 / (3 * count) for count in (17, 6, 2)]
    assert drift(run.weights, keras_weights(recipe, balanced), recipe.start) < LIMIT
    assert json.loads(run.folder.data_info.read_text())["class_weights"] == pytest.approx(balanced)


def test_scores_and_mistakes_match_numpy(recipe, run):
    x, y = recipe.validation
    places, p, y = np.flatnonzero(y >= 0), softmax(run.model(x).numpy())[y >= 0], y[y >= 0]
    found, predicted = run.result["metrics"], p.argmax(-1)
    assert found["val_macro_f1"] == pytest.approx(
        np.mean([f1(y == c, predicted == c) for c in range(3)])
    )
    assert found["val_auc"] == pytest.approx(np.mean([auc(y == c, p[:, c]) for c in range(3)]))
    assert run.result["best_score"] == max(one.get("val_auc", 0) for one in run.records)

    [mistakes] = Mistakes.read(run.folder.mistakes).outputs
    matrix = [[((y == t) & (predicted == c)).sum() for c in range(3)] for t in range(3)]
    assert mistakes.confusion == matrix
    worst = np.argsort(p[np.arange(len(y)), y])[:12]
    assert [(one.name, one.label, one.predicted) for one in mistakes.worst] == [
        (f"example {places[row] + 1}", str(y[row]), str(predicted[row])) for row in worst
    ]
    assert [one.confidence for one in mistakes.worst] == pytest.approx(p.max(-1)[worst], rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_area_counts_ties_as_half(seed):
    random = np.random.default_rng(seed)
    true, scores = random.random(40) < 0.3, random.integers(0, 6, 40).astype(float)
    assert area_under_roc(true, scores) == pytest.approx(auc(true, scores))
    assert np.isnan(area_under_roc(true & False, scores))


def test_tokens_and_pixels_are_weighted_one_by_one():
    random = np.random.default_rng(0)
    logits = random.normal(size=(2, 3, 5, 4)).astype("float32")  # one more output than classes
    y, weights = random.integers(-1, 3, (2, 3, 5)), np.array([0.5, 2, 7])
    log_p, known = np.log(softmax(logits))[y >= 0], y[y >= 0]
    smoothed = 0.9 * log_p[np.arange(len(known)), known] + 0.1 * log_p.mean(-1)
    expected, weighting = -(weights[known] * smoothed).mean(), Weighting(tuple(weights), 0.1)
    for loss in (
        WeightedCrossEntropy(Head.LOGITS, weighting),
        DiceCrossEntropy(Head.LOGITS, 0, 1, weighting),
    ):
        assert float(loss(tf.constant(y), tf.constant(logits))) == pytest.approx(expected, rel=1e-5)


def test_classes_are_found_by_name():
    assert by_name({"true": 3}, ["False", "True"]) == (1, 3)
    with pytest.raises(UserError, match=r"task\.class_weights names 'dgo'.*cat, dog"):
        by_name({"dgo": 3}, ["cat", "dog"])
    with pytest.raises(UserError, match="all 0"):
        by_name({"cat": 0, "dog": 0}, ["cat", "dog"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("task.class_weights=[1,2]", "task.class_weights.*balanced, or a weight by class name"),
        ("task.class_weights={a:-1}", "task.class_weights.*'a' must be a number of 0 or more"),
        ("task.label_smoothing=1", "task.label_smoothing.*less than 1"),
        ("task.label_smoothing=0.1 task.loss={_target_:keras.losses.Hinge}", "Drop one"),
        ("task=regression task.class_weights=balanced", "class_weights belongs to another task"),
        ("task=embedding task.label_smoothing=0.1", "label_smoothing belongs to another task"),
        ("task=segmentation task.class_weights=balanced task.cross_entropy_weight=0", "turns off"),
        ("task.metrics=[f1]", "no metric 'f1'.*macro_f1, auc"),
        ("task=regression task.metrics=[auc]", "no metric 'auc'"),
        ("task=multi_output task.outputs.a.wieght=2", "Unknown key 'task.outputs.a.wieght'"),
        ("task=multi_output task.outputs.a.weight=0", "task.outputs.a.weight.*greater than 0"),
        ("task=multi_output task.outputs.a=regression", "task.outputs.a takes keys"),
        ("task=multi_output task.class_weights.a=2", r"task\.outputs\.NAME\.class_weights"),
        ("task=multi_output task.loss={_target_:keras.losses.Huber}", r"outputs\.NAME\.loss"),
    ],
)
def test_bad_values_name_the_key_and_the_remedy(keys, message):
    with pytest.raises(UserError, match=message):
        compose(keys.split())


def test_an_outputs_name_does_not_turn_its_metric_round():
    assert direction_of("val_has_error_accuracy", "auto", "key") == "max"
    assert direction_of("val_credit_score_mae", "auto", "key") == "min"


def test_balanced_weights_count_the_pixels_of_masks(tmp_path):
    masks = np.uint8([[[0, 0, 0, 1], [0, 0, 255, 2]], [[0, 1, 255, 255], [0, 0, 0, 0]]])
    np.savez(tmp_path / "a.npz", x_train=np.zeros((2, 2, 4, 1), "float32"), y_train=masks)
    keys = ["dataset=arrays", f"dataset.path={tmp_path / 'a.npz'}", "task=segmentation"]
    config = compose([*keys, "task.class_weights=balanced", "model=unet", "model.filters=[2]"])
    weights = assemble(config).loss.weighting.weights
    assert weights == pytest.approx([13 / (3 * count) for count in (10, 2, 1)])
