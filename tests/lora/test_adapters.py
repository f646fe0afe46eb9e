"""Adapters on single layers: what they compute, which layers get one, and how they save."""

import tracemalloc
from collections import Counter
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.patches.random_draws import RandomDraws
from gacli.config.compose import compose
from gacli.config.keys import unused_key_warnings
from gacli.config.schema.lora import LoraConfig
from gacli.config.schema.models import TransformerConfig
from gacli.errors import UserError
from gacli.models import transformer
from gacli.models.lora import add_adapters
from gacli.models.spec import Problem
from gacli.tasks.logits.projection import Projection
from tests.harness import mlp, seeded


def adapted(model, trains_head=False, **keys):
    return add_adapters(model, LoraConfig(**{"rank": 2} | keys), seed=0, trains_head=trains_head)


def with_random_b(lora):
    for adapter in lora.adapters.values():
        adapter.b.assign(np.random.default_rng(1).normal(size=adapter.b.shape))
    return lora


@pytest.mark.parametrize(
    ("equation", "outputs", "bias", "matrices", "change"),
    [
        ("btw,whd->bthd", (3, 2, 5), "hd", ((4,), (2, 5)), "wr,rhd->whd"),
        ("bhd,hdw->bw", (6,), "w", ((3, 4), (6,)), "hdr,rw->hdw"),
        ("btw,hwd->bhtd", (2, 3, 5), None, ((4,), (2, 5)), "wr,rhd->hwd"),
        ("...w,wa->...a", 5, "a", ((4,), (5,)), "wr,ra->wa"),
        ("bew,ewf->bef", (3, 5), "ef", ((4,), (3, 5)), "wr,ref->ewf"),
    ],
)
def test_an_einsum_layer_factors_into_its_contracted_axes_and_the_rest(
    tmp_path, equation, outputs, bias, matrices, change
):
    layer = layers.EinsumDense(equation, outputs, "tanh", bias, bias_initializer="ones", name="it")
    model = seeded(keras.Input((3, 4)), layer)
    plain, before = keras.models.clone_model(model), model.get_weights()
    [adapter] = with_random_b(adapted(model, alpha=3, targets=["it"])).adapters.values()

    a, b = adapter.a.numpy().reshape(*matrices[0], 2), adapter.b.numpy().reshape(2, *matrices[1])
    plain.set_weights([before[0] + 1.5 * np.einsum(change, a, b), *before[1:]])
    x = np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")
    np.testing.assert_allclose(model(x), plain(x), atol=1e-5)
    model.save(tmp_path / "merged.keras")
    merged = keras.saving.load_model(tmp_path / "merged.keras")
    np.testing.assert_allclose(merged(x), plain(x), atol=1e-5)
    assert layer.kernel.numpy().tobytes() == before[0].tobytes()


def test_the_reference_is_the_kept_start_or_else_the_base_model():
    model, x = mlp(layers.Dense(8, "tanh")), np.random.default_rng(0).normal(size=(5, 6))
    base = model(x)
    lora = with_random_b(adapted(model, dropout=0.5))
    start, trained = model(x), model.trainable_weights
    with lora.as_reference():
        np.testing.assert_array_equal(model(x), base)
    lora.keep_start()
    for weight in trained:
        weight.assign(2 * weight)
    with lora.as_reference():
        np.testing.assert_array_equal(model(x, training=True), start)
    assert np.abs(model(x) - start).max() > 0.1 < np.abs(base - start).max()
    assert list(map(id, model.trainable_weights)) == list(map(id, trained))


def token_model(kind):
    """Token 1 has all but the rows of token 2, as if pretraining had seen neither."""
    keras.utils.set_random_seed(0)
    options = {
        "tie_weights": kind != "reversible",
        "logit_soft_cap": 0.5 if kind == "capped" else None,
    }
    table = (
        layers.Embedding(9, 4) if kind == "dense" else layers.ReversibleEmbedding(9, 4, **options)
    )
    hidden = layers.Dense(4, "tanh", name="hidden")(
        table(tokens := keras.Input((5,), dtype="int32"))
    )
    head = layers.Dense(9, use_bias=False) if kind == "dense" else partial(table, reverse=True)
    model = keras.Model(tokens, head(hidden))
    tables = [weight for weight in model.weights if 9 in weight.shape]
    for weight in tables:
        values = np.random.default_rng(0).normal(size=(9, 4))
        values[1] = values[2] + 0.01
        weight.assign(values if weight.shape[0] == 9 else values.T)
    return model, tables


@pytest.mark.parametrize("kind", ["tied", "capped", "reversible", "dense"])
def test_untrained_tokens_get_rows_that_train_as_those_of_the_whole_table(kind, tmp_path):
    (model, _), (plain, tables) = token_model(kind), token_model(kind)
    config = LoraConfig(rank=2, targets=["hidden"])
    lora = add_adapters(model, config, seed=0, trains_head=False, added_ids=[1, 5])
    adapters, x = list(lora.token_adapters.values()), np.int32([[1, 2, 5, 1, 0]])
    assert [one.ids.tolist() for one in adapters] == [[1]] * len(tables)
    for adapter, table in zip(adapters, tables, strict=True):
        adapter.rows.assign([[1, -2, 0.5, 3]])
        values = table.numpy()
        (values if values.shape[0] == 9 else values.T)[1] = [1, -2, 0.5, 3]
        table.assign(values)

    with tf.GradientTape(persistent=True) as tape:
        logits, expected = model(x), plain(x)
        losses = [tf.reduce_sum(tf.sin(one)) for one in (logits, expected)]
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    for adapter, table in zip(adapters, tables, strict=True):
        whole = tf.convert_to_tensor(tape.gradient(losses[1], table)).numpy()
        row = whole[1] if whole.shape[0] == 9 else whole[:, 1]
        np.testing.assert_allclose(tape.gradient(losses[0], adapter.rows)[0], row, atol=1e-5)
    model.save(tmp_path / "merged.keras")
    merged = keras.saving.load_model(tmp_path / "merged.keras")
    np.testing.assert_equal(merged.get_weights(), plain.get_weights())
    if kind != "capped":
        # The loss must still find the head's products, to take the logits in chunks.
        found = []
        tf.function(lambda: found.append(Projection.behind(model(x))), autograph=False)()
        assert found[0] is not None


