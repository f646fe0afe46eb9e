"""Training on a table's mixed inputs, and what a run does with its held-out examples."""

import csv
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.assembly.build import assemble
from gacli.errors import UserError
from gacli.runs.folder import RunFolder
from gacli.strategies.context import DistributedContext
from gacli.training.trainer import Trainer
from tests import harness
from tests.data.tables import homes

SGD = ["optimizer=sgd", "optimizer.learning_rate=0.05", "global_batch_size=9", "jit=false"]


@pytest.fixture
def table(tmp_path):
    frame, _ = homes(tmp_path)
    frame.rename(columns={"Agent's note": "note"}).to_csv(tmp_path / "homes.csv", index=False)
    keys = {"label": "kind", "texts": "note", "id": "ref", "group": "owner", "weight": "trust"}
    keys |= {"path": tmp_path / "homes.csv", "sequence_length": 24, "shuffle": "false"}
    return ["dataset=table", *(f"dataset.{key}={value}" for key, value in keys.items()), *SGD]


def train(config, parent, replicas):
    devices = tuple(f"CPU:{place}" for place in range(replicas))
    strategy, folder = harness.strategy_of(replicas), RunFolder(Path(tempfile.mkdtemp(dir=parent)))
    dist = DistributedContext(strategy=strategy, accelerator="cpu", devices=devices)
    Trainer(config, dist, folder, channel := harness.Listener()).run()
    return harness.Run(folder, channel.events)


def whole(data, split):
    x, y, weights = split.fetch(np.arange(split.size))
    return tf.nest.map_structure(np.asarray, (data.to_model_input(x), y, weights))


def test_mixed_inputs_give_the_weights_of_plain_keras(table, tmp_path):
    keys = [*table, "model=mlp", "model.hidden=8", "max_steps=8", "accum_steps=2"]
    keys += ["dataset.fold=0", "dataset.folds=4"]
    config = harness.configure(keys)
    run, parts = train(config, tmp_path, replicas=2), assemble(config)
    start, examples = parts.model.get_weights(), whole(parts.data, parts.data.train)
    optimizer, loss = keras.optimizers.SGD(0.05), harness.cross_entropy()
    expected, _ = harness.plain_keras(parts.model, optimizer, loss, examples, 9, steps=8)
    assert harness.drift(run.weights, expected, start) < harness.LIMIT
    # Every encoder takes part.
    assert all((ours != first).any() for ours, first in zip(run.weights, start, strict=True))

    x, y, _ = whole(parts.data, parts.data.validation)
    rows = list(csv.DictReader(run.folder.out_of_fold.read_text().splitlines()))
    assert [(row["ref"], row["fold"], row["target"]) for row in rows] == [
        (f"00{index}", "0", ["flat", "house", "loft"][label])
        for index, label in zip(parts.data.validation.positions, y, strict=True)
    ]
    written = [[float(row[f"p({name})"]) for name in ("flat", "house", "loft")] for row in rows]
    np.testing.assert_allclose(written, keras.ops.softmax(run.model(x)), atol=1e-6)


def test_the_chosen_model_encodes_the_inputs_of_its_kind(table):
    transformer = ["model=transformer", "model.layers=1", "model.width=8"]
    for name, keys, width in (("cnn", ["model=cnn"], 3 * 4 * 32), ("transformer", transformer, 8)):
        model = assemble(harness.configure([*table, *keys])).model
        assert model.get_layer(name).output.shape == (None, width)
        assert model.get_layer("join").output.shape == (None, 13 + 64 + width)
    with pytest.raises(UserError, match="model=cnn needs a column of images"):
        assemble(harness.configure([*table, "model=cnn", "dataset.ignore=photo"]))


@pytest.mark.parametrize("keys", [[], pytest.param(["lora.rank=2"], marks=pytest.mark.slow)])
def test_the_test_split_is_scored_with_the_best_model(tmp_path, keys):
    # The labels are noise, so validation gets worse as training goes on.
    x, y = harness.vectors(83)
    overrides = ["task.name=classification", "global_batch_size=16", "epochs=5", *keys]
    overrides += ["dataset.test_fraction=0.25", "dataset.validation_fraction=0.25"]
    recipe = harness.Recipe(
        tmp_path, harness.mlp(), x, y, *overrides, "optimizer.learning_rate=0.1"
    )
    run = recipe.train("accum_steps=2", replicas=2)
    assert run.result["best_step"] < run.result["steps"]

    rows = assemble(harness.configure(recipe.overrides)).data.test.positions
    logits = keras.saving.load_model(run.folder.best_model)(x[rows])
    metrics = run.result["metrics"]
    assert len(rows) == 21
    loss = float(harness.cross_entropy()(y[rows], logits))
    assert metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["test_accuracy"] == pytest.approx(np.mean(np.argmax(logits, -1) == y[rows]))
    assert f"best model, of step {run.result['best_step']}" in run.notices
    assert not any("test_loss" in record for record in run.records)
