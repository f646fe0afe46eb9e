"""`accum_steps=auto`: its estimate, what it turns on, and its proof of the plan."""

from pathlib import Path

import keras
import pytest
import tensorflow as tf

from gacli.accumulation.activations import activation_bytes
from gacli.accumulation.blocks import find_blocks
from gacli.accumulation.forward import Forward
from gacli.accumulation.patches.recompute import Recompute
from gacli.compat.compiled import give_loss_all_outputs
from gacli.runs.folder import RunFolder
from tests.harness import (
    LIMIT,
    Recipe,
    assert_same_run,
    cross_entropy,
    drift,
    mlp,
    seeded,
    vectors,
)

Dense = keras.layers.Dense
TEXT = ["task=language_model", "model=transformer", "optimizer=sgd", "jit=false"]
TEXT += ["dataset.shuffle=false", "dataset.validation_fraction=0", "accum_steps=auto"]


@pytest.fixture(autouse=True)
def empty_allocator(monkeypatch):
    """With oneDNN, the CPU's allocator would count the tensors of this process's other tests."""
    monkeypatch.setattr("gacli.layout.memory.allocated", lambda dist: 0)


def floats_per_example(model, recompute=False, fused=False):
    model.compile(loss=keras.losses.MeanSquaredError())
    give_loss_all_outputs(model)
    forward = Forward(model, model, seed=0)
    forward = forward.with_layout(Recompute(model, find_blocks(model) if recompute else ()))
    return sum(activation_bytes(forward, (tf.TensorSpec([5, 1]),) * 2, fused=fused)) / (5 * 4)


def test_the_estimate_counts_what_the_backward_pass_reads():
    blocks = [layer for _ in range(8) for layer in (Dense(1000, "tanh"), Dense(100))]
    model = keras.Sequential([keras.Input((1,)), *blocks, Dense(1)])
    temporaries = 3 * 1000
    assert floats_per_example(model) == pytest.approx(8 * 100 + 8 * 1000 + temporaries, abs=9)
    recomputed = 8 * 100 + (100 + 1000) + temporaries
    assert floats_per_example(model, recompute=True) == pytest.approx(recomputed, abs=109)
    # Only a weight that trains needs its layer's input, and each tanh still needs its output.
    for layer in model.layers[1:]:
        layer.trainable = False
    assert floats_per_example(model) == pytest.approx(8 * 1000 + temporaries, abs=9)


def test_under_xla_a_run_of_elementwise_operations_is_stored_once():
    x = inputs = keras.Input((1,))
    for _ in range(4):
        x = keras.ops.square(keras.ops.square(keras.ops.square(Dense(1000)(x))))
    model = keras.Model(inputs, Dense(1)(x))
    # What a product gives, and what the next one gets; without XLA, also the two between them.
    assert floats_per_example(model, fused=True) == pytest.approx(4 * 2000 + 2000, abs=9)
    assert floats_per_example(model) == pytest.approx(4 * 4000 + 3000, abs=9)


@pytest.mark.hub
def test_the_estimate_counts_every_block_of_a_decoder_though_one_is_traced(tmp_path):
    from tests.hub import test_causal, tiny_models

    def estimate(layers):
        preset = tiny_models.write("llama", tmp_path / str(layers), num_hidden_layers=layers)
        model, _ = test_causal.build(preset, length=50, pretrained=False)
        model.compile(loss=cross_entropy())
        give_loss_all_outputs(model)
        spec = (tf.TensorSpec([1, 50], "int32"),) * 2
        return sum(activation_bytes(Forward(model, model, seed=0), spec))

    attention = 4 * tiny_models.SIZES["num_attention_heads"] * 50**2
    assert attention < (estimate(6) - estimate(2)) / 4 < 4 * attention


@pytest.mark.parametrize(
    ("key", "is_sharded"),
    [("auto", True), pytest.param("false", False, marks=pytest.mark.slow)],
)
def test_it_shards_an_optimizer_that_would_not_fit_unless_told_not_to(tmp_path, key, is_sharded):
    """A replica has 9 MB. The weights and gradients take 6 MB, and Adam 4 MB."""
    model = seeded(keras.Input((6,)), Dense(500), Dense(500), Dense(500), Dense(3))
    keys = ["global_batch_size=6", "max_steps=1", "accum_steps=auto", "memory_limit=21MB"]
    run = Recipe(tmp_path, model, *vectors(6), *keys).train(
        f"strategy.shard_optimizer={key}", replicas=2
    )
    assert (run.result["shard_optimizer"], run.result["accum_steps"]) == (
        is_sharded,
        1 if is_sharded else 3,
    )
    assert ("chose accum_steps=1 strategy.shard_optimizer=true." in run.notices) == is_sharded


def test_it_splits_by_the_estimate_and_keeps_the_weights(tmp_path):
    """An example takes 0.16 MB."""
    keys = ["global_batch_size=53", "max_steps=3", "accum_steps=auto", "optimizer=sgd"]
    recipe = Recipe(tmp_path, mlp(Dense(10_000, "tanh")), *vectors(), *keys)
    run = recipe.train("memory_limit=5MB", "optimizer.learning_rate=0.001")
    assert run.result["accum_steps"] == 4
    weights, _ = recipe.plain_keras(keras.optimizers.SGD(0.001), cross_entropy(), 53, 3)
    assert drift(run.weights, weights, recipe.start) <= LIMIT


class Texts(Recipe):
    def __init__(self, path, *overrides):
        (path / "lines.txt").write_text("\n".join("ab" * (n % 7 + 1) for n in range(11)))
        self.path, self.overrides = path, [*TEXT, *overrides]
        self.overrides += ["dataset._target_=gacli.data.text.open_text"]
        self.overrides += [f"dataset.path={path / 'lines.txt'}"]


@pytest.mark.slow
def test_the_rehearsal_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("gacli.layout.memory.AMPLE_SHARE", 0)
    keys = ["model.layers=1", "model.width=8", "model.dropout=0.2", "dataset.sequence_length=32"]
    keys += ["optimizer=adamw", "global_batch_size=4", "max_steps=3"]
    recipe = Texts(tmp_path, *keys)
    auto = recipe.train()
    assert "accum_steps=auto chose accum_steps=1, with trimmed texts." in auto.notices
    assert_same_run(auto, recipe.train("accum_steps=1"))


@pytest.mark.slow
def test_a_long_example_that_comes_late_and_fits_only_with_recomputation(gacli):
    layers, heads, length, limit = 8, 8, 740, 130 * 10**6
    attention = heads * length**2 * 4
    assert layers * attention > limit
    Path("lines.txt").write_text("a short one\n" * 8 + "x" * length)
    done = gacli(
        *("train", *TEXT, "dataset=text", "dataset.path=lines.txt", "dataset.sequence_length=1024"),
        *(f"model.layers={layers}", f"model.heads={heads}", "model.width=16", "model.dropout=0"),
        *("global_batch_size=4", "max_steps=1", f"memory_limit={limit}", "run_dir=run"),
        "fast_layers=false",  # With attention in blocks, the example would fit as it is.
    )
    assert done.code == 0 and "Out of memory" not in done.output, done.output
    result = RunFolder(Path("run")).read_result()
    assert result["recompute"] and length <= result["micro_batch_tokens"] <= length + 2
    assert f"chose micro_batch_tokens={result['micro_batch_tokens']} recompute=true" in done.output
    # The one step had only short texts, so this is the rehearsal's.
    assert 2 * attention < result["peak_memory_bytes"] < limit
