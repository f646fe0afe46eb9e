"""`task=multi_label`: weights against plain Keras, figures against NumPy, and labels in files."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

from gacli.assembly.build import load_data
from gacli.config.compose import compose
from gacli.data.base import DataInfo
from gacli.data.label_sets import LabelSets
from gacli.data.labels import Labels
from gacli.errors import UserError
from tests.harness import LIMIT, Recipe, drift, mlp, plain_keras, vectors
from tests.recipes.samples import BATCH, RATE, SGD, STEPS, auc, f1

BLANK = DataInfo(input_shape=(), input_dtype="float32")


def label_sets(count, seed):
    x = vectors(count, seed)[0]
    unknown = np.random.default_rng(seed).random((count, 3)) < 0.15
    return x, np.where(unknown, -1, x[:, :3] > [0.8, 0, -0.5])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    x_test, y_test = label_sets(23, 1)
    keys = ("task=multi_label", "task.class_weights=balanced", "task.label_smoothing=0.1")
    keys += ("task.threshold=0.4", "task.metrics=[auc]", *SGD)
    folder = tmp_path_factory.mktemp("labels")
    recipe = Recipe(folder, mlp(), *label_sets(25, 0), *keys, x_test=x_test, y_test=y_test)
    run = recipe.train("accum_steps=3")
    p = keras.ops.sigmoid(run.model(x_test)).numpy()
    columns = [(y[y >= 0] == 1, scores[y >= 0]) for y, scores in zip(y_test.T, p.T, strict=True)]
    return recipe, run, p, columns


def test_the_weights_match_keras(trained):
    recipe, run, *_ = trained
    positive = np.float32((recipe.y == 0).sum(0) / (recipe.y == 1).sum(0))

    def loss(y, logits):
        each = keras.losses.binary_crossentropy(y[..., None], logits[..., None], True, 0.1)
        weights = keras.ops.where(y == 1, positive, keras.ops.cast(y == 0, "float32"))
        return keras.ops.sum(each * weights) / keras.ops.sum(keras.ops.cast(y >= 0, "float32"))

    model, data = keras.saving.load_model(recipe.path / "model.keras"), (recipe.x, recipe.y)
    expected, _ = plain_keras(model, keras.optimizers.SGD(RATE), loss, data, BATCH, STEPS)
    assert drift(run.weights, expected, recipe.start) < LIMIT


def test_the_metrics_match_numpy(trained):
    _, run, _, columns = trained
    true, p = map(np.concatenate, zip(*columns, strict=True))
    expected = {
        "val_accuracy": (true == (p >= 0.4)).mean(),
        "val_micro_f1": f1(true, p >= 0.4),
        "val_macro_f1": np.mean([f1(true, p >= 0.4) for true, p in columns]),
        "val_auc": np.mean([auc(*column) for column in columns]),
    }
    assert {name: run.result["metrics"][name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_evaluate_and_predict_go_by_label(trained, gacli):
    _, run, p, columns = trained
    found = json.loads(gacli("evaluate", run.folder.path, "--json").output)
    assert found["metrics"]["val_loss"] == pytest.approx(run.result["metrics"]["val_loss"], 1e-5)
    for row, (true, scores) in zip(found["per_label"], columns, strict=True):
        assert (row["f1"], row["auc"]) == pytest.approx(
            (f1(true, scores >= 0.4), auc(true, scores))
        )
        assert row["recall"] == pytest.approx((scores[true] >= 0.4).mean())
        assert row["support"] == true.sum()

    np.save("new.npy", label_sets(23, 1)[0])
    assert gacli("predict", run.folder.path, "new.npy", "-o", "out.json").code == 0
    records = json.loads(Path("out.json").read_text())
    assert [one["labels"] for one in records] == [
        [str(label) for label in np.flatnonzero(row >= 0.4)] for row in p
    ]
    assert [one["probabilities"]["2"] for one in records] == pytest.approx(p[:, 2], abs=1e-6)


def column(*cells):
    return Labels(np.array(cells, object), "'a.csv'", lambda index: f"row {index + 1}")


def read(separator=None, **columns):
    codec = LabelSets("multi_label", separator)
    info = codec.fit_columns(BLANK, columns, np.arange(3), None)
    return info.class_names, codec.encode_columns(columns, info).tolist()


@pytest.mark.parametrize(
    ("both", "separator"),
    [
        *((cell, None) for cell in ("cat;dog", "dog ; cat;", "cat|dog", "cat, dog", "dog;cat;dog")),
        *(("['cat', 'dog']", None), ('["dog","cat"]', None), ("cat  dog", " ")),
    ],
)
def test_a_list_of_labels_may_be_written_in_several_ways(both, separator):
    found = read(separator, tags=column(both, "", "dog"))
    assert found == (("cat", "dog"), [[1, 1], [0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("name", "text"),
    ids=["csv", "jsonl"],
    argvalues=[
        ("a.csv", "text,label\nx,é;dog\ny,\nz,dog\n"),
        (
            "a.jsonl",
            '{"text":"x","label":["\\u00e9","dog"]}\n{"text":"y","label":[]}\n{"text":"z","label":"dog"}\n',
        ),
    ],
)
def test_texts_may_have_any_number_of_labels(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    keys = ("dataset=text", f"dataset.path={tmp_path / name}", "dataset.validation_fraction=0")
    data = load_data(compose([*keys, "task=multi_label", "model=transformer"]))
    assert data.info.class_names == ("dog", "é")
    assert data.train.fetch(np.arange(3))[1].numpy().tolist() == [[1, 1], [0, 0], [1, 0]]


def test_a_name_may_hold_a_comma():
    assert read(tags=column("a, b;c", "a, b")) == (("a, b", "c"), [[1, 1], [1, 0]])


def test_a_column_for_each_label():
    found = read(dog=column("Yes", "no", ""), cat=column("0", "TRUE", "1"))
    assert found == (("dog", "cat"), [[1, 0], [0, 1], [-1, 1]])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": column("1", "0", "2"), "b": column("1", "0", "0")}, "row 3: '2'.*multi_output"),
        ({"a": column("1", "", "1"), "b": column("1", "0", "0")}, "never says no.*write 0"),
        ({"a": column(*["a|b"] * 6, "a&amp;b")}, "row 7: it has a ';'.*task.separator"),
        ({"a": column("cat", "", "cat")}, "1 different label.*task.separator"),
    ],
)
def test_unclear_labels_are_refused(columns, message):
    with pytest.raises(UserError, match=message):
        read(**columns)


@pytest.mark.parametrize(
    ("labels", "message"), [([0, 1, 2], "task=classification"), ([[0, 2]], "1 if it applies")]
)
def test_arrays_of_class_numbers_are_refused(labels, message):
    with pytest.raises(UserError, match=message):
        LabelSets("multi_label").encode_array(np.array(labels), "y_train")
