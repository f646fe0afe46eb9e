"""`optimizer.learning_rate=auto`."""

from types import SimpleNamespace

import keras
import pytest
from keras import layers

from gacli.assembly.optimizer import resolve_learning_rate
from gacli.config.learning_rate import adopt_rate, require_rate
from gacli.errors import UserError
from tests.harness import configure

HUB, FILE = "model._target_=gacli.models.hub.build model.preset=a", "model=file model.path=a.keras"


def config_of(keys):
    return configure(["dataset=fashion_mnist_small", "model=mlp", *keys.split()])


def resolved(keys, vocabulary_size=9, frozen=()):
    backbone = keras.Sequential([layers.Dense(2, name="first"), layers.Dense(2)], name="backbone")
    model = keras.Sequential([keras.Input((2,)), backbone, layers.Dense(2)])
    for layer in (backbone, *backbone.layers):
        layer.trainable &= layer.name not in frozen
    data = SimpleNamespace(info=SimpleNamespace(vocabulary_size=vocabulary_size))
    return resolve_learning_rate(config_of(keys), SimpleNamespace(saved_model=model, data=data))


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("", 1e-3),
        ("optimizer=sgd", 1e-2),
        (FILE, 1e-3),
        (f"{HUB} model.pretrained=false lora.rank=2", 1e-3),
        (HUB, 2e-5),
        (f"{HUB} optimizer=lion", 4e-6),
        (f"{HUB} optimizer=sgd", 1e-3),
        (f"{HUB} lora.rank=2", 2e-4),
        (f"{FILE} lora.rank=2", 2e-4),
        (f"{HUB} task=preference", 1e-6),
        (f"{FILE} task=preference lora.rank=2", 1e-5),
        (f"{HUB} optimizer.learning_rate=0.001", 1e-3),
        (f"{HUB} optimizer.learning_rate=0", 0),
    ],
)
def test_the_rate_suits_the_job_unless_one_is_given(keys, rate):
    config, sentence = resolved(keys)
    assert config.optimizer.arguments["learning_rate"] == rate
    assert f"is {rate:g}" in sentence


@pytest.mark.parametrize(
    ("frozen", "rate"), [((), 1e-4), (("first",), 1e-4), (("backbone",), 1e-3)]
)
def test_a_head_alone_trains_as_from_scratch(frozen, rate):
    assert resolved(HUB, None, frozen)[0].optimizer.learning_rate == rate


def test_a_resume_keeps_the_saved_rate_in_place_of_auto_alone():
    saved = config_of(f"{HUB} optimizer.learning_rate=0.001")
    assert adopt_rate(config_of(HUB), saved) == saved
    other = config_of(f"{HUB} optimizer.learning_rate=0.5")
    assert adopt_rate(other, saved) == other


def test_another_optimizer_needs_a_rate_to_fine_tune():
    nadam = "optimizer._target_=keras.optimizers.Nadam"
    require_rate(config_of(nadam))
    require_rate(config_of(f"{HUB} {nadam} optimizer.learning_rate=1"))
    with pytest.raises(UserError, match=r"\+optimizer.learning_rate=2e-05"):
        require_rate(config_of(f"{HUB} {nadam}"))
