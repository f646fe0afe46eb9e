"""A sweep's command, composed and checked before the sweep has a folder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from gacli.cluster.capacity import check_batches, check_capacity, check_layout
from gacli.cluster.discovery import find_external_cluster
from gacli.cluster.host import usable_cores
from gacli.cluster.nvidia import visible_gpus
from gacli.config.compose import freeze_settings
from gacli.config.hydra.grid import JobComposer, combinations, count_jobs, sweep_overrides
from gacli.config.hydra.loader import SPLIT_KEYS, Loader
from gacli.config.hydra.overrides import key_of, literal, quoted, value_text
from gacli.config.learning_rate import require_rate
from gacli.config.metric_names import direction_of, is_of_a_class
from gacli.config.schema import Config
from gacli.config.schema.sweeps import SEARCH_SWEEPER, is_command_key
from gacli.errors import UserError
from gacli.launch.process.parent import call_in_child
from gacli.messages import did_you_mean
from gacli.runs.migrations import with_format_1_defaults
from gacli.runs.ranking import FOLD, RankBy
from gacli.runs.sweep_folder import Command
from gacli.safe_text import shown
from gacli.sweep.slots import Slots


class Plan:
    def __init__(self, command: Command) -> None:
        self.command = command
        config_dir = Path(command.config_dir) if command.config_dir else None
        self.loader = Loader(config_dir, command.config_name)
        self._lines = with_changes(command.overrides, command.changes)
        self.job_changes = [
            line
            for line in command.changes
            if not line.startswith("hydra") and not is_command_key(key_of(line))
        ]
        self.master = self.loader.compose(self._lines, RunMode.MULTIRUN)
        self.settings = freeze_settings(self.master)
        self.overrides = sweep_overrides(self.loader, self.master)
        self.swept = [each for each in self.overrides if each.is_sweep_override()]
        self.fixed_keys = {
            key_of(each.get_key_element()) for each in self.overrides if each not in self.swept
        }

        choices = self.master.hydra.runtime.choices
        self.sweeper, self.launcher = choices["hydra/sweeper"], choices["hydra/launcher"]
        self.is_search = self.sweeper == SEARCH_SWEEPER
        self._composer = JobComposer(self.loader, self.master)
        if self.sweeper == "basic":
            count_jobs(self.overrides)
        if not self.is_search and any(key_of(line).startswith("search.") for line in self._lines):
            raise UserError("The search.* keys are for `gacli search`; a sweep runs every job.")
        if self.is_search and FOLD in (key_of(each.get_key_element()) for each in self.swept):
            raise UserError(
                f"A search over {FOLD} would find the easiest fold. Search on one fold, and "
                "cross-validate the best settings with `gacli train -m`."
            )
        self._refuse_unused_keys()
        self.warnings: dict[str, None] = {}
        """The warnings from checking the jobs, as an ordered set."""

    def _refuse_unused_keys(self) -> None:
        hydra = self.master.hydra
        remedies = {
            "launcher": "sweep.parallel runs jobs at once",
            "sweeper": "see the search.* keys",
        }
        for part, remedy in remedies.items():
            if str(hydra[part].get("_target_")).startswith("hydra_plugins.gacli_plugins."):
                for key in sorted(set(hydra[part]) - {"_target_", "params"}):
                    raise UserError(f"gacli's {part} has no key hydra.{part}.{key}; {remedy}.")
        run_dir = str(dict(self.master.items_ex(resolve=False))["run_dir"])
        for key in (key_of(each.get_key_element()) for each in self.swept):
            if f"${{{key}}}" in run_dir:
                raise UserError(
                    f"run_dir is the whole sweep's folder, so it cannot follow {key}. Each job "
                    "gets a numbered folder in it."
                )

    @cached_property
    def slots(self) -> Slots:
        return Slots(self.settings.sweep.parallel or 1, visible_gpus(), usable_cores())

    @cached_property
    def _jobs_at_once(self) -> int:
        parallel = self.settings.sweep.parallel or 1
        if self.is_search:
            return min(parallel, self.settings.search.trials or parallel)
        return min(parallel, count_jobs(self.overrides)) if self.sweeper == "gacli" else parallel

    def master_in(self, folder: Path) -> DictConfig:
        """The config for Hydra's plug-ins, which find each job's folder by `hydra.sweep.dir`."""
        lines = [*self._lines, f"hydra.sweep.dir={quoted(literal(str(folder)))}"]
        return self.loader.compose(lines, RunMode.MULTIRUN)

    def jobs(self) -> list[tuple[list[str], Config]]:
        """Every combination's overrides and checked config."""
        jobs = [
            (lines, self.check(lines, f"Job {number}"))
            for number, lines in enumerate(combinations(self.overrides))
        ]
        self.check_metric([config for _, config in jobs])
        return jobs

    def compose(self, lines: Sequence[str]) -> Config:
        config = self._composer.compose(lines)
        return with_format_1_defaults(config) if self.command.first_format == 1 else config

    def check(self, lines: Sequence[str], name: str) -> Config:
        try:
            config = self.compose(lines)
            config.check_files()
            if self.command.first_format > 1:
                require_rate(config)
            self.check_host(config)
            return config
        except UserError as error:
            swept = self.describe(lines)
            raise UserError(f"{name} ({swept}): {error}" if swept else str(error)) from error

    def check_host(self, config: Config) -> None:
        if self.launcher != "gacli":
            check_batches(config, replicas=None)  # The devices are another host's.
            return
        _refuse_external_cluster(config)
        gpus = self.slots.gpus_wanted(config.strategy)
        check_layout(config, gpus)
        self.warnings |= dict.fromkeys(check_capacity(config, gpus > 0, self._jobs_at_once))

    def describe(self, lines: Sequence[str]) -> str:
        swept = (line for line in lines if key_of(line) not in self.fixed_keys)
        return shown(" ".join(f"{key_of(line)}={shortened(value_text(line))}" for line in swept))

    def check_metric(self, configs: Sequence[Config]) -> None:
        # A sweep that names no metric falls back on the training loss.
        if self.is_search or self.settings.sweep.metric:
            check_metric_by_config(self._metric, configs)

    @property
    def _metric(self) -> str:
        search = self.settings.search.metric if self.is_search else None
        return search or self.settings.sweep.metric or self.settings.validation.metric

    @cached_property
    def rank_by(self) -> RankBy:
        settings, metric = self.settings, self._metric
        given = [settings.search.direction] * self.is_search + [settings.sweep.direction]
        given += [settings.validation.direction] * (metric == settings.validation.metric)
        direction = next((each for each in given if each != "auto"), "auto")
        key = "search.direction" if self.is_search else "sweep.direction"
        return RankBy(metric, direction_of(metric, direction, key))


