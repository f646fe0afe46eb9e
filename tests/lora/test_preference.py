"""DPO on the built-in transformer, against a plain tape and across layouts and resumes."""

import json
import math
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.assembly.build import assemble, load_data
from gacli.config.compose import compose
from gacli.errors import UserError
from gacli.runs.folder import RunFolder
from tests.harness import LIMIT, Recipe, assert_same_run, configure, drift
from tests.lora.reference import Adapted, adapters_of, starting_adapters, train

BETA, RATE = 0.3, 0.2


class Pairs(Recipe):
    """Eleven pairs, in batches of 4, 4 and 3, and three more to validate on."""

    def __init__(self, path, *overrides):
        self.path, draw = Path(tempfile.mkdtemp(dir=path)), np.random.default_rng(0)
        for name, count in (("train", 11), ("validation", 3)):
            words = ["".join(draw.choice(list("abcde"), n)) for n in draw.integers(1, 5, 3 * count)]
            records = [
                {"prompt": words[n], "chosen": f"y{words[n + 1]}", "rejected": words[n + 2]}
                for n in range(0, len(words), 3)
            ]
            (self.path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        self.overrides = [
            "dataset._target_=gacli.data.chat.open_preferences",
            f"dataset.path={self.path / 'train.jsonl'}",
            f"dataset.validation_path={self.path / 'validation.jsonl'}",
            *("dataset.template=plain", "dataset.sequence_length=12", "dataset.shuffle=false"),
            *("model=transformer", "model.layers=1", "model.width=8", "model.heads=2"),
            *("task=preference", f"task.beta={BETA}", "global_batch_size=4", "max_steps=8"),
            *("optimizer=sgd", f"optimizer.learning_rate={RATE}", "jit=false", *overrides),
        ]
        config = configure([one for one in self.overrides if not one.startswith("lora.")])
        self.file, model = self.path / "start.keras", assemble(config).saved_model
        model.save(self.file)
        self.start, data = model.get_weights(), load_data(config)
        self.pairs, self.held_out = (
            split.fetch(tf.range(split.size, dtype=tf.int64))[:2]
            for split in (data.train, data.validation)
        )

    def margins(self, policy, reference, x, y):
        def log_probability(model, text):
            scores = tf.nn.log_softmax(model(x[:, text]))
            return tf.reduce_sum(scores * tf.one_hot(y[:, text], scores.shape[-1]), axis=(1, 2))

        chosen, rejected = (
            log_probability(policy, text) - log_probability(reference, text) for text in (0, 1)
        )
        return BETA * (chosen - rejected)

    def plain_tape(self, policy, variables):
        """Train, and return each step's loss and the margins of the validation pairs."""
        reference, (x, y) = keras.saving.load_model(self.file), self.pairs

        @tf.function(reduce_retracing=True)
        def loss(x, y):
            return -tf.reduce_mean(tf.math.log_sigmoid(self.margins(policy, reference, x, y)))

        sgd = keras.optimizers.SGD(RATE)
        losses = train(variables, lambda rows: loss(x[rows], y[rows]), sgd, 11, 4, 8)
        return losses, self.margins(policy, reference, *self.held_out).numpy()


def assert_reports(run, losses, margins):
    assert run.records[0]["loss"] == pytest.approx(math.log(2), abs=2e-6)
    by_step = {record["step"]: record["loss"] for record in run.records}
    assert list(by_step.values()) == pytest.approx(losses, abs=1e-4)
    scores = run.result["metrics"]
    assert scores["val_reward_margin"] == pytest.approx(margins.mean(), abs=1e-4)
    assert scores["val_reward_accuracy"] == pytest.approx((margins > 0).mean())
    assert run.result["split_invariant"]


@pytest.fixture(scope="module")
def in_full(tmp_path_factory):
    recipe = Pairs(tmp_path_factory.mktemp("dpo"), "model.dropout=0.1", "accum_steps=3")
    return recipe, recipe.train()


def test_training_in_full_matches_a_plain_tape_without_dropout(in_full):
    recipe, run = in_full
    policy = keras.saving.load_model(recipe.file)
    assert_reports(run, *recipe.plain_tape(policy, policy.trainable_weights))
    assert drift(run.weights, policy.get_weights(), recipe.start) < LIMIT
    assert "DPO runs the model without its own dropout" in run.notices


def test_no_preference_is_the_baseline(in_full):
    expected = {"val_loss": math.log(2), "val_reward_margin": 0, "val_reward_accuracy": 0.5}
    assert in_full[1].result["baseline"]["metrics"] == pytest.approx(expected)


def test_a_margin_of_mere_rounding_is_a_tie(in_full):
    parts = assemble(configure(in_full[0].overrides))
    pairs, zeros, _ = parts.data.train.fetch(tf.range(4, dtype=tf.int64))
    exact = parts.model.log_probabilities(parts.saved_model, pairs).numpy()

    def accuracy(chosen_reference):
        reference = np.stack([chosen_reference, exact[:, 1]], axis=1)
        parts.model.table.assign(np.pad(reference, [(0, 10), (0, 0)]))
        metric = parts.metrics[1]
        metric.reset_state()
        metric.update_state(zeros, parts.model(pairs))
        return float(metric.result())

    assert [accuracy(exact[:, 0] * (1 + error)) for error in (3e-7, -3e-7)] == [0.5, 0.5]
    assert [accuracy(exact[:, 0] + gain) for gain in (-1e-3, 1e-3)] == [1, 0]


@pytest.mark.slow
def test_the_reference_is_computed_once_and_survives_a_resume(in_full, tmp_path):
    recipe, whole = in_full
    folder = RunFolder(tmp_path)
    first = recipe.train("checkpoint.every_steps=2", folder=folder, stop_at=2)
    resumed = recipe.train(folder=folder)
    assert "Scoring 14 pairs with the reference" in first.notices
    assert "with the reference" not in resumed.notices
    assert_same_run(resumed, whole)


@pytest.mark.slow
def test_with_lora_the_reference_is_the_model_without_its_adapters(tmp_path):
    recipe = Pairs(tmp_path, "lora.rank=2", "lora.alpha=5")
    start = starting_adapters(recipe.file, rank=2)
    policy = Adapted(recipe.file, start, scale=2.5)
    run = recipe.train("accum_steps=2", "jit=true")
    assert_reports(run, *recipe.plain_tape(policy, list(policy.variables.values())))
    trained = adapters_of(run.folder.adapters).values()
    assert drift(trained, policy.variables.values(), start.values()) < LIMIT

    [dropping] = recipe.train("lora.dropout=0.4", "max_steps=1").records
    assert dropping["loss"] == pytest.approx(math.log(2), abs=2e-6)
    assert dropping["gradient_norm"] != pytest.approx(run.records[0]["gradient_norm"], rel=0.01)


@pytest.mark.slow
def test_real_workers_and_the_commands_after_training(gacli, in_full):
    recipe, whole = in_full
    done = gacli("train", *recipe.overrides, "run_dir=run", "strategy.workers=2", "accum_steps=1")
    assert done.code == 0, done.output
    weights = keras.saving.load_model("run/model.keras").get_weights()
    assert drift(weights, whole.weights, recipe.start) < LIMIT

    done = gacli("evaluate", "run", "--json")
    assert done.code == 0, done.output
    scores = json.loads(done.output[done.output.index("{") :])["metrics"]
    assert scores == pytest.approx({key: whole.result["metrics"][key] for key in scores}, abs=1e-4)
    assert scores.keys() == {"val_loss", "val_reward_margin", "val_reward_accuracy"}
    assert gacli("predict", "run", "ab", "--max-tokens=3").code == 0

    RunFolder(Path("run")).update_result(starting_weights={"base model": "another"})
    assert "The base model changed" in gacli("evaluate", "run").output


@pytest.mark.slow
def test_verify_passes(gacli, in_full):
    done = gacli(
        "verify", *in_full[0].overrides, "lora.rank=2", "lora.dropout=0.1", "strategy=mirrored"
    )
    assert done.code == 0, done.output


def test_pairs_that_change_need_a_reference_that_runs_in_each_step(in_full):
    keys = [*in_full[0].overrides, "dataset.augment.function={_target_:copy.copy}"]
    assert compose([*keys, "lora.rank=2"]).dataset.augment.function
    with pytest.raises(UserError, match="only once"):
        compose(keys)


def test_other_data_is_refused(tmp_path):
    (tmp_path / "lines.txt").write_text("a line\n" * 20)
    keys = ["dataset=text", f"dataset.path={tmp_path / 'lines.txt'}", "model=transformer"]
    with pytest.raises(UserError, match="dataset=preferences"):
        assemble(compose([*keys, "task=preference"]))
