"""What a user sees of a run's folder. The release and today's code are both read through this."""

import csv
import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from gacli.cli import main


def command(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        code = main([str(argument) for argument in arguments])
    assert code == 0, printed.getvalue()
    return printed.getvalue()


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def weights(path):
    model = keras.saving.load_model(path, compile=False)
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


def training(run):
    result = json.loads((run / "result.json").read_text())
    records = json_lines(run / "metrics.jsonl")
    for record in records:
        record.pop("examples_per_second", None)
    return {
        "result": {key: result[key] for key in ("status", "steps", "examples", "metrics")},
        "records": records,
        "data": json.loads((run / "data.json").read_text("utf-8")),
    }


def evaluation(run, *flags):
    found = json.loads(command("evaluate", run, "--best", "--json", *flags))
    del found["notices"]
    return found


def folds(sweep):
    def cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    found = {}
    for name in ("folds.csv", "out_of_fold.csv"):
        with (sweep / name).open(encoding="utf-8", newline="") as file:
            found[name] = [{key: cell(row[key]) for key in row} for row in csv.DictReader(file)]
    return found


def predictions(run, arguments):
    if "task:\n  name: segmentation" in (run / "config.yaml").read_text("utf-8"):
        command("predict", run, *arguments, "--best", "--output", "masks")
        return [np.asarray(Image.open(path)).tolist() for path in sorted(Path("masks").iterdir())]
    command("predict", run, *arguments, "--best", "--output", "predictions.jsonl")
    return json_lines("predictions.jsonl")


def exported(run):
    command("export", run, "--best", "--output", "served")
    loaded = tf.saved_model.load("served/1")
    serve = loaded.signatures["serving_default"]
    specs = serve.structured_input_signature[1]
    outputs = serve(**{name: _three_inputs(spec) for name, spec in specs.items()})
    return {
        "inputs": {name: [spec.dtype.name, *spec.shape] for name, spec in specs.items()},
        "outputs": {name: [each.dtype.name, *each.shape] for name, each in outputs.items()},
        "values": {name: _spread(np.ravel(each)) for name, each in outputs.items()},
    }


def _three_inputs(spec):
    if spec.dtype == tf.string and spec.name == "sold":
        return tf.constant(["2020-02-03", "2021-12-31", ""])
    if spec.dtype == tf.string:
        return tf.constant(["Süd", "", "never seen"])
    if spec.dtype == tf.float64:
        return tf.constant([54.5, np.nan, -3], tf.float64)
    shape = (3, *spec.shape[1:])
    counting = np.arange(np.prod(shape)).reshape(shape)
    return tf.cast(counting % 7 if spec.dtype.is_integer else np.sin(counting) ** 2, spec.dtype)


def _spread(values):
    """At most 40 of them, evenly spaced."""
    return values[:: len(values) // 40 + 1].tolist()
