"""`task=multi_output`: weights against a gradient tape, scores against NumPy, and the commands."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.assembly.build import assemble
from gacli.config.schema.tasks import MultiOutputConfig
from gacli.data.base import DataInfo
from gacli.data.labels import Labels
from gacli.errors import UserError
from gacli.runs.mistakes import Mistakes
from gacli.tasks.named_targets import NamedTargets
from tests.harness import LIMIT, Recipe, configure, drift
from tests.recipes import samples
from tests.recipes.samples import BATCH, RATE, SGD, STEPS, auc, f1, two_heads, two_targets

DATASET = "dataset={_target_: tests.recipes.samples.two_targets, shuffle: false}"
KEYS = ("task=multi_output", "task.outputs.price.weight=0.1", "task.outputs.kind.class_weights.2=3")
slow = pytest.mark.slow


def recipe_of(folder, as_list=False):
    keras.utils.set_random_seed(0)
    recipe = Recipe(folder, two_heads(as_list), [], [])
    recipe.overrides = [*recipe.overrides[:2], DATASET, "jit=false", *SGD, *KEYS]
    return recipe


def taped(recipe, price_loss):
    """Each output's loss is taken on the batch's rows that have its target."""
    model, (x, y) = keras.saving.load_model(recipe.path / "model.keras"), two_targets()["train"]
    for step in range(STEPS):
        rows = slice(step % 4 * BATCH, (step % 4 + 1) * BATCH)
        price, kind = y["price"][rows, None], y["kind"][rows]
        with tf.GradientTape() as tape:
            outputs, known = model(x[rows]), kind >= 0
            outputs = dict(zip(model.output_names, keras.tree.flatten(outputs), strict=True))
            chances = tf.gather(outputs["kind"][known], kind[known], batch_dims=1)
            loss = -tf.reduce_mean(np.float32([1, 1, 3])[kind[known]] * tf.math.log(chances))
            if (known := ~np.isnan(price[:, 0])).any():
                loss += 0.1 * price_loss(price[known], outputs["price"][known])
        gradients = tape.gradient(loss, model.weights)
        for weight, gradient in zip(model.weights, gradients, strict=True):
            weight.assign_sub(0 * weight if gradient is None else RATE * gradient)
    return model.get_weights()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    recipe = recipe_of(tmp_path_factory.mktemp("outputs"))
    recipe.overrides += ["task.metrics=[macro_f1,auc]", "validation.metric=val_price_mae"]
    return recipe, recipe.train("accum_steps=3", replicas=2)


def test_a_missing_target_counts_for_nothing(trained):
    recipe, run = trained
    assert drift(run.weights, taped(recipe, keras.losses.MeanSquaredError()), recipe.start) < LIMIT
    assert run.result["split_invariant"]


def test_each_output_has_its_own_scores(trained):
    run, (x, y) = trained[1], two_targets()["validation"]
    outputs, kind = run.model(x), y["kind"][y["kind"] >= 0]
    errors, p = outputs["price"].numpy()[:, 0] - y["price"], outputs["kind"].numpy()[y["kind"] >= 0]
    expected = {
        "price_loss": np.nanmean(errors**2),
        "price_mae": np.nanmean(abs(errors)),
        "kind_loss": -np.mean(np.array([1, 1, 3])[kind] * np.log(p[np.arange(len(p)), kind])),
        "kind_accuracy": np.mean(p.argmax(-1) == kind),
        "kind_macro_f1": np.mean([f1(kind == c, p.argmax(-1) == c) for c in range(3)]),
        "kind_auc": np.mean([auc(kind == c, p[:, c]) for c in range(3)]),
    }
    expected["loss"] = 0.1 * expected["price_loss"] + expected["kind_loss"]
    metrics = run.result["metrics"]
    found = {name[4:]: value for name, value in metrics.items() if name.startswith("val_")}
    assert found == pytest.approx(expected, rel=1e-5)
    assert run.result["best_score"] == min(one.get("val_price_mae", 99) for one in run.records)
    [mistakes] = Mistakes.read(run.folder.mistakes).outputs
    assert (mistakes.name, np.sum(mistakes.confusion)) == ("kind", len(kind))


def test_each_output_has_its_own_baseline(trained):
    train, held_out = (y for _, y in two_targets().values())
    commonest = np.bincount(train["kind"][train["kind"] >= 0]).argmax()
    expected = {
        "val_price_mae": np.nanmean(abs(held_out["price"] - np.nanmean(train["price"]))),
        "val_kind_accuracy": np.mean(held_out["kind"][held_out["kind"] >= 0] == commonest),
    }
    found = trained[1].result["baseline"]["metrics"]
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@slow
def test_it_resumes_in_mid_epoch_in_another_layout(trained):
    recipe, whole = trained
    stopped = recipe.train("checkpoint.every_steps=1", stop_at=5)
    assert stopped.result["status"] == "interrupted"
    run = recipe.train("accumulation=optimizer", "accum_steps=2", folder=stopped.folder)
    assert drift(run.weights, whole.weights, recipe.start) < LIMIT
    assert run.result["metrics"] == pytest.approx(whole.result["metrics"], rel=1e-4)


@slow
def test_a_loss_of_the_whole_batch_on_one_of_a_list_of_outputs(tmp_path):
    recipe, target = recipe_of(tmp_path, as_list=True), "tests.recipes.samples.root_mean_square"
    run = recipe.train(f"task.outputs.price.loss._target_={target}", "accum_steps=3")
    assert drift(run.weights, taped(recipe, samples.root_mean_square), recipe.start) < LIMIT
    assert run.result["loss_scope"] == "batch"


def test_a_users_losses_leave_out_missing_targets():
    losses = {
        "price": ("Huber", keras.losses.Huber(), np.isfinite),
        "kind": (
            "SparseCategoricalCrossentropy",
            keras.losses.SparseCategoricalCrossentropy(),
            lambda y: y >= 0,
        ),
    }
    keys = [
        f"task.outputs.{name}.loss._target_=keras.losses.{one[0]}" for name, one in losses.items()
    ]
    model = "model={_target_: tests.recipes.samples.two_heads}"
    parts = assemble(configure([DATASET, model, "task=multi_output", *keys]))
    x, y, _ = parts.data.train.fetch(tf.range(25, dtype=tf.int64))
    for name, (_, loss, is_known) in losses.items():
        outputs, known = parts.model(x)[name], is_known(y[name].numpy().ravel())
        expected = float(loss(y[name][known], outputs[known]))
        assert float(parts.loss[name](y[name], outputs)) == pytest.approx(expected, rel=1e-5)


@slow
def test_a_built_in_model_through_every_command(gacli):
    shutil.copy(samples.__file__, "own.py")
    keys = ("dataset._target_=own.two_targets", "model=mlp", "task=multi_output", "jit=true", *SGD)
    trained = gacli(
        "train",
        *keys,
        "optimizer.learning_rate=0.01",
        "task.metrics=[auc]",
        "accum_steps=2",
        "run_dir=run",
    )
    assert trained.code == 0, trained.output
    x = two_targets()["validation"][0]
    outputs = keras.saving.load_model("run/model.keras")(x)
    price, p = outputs["price"].numpy(), samples.softmax(outputs["kind"].numpy())

    stored, metrics = Path("run/mistakes.json"), json.loads(Path("run/result.json").read_text())
    at_the_end = Mistakes.read(stored).outputs[0]
    stored.unlink()
    found = json.loads(gacli("evaluate", "run", "--json").output)
    expected = {name: one for name, one in metrics["metrics"].items() if name.startswith("val_")}
    assert found["metrics"] == pytest.approx(expected, rel=1e-5)
    assert found["outputs"]["kind"]["confusion_matrix"] == at_the_end.confusion
    assert Mistakes.read(stored).outputs[0].worst[0].name == at_the_end.worst[0].name

    np.save("new.npy", x)
    assert gacli("predict", "run", "new.npy", "-o", "out.csv").code == 0
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [float(row["price"]) for row in rows] == pytest.approx(price[:, 0], abs=1e-5)
    assert [int(row["kind"]) for row in rows] == p.argmax(-1).tolist()
    assert [float(row["p(kind=1)"]) for row in rows] == pytest.approx(p[:, 1], abs=1e-5)

    assert gacli("export", "run", "-o", "served").code == 0
    saved = tf.saved_model.load("served/1")
    served = saved.signatures["serving_default"](inputs=tf.constant(x))
    np.testing.assert_allclose(served["price_predictions"], price, atol=1e-5)
    np.testing.assert_allclose(served["kind_probabilities"], p, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("task.outputs.prize.weight=2", r"task\.outputs\.prize is not.*Did you mean 'price'"),
        ("task.outputs.price.label_smoothing=0.1", r"price\.label_smoothing does not apply"),
        ("task.outputs.price.metrics=[auc]", "The output 'price'.*no metric 'auc'"),
        ("task.outputs.kind.class_weights.7=2", r"task\.outputs\.kind\.class_weights names '7'"),
        ("model={_target_: tests.harness.mlp}", "no named outputs.*Return a dict"),
    ],
)
def test_keys_that_do_not_fit_the_data_are_refused(key, message):
    with pytest.raises(UserError, match=message):
        assemble(configure([DATASET, "model=mlp", "task=multi_output", key]))


def test_columns_are_read_as_classes_or_numbers():
    cells = {
        "price": np.array([10, np.nan, 30, 1000]),
        "sold": np.array([1, 0, np.nan, 1]),
        "town": np.array(["b", "", "a", "b"], object),
        "tags": np.array(["x;y", "", "y", "y"], object),
    }
    columns = {name: Labels(values, name, str) for name, values in cells.items()}
    codec = NamedTargets(MultiOutputConfig(outputs={"tags": {"task": "multi_label"}}))
    info = codec.fit_columns(DataInfo(input_shape=(), input_dtype=""), columns, np.arange(3), None)
    info = DataInfo.from_json(info.to_json())
    price = info.of_output("price")
    assert (price.target_mean, price.target_deviation) == (20, 10)  # of the training rows
    np.testing.assert_equal(
        codec.encode_columns(columns, info),
        {
            "price": [[10], [np.nan], [30], [1000]],
            "sold": [1, 0, -1, 1],
            "town": [1, -1, 0, 1],
            "tags": [[1, 1], [0, 0], [0, 1], [0, 1]],
        },
    )


def table_keys(folder, prices):
    rows = [f"{row % 5},{price},{row % 2}" for row, price in enumerate(prices)]
    (folder / "homes.csv").write_text("\n".join(["size,sale price,sold", *rows]))
    table = (
        "dataset=table",
        f"dataset.path={folder / 'homes.csv'}",
        "dataset.validation_fraction=0",
    )
    return [*table, "dataset.label=[sale price,sold]", "task=multi_output", "model=mlp"]


def test_a_tables_numbers_are_weighed_by_their_spread(tmp_path):
    prices = np.arange(20) * 1000.0 + 5e5
    parts = assemble(configure(table_keys(tmp_path, prices)))
    assert "sale_price_mae" in [metric.name for metric in parts.metrics]
    parts.model.get_layer("head").kernel.assign(
        np.zeros(parts.model.get_layer("head").kernel.shape)
    )
    x, y, _ = parts.data.train.fetch(tf.range(20, dtype=tf.int64))
    predicted = parts.model(x)["sale price"]
    np.testing.assert_allclose(predicted, prices.mean())
    assert float(parts.loss["sale price"](y["sale price"], predicted)) == pytest.approx(1, rel=1e-5)


def test_a_mistyped_number_does_not_make_a_column_into_classes(tmp_path):
    with pytest.raises(UserError, match=r"'12k' is not a number.*task=classification"):
        assemble(configure(table_keys(tmp_path, [*range(100, 120), "12k"])))
