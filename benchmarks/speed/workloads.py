"""The work that every contender does. The peers' environments import this too."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

BATCH, ACCUM_STEPS = 128, 8
EXAMPLES, CLASSES = 51_200, 10
LAYERS, WIDTH, HEADS, TOKENS, WORDS = 2, 128, 4, 32, 8_000


@dataclass(frozen=True)
class Workload:
    name: str
    overrides: tuple[str, ...]
    """What makes gacli build the model."""
    steps_per_second: int
    """A first guess, which decides only how long gacli's first run is."""
    steps_per_call: tuple[int, ...]
    """The updates per `steps_per_execution` that Keras is tuned over, the likeliest first."""

    def write_data(self, path: Path) -> None:
        """Speed does not depend on the values, so they are random."""
        random = np.random.default_rng(0)
        if self.name == "transformer":
            inputs = random.integers(WORDS, size=(EXAMPLES, TOKENS), dtype=np.int32)
        else:
            inputs = random.integers(256, size=(EXAMPLES, 28, 28, 1), dtype=np.uint8)
        labels = random.integers(CLASSES, size=EXAMPLES, dtype=np.int32)
        np.savez(path, x_train=inputs, y_train=labels)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", ("model=mlp",), 600, (64, 8)),
        Workload("cnn", ("model=cnn",), 70, (16, 2)),
        Workload(
            "transformer",
            (
                "model=transformer",
                f"model.layers={LAYERS}",
                f"model.width={WIDTH}",
                f"model.heads={HEADS}",
            ),
            7,
            (2,),
        ),
    ]
}
