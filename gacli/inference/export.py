"""`gacli export`: a run's model as a SavedModel for TensorFlow Serving."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from gacli.config.schema import Config
from gacli.data.images.codec import ImageCodec
from gacli.errors import UserError
from gacli.inference.load import open_trained
from gacli.runs.disk_space import require_space
from gacli.stored import hold, size_in_bytes
from gacli.tasks import make_task
from gacli.tasks.base import TrainedModel


def export(config: Config, model_path: Path, base: Path) -> tuple[Path, list[str]]:
    """Write the next numbered version under `base`. Return it, and a line for each tensor."""
    # On a GPU, Keras would trace recurrent layers as cuDNN operations that no CPU server has.
    trained = open_trained(config, model_path, on_cpu=True)
    size = size_in_bytes(trained.model.weights)
    require_space(base, size, "The export", "choose another --output")
    hold(trained.model.variables)
    serving, specs = serving_function(config, trained)
    archive = keras.export.ExportArchive()
    archive.track(trained.model)
    serve = archive.add_endpoint("serve", serving, [specs])
    if isinstance(codec := trained.codec, ImageCodec) and (any_size := codec.any_size_spec):
        archive.add_endpoint("serve_any_size", lambda x: serving(codec.frame(x)), [any_size])
    try:
        base.mkdir(parents=True, exist_ok=True)
        # A server that watches `base` loads a version as soon as it sees the folder.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=base) as scratch:
            whole = Path(scratch, "model")
            archive.write_out(str(whole), verbose=False)
            (whole / "assets.extra").mkdir()
            shutil.copy(model_path.with_name("data.json"), whole / "assets.extra")
            versions = [int(path.name) for path in base.iterdir() if path.name.isdecimal()]
            path = whole.rename(base / str(max(versions, default=0) + 1))
    except (OSError, tf.errors.OpError) as error:
        raise UserError(
            f"Cannot write under '{base}': {error}. Choose another --output."
        ) from error
    outputs = serve.get_concrete_function().structured_outputs
    return path, [
        *(describe("input ", spec.name, spec) for spec in tf.nest.flatten(specs)),
        *(describe("output", name, tensor) for name, tensor in outputs.items()),
    ]


def serving_function(
    config: Config, trained: TrainedModel
) -> tuple[Callable[[Any], dict[str, tf.Tensor]], Any]:
    """What every format computes, and the specs of its named inputs."""
    task = make_task(config.task)

    def serving(inputs: Any) -> dict[str, tf.Tensor]:
        return task.decode(trained.model(trained.codec.serve(inputs), training=False), trained)

    return serving, trained.codec.serving_specs(trained.example)


def describe(role: str, name: str, tensor: tf.Tensor | tf.TensorSpec) -> str:
    sizes = ", ".join(["batch", *map(str, tensor.shape[1:])])
    return f"{role} {name}: {tensor.dtype.name} [{sizes}]"
