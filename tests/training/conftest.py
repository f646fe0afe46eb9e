import keras
import numpy as np
import pytest

from tests.harness import Recipe


@pytest.fixture
def overshooting(tmp_path):
    """w = 1 − 0.8ⁿ passes the validation target of 0.5 nearest at step 3."""
    head = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    ones = np.ones((4, 1), "float32")
    keys = (
        "task=regression",
        "optimizer=sgd",
        "optimizer.learning_rate=0.1",
        "global_batch_size=1",
    )
    model = keras.Sequential([keras.Input((1,)), head])
    return Recipe(tmp_path, model, ones, ones, *keys, "epochs=3", x_test=ones, y_test=ones / 2)
