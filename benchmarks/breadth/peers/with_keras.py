"""Plain Keras and pandas, with the settings that `benchmarks.speed` finds best."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

BATCH = 256
TUNED = {"jit_compile": True, "steps_per_execution": 32}
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
LABELS = ["price", "sold", "new"]


def fit(x, y, outputs, loss, metrics, out, epochs=1):
    inputs = keras.Input(x.shape[1:])
    hidden = layers.Dense(128, "relu")(inputs)
    model = keras.Model(
        inputs, keras.tree.map_structure(lambda n: layers.Dense(n)(hidden), outputs)
    )
    model.compile("adam", loss, metrics=metrics, **TUNED)
    model.fit(x, y, BATCH, epochs, verbose=0)
    model.save(f"{out}.keras")


def train_arrays(path, out, epochs):
    with np.load(path) as file:
        fit(file["x_train"], file["y_train"], 10, LOGITS, ["accuracy"], out, int(epochs))


def train_in_gacli(path, out, epochs):
    """The same script with `gacli.train` in place of `fit`."""
    import gacli

    model = keras.Sequential([keras.Input((256,)), layers.Dense(128, "relu"), layers.Dense(10)])
    with np.load(path) as file:
        data = file["x_train"], file["y_train"]
    gacli.train({"epochs": int(epochs), "run_dir": out}, model=model, data=data)


def resume(saved, path, out, epochs):
    model = keras.saving.load_model(saved)
    with np.load(path) as file:
        model.fit(file["x_train"], file["y_train"], BATCH, int(epochs), verbose=0)
    model.save(f"{out}.keras")


def describe_unet(saved, out):
    """Not timed: it gives MONAI the weights of gacli's U-Net."""
    from benchmarks.unet_twin import describe

    describe(keras.saving.load_model(saved), out)


def read_table(path):
    import pandas as pd

    frame = pd.read_csv(path, engine="pyarrow")
    numbers = frame.filter(regex="^x")
    parts = [(numbers - numbers.mean()) / numbers.std(), pd.get_dummies(frame.filter(regex="^c"))]
    return np.hstack([part.to_numpy(np.float32) for part in parts]), frame[LABELS]


def train_table(path, out, task):
    x, labels = read_table(path)
    price, flags = labels.price.to_numpy(), labels[["sold", "new"]].to_numpy()
    binary = keras.losses.BinaryCrossentropy(from_logits=True)
    settings = {
        "regression": (price, 1, "mse", ["mae"]),
        "multi_label": (flags, 2, binary, ["binary_accuracy"]),
        "multi_output": ([price, flags[:, 0]], [1, 2], ["mse", LOGITS], ["mae", "accuracy"]),
    }
    fit(x, *settings[task], out)


def predict_table(saved, path, out):
    import pandas as pd

    model = keras.saving.load_model(saved, compile=False)
    predictions = model.predict(read_table(path)[0], 8192, verbose=0)
    pd.DataFrame({"prediction": predictions[:, 0]}).to_csv(out)


def train_tfds(folder, out):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(Path(folder, "photographs/1.0.0"))
    data = builder.as_dataset("train", shuffle_files=True).shuffle(1024).batch(BATCH)
    data = data.map(lambda one: (one["image"], one["label"])).prefetch(tf.data.AUTOTUNE)
    classes = builder.info.features["label"].num_classes
    model = keras.Sequential(
        [
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(8, "relu"),
            layers.Dense(classes),
        ]
    )
    model.compile("adam", LOGITS, metrics=["accuracy"], jit_compile=True)
    model.fit(data, verbose=0)
    model.save(f"{out}.keras")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
