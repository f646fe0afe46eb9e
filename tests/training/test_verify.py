"""`gacli verify` passes sound recipes, and names what is wrong with the others."""

import re

import pytest

SMALL = [
    "dataset.train_split=train[:300]",
    "dataset.validation_fraction=0",
    "global_batch_size=64",
    "jit=false",
]


def drift_in(output):
    return float(re.search(r"Drift after 8 steps: (\S+)", output)[1])


def test_a_sound_recipe_passes_and_leaves_no_run(gacli, tmp_path):
    done = gacli(
        "verify",
        *SMALL,
        "strategy=mirrored",
        "strategy.shard_optimizer=true",
        "accum_steps=3",
        "model.dropout=0.2",
        "precision=mixed_bfloat16",
        "callbacks=[{_target_:keras.callbacks.CSVLogger,filename:epochs.csv}]",
    )
    assert done.code == 0, done.output
    assert 0 < drift_in(done.output) <= 1e-4
    assert "2 replicas × 3 micro-batches" in done.output
    assert "1 replica × 1 micro-batch" in done.output
    assert "both runs use it, and not mixed_bfloat16" in done.output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_layer_that_mixes_examples_is_named(gacli):
    done = gacli("verify", *SMALL, "model._target_=tests.training.watchers.centring_model")
    assert done.code == 1
    assert "checked against accum_steps=4" in done.output
    assert drift_in(done.output) > 1e-4
    assert "The layer 'centre' (Centre) mixes examples" in done.output


@pytest.mark.slow
def test_a_loss_that_mixes_examples_is_named(gacli):
    done = gacli(
        "verify",
        *SMALL,
        "accum_steps=2",
        "task.loss._target_=tests.training.watchers.hardest_counts_double",
        "task.loss_scope=example",
    )
    assert done.code == 1, done.output
    assert "The loss 'hardest_counts_double' mixes examples" in done.output


@pytest.mark.slow
def test_an_optimizer_that_sharding_changes_fails_though_the_gradients_agree(gacli):
    optimizer = "optimizer._target_=tests.training.test_sharding.ReadsAnotherWeight"
    done = gacli("verify", *SMALL, optimizer, "strategy=mirrored", "strategy.shard_optimizer=true")
    assert done.code == 1, done.output
    assert "FAIL: sharding the optimizer changes the weights" in done.output


@pytest.mark.slow
def test_a_layer_that_the_faster_forms_change_fails_until_they_are_off(gacli):
    model = "model._target_=tests.training.watchers.model_that_notices_fast_layers"
    done = gacli("verify", *SMALL, model, "accum_steps=2", "verify.steps=2")
    assert done.code == 1 and "try without each of fast_layers" in done.output, done.output
    assert gacli("verify", *SMALL, model, "fast_layers=false", "verify.steps=2").code == 0


NORMALISED = [
    *SMALL,
    "accum_steps=4",
    "model._target_=tests.training.watchers.model_with_a_bias_before_batch_norm",
]


@pytest.mark.slow
def test_batch_norm_on_each_micro_batch_is_named_with_its_remedy(gacli):
    done = gacli("verify", *NORMALISED, "batch_norm.mode=keep")
    assert done.code == 1
    assert "'norm' (BatchNormalization) mixes examples. Set batch_norm.mode=batch" in done.output


@pytest.mark.slow
def test_rounding_that_a_deep_net_magnifies_is_told_from_a_fault_in_float64(gacli):
    model = "model._target_=tests.training.watchers.model_that_magnifies_rounding"
    done = gacli("verify", *SMALL, model, "accum_steps=4", "verify.steps=2")
    assert done.code == 0 and "the gradients agree in float64" in done.output, done.output


@pytest.mark.slow
def test_rounding_that_adam_magnifies_is_no_failure(gacli):
    done = gacli("verify", *NORMALISED, "optimizer.epsilon=1e-12")
    assert done.code == 0, done.output
    assert drift_in(done.output) > 1e-4
    assert "the gradients agree" in done.output


@pytest.mark.slow
def test_two_splits_are_compared_when_the_whole_batch_does_not_fit(gacli):
    done = gacli(
        "verify",
        "model=cnn",
        "jit=false",
        "global_batch_size=1024",
        "accum_steps=16",
        "memory_limit=100MB",
        "verify.steps=2",
    )
    assert done.code == 0, done.output
    assert "two different splits" in done.output
    assert "1 replica × 32 micro-batches × 32" in done.output
