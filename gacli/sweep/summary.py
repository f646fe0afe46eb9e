"""A sweep's result: the ranked table, its files, and the command that repeats the best job."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from gacli.config.hydra.overrides import key_of, to_shell, value_text
from gacli.config.metric_names import overall
from gacli.config.schema.sweeps import is_command_key
from gacli.errors import GacliError
from gacli.launch.display import Screen
from gacli.messages import counted
from gacli.runs.config_file import read_config
from gacli.runs.files import replacing, writing
from gacli.runs.ranking import (
    FOLD,
    REPEAT_KEYS,
    RankBy,
    Repeats,
    Row,
    rank,
    rank_repeats,
    varies,
)
from gacli.runs.sweep_folder import SweepFolder, SweepJob
from gacli.safe_text import shown
from gacli.sweep.coordinator import Coordinator
from gacli.sweep.plan import Plan, shortened, with_changes
from gacli.sweep.resume import recipe_edits
from gacli.sweep.tables import merge_predictions, write_means, write_summary

MAX_ROWS = 50


def summarize(coordinator: Coordinator, called_from: Path) -> list[Row]:
    folder, screen, plan = coordinator.folder, coordinator.progress.screen, coordinator.plan
    rows = _rows(coordinator)
    rank_by = _fall_back_on_loss(plan.rank_by, rows, screen)
    settings = [row.settings for row in rows]
    groups = rank_repeats(settings, [row.state for row in rows], rank_by)
    if has_folds := varies(settings, FOLD):
        # A fold is no better for being easy, so folds share the rank of their mean.
        tiers = [[rows[index] for index in group.states] for group in groups]
    else:
        tiers = [[row] for row in rank(rows, rank_by)]
    with writing(folder.path):
        write_summary(rows, folder.summary)
        files = [folder.summary, *(_write_folds(rows, groups, folder) if has_folds else [])]
    _write_report(coordinator, rows, rank_by)

    _print(screen, _job_table(tiers, rank_by))
    if any(varies(settings, key) for key in REPEAT_KEYS):
        _print(screen, _mean_table(groups, rank_by, has_folds))
    for row in [row for row in rows if row.state.cause][:MAX_ROWS]:
        screen.say(f"Job {row.job.number} failed: {row.state.cause}", style="red")
    statuses = Counter(row.state.status for row in rows)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    steps = sum(row.state.steps or 0 for row in rows)
    screen.say(f"{counted(len(rows), 'job')}: {counts}; {counted(steps, 'step')} in all.")
    if has_folds:
        if groups[0].is_whole(rank_by.metric):
            screen.say(_best_mean(groups, tiers[0], rank_by.metric))
            command = _repeat_command(plan, tiers[0][0].job, called_from, without_folds=True)
            screen.say(f"  {command}", style="bold")
    elif tiers and (score := tiers[0][0].score(rank_by)) is not None:
        best = tiers[0][0].job
        screen.say(f"Best: job {best.number}, {rank_by.metric} {score:.6g}. Repeat it with:")
        screen.say(f"  {_repeat_command(plan, best, called_from)}", style="bold")
        if plan.is_search:
            with writing(folder.path), replacing(folder.best_config) as scratch:
                scratch.write_bytes(best.folder.config.read_bytes())
            where = shlex.quote(str(folder.path))
            screen.say(f"or with:\n  gacli train --config-dir {where} --config-name best")
    names = ", ".join(file.name for file in files)
    screen.say(f"The folder, with {names} and report.html: {folder.path}")
    return rows


def _write_folds(rows: Sequence[Row], groups: Sequence[Repeats], folder: SweepFolder) -> list[Path]:
    write_means(groups, folder.folds)
    return [folder.folds] + [folder.out_of_fold] * merge_predictions(rows, folder.out_of_fold)


def _best_mean(groups: Sequence[Repeats], rows: Sequence[Row], metric: str) -> str:
    """Describe the best setting, which is the first group. `rows` are its jobs."""
    best, used = groups[0], len({row.settings.get(FOLD) for row in rows})
    folds = read_config(rows[0].job.folder.config).dataset.fold_count
    over = f"{folds} folds" if used == folds else f"{used} of the {folds} folds (dataset.folds)"
    settings = " ".join(f"{key}={shortened(value)}" for key, value in best.settings.items())
    lead = f"Best: {settings}, with" if len(groups) > 1 else "Cross-validated:"
    figure = f"{metric} {_number(best.mean(metric))} ± {_number(best.spread(metric))}"
    return f"{lead} {figure} over {over}. Train it without folds:"


def _rows(coordinator: Coordinator) -> list[Row]:
    jobs = coordinator.folder.jobs()
    # Another plug-in's sweeper may have a space of its own, so the jobs say what was swept.
    fixed = coordinator.plan.fixed_keys
    return [
        Row(
            job,
            job.state(),
            {
                key_of(line): shown(value_text(line))
                for line in job.overrides
                if key_of(line) not in fixed
            },
        )
        for job in jobs
    ]


def _fall_back_on_loss(rank_by: RankBy, rows: Sequence[Row], screen: Screen) -> RankBy:
    reported = {name for row in rows if row.state.is_done for name in row.state.metrics}
    if rank_by.metric in reported or not reported:
        return rank_by
    screen.say(f"No job reports {rank_by.metric}, so the training loss ranks them.")
    return RankBy("loss", "min")


def _write_report(coordinator: Coordinator, rows: Sequence[Row], rank_by: RankBy) -> None:
    from gacli.runs.report import write_comparison

    try:
        write_comparison(
            [row.job.folder for row in rows],
            coordinator.folder.report,
            metric=rank_by.metric,
            direction=rank_by.direction,
            settings=[row.settings for row in rows],
        )
    except (OSError, ValueError, GacliError) as error:
        coordinator.progress.screen.say(f"Could not write {coordinator.folder.report}: {error}")


def _job_table(tiers: Sequence[Sequence[Row]], rank_by: RankBy) -> Table:
    """The table of ranked jobs. `tiers` holds the jobs of each rank."""
    ranked = [row for rows in tiers for row in rows]
    numbers = (number for number, rows in enumerate(tiers, start=1) for _ in rows)
    keys = list(dict.fromkeys(key for row in ranked for key in row.settings))
    reported = {name for row in ranked for name in row.state.metrics if name.startswith("val_")}
    metrics = [rank_by.metric, *sorted(overall(reported - {rank_by.metric}))]
    table = Table("rank", "job", "status", *keys, *metrics, "steps", box=None)
    for number, row in zip(numbers, ranked[:MAX_ROWS], strict=False):
        table.add_row(
            "" if row.score(rank_by) is None else str(number),
            str(row.job.number),
            row.state.status,
            *(shortened(row.settings.get(key, "")) for key in keys),
            *(_number(row.state.value(metric)) for metric in metrics),
            str(row.state.steps or ""),
        )
    if len(ranked) > MAX_ROWS:
        table.caption = f"and {len(ranked) - MAX_ROWS:,} more in summary.csv"
    return table


def _mean_table(groups: Sequence[Repeats], rank_by: RankBy, has_folds: bool) -> Table:
    keys, metric = list(groups[0].settings), rank_by.metric
    unit = "jobs" if has_folds else "seeds"
    table = Table(*keys, f"mean {metric}", "± std. dev.", unit, box=None)
    for group in groups[:MAX_ROWS]:
        table.add_row(
            *(shortened(group.settings.get(key, "")) for key in keys),
            _number(group.mean(metric)),
            _number(group.spread(metric)),
            f"{len(group.scores(metric))} of {len(group.states)}",
        )
    return table


def _print(screen: Screen, table: Table) -> None:
    """Print at the table's own width, since fitting it to the terminal would cut numbers."""
    options = screen.options.update_width(10_000)
    if screen.is_terminal and screen.measure(table, options=options).maximum > screen.width:
        for column in table.columns:
            column.header = re.sub(r"(?<=[._])(?=[a-z])", "\n", str(column.header))
    screen.say("")
    for line in screen.render_lines(table, options, pad=False):
        screen.say("".join(segment.text for segment in line).rstrip())


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if 0.001 <= abs(value) < 1e4 else f"{value:.3g}"


def _repeat_command(
    plan: Plan, job: SweepJob, called_from: Path, without_folds: bool = False
) -> str:
    left_out = (FOLD, "dataset.folds") if without_folds else ()
    if recipe_edits(plan, job):
        unset = [f"{key}=null" for key in left_out]
        return shlex.join(["gacli", "train", "--config-name", str(job.folder.config), *unset])
    command, words = plan.command, ["gacli", "train"]
    for flag, value in (
        ("--config-dir", command.config_dir),
        ("--config-name", command.config_name),
    ):
        words += [flag, value] if value else []
    lines = with_changes(job.overrides, plan.job_changes)
    lines = [line for line in lines if key_of(line) not in left_out]
    words += [to_shell(line) for line in lines if not is_command_key(key_of(line))]
    words += [line for line in command.overrides if key_of(line) == "hydra.searchpath"]
    if plan.master.hydra.mode is not None:
        words.append("hydra.mode=RUN")
    elsewhere = Path(command.working_dir) != called_from
    return f"cd {shlex.quote(command.working_dir)} && " * elsewhere + shlex.join(words)
