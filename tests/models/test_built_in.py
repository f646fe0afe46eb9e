import json
import zipfile
from dataclasses import replace
from unittest.mock import Mock

import keras
import numpy as np
import pytest

from gacli.config.schema.models import SCHEMAS
from gacli.errors import UserError
from gacli.models.application import find
from gacli.models.build import build_model, freeze
from gacli.models.spec import Problem

IMAGES = Problem(
    task="classification", input_shape=(11, 9, 1), input_dtype="float32", target_shape=(), classes=5
)
TOKENS = {"input_shape": (7,), "input_dtype": "int32", "vocabulary_size": 13, "pad_id": 0}
LANGUAGE = Problem(task="language_model", target_shape=(7,), classes=13, causal=True, **TOKENS)
TEXT = Problem(task="classification", target_shape=(), classes=3, **TOKENS)
SMALL = {"width": 8, "heads": 2, "layers": 1}


def built(kind, problem, **keys):
    target = f"gacli.models.{kind}.build"
    return build_model(SCHEMAS[target](_target_=target, **keys), problem)


def test_the_default_mlp_and_cnn_have_the_documented_layers():
    mlp, cnn = built("mlp", IMAGES), built("cnn", IMAGES, dropout=0.25)
    assert [w.shape for w in mlp.weights] == [(99, 128), (128,), (128, 5), (5,)]
    assert [w.shape for w in cnn.weights] == [(3, 3, 1, 32), (32,), (4 * 3 * 32, 5), (5,)]
    assert mlp.get_layer("dense1").activation is keras.activations.relu
    assert cnn.get_layer("conv1").activation is keras.activations.relu
    assert cnn.get_layer("head_dropout").rate == 0.25


def test_no_convolution_before_batch_norm_has_a_bias():
    weights = [weight.path for weight in built("resnet", IMAGES).weights]
    assert [path for path in weights if path.endswith("bias")] == ["head/bias"]


@pytest.mark.parametrize(
    ("kind", "problem", "keys"),
    [
        ("mlp", IMAGES, {"dropout": 0.1}),
        ("cnn", IMAGES, {"hidden": 6}),
        ("resnet", IMAGES, {"filters": [4, 4]}),
        ("transformer", LANGUAGE, SMALL),
        ("transformer", TEXT, SMALL),
    ],
)
def test_a_mixed_model_gives_float32_and_saves_as_stock_keras(
    kind, problem, keys, policy, tmp_path
):
    policy("mixed_float16")
    model = built(kind, problem, **keys)
    x = np.random.default_rng(0).integers(0, 13, (3, *problem.input_shape))
    outputs = model(x.astype(problem.input_dtype))
    assert outputs.dtype == "float32"
    assert outputs.shape == (3, *problem.output_shape)
    assert "float16" in {layer.compute_dtype for layer in model.layers}

    model.save(tmp_path / "model.keras")
    saved = zipfile.ZipFile(tmp_path / "model.keras").read("config.json").decode()
    assert all(
        layer["module"].startswith("keras") for layer in json.loads(saved)["config"]["layers"]
    )
    assert "gacli" not in saved
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    np.testing.assert_array_equal(loaded(x.astype(problem.input_dtype)), outputs)


def test_the_transformer_sees_positions_but_not_the_future():
    model = built("transformer", LANGUAGE, **SMALL)
    first, second = model(np.array([[5, 5, 3, 4, 5, 6, 7], [5, 5, 3, 4, 9, 9, 9]])).numpy()
    np.testing.assert_allclose(first[:4], second[:4], atol=1e-6)
    assert not np.allclose(first[4], second[4], atol=1e-3)
    assert not np.allclose(first[0], first[1], atol=1e-3)


def test_padding_does_not_reach_a_text_classifier():
    model = built("transformer", TEXT, **SMALL)
    tokens = np.array([[4, 2, 9, 0, 0, 0, 0], [0] * 7])
    before = model(tokens).numpy()
    table = model.get_layer("token_embedding").embeddings
    table.assign(np.concatenate([np.arange(8.0)[None], table.numpy()[1:]]))
    np.testing.assert_allclose(model(tokens), before, atol=1e-6)
    assert np.isfinite(before).all()


@pytest.mark.parametrize(
    ("kind", "problem", "keys", "remedy"),
    [
        ("mlp", LANGUAGE, {}, "model=transformer"),
        ("mlp", TEXT, {}, "model=transformer"),
        ("cnn", TEXT, {}, "model=transformer"),
        ("cnn", IMAGES, {"filters": [4, 4, 4]}, "too small for convolution 2"),
        ("transformer", IMAGES, {}, "integer tokens"),
        ("transformer", LANGUAGE, {"vocabulary_size": 12}, "tokens up to 12"),
        ("application", IMAGES, {"name": "Resnet50"}, "Did you mean 'ResNet50'"),
    ],
)
def test_a_model_that_cannot_take_the_data_says_why(kind, problem, keys, remedy):
    with pytest.raises(UserError, match=remedy):
        built(kind, problem, **keys)


def test_freeze_takes_patterns_at_any_depth():
    model = built("transformer", LANGUAGE, **SMALL)
    freeze(model, ["*_embedding", "query", "block?_*norm"])
    assert {weight.path.split("/")[-2] for weight in model.trainable_weights} == {
        *("key", "value", "attention_output", "block1_expand", "block1_project"),
        *("final_norm", "head"),
    }
    with pytest.raises(UserError, match=r"'haed' matches no layer.*Did you mean 'head'"):
        freeze(model, ["haed"])
    with pytest.raises(UserError, match="no weight left"):
        freeze(model, ["*"])


def test_every_application_is_found_with_its_familys_preprocessing():
    found = {name: find(name)[1] for name in dir(keras.applications) if name[0].isupper()}
    assert found["MobileNetV3Small"] is keras.applications.mobilenet_v3.preprocess_input
    assert found["ResNet50"] is keras.applications.resnet.preprocess_input
    assert found["ResNet50V2"] is keras.applications.resnet_v2.preprocess_input


def test_an_application_gets_its_own_weights_and_preprocessing(tmp_path, monkeypatch):
    published = keras.applications.VGG16(include_top=False, weights=None)
    published.save_weights(tmp_path / "vgg.weights.h5")
    download = "keras.src.utils.file_utils.get_file"
    monkeypatch.setattr(download, lambda *_, **__: str(tmp_path / "vgg.weights.h5"))
    built("application", IMAGES, name="VGG16").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")

    # Grey, and smaller than the 32 pixels that the network needs.
    grey = np.random.default_rng(0).random((1, 11, 9, 1), "float32")
    pixels = keras.ops.image.resize(np.repeat(grey, 3, -1) * 255, (224, 224)).numpy()
    features = published(keras.applications.vgg16.preprocess_input(pixels)).numpy()
    kernel, bias = model.get_weights()[-2:]
    np.testing.assert_allclose(model(grey), features.mean((1, 2)) @ kernel + bias, atol=1e-4)

    monkeypatch.setattr(download, Mock(side_effect=Exception("URL fetch failure")))
    with pytest.raises(UserError, match=r"URL fetch failure.*model\.pretrained=false"):
        built("application", replace(IMAGES, input_shape=(32, 32, 3)), name="VGG16")
