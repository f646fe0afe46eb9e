"""Resuming a sweep: what may change, and how a job's missing or damaged files are made again."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from hydra.errors import HydraException

from gacli.cluster.capacity import check_batches
from gacli.config.hydra.grid import combinations
from gacli.config.hydra.loader import SPLIT_KEYS
from gacli.config.hydra.overrides import key_of, parse
from gacli.config.hydra.sources import GROUPS
from gacli.config.recipe import LIMITS
from gacli.config.schema.sweeps import is_command_key
from gacli.errors import UserError
from gacli.launch.resume import adopt_resolved, differences, plan_resume, risks_in_resume
from gacli.runs.config_file import began_in_format_1, read_config, read_run_config, write_config
from gacli.runs.files import writing
from gacli.runs.folder import resume_command
from gacli.runs.migrations import adopt_released_defaults
from gacli.runs.sweep_folder import SweepFolder, SweepJob
from gacli.runs.trust import (
    Risk,
    remember,
    require_trust,
    risks_in_command,
    risks_in_config,
    untrusted,
)
from gacli.sweep.coordinator import Coordinator
from gacli.sweep.plan import Plan, with_changes

# The study's trials were sampled, stopped and scored by these.
FIXED_IN_A_SEARCH = ("search.sampler", "search.metric", "search.direction", "search.seed", *LIMITS)


def changes_from(folder: SweepFolder, overrides: Sequence[str]) -> list[str]:
    """Under `resume=auto`, what a command changes about the one that started the sweep."""
    command = folder.read_command()
    keys = {*map(key_of, overrides), "resume", "run_dir"}
    if dropped := [line for line in command.overrides if key_of(line) not in keys]:
        raise UserError(
            f"{folder.path} holds a sweep that also had {' '.join(dropped)}. Give the same "
            "overrides, or choose another run_dir."
        )
    current = {key_of(line): line for line in (*command.overrides, *command.changes)}
    new = [line for line in overrides if line not in current.values()]
    return [line for line in new if key_of(line) not in ("resume", "run_dir")]


def risks_in_jobs(folder: SweepFolder) -> list[Risk]:
    jobs = folder.jobs()
    risks = risks_in_command({line for job in jobs for line in job.overrides})
    for job in filter(has_whole_config, jobs):
        risks += risks_in_resume(job.folder, read_config(job.folder.config))
    return risks


def check_trust(plan: Plan, folder: SweepFolder, whole: Iterable[SweepJob]) -> None:
    """Refuse jobs that name code which the sweep's trusted command would not give them."""
    remedy = resume_command(folder.path)
    lines = {line for job in folder.jobs() for line in job.overrides}
    require_trust(folder.path, risks_in_command(lines), remedy)
    risks: list[Risk] = []
    for job in whole:
        if unknown := untrusted(risks_in_resume(job.folder, read_config(job.folder.config))):
            with suppress(UserError):
                remember(risks_in_config(plan.compose(job.overrides)))
            risks += unknown
    require_trust(folder.path, risks, remedy)


def refuse_fixed_keys(before: Plan, changes: Sequence[str]) -> None:
    fixed = {"run_dir", "hydra/sweeper", *(key_of(each.get_key_element()) for each in before.swept)}
    fixed |= set(FIXED_IN_A_SEARCH if before.is_search else ())
    if ("global_batch_size", None) in before.master.items_ex(resolve=False):
        fixed |= SPLIT_KEYS  # They multiply to the batch of each job that has yet to start.
    if named := [key for key in map(key_of, changes) if key in fixed]:
        more = "search.trials" if before.is_search else "epochs or max_steps"
        raise UserError(
            f"A resume cannot change {', '.join(named)} here. It may change the layout and the "
            f"launcher, and raise {more}. For anything else, start again in a new folder."
        )


def check_each_job(jobs: Iterable[SweepJob], changes: Sequence[str]) -> None:
    """Refuse changes that any job would refuse, before they are saved with the sweep."""
    for job in jobs if changes else ():
        config = read_config(job.folder.config, changes)
        check_batches(config, replicas=None)
        plan_resume(config, job.folder)


def refuse_unreadable_overrides(jobs: Iterable[SweepJob]) -> None:
    for job in jobs:
        try:
            for line in job.overrides:
                parse(line)
        except HydraException as error:
            raise UserError(
                f"{job.overrides_file} holds '{line}', which is not an override. Remove that "
                "file, and a resume writes it again."
            ) from error


def has_whole_config(job: SweepJob) -> bool:
    try:
        read_run_config(job.folder)
    except UserError:
        return False
    return True


def recipe_edits(plan: Plan, job: SweepJob) -> dict[str, str]:
    """How the job's overrides, on today's config files, differ from its frozen recipe."""
    try:
        saved = read_config(job.folder.config)
        now = plan.compose(with_changes(job.overrides, plan.job_changes))
    except UserError as error:
        return {"": f"  {error}"}
    # A callback's file is often named by the clock. A job takes new limits when it next runs.
    ignored = {"callbacks", *(set(LIMITS) & set(map(key_of, plan.job_changes)))}
    if is_old := plan.command.first_format == 1 or began_in_format_1(job.folder):
        now = adopt_released_defaults(now, saved)
    found = differences(saved, adopt_resolved(now, saved, is_old=is_old))
    return {key: line for key, line in found.items() if key not in ignored}


