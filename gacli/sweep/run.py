"""A sweep in the foreground, from its folder and signals to its exit code."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from hydra.errors import HydraException
from hydra.plugins.sweeper import Sweeper

from gacli.config.hydra.grid import task_overrides
from gacli.config.hydra.overrides import from_shell, with_absolute_path
from gacli.config.hydra.plugins import make_sweeper
from gacli.config.hydra.sources import BUILT_IN, read_mapping
from gacli.errors import UserError
from gacli.launch.process.server import warm_up
from gacli.launch.signals import stop_on_signals
from gacli.messages import counted
from gacli.runs.config_file import read_config
from gacli.runs.files import writing
from gacli.runs.folder import RunFolder, new_folder, resume_command
from gacli.runs.lock import lock_folder
from gacli.runs.sweep_folder import SweepFolder
from gacli.runs.trust import remember, require_trust
from gacli.sweep import resume as checks
from gacli.sweep.coordinator import Coordinator
from gacli.sweep.plan import Plan, check_metric_by_loading, with_changes
from gacli.sweep.runner import POLL_SECONDS
from gacli.sweep.space import Space
from gacli.sweep.summary import summarize


def start(plan: Plan) -> int:
    path = plan.settings.run_dir
    if plan.settings.resume == "auto":
        if path is None:
            raise UserError("resume=auto needs a run_dir in which to find the sweep again.")
        remember(plan.command.risks())
        if (folder := SweepFolder(path)).command.exists():
            changes = checks.changes_from(folder, plan.command.overrides)
            return _resume_saved(folder, changes, composes=True)
        if folder.exists():  # It has lost its sweep.json, which this command replaces.
            checks.refuse_another_command(plan, folder)
            return _resume(plan, folder, [], Path.cwd(), composes=True)
    jobs = plan.jobs() if plan.sweeper == "gacli" else []
    if plan.is_search:
        trial = Space(plan).check()  # First, so that a misspelt metric is named as such.
        check_metric_by_loading(plan.rank_by.metric, trial)
    if path:
        _refuse_a_used_folder(SweepFolder(path))
    folder = SweepFolder((path or new_folder()).absolute())
    plan.command = replace(plan.command, job_count=len(jobs) or None)

    def add_jobs(coordinator: Coordinator) -> None:
        _refuse_a_used_folder(folder)  # Again, now that the folder is locked.
        for number, (overrides, config) in enumerate(jobs):
            coordinator.add(number, overrides, config)

    try:
        return _run(plan, folder, Path.cwd(), add_jobs, resuming=False)
    finally:
        if path is None:
            with suppress(OSError):
                folder.path.rmdir()  # Only if it is empty: the sweep was refused.


def resume(folder: SweepFolder, arguments: Sequence[str], trust: bool = False) -> int:
    changes = [with_absolute_path(from_shell(each)) for each in arguments]
    if trust:
        remember([*folder.read_command().risks(), *checks.risks_in_jobs(folder)])
    return _resume_saved(folder, changes, composes=False)


def _resume_saved(folder: SweepFolder, changes: Sequence[str], composes: bool) -> int:
    command, called_from = folder.read_command(), Path.cwd()
    require_trust(folder.path, command.risks(), resume_command(folder.path))
    if Path(command.working_dir).is_dir() and not called_from.samefile(command.working_dir):
        warm_up()  # Python imports from the folder that it starts in, which sweep.json chose.
    # The command's relative paths and its own modules are found from where it was given.
    with chdir(command.working_dir if Path(command.working_dir).is_dir() else called_from):
        try:
            plan = Plan(command)
        except UserError as error:
            raise UserError(
                f"The command in {folder.command} no longer works: {error}\n"
                f"Put back what it names. {folder.remedy_for_command}"
            ) from error
        return _resume(plan, folder, changes, called_from, composes)


def _resume(
    plan: Plan, folder: SweepFolder, changes: Sequence[str], called_from: Path, composes: bool
) -> int:
    """Check and continue a sweep. With `composes`, its recipe must be what today's files give."""
    lost = checks.lost_jobs(plan, folder) if plan.sweeper == "gacli" else None
    jobs = folder.jobs()
    checks.refuse_unreadable_overrides(jobs)
    whole = [job for job in jobs if checks.has_whole_config(job)]
    checks.check_trust(plan, folder, whole)
    if plan.is_search:
        checks.refuse_another_command(plan, folder)
    if changes:
        checks.refuse_fixed_keys(plan, changes)
        plan = Plan(replace(plan.command, changes=with_changes(plan.command.changes, changes)))
        checks.check_each_job(whole, plan.job_changes)
        if plan.is_search:
            Space(plan).check()
    # A search composes each new trial, and any sweep composes a job that has lost its config.
    composes = composes or plan.is_search or bool(lost) or len(whole) < len(jobs)
    warnings = checks.check_recipes(plan, whole, composes)
    if changes and whole:
        plan.check_host(read_config(whole[0].folder.config, plan.job_changes))

    def restore_jobs(coordinator: Coordinator) -> None:
        for text in warnings:
            coordinator.progress.warn(text)
        if not plan.is_search:
            checks.restore_jobs(coordinator, lost)

    return _run(plan, folder, called_from, restore_jobs, resuming=True)


