import pytest


@pytest.fixture
def policy():
    """Set the global precision for one test."""
    import keras

    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