def check_recipes(plan: Plan, jobs: Iterable[SweepJob], composes: bool) -> list[str]:
    """Compare each job's frozen config with its overrides. Returns warnings.

    A difference is refused where it would put a result under the wrong settings, and wherever
    the resume `composes` configs from today's files.
    """
    warnings: dict[tuple[str, ...], str] = {}
    for job in jobs:
        if not (edits := recipe_edits(plan, job)):
            continue
        lines, config = "\n".join(edits.values()), job.folder.config
        plain = {key_of(line) for line in job.overrides if "${" not in line}
        plain = (plain - set(LIMITS)) | {key_of(each.get_key_element()) for each in plan.swept}
        named = plain | {
            f"{key}.{name}" for key in plain & {*GROUPS} for name in ("_target_", "name")
        }
        if named & edits.keys():
            raise UserError(
                f"{config} no longer matches {job.overrides_file}:\n{lines}\n"
                "Remove the one that was edited, and a resume writes it again."
            )
        if composes:
            raise UserError(
                f"A config file has changed since job {job.number} of {config.parents[1]} was "
                f"made:\n{lines}\nPut it back as it was, or start again in a new folder. If you "
                f"edited {config} itself, remove it, and a resume writes it again."
            )
        warnings.setdefault(
            tuple(edits),
            f"Jobs keep their frozen configs, though a config file has changed since job "
            f"{job.number} was made:\n{lines}",
        )
    return list(warnings.values())


def lost_jobs(plan: Plan, folder: SweepFolder) -> dict[int, list[str]] | None:
    """The overrides of each job whose `overrides.json` is missing or unreadable.

    None if the command no longer gives the folder's jobs, so that these cannot be known.
    """
    first = Plan(replace(plan.command, changes=[])) if plan.command.changes else plan
    wanted = dict(enumerate(combinations(first.overrides)))
    # Matched by their lines and not by their numbers, since Hydra's `shuffle` has no seed.
    unmatched: dict[frozenset[str], list[list[str]]] = {}
    for lines in wanted.values():
        unmatched.setdefault(_job_lines(lines), []).append(lines)
    if plan.command.job_count not in (None, len(wanted)):
        return None
    for job in folder.jobs():
        same = unmatched.get(_job_lines(job.overrides))
        if not same or wanted.pop(job.number, None) is None:
            return None
        same.pop()
    return dict(zip(wanted, (lines for each in unmatched.values() for lines in each), strict=True))


def refuse_another_command(plan: Plan, folder: SweepFolder) -> None:
    """Refuse to add jobs to a folder whose other jobs were made by another command."""
    if plan.is_search:
        fixed = {key_of(line) for line in plan.command.changes} | SPLIT_KEYS
        lines = _job_lines(plan.command.overrides)
        given = {line for line in lines if key_of(line) in plan.fixed_keys - fixed}
        fits = all(given <= set(job.overrides) for job in folder.jobs())
    else:
        fits = plan.sweeper != "gacli" or lost_jobs(plan, folder) is not None
    if not fits:
        raise UserError(
            f"The jobs in {folder.path} were not made by `{' '.join(plan.command.overrides)}`. "
            f"Remove {folder.command.name} if it is there, and give the command that started "
            "them again, with resume=auto. For other jobs, choose another run_dir."
        )


def restore_job(coordinator: Coordinator, number: int, overrides: Sequence[str]) -> SweepJob:
    """Write whichever of a job's `overrides.json` and `config.yaml` is missing or damaged."""
    folder, plan = coordinator.folder, coordinator.plan
    job = SweepJob(number, overrides, folder.job_folder(number))
    restored = [] if folder.job(number) else [job.overrides_file]
    with writing(job.folder.path):
        if not has_whole_config(job):
            config = plan.check(with_changes(overrides, plan.job_changes), f"Job {number}")
            job.folder.path.mkdir(exist_ok=True)
            write_config(config, job.folder.config)
            restored.append(job.folder.config)
        if restored:
            folder.add_job(number, overrides)
            names = " and ".join(path.name for path in restored)
            coordinator.progress.warn(
                f"Wrote the missing or damaged {names} of job {number} again."
            )
    return job


def restore_jobs(coordinator: Coordinator, lost: dict[int, list[str]] | None) -> None:
    """Restore the files of a sweep's jobs. A search restores its trials from the study instead."""
    folder, count = coordinator.folder, coordinator.plan.command.job_count
    jobs = {job.number: job.overrides for job in folder.jobs()} | (lost or {})
    for number, overrides in sorted(jobs.items()):
        restore_job(coordinator, number, overrides)
    if lost is None and coordinator.plan.sweeper == "gacli":
        coordinator.progress.warn(
            f"The command in {folder.command} no longer gives the folder's jobs, so it or a "
            "config file has changed. The jobs stay as they were made."
        )
    for number in range(count or max(folder.numbers(), default=-1) + 1):
        if number not in jobs:
            coordinator.progress.warn(
                f"Job {number} is left out: its overrides.json is missing or damaged, and the "
                "command does not say what it held."
            )


def _job_lines(overrides: Iterable[str]) -> frozenset[str]:
    """The overrides of the job itself, without those of the command or of Hydra."""
    return frozenset(
        line
        for line in overrides
        if not is_command_key(key_of(line)) and not key_of(line).startswith("hydra")
    )
