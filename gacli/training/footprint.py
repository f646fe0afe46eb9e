"""What a run will write: whole models or adapters alone, and whether the disk has room."""

import math
from collections.abc import Iterable

import keras

from gacli.accumulation.step import Step
from gacli.assembly.adapter_file import base_weights
from gacli.assembly.build import Assembly
from gacli.config.batch import ceil_div
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.runs.disk_space import require_space, size_on_disk
from gacli.runs.folder import RunFolder
from gacli.stored import size_in_bytes
from gacli.training.checkpoints import RunVariables

# Merged, a base of this many weights takes 4 GB, and a run writes it twice.
LARGE_BASE = 10**9
ADAPTERS_ALONE = (
    "The run saves its adapters alone, in model.lora.npz. gacli's commands add the base model, so "
    "keep that where it is."
)


def saves_whole_model(config: Config, assembly: Assembly, step: Step) -> bool:
    """Whether the run writes `.keras` files. A LoRA run may do with its adapters and the base."""
    model, wish = assembly.saved_model, config.lora.save_merged
    if not assembly.lora or wish is True:
        return True
    frozen = assembly.frozen_base(step.trace.pass_state)
    base_changes = len(frozen) < len(model.non_trainable_weights)
    if base_changes and wish is False:
        raise UserError(
            "lora.save_merged=false would lose weights: a layer of this model updates state of "
            "its own in training. Remove the key."
        )
    return wish == "auto" and (base_changes or _count(base_weights(model)) <= LARGE_BASE)


def require_room(
    folder: RunFolder,
    config: Config,
    assembly: Assembly,
    variables: RunVariables,
    steps: range,
    saves_whole_model: bool,
) -> None:
    """Refuse to run `steps` if the folder would outgrow its disk at its fullest."""
    keep, every = config.checkpoint.keep, config.checkpoint.every_steps
    # The oldest checkpoint goes only once the new one is whole.
    to_write = ceil_div(steps.stop, every or 1) - steps.start // (every or 1) if steps else 0
    kept = len(list(folder.checkpoints.glob("step-*")))
    checkpoints = min(to_write, max(keep + 1 - kept, 1)) * size_in_bytes(variables.stored)

    one_model = size_in_bytes(assembly.lora.weights.values()) if assembly.lora else 0
    if saves_whole_model:
        one_model += 4 * _count(base_weights(assembly.saved_model))
    # Beside the final and the best model, there is a scratch copy of the one being written.
    models = one_model * (3 if assembly.data.validation else 2)
    written = size_on_disk([folder.model, folder.best_model, folder.adapters, folder.best_adapters])

    remedies = ["choose another run_dir"]
    remedies += ["lower checkpoint.keep"] * (keep > 1 and to_write > 2)
    remedies += ["set lora.save_merged=false"] * bool(assembly.lora and saves_whole_model)
    size = checkpoints + max(models - written, one_model)
    require_space(folder.path, size, "The run", ", or ".join(remedies))


def _count(weights: Iterable[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)
