"""Trains a recipe in two layouts, each in its own process, and reports their drift."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gacli.config.batch import BatchPlan, ceil_div
from gacli.config.schema.optimizers import OptimizerConfig
from gacli.config.schema.root import (
    AccumulationConfig,
    Config,
    ProfileConfig,
    ScheduleConfig,
    VerifyConfig,
)
from gacli.config.schema.section import Target
from gacli.config.schema.strategy import StrategyConfig
from gacli.config.schema.tracker import TrackerConfig
from gacli.errors import GacliError, OutOfMemory, UserError
from gacli.launch.job import Job, run_job
from gacli.launch.process.parent import call_in_child
from gacli.launch.signals import Stop
from gacli.messages import counted
from gacli.runs.events import Event, Notice, Started
from gacli.runs.folder import RunFolder
from gacli.verify.drift import LIMIT, Drift, Recording, gradient_drift, weight_drift

# The accum_steps to check against when the user's own layout is not split.
DEFAULT_SPLIT = 4
PROBE_MODULE = "gacli.verify.probe"
WITHOUT_SAVINGS = {
    "trim_padding": False,
    "share_prefixes": False,
    "micro_batch_tokens": None,
    "loss_chunk_tokens": None,
    "recompute": False,
    "stream_weights": False,
}


@dataclass(frozen=True)
class _Run:
    config: Config
    """With every derived value filled in."""
    plan: BatchPlan
    split_invariant: bool
    is_sharded: bool
    savings: dict[str, Any]
    """Those of `WITHOUT_SAVINGS` that the run used, with their values."""
    path: Path
    recorded: Recording


class _Failed(GacliError):
    def __init__(self, cause: str, exit_code: int) -> None:
        super().__init__(cause)
        self.exit_code = exit_code


def verify(config: Config, report: Callable[[str], None], stop: Stop) -> bool:
    """Return whether both layouts trained the same weights."""
    if config.precision != "float32":
        report(f"The limit is one for float32, so both runs use it, and not {config.precision}.")
    if config.callbacks:
        report("The callbacks are left out, so that they overwrite none of a real run's files.")
    changes = {"precision": "float32", "tf32": False, "profile": ProfileConfig(), "resume": "never"}
    changes["allow_drift"] = True  # The drift is what is to be measured.
    with tempfile.TemporaryDirectory(prefix="gacli-verify-") as scratch:
        return _Verifier(Path(scratch), report, stop).verify(config.model_copy(update=changes))


@dataclass
class _Verifier:
    scratch: Path
    report: Callable[[str], None]
    stop: Stop

    def verify(self, config: Config) -> bool:
        own, reference = self._two_layouts(config)
        if "stream_weights" in reference.savings:
            self.report("The weights do not fit in memory, so both runs have streamed them.")
        drift = weight_drift(own.recorded, reference.recorded)
        self._show(f"Drift after {counted(int(own.recorded['steps']), 'step')}", drift)

        # Two runs of a layout-dependent recipe can agree by luck, or at a learning rate of 0.
        invariant = own.split_invariant and reference.split_invariant
        if drift.is_within_limit and invariant:
            self.report("PASS: the layout does not change the weights.")
            return True
        if invariant and own.is_sharded:
            # Equal gradients would say nothing about the update, so that is checked first.
            sharded, own = own, self._run(_unsharded(own.config))
            from_sharding = weight_drift(sharded.recorded, own.recorded)
            self._show("Drift from the same layout, unsharded", from_sharding)
            if not from_sharding.is_within_limit:
                self.report(
                    "FAIL: sharding the optimizer changes the weights, so its update of one weight "
                    "depends on another's. Set strategy.shard_optimizer=false."
                )
                return False
        if invariant and (cause := self._rounding(own, reference)):
            self.report(f"PASS: the gradients agree{cause}.")
            return True
        culprit = call_in_child(
            "gacli.verify.culprit:find_culprit", reference.config, str(reference.path)
        )
        unknown = (
            f"No layer's forward pass mixes examples. Look at '{drift.worst(1)[0][0]}', which "
            "drifts most, and at any custom gradient, state or randomness in the model or the data."
        )
        if tried := [*own.savings, *["fast_layers"] * own.config.fast_layers]:
            unknown += f" Also try without each of {', '.join(tried)}, as the reference ran."
        self.report(f"FAIL: the weights depend on the layout. {culprit or unknown}")
        return False

    def _two_layouts(self, config: Config) -> tuple[_Run, _Run]:
        own = self._run(config)
        if not (own.plan.is_split or own.savings):
            if own.plan.finer() is None:
                raise UserError(
                    f"A batch of {own.plan.global_batch_size} cannot be split, so there is "
                    "nothing to compare. Raise global_batch_size."
                )
            split = min(DEFAULT_SPLIT, own.plan.groups_per_share)
            self.report(f"This layout is not split, so it is checked against accum_steps={split}.")
            return own, self._run(_on_one_device(own.config, split))
        with suppress(OutOfMemory):
            return own, self._run(_on_one_device(own.config, 1))
        one = BatchPlan(
            global_batch_size=own.plan.global_batch_size,
            replicas=1,
            accum_steps=own.plan.micro_batches * own.plan.replicas,
            group_size=own.plan.group_size,
        )
        self.report("The whole batch does not fit in memory, so two different splits are compared.")
        finer = one.finer()
        other = finer.accum_steps if finer else (one.accum_steps + 1) // 2
        return own, self._run(_on_one_device(own.config, other))

    def _rounding(self, own: _Run, reference: _Run) -> str | None:
        """Say which rounding explains a drift over the limit, or return None if it is a fault."""
        self.report("That is over the limit, so the gradients are compared too.")
        if self._gradients_agree(own, reference, in_float64=False):
            return (
                ", so the drift is rounding that training magnified, as Adam does where a true "
                "gradient is zero"
            )
        self.report("Rounding would vanish in float64 and a fault would stay, so that is tried.")
        try:
            agree = self._gradients_agree(own, reference, in_float64=True)
        except (_Failed, OutOfMemory) as error:
            if self.stop.requested:
                raise
            self.report(f"The model cannot run in float64: {error}")
            return None
        cause = " in float64, so the drift is rounding that the model magnified, as deep nets do"
        return cause if agree else None

    def _gradients_agree(self, own: _Run, reference: _Run, in_float64: bool) -> bool:
        """Compare gradients at fixed weights, where no optimizer can magnify rounding.

        The weights are trained ones, since a branch that starts at zero has no gradient inside it.
        """
        probe = OptimizerConfig.model_validate({"_target_": f"{PROBE_MODULE}.GradientProbe"})
        changes = {"optimizer": probe, "schedule": ScheduleConfig()}
        if in_float64:  # It is slow. Three steps show what one step leaves behind for the next.
            changes["verify"] = VerifyConfig(steps=min(3, own.config.verify.steps))
        # A worker on another host cannot read the file, and has the starting weights alone.
        start = None if own.config.strategy.resource_spec else reference.path
        first, second = (
            self._run(run.config.model_copy(update=changes), start, in_float64).recorded
            for run in (own, reference)
        )
        gradients = gradient_drift(first, second, worst=in_float64)
        state = weight_drift(first, second)
        self._show("Distance between the gradients", gradients)
        if state.overall:  # All that moves without an optimizer, such as batch norm's statistics.
            self._show("Drift of the layers' own state", state)
        return gradients.is_within_limit and state.is_within_limit

    def _show(self, title: str, drift: Drift) -> None:
        self.report(f"{title}: {drift.overall:.1e} (the limit is {LIMIT:.0e})")
        for layer, part in drift.worst(3):
            self.report(f"  {part:.1e}  {layer}")

    def _run(
        self, config: Config, start_from: Path | None = None, in_float64: bool = False
    ) -> _Run:
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        folder, path = RunFolder(scratch / "run"), scratch / "probe.npz"
        probe = {
            "_target_": f"{PROBE_MODULE}.Probe",
            "steps": config.verify.steps,
            "path": str(path),
            "start_from": start_from and str(start_from),
            "in_float64": in_float64,
        }
        callbacks = (Target.model_validate(probe),)
        job = Job(
            config.model_copy(update={"callbacks": callbacks, "tracker": TrackerConfig()}), folder
        )
        outcome = run_job(job, on_event=self._forward_event, stop=self.stop)
        if self.stop.requested:
            raise _Failed("Stopped before the check was done.", self.stop.exit_code)
        if outcome.status == "failed":
            # The message names a log that is deleted with the scratch folder.
            cause = str(outcome.cause).partition("\nThe details")[0]
            raise OutOfMemory(cause) if outcome.out_of_memory else _Failed(cause, outcome.exit_code)
        result = folder.read_result()
        sizes = {key: result[key] for key in ("global_batch_size", "replicas", "accum_steps")}
        plan = BatchPlan(**sizes, group_size=config.examples_per_group)
        savings = {key: result[key] for key in WITHOUT_SAVINGS if result.get(key)}
        resolved = savings | {
            "global_batch_size": plan.global_batch_size,
            "accum_steps": plan.accum_steps,
            "micro_batch_size": None,
        }
        if "micro_batch_tokens" in savings:  # The same micro-batches, at the full length.
            plan = replace(plan, accum_steps=ceil_div(plan.share_size, result["micro_batch_size"]))
        return _Run(
            config.model_copy(update=resolved),
            plan,
            result["split_invariant"],
            result["shard_optimizer"],
            savings,
            path,
            np.load(path),
        )

    def _forward_event(self, event: Event) -> None:
        if isinstance(event, Started):
            self.report(f"Training with {event.sentence}")
        elif isinstance(event, Notice) and event.warning:
            self.report(event.text)


def _unsharded(config: Config) -> Config:
    strategy = config.strategy.model_copy(update={"shard_optimizer": False})
    return config.model_copy(update={"strategy": strategy})


def _on_one_device(config: Config, accum_steps: int) -> Config:
    changes = {
        "strategy": StrategyConfig(name="one_device", accelerator=config.strategy.accelerator),
        "accumulation": AccumulationConfig(name="none" if accum_steps == 1 else "model"),
        "accum_steps": accum_steps,
        "jit": False,
        "fast_layers": False,
        "noise_scale": False,
    }
    changes |= WITHOUT_SAVINGS
    if config.stream_weights is True:  # The weights are then resident if they fit.
        changes |= {"stream_weights": "auto", "recompute": "auto"}
    return config.model_copy(update=changes)
