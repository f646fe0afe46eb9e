"""`gacli predict`: a run's model applied to new files."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import tensorflow as tf

from gacli.assembly.build import load_data
from gacli.config.schema import Config
from gacli.config.schema.section import Target
from gacli.data.named_inputs import NamedInputsCodec
from gacli.inference.load import open_trained
from gacli.inference.new_inputs import forward_of, run_on
from gacli.pipeline.heap import keep_freed_memory
from gacli.runs.events import Channel, Notice
from gacli.runs.folder import RunFolder
from gacli.runs.predictions import PredictRequest
from gacli.tasks import make_task
from gacli.tasks.predictor import predictor_of


def predict(
    channel: Channel, config: Config, model_path: Path, request: PredictRequest
) -> tuple[int, list[str]]:
    """Write a prediction per input. Return how many there were, and notices about them."""
    notices: list[str] = []
    trained = open_trained(config, model_path, reads_files=True)
    if isinstance(config.dataset, Target) and tf.nest.is_nested(trained.example):
        stored = load_data(config, trained.family).train.fetch(tf.zeros(1, tf.int64))[0]
        trained = replace(trained, codec=NamedInputsCodec(trained.info, stored))
    task = make_task(config.task)

    def announce(text: str) -> None:
        if request.destination.path or not sys.stdout.isatty():  # Otherwise the rows show it.
            channel.send(Notice(text))

    forward = forward_of(config, trained)
    run = partial(run_on, config, trained, RunFolder(model_path.parent).read_result(), forward)
    predictor = predictor_of(task)(task, trained, request, notices.append, announce, forward, run)
    keep_freed_memory()
    return predictor.write(), list(dict.fromkeys(notices))
