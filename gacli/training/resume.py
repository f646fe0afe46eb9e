"""Finds where a run starts, and checks that its checkpoint fits the run as it is now."""

import json
import math
from dataclasses import dataclass
from typing import Any

from gacli.assembly.build import Parts
from gacli.assembly.position import Position
from gacli.config.keys import settings_of
from gacli.config.recipe import LIMITS, dotted, recipe
from gacli.config.schema import Config
from gacli.config.schema.optimizers import KerasOptimizer
from gacli.errors import UserError
from gacli.models.fingerprint import blueprint, check_same_model
from gacli.runs.events import Notice
from gacli.runs.folder import RunFolder
from gacli.runs.integrity import find_damage
from gacli.strategies.context import DistributedContext
from gacli.training.checkpoints import Arrays, Checkpoints, broadcast_checkpoint
from gacli.training.consistency import data_fingerprints
from gacli.training.user_code import edited_code_warnings, user_code_digests


@dataclass(frozen=True)
class Start:
    position: Position
    checkpoint: Arrays | None
    """None when the run starts from its first step."""
    notices: list[Notice]


def find_start(
    folder: RunFolder, config: Config, parts: Parts, total_steps: int, dist: DistributedContext
) -> Start:
    """All workers must call it. Only the chief's folder is read."""
    notices: list[Notice] = []
    checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep)
    newest = checkpoints.read_newest(notices.append) if dist.is_chief else None
    checkpoint = broadcast_checkpoint(dist, newest)
    data, layers = data_fingerprints(parts.data), blueprint(config.model, parts.model)
    code = user_code_digests()
    position = Position(data=data, records=0)
    if checkpoint:
        position = Position.from_array(checkpoint["position"])
        _check_same_recipe(position, config, folder, dist)
        _check_same_data(position.data, data)
        check_same_model(position.blueprint, layers, parts.model)
        _check_same_start(position.start, parts.start)
        if position.step > total_steps:
            raise UserError(
                f"The run has done {position.step:,} steps, and now has only {total_steps:,}. "
                "Raise epochs or max_steps."
            )
        warnings = edited_code_warnings(position.code, code)
        if dist.is_chief:
            warnings += _lost_files(folder, position, skipped_damage=bool(notices))
        notices.append(Notice(f"Resuming from step {position.step:,}."))
        notices += [Notice(text, warning=True) for text in warnings]
    position.blueprint, position.code, position.recipe = layers, code, recipe(config)
    position.start = parts.start
    return Start(position, checkpoint, notices)


def _check_same_recipe(
    position: Position, config: Config, folder: RunFolder, dist: DistributedContext
) -> None:
    """The launcher compares the command with config.yaml. This compares that with the run."""
    if position.recipe:
        lines = recipe_changes(position.recipe, config)
    else:
        own = _changes_seen_in_logs(folder, position, config) if dist.is_chief else []
        lines = dist.all_gather(own)[0]
    if lines:
        raise UserError(
            "config.yaml no longer has the recipe that the checkpoint was trained with:\n  "
            + "\n  ".join(lines)
            + f"\nPut the run's values back in {folder.config}, or start a new run in another "
            "folder."
        )


def recipe_changes(saved: dict[str, Any], config: Config) -> list[str]:
    """A line for each changed key. One that `saved` lacks counts only if it is off its default."""
    now, settings = recipe(config), list(settings_of(config))
    defaults = dotted({each.key: each.value for each in settings if each.is_default})
    exempt = {*LIMITS, *(defaults.keys() - saved.keys())}
    exempt |= {each.key for each in settings if not each.is_recipe}
    return [
        _change(key, saved, now)
        for key in saved | now
        if key not in exempt and not _is_same(saved.get(key), now.get(key))
    ]


def _is_same(old: Any, new: Any) -> bool:
    return old == new or json.dumps(old) == json.dumps(new)  # As text, NaN equals itself.


def _change(key: str, saved: dict[str, Any], now: dict[str, Any]) -> str:
    old, new = (json.dumps(each[key]) if key in each else "not set" for each in (saved, now))
    return f"{key}: {old} in the run, {new} now"


def _changes_seen_in_logs(folder: RunFolder, position: Position, config: Config) -> list[str]:
    """For a checkpoint that holds no recipe: what result.json and metrics.jsonl show of it."""
    result, now = folder.read_result(), recipe(config)
    keys = ("global_batch_size", "precision")
    lines = [_change(key, result, now) for key in keys if result.get(key, now[key]) != now[key]]
    # Callbacks and factories may set other rates, and a skipped step delays the schedule.
    if config.callbacks or position.skipped_steps:
        return lines
    if not isinstance(config.optimizer, KerasOptimizer):
        return lines
    # After its peak, a falling rate depends on the run's length, which a resume may change.
    warmup = config.schedule.warmup_steps
    last = position.step if config.schedule.name == "constant" else min(position.step, warmup + 1)
    for record in folder.read_metrics():
        step, rate = record["step"], record.get("learning_rate")
        if step > last or not isinstance(rate, float):
            continue
        expected = config.optimizer.learning_rate * (min(1, (step - 1) / warmup) if warmup else 1)
        if not math.isclose(rate, expected, rel_tol=1e-5):
            return [
                *lines,
                f"optimizer.learning_rate or schedule: step {step:,} ran at a rate of {rate:.6g}, "
                f"and would now run at {expected:.6g}",
            ]
    return lines


def _check_same_data(saved: dict[str, str | None], now: dict[str, str | None]) -> None:
    if changed := [name for name, value in now.items() if saved.get(name) != value]:
        raise UserError(
            f"The {' and '.join(changed)} changed since the run began, so a resume would train "
            "another model. Put it back as it was, or start a new run."
        )


def _check_same_start(saved: dict[str, str], now: dict[str, str]) -> None:
    if changed := [name for name in saved | now if saved.get(name) != now.get(name)]:
        raise UserError(
            f"The {' and '.join(changed)} changed since the run began, and the checkpoint fits "
            "only the earlier weights. Put the files back as they were, or start a new run."
        )


def _lost_files(folder: RunFolder, position: Position, skipped_damage: bool) -> list[str]:
    warnings = []
    steps = folder.read_result().get("steps", 0)
    if steps > position.step and not skipped_damage:
        warnings.append(
            f"The run had reached step {steps:,}, but its newest checkpoint is of step "
            f"{position.step:,}, so the steps in between run again."
        )
    is_kept = folder.best_adapters.exists()
    if position.best_step and not is_kept and (damage := find_damage(folder.best_model)):
        warnings.append(
            f"{damage}. It held the model of step {position.best_step:,}, and only a better "
            "validation writes it again."
        )
    return warnings
