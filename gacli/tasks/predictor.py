"""Applies a trained model to new files, and writes what its task makes of the outputs."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gacli.accumulation.micro_batches import MicroBatch
from gacli.data.base import NewInputs
from gacli.data.codec import Notify
from gacli.errors import UserError
from gacli.runs.predictions import (
    Columns,
    PredictRequest,
    creating,
    with_ids,
    write_records,
)
from gacli.runs.progress import Progress
from gacli.tasks.base import Decoded, Task, TrainedModel

Run = Callable[[NewInputs, Callable[[Any], Any]], Iterator[Decoded]]
"""Runs the model on inputs, and yields what a function makes of its outputs, batch after batch."""


@dataclass
class Predictor:
    """Writes a row for each input. A task's module may name a subclass as its `PREDICTOR`."""

    task: Task
    trained: TrainedModel
    request: PredictRequest
    notify: Notify
    """Collects what the user should know of the inputs, for the end."""
    announce: Notify
    """Tells the user at once how far the work has come."""
    forward: Callable[[MicroBatch], Any]
    """Gives the model's outputs inside a graph, for a predictor that makes its own batches."""
    run: Run

    def write(self) -> int:
        """Write a prediction for each input, and return how many there were."""
        request, trained = self.request, self.trained
        if request.destination.format == "npy":
            return self._write_array()
        inputs = self._open()
        names = iter(inputs.names)
        blocks: Iterator[Columns] = (
            {"input": list(islice(names, _rows(batch)))}
            | self.task.columns(batch, trained, request)
            for batch in self.batches(inputs)
        )
        if ids := trained.codec.ids(Path(request.source), request.id_column):
            blocks = with_ids(blocks, *ids)
        return write_records(blocks, request.destination)

    def results(self, opened: NewInputs | None = None) -> Iterator[tuple[str, Decoded]]:
        """Yield the name and the decoded outputs of each input, by default the source's."""
        opened = opened or self._open()
        rows = (
            dict(zip(batch, row, strict=True))
            for batch in self.batches(opened)
            for row in zip(*batch.values(), strict=True)
        )
        return zip(opened.names, rows, strict=True)

    def batches(self, inputs: NewInputs) -> Iterator[Decoded]:
        """Yield the decoded outputs of consecutive inputs."""
        progress = Progress(self.announce, len(inputs.names))
        for batch in self.run(inputs, lambda outputs: self.task.decode(outputs, self.trained)):
            yield batch
            progress.advance(_rows(batch))

    def _open(self) -> NewInputs:
        return self.trained.codec.open(Path(self.request.source), self.notify)

    def _write_array(self) -> int:
        options, path = self.request.options, self.request.destination.path
        if options:
            flag = next(iter(options)).replace("_", "-")
            raise UserError(f"--{flag} does not apply to an .npy, which holds every value.")
        inputs = self._open()
        assert path
        with creating(path) as scratch, scratch.open("wb") as file:
            for batch in self.batches(inputs):
                rows = next(iter(batch.values()))
                if not file.tell():
                    header = np.lib.format.header_data_from_array_1_0(rows)
                    header["shape"] = len(inputs.names), *rows.shape[1:]
                    np.lib.format.write_array_header_1_0(file, header)
                rows.tofile(file)
        return len(inputs.names)


def _rows(batch: Decoded) -> int:
    return len(next(iter(batch.values())))


def predictor_of(task: Task) -> type[Predictor]:
    return getattr(sys.modules[type(task).__module__], "PREDICTOR", Predictor)
