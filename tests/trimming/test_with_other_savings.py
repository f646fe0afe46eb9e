"""Trimming, chunked logits, recomputation and the sharded optimizer, all together."""

import pytest

from gacli.assembly.build import assemble
from tests.harness import LIMIT, configure, drift
from tests.trimming.texts import Texts

# Neither 7 nor 450 divides anything.
SAVINGS = {
    "trim_padding": "trim_padding=true micro_batch_tokens=450",
    "loss_chunk_tokens": "loss_chunk_tokens=7",
    "recompute": "recompute=true",
    "shard_optimizer": "strategy.shard_optimizer=true",
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    recipe = Texts(tmp_path_factory.mktemp("savings"), "chat")
    recipe.overrides += ["model.layers=2", "optimizer=adam", "optimizer.learning_rate=0.01"]
    recipe.overrides += ["trim_padding=false", "loss_chunk_tokens=null", "recompute=false"]
    recipe.start = assemble(configure(recipe.overrides)).saved_model.get_weights()
    recipe.plain = recipe.train()
    return recipe


@pytest.mark.slow
def test_all_together_give_the_weights_of_the_run_without(recipe):
    run = recipe.train(*" ".join(SAVINGS.values()).split(), replicas=2)
    assert [name for name in SAVINGS if not run.result[name]] == []
    assert drift(run.weights, recipe.plain.weights, recipe.start) <= LIMIT
    assert run.result["metrics"] == pytest.approx(recipe.plain.result["metrics"], rel=1e-4)


@pytest.mark.slow
def test_verify_checks_an_unsplit_layout_against_one_with_all_its_padding(gacli, tmp_path):
    keys = [key for key in Texts(tmp_path, "language_model").overrides if "dataset._" not in key]
    keys += ["dataset=text", "loss_chunk_tokens=7", "strategy=one_device", "verify.steps=2"]
    done = gacli("verify", *keys)
    assert done.code == 0, done.output
    own, reference = (line for line in done.output.splitlines() if "Training with" in line)
    assert "sorted by length and trimmed" in own
    assert "1 replica × 1 micro-batch × 23;" in reference
