"""What the training processes of these tests import."""

import atexit
import json
import os
import resource
import signal
import time
from pathlib import Path

import keras
import tensorflow as tf

from tests.launch.recipe import KERNELS, X, Y


def build():
    model = keras.Sequential(
        [
            keras.Input((5,)),
            keras.layers.Dense(8, use_bias=False),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Activation("tanh"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(3, use_bias=False),
        ]
    )
    model.layers[0].set_weights(KERNELS[:1])
    model.layers[-1].set_weights(KERNELS[1:])
    return model


class Wide(keras.layers.Layer):
    """Needs 4 MB for each example, which no trace shows, and no time to speak of."""

    def call(self, inputs):
        copies = 200_000 + tf.cast(tf.reduce_any(tf.math.is_nan(inputs)), tf.int32)
        return inputs + tf.reduce_max(tf.tile(inputs, [1, copies]), axis=1, keepdims=True)


def build_wide():
    return keras.Sequential([keras.Input((5,)), Wide(), keras.layers.Dense(3)])


class Recorded:
    """A dataset that notes which examples this process decodes, in a file named after it."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        with Path(f"decoded-by-{os.getpid()}").open("a") as notes:
            print(index, file=notes)
        return X[index], Y[index]


class MarkTheEnd(keras.callbacks.Callback):
    """Notes in `Recorded`'s file where training ends."""

    def on_train_end(self, logs=None):
        with Path(f"decoded-by-{os.getpid()}").open("a") as notes:
            print("end", file=notes)


class Mishap(keras.callbacks.Callback):
    """Does what `MISHAP` says, on one worker, at the end of one step."""

    def on_train_batch_end(self, batch, logs=None):
        if "MISHAP" not in os.environ:
            return
        plan = json.loads(os.environ["MISHAP"])
        resolver = self.model.distribute_strategy.cluster_resolver
        worker = resolver.task_id if resolver else 0
        if (self._epoch * 4 + batch + 1, worker) != (plan["step"], plan["worker"]):
            return
        if once := plan["once"] and Path(plan["once"]):
            if once.exists():
                return
            once.with_suffix(".new").write_text(str(os.getpid()))
            once.with_suffix(".new").replace(once)
        getattr(self, f"_{plan['action']}")(once)

    def on_train_begin(self, logs=None):
        if "SAID" in os.environ:
            print(os.environ["SAID"])
        if "TOUCH_AT_EXIT" in os.environ:
            atexit.register(Path(os.environ["TOUCH_AT_EXIT"], str(os.getpid())).touch)

    def on_epoch_begin(self, epoch, logs=None):
        self._epoch = epoch

    def _kill(self, _):
        os.kill(os.getpid(), signal.SIGKILL)

    def _segfault(self, _):
        os.kill(os.getpid(), signal.SIGSEGV)

    def _terminate(self, _):
        os.kill(os.getpid(), signal.SIGTERM)

    def _usr1(self, _):
        os.kill(os.getpid(), signal.SIGUSR1)

    def _limit_file_size(self, _):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    def _freeze(self, _):
        os.kill(os.getpid(), signal.SIGSTOP)

    def _raise(self, _):
        raise RuntimeError("a fault in the user's code")

    def _wait(self, once):
        """Until the test has done its part."""
        while not once.with_suffix(".go").exists():
            time.sleep(0.02)