def _refuse_a_used_folder(folder: SweepFolder) -> None:
    with writing(folder.path):
        if folder.command.exists() or RunFolder(folder.path).config.exists():
            raise UserError(
                f"{folder.path} already holds a run or a sweep. Continue it with "
                f"`{resume_command(folder.path)}`, or choose another run_dir."
            )
        ours = [folder.summary, folder.report, folder.study, folder.best_config]
        ours += [folder.folds, folder.out_of_fold]
        if folder.path.is_dir():
            ours += [folder.job_folder(number).path for number in folder.numbers()]
        if found := [path.name for path in ours if path.exists()]:
            raise UserError(f"{folder.path} already holds {found[0]}. Choose another run_dir.")


def _run(
    plan: Plan,
    folder: SweepFolder,
    called_from: Path,
    prepare_jobs: Callable[[Coordinator], None],
    resuming: bool,
) -> int:
    with stop_on_signals() as stop, lock_folder(folder.path):
        if plan.launcher == "gacli":
            warm_up()
        coordinator = Coordinator(plan, folder, stop)
        master = plan.master_in(folder.path)
        if resuming and not plan.is_search:
            # Another sweeper would start over. Ours finishes the jobs that it had launched.
            master.hydra.sweeper = read_mapping(BUILT_IN / "hydra/sweeper/gacli.yaml")
        sweeper = make_sweeper(plan.loader, master, coordinator)
        prepare_jobs(coordinator)
        with writing(folder.path):
            folder.stop.unlink(missing_ok=True)
            folder.write_command(plan.command)
        _show_start(coordinator)
        with coordinator.progress.live():
            _run_sweeper(coordinator, sweeper)
        coordinator.reports.shutdown(cancel_futures=stop.at_once)
        signalled = stop.requested and not coordinator.aborted
        rows = summarize(coordinator, called_from)

    statuses = {row.state.status for row in rows}
    unfinished = stop.requested or not statuses <= {"finished", "pruned", "failed"}
    if unfinished:
        why = "Stopped at the first failure" if coordinator.aborted else "Interrupted"
        screen = coordinator.progress.screen
        screen.say(f"{why}. Continue with: {resume_command(folder.path)}", "bold")
    if signalled:
        return stop.exit_code
    if plan.is_search:
        return int(unfinished or all(row.score(plan.rank_by) is None for row in rows))
    return int(unfinished or coordinator.had_failure or "failed" in statuses)


def _show_start(coordinator: Coordinator) -> None:
    jobs, plan, progress = coordinator.folder.jobs(), coordinator.plan, coordinator.progress
    for job in jobs:
        if job.state().status == "running":  # We hold the lock, so that sweep was killed.
            with writing(job.folder.path):
                job.folder.update_result(status="interrupted")
        progress.set_state(job, job.state(), quietly=True)
    size = counted(Space(plan).budget, "trial") if plan.is_search else counted(len(jobs), "job")
    done = sum(not coordinator.has_work(job) for job in jobs)
    progress.screen.say(
        f"{size if jobs or plan.is_search else 'A sweep'}{f', {done:,} done,' * bool(done)} in "
        f"{coordinator.folder.path}; ranked by {plan.rank_by.metric} ({plan.rank_by.direction})."
    )
    for text in plan.warnings:
        progress.warn(text)


def _run_sweeper(coordinator: Coordinator, sweeper: Sweeper) -> None:
    """Run the sweeper in a thread, since launchers block and this one must be free to stop it."""
    ended: Future[object] = Future()

    def run() -> None:
        try:
            ended.set_result(sweeper.sweep(task_overrides(coordinator.plan.master)))
        except HydraException as error:
            ended.set_exception(UserError(str(error)))
        except BaseException as error:
            ended.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(POLL_SECONDS)
        if coordinator.plan.launcher != "gacli":
            coordinator.poll_remote_jobs()
            if coordinator.stop.at_once:
                return
    with suppress(OSError):
        coordinator.folder.stop.unlink()
    ended.result()