def test_a_starts_as_in_peft_and_b_at_zero():
    model = seeded(keras.Input((400,)), layers.Dense(400), layers.Dense(400), layers.Dense(2))
    first, second = adapted(model, rank=16).adapters.values()
    a = first.a.numpy()
    assert (a.shape, first.b.shape, first.alpha) == ((400, 16), (16, 400), 16)
    assert (-a.min(), a.max(), a.std()) == pytest.approx((0.05, 0.05, 0.05 / 3**0.5), rel=0.02)
    assert not first.b.numpy().any()
    assert not np.array_equal(a, second.a)


def test_dropout_reaches_only_the_adapters_input_and_only_in_training():
    model = keras.Sequential([keras.Input((2000,)), layers.Dense(1, kernel_initializer="ones")])
    [adapter] = adapted(model, rank=1, dropout=0.5, targets=["*"]).adapters.values()
    adapter.a.assign(np.eye(2000, 1))
    adapter.b.assign([[1]])
    x = np.ones((64, 2000), "float32")
    assert set(np.ravel(model(x, training=True))) == {2000, 2002}
    assert set(np.ravel(model(x))) == {2001}


def test_adapter_dropout_leaves_the_draws_of_other_layers_as_they_were():
    def outputs(model):
        batch = MicroBatch(None, None, None, tf.constant(3, tf.int64), tf.range(5))
        with RandomDraws(model, 0).drawing_for(batch, Counter()):
            return model(np.ones((5, 6), "float32"), training=True).numpy()

    model = mlp(layers.Dropout(0.5), layers.Dense(8), layers.Dropout(0.5))
    before = outputs(model)
    adapted(model, dropout=0.3)
    assert np.array_equal(outputs(model), before)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "bfloat16"])
def test_the_matrices_are_float32_beside_a_16_bit_layer(policy):
    model = seeded(keras.Input((6,)), layers.Dense(4, dtype=policy, name="it"))
    kernel = model.get_weights()[0].astype("float32")
    [adapter] = with_random_b(adapted(model, targets=["it"])).adapters.values()
    x = np.random.default_rng(0).normal(size=(5, 6)).astype("float32")
    assert (adapter.a.dtype, model(x).dtype.name) == ("float32", policy.removeprefix("mixed_"))
    expected = x @ (kernel + adapter.a.numpy() @ adapter.b.numpy())
    np.testing.assert_allclose(np.float32(model(x)), expected, atol=0.05)


def test_saving_holds_only_a_few_kernels_at_a_time(tmp_path):
    model = keras.Sequential([keras.Input((512,)), *(layers.Dense(512) for _ in range(16))])
    lora = adapted(model)
    tracemalloc.start()
    with lora.saving():
        model.save(tmp_path / "model.keras")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 2**20  # Each kernel has 1 MB.


def small_transformer():
    config = TransformerConfig(_target_="", layers=2, width=4, heads=2)
    sizes = {"input_shape": (3,), "target_shape": (3,), "vocabulary_size": 5}
    return transformer.build(config, Problem(task="", input_dtype="int32", causal=True, **sizes))


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        ("q_proj", "block1_attention.query block2_attention.query"),
        (["block2_attention.*e*y", "head"], "block2_attention.query block2_attention.key head"),
        (["down_proj", "block1_expand"], "block1_expand block1_project block2_project"),
    ],
)
def test_targets(targets, names):
    assert set(adapted(small_transformer(), targets=targets).adapters) == set(names.split())


@pytest.mark.parametrize("targets", [(), "all-linear"])
def test_by_default_every_linear_layer_but_the_head_is_adapted(targets):
    lora = adapted(small_transformer(), targets=targets)
    assert len(lora.adapters) == 12
    assert "head" not in lora.adapters
    assert {weight.name for weight in lora.model.trainable_weights} == {"lora_a", "lora_b"}


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(UserError, match=r"'qurey' matches no Dense .* Did you mean .query"):
        adapted(small_transformer(), targets=["value", "qurey"])
    with pytest.raises(UserError, match=r"but its head\. Name that in lora\.targets"):
        adapted(seeded(keras.Input((6,)), layers.Dense(3)))


def test_a_layer_with_a_call_of_its_own_gets_no_adapter():
    class Squared(layers.Dense):
        def call(self, inputs):
            return super().call(inputs) ** 2

    assert len(adapted(mlp(Squared(4))).adapters) == 1


def test_keys_that_do_nothing_or_conflict_are_reported(tmp_path):
    assert "lora.rank=16" in unused_key_warnings(compose(["lora.alpha=32"]))[0]
    assert not unused_key_warnings(compose(["lora.dropout=0.1", f"lora.path={tmp_path}"]))
    with pytest.raises(UserError, match="has its own targets"):
        compose([f"lora.path={tmp_path}", "lora.targets=q_proj"])
    with pytest.raises(UserError, match=r"there is no adapter_config\.json"):
        compose([f"lora.path={tmp_path}"]).check_files()