def check_metric_by_config(metric: str, configs: Sequence[Config]) -> None:
    """Refuse a metric that no job would report, where the configs alone show that."""
    if not is_of_a_class(metric) and all(config.task.metrics_are_known for config in configs):
        names = sorted({name for config in configs for name in config.task.own_metrics})
        of_whole_set = sorted({n for config in configs for n in config.task.whole_set_metrics})
        validates = any(config.dataset.validation_fraction != 0 for config in configs)
        _check_reported(metric, names, of_whole_set, validates)


def check_metric_by_loading(metric: str, config: Config) -> None:
    """Refuse a metric that the job would not report, by loading any code or file that decides."""
    is_bundled = config.dataset.target.endswith(".open_bundled")
    holds_out = is_bundled or bool(config.dataset.validation_fraction)
    is_known = config.task.metrics_are_known and not (config.task.loss or is_of_a_class(metric))
    if not (is_known and holds_out):
        _check_reported(metric, *call_in_child("gacli.assembly.build:reported_metrics", config))


def _check_reported(
    metric: str, names: Sequence[str], of_whole_set: Sequence[str], has_validation: bool
) -> None:
    known = ["loss", *names]
    validated = [f"val_{name}" for name in (*known, *of_whole_set)]
    if metric in validated and not has_validation:
        raise UserError(
            f"No job would report '{metric}', since the data has no validation split. Hold one "
            "out with dataset.validation_fraction=0.1, or choose another metric."
        )
    known += validated
    if metric not in known:
        raise UserError(
            f"No job would report '{metric}'.{did_you_mean(metric, known)} "
            f"They report {', '.join(known)}."
        )


def with_changes(lines: Sequence[str], changes: Sequence[str]) -> list[str]:
    """Append changes, and drop the lines that they replace.

    As for one run, an option replaces its group's keys, and either key of the split replaces both.
    """
    keys = set(map(key_of, changes))
    keys |= SPLIT_KEYS if keys & SPLIT_KEYS else set()
    keys |= {"hydra.launcher"} if "hydra/launcher" in keys else set()
    prefixes = tuple(f"{key}." for key in keys)
    return [*(line for line in lines if not f"{key_of(line)}.".startswith(prefixes)), *changes]


def shortened(value: str) -> str:
    """Round a sampled number for display. Only the files need its 17 digits."""
    try:
        return f"{float(value):.4g}" if len(value) > 12 and "." in value else value
    except ValueError:
        return value


def _refuse_external_cluster(config: Config) -> None:
    if cluster := find_external_cluster(config.strategy):
        raise UserError(
            f"{cluster.source} starts this command on every worker, and a sweep must start once. "
            "Run it outside the cluster, with hydra/launcher=submitit_slurm or a resource spec."
        )
