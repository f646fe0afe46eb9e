"""ONNX and LiteRT files, run on real inputs beside plain Keras and `gacli predict`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras.layers import ReversibleEmbedding

from gacli import GacliError, train
from gacli.data import DataInfo
from gacli.inference.portable.check import Source, check
from tests.harness import mlp, tokens, vectors

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
QUICK = {"max_steps": 2, "global_batch_size": 8, "jit": False, "run_dir": "run"}
SUFFIXES = {"onnx": "onnx", "litert": "tflite"}


def run_file(path, **inputs):
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))
    for name, array in inputs.items():
        if array.dtype == object:
            inputs[name] = np.char.encode(array.astype(str))
        elif array.dtype == np.float64:
            inputs[name] = np.float32(array)
    return tf.lite.Interpreter(path).get_signature_runner()(**inputs)


def exported(gacli, says, **inputs):
    """What each format's file answers."""
    for format, suffix in SUFFIXES.items():
        finished = gacli("export", "run", "--format", format)
        assert finished.code == 0 and says in finished.output, finished.output
        yield run_file(f"run/model.{suffix}", **inputs)


@pytest.mark.slow
def test_a_table_keeps_its_columns_and_gives_what_predict_gives(gacli):
    generator = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(0, 9999, 40) * 8, "h")
    table = pd.DataFrame(
        {
            "Size (m²)": np.where(np.arange(40) % 9, generator.normal(80, 20, 40), np.nan),
            "town": generator.choice(["Zürich", "Bern", "a, b"], 40),
            "sold": times,
            "kind": generator.choice(["flat", "house", "shop"], 40),
            "price": generator.normal(5, 1, 40),
        }
    )
    table.to_csv("homes.csv", index=False)
    data = {"dataset": "table", "dataset.path": "homes.csv", "dataset.label": ["kind", "price"]}
    train(QUICK | data | {"task": "multi_output"})
    table.loc[1, "town"] = "Basel"
    table.to_csv("new.csv", index=False)
    assert gacli("predict", "run", "new.csv", "-o", "p.csv").code == 0
    expected = pd.read_csv("p.csv")
    seconds = (times - pd.Timestamp(0)).total_seconds().to_numpy()
    inputs = {"size_m": table["Size (m²)"].to_numpy(), "town": table["town"].to_numpy(object)}
    for found in exported(gacli, "Inside: the scaling", sold=seconds, **inputs):
        np.testing.assert_allclose(found["price_predictions"].ravel(), expected["price"], 1e-3)
        likeliest = found["kind_probabilities"].max(-1)
        np.testing.assert_allclose(likeliest, expected["kind_probability"], 1e-3)
    metadata = onnxruntime.InferenceSession("run/model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["data.json"]) == json.loads(Path("run/data.json").read_text())


@pytest.mark.slow
def test_several_inputs_with_attention_gelu_and_mixed_precision(gacli):
    layers = keras.layers
    words, image = (
        keras.Input((7,), dtype="int32", name="words"),
        keras.Input((5, 5, 1), name="image"),
    )
    embedded = layers.Embedding(11, 4, mask_zero=True)(words)
    text = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 2)(embedded, embedded))
    pixels = layers.Flatten()(layers.BatchNormalization()(layers.Conv2D(2, 3)(image)))
    hidden = layers.Dropout(0.5)(layers.Dense(8, "gelu")(layers.Concatenate()([text, pixels])))
    model = keras.Model({"words": words, "image": image}, layers.Dense(3)(hidden))
    x = {"words": tokens(5)[0], "image": np.random.default_rng(0).random((5, 5, 5, 1), "float32")}
    run = train(QUICK | {"precision": "mixed_bfloat16"}, model, (x, np.arange(5) % 3))
    model.set_weights(run.model.get_weights())
    for found in exported(gacli, "input  words: int32 [batch, 7]", **x):
        np.testing.assert_allclose(found["logits"], model(x), atol=1e-5)


@pytest.mark.slow
def test_a_tied_embedding_is_stored_once(gacli):
    words, table = keras.Input((7,), dtype="int32", name="words"), ReversibleEmbedding(4001, 64)
    logits = table(keras.layers.Dense(64)(table(words)), reverse=True)
    model = keras.Model(words, keras.layers.Dense(3)(keras.ops.mean(logits, axis=1)))
    x = tokens(5)[0]
    run = train(QUICK, model, (x, np.arange(5) % 3))
    for found in exported(gacli, "input  inputs: int32 [batch, 7]", inputs=x):
        np.testing.assert_allclose(found["logits"], run.model(x), atol=1e-5)
    for suffix in SUFFIXES.values():
        assert Path(f"run/model.{suffix}").stat().st_size < 1.1 * 4 * model.count_params(), suffix


@pytest.mark.slow
def test_what_cannot_be_converted_is_named_and_an_earlier_file_stays(gacli):
    class Gamma(keras.Layer):
        def call(self, inputs):
            return tf.math.digamma(inputs + 3)

    train(QUICK, mlp(Gamma()), vectors())
    Path("out").mkdir()
    Path("out/m.onnx").write_text("earlier")
    for format, suffix in SUFFIXES.items():
        finished = gacli("export", "run", "--format", format, "-o", f"out/m.{suffix}")
        assert finished.code == 2 and "Digamma" in finished.output, finished.output
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"m.onnx": "earlier"}


@pytest.mark.parametrize("wrong", [lambda y: y * 1.01, lambda y: y * np.nan, lambda y: y[:1]])
def test_a_file_that_answers_otherwise_is_refused(wrong):
    trained = SimpleNamespace(codec=None, info=DataInfo(input_shape=(2,), input_dtype="float32"))
    specs = [tf.TensorSpec((None, 2), tf.float32, "x")]
    source = Source(trained, specs, lambda x: {"y": 2 * x})
    assert "within" in check(source, specs, lambda inputs: {"y": 2 * inputs["x"]}, "ONNX")[-1]
    with pytest.raises(GacliError, match="output 'y' differs"):
        check(source, specs, lambda inputs: {"y": wrong(2 * inputs["x"])}, "ONNX")


def test_a_wrong_name_or_a_missing_extra_is_refused_at_once(gacli, monkeypatch):
    run = Path(__file__).parents[1] / "released/0.1.0/arrays_file/run"
    finished = gacli("export", run, "--best", "--format", "litert", "-o", "model.keras")
    assert finished.code == 2 and "must end in .tflite" in finished.output
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    finished = gacli("export", run, "--best", "--format", "onnx", "-o", "model.onnx")
    assert finished.code == 2 and "`onnx` extra" in finished.output
