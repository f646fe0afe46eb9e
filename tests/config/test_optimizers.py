import inspect

import keras
import pytest

from gacli.config.compose import compose
from gacli.config.schema.optimizers import REFUSED_KEYS
from gacli.errors import UserError


@pytest.mark.parametrize("name", ["adam", "sgd", "adamw", "rmsprop", "lion", "adafactor"])
def test_keys_have_the_names_and_defaults_of_keras(name):
    config = compose([f"optimizer={name}"]).optimizer
    arguments = config.arguments | {"learning_rate": config.scratch_rate}
    built = config.locate()(**arguments)
    assert type(built) is type(keras.optimizers.get(name))
    parameters = inspect.signature(type(built)).parameters
    names = parameters.keys() - {"name", "kwargs", *REFUSED_KEYS}
    assert arguments == {key: parameters[key].default for key in names}


def test_whole_numbers_become_the_floats_that_keras_insists_on():
    config = compose(["optimizer=sgd", "optimizer.learning_rate=1", "optimizer.momentum=0"])
    assert float(config.optimizer.locate()(**config.optimizer.arguments).learning_rate) == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optimizer.gradient_accumulation_steps=2", "Set accum_steps"),
        ("optimizer._target_=my.Own optimizer.loss_scale_factor=8", "precision=mixed_float16"),
        ("optimizer.clipnorm=1 optimizer.global_clipnorm=1", "Keep one"),
        ("optimizer.ema_overwrite_frequency=5", "needs optimizer.use_ema=true"),
        ("optimizer.learning_rate=-1", "greater than or equal to 0"),
        ("optimizer=sgd optimizer.momentum=1.5", "less than or equal to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, expected):
    with pytest.raises(UserError, match=expected):
        compose(overrides.split())
