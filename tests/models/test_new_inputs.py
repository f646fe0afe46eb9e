"""`gacli predict`'s pass over new inputs, against the model on each padded input alone."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.data.base import DataInfo, NewInputs
from gacli.data.text import TextCodec
from gacli.errors import UserError
from gacli.inference import new_inputs
from gacli.models.outputs import OutputSpec
from gacli.runs.progress import Progress
from gacli.tasks.base import TrainedModel

CONFIG = SimpleNamespace(trim_padding="auto", fast_layers=True, seed=0)
LENGTHS = [3, 9, 1, 4, 7, 2, 9, 5, 1, 6, 2]
TOKENS = np.int32([np.pad(np.arange(n) + n, (0, 9 - n)) for n in LENGTHS])


def run(model, read, decode=lambda outputs: outputs):
    info = DataInfo(input_shape=(9,), input_dtype="int32", pad_id=0)
    trained = TrainedModel(
        model=model,
        problem=None,
        codec=TextCodec(info),
        example=tf.constant(TOKENS[:1]),
        outputs=OutputSpec(model(TOKENS).shape[1:]),
        micro_batch_size=2,
    )
    inputs = NewInputs(list(map(str, LENGTHS)), read)
    forward = new_inputs.forward_of(CONFIG, trained)
    return list(new_inputs.run_on(CONFIG, trained, {"trim_padding": True}, forward, inputs, decode))


@pytest.mark.parametrize("pools", [True, False])
def test_texts_run_trimmed_and_come_back_in_their_order(pools, monkeypatch):
    monkeypatch.setattr(new_inputs, "MOST_IN_BATCH", 4)
    layers = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(20, 3, mask_zero=True)]
    model = keras.Sequential(layers + [keras.layers.GlobalAveragePooling1D()] * pools)
    batches, expected = run(model, TOKENS.__getitem__), model(TOKENS).numpy()
    assert list(map(len, batches)) == [4, 4, 3]
    is_real = ... if pools else TOKENS > 0
    np.testing.assert_allclose(np.concatenate(batches)[is_real], expected[is_real], atol=1e-7)


def test_little_padding_reaches_the_model():
    width = keras.layers.Lambda(lambda x: 0 * x[:, :1] + tf.shape(x)[1], output_shape=(1,))
    model = keras.Sequential([keras.Input((None,), dtype="int32"), width])
    widths = np.concatenate(run(model, TOKENS.__getitem__)).ravel()
    assert (widths >= LENGTHS).all() and widths.min() == 2


def test_a_readers_error_keeps_its_own_words(monkeypatch):
    monkeypatch.setattr(CONFIG, "trim_padding", False)

    def read(indices):
        if 7 in indices:
            raise UserError("Cannot use '7.png'.")
        return TOKENS[indices]

    with pytest.raises(UserError, match=r"^Cannot use '7.png'.$"):
        run(keras.Sequential([keras.layers.Embedding(20, 3)]), read)


def test_progress_is_said_only_now_and_then(monkeypatch):
    said, clock = [], iter([0, 10, 20, 30, 40, 60])
    monkeypatch.setattr("gacli.runs.progress.time", SimpleNamespace(monotonic=clock.__next__))
    progress = Progress(said.append, 5000)
    for _ in range(5):
        progress.advance(1000)
    assert said == [
        "2,000 of 5,000 done, about 0:00:30 left",
        "4,000 of 5,000 done, about 0:00:10 left",
    ]
