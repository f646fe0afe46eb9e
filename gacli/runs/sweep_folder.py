"""The files of a sweep's folder. Each job's state is in its own folder, which only it writes."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gacli.errors import UserError
from gacli.runs.files import replacing
from gacli.runs.folder import RunFolder
from gacli.runs.migrations import FORMAT_VERSION, migrate_sweep, refuse_newer_format
from gacli.runs.trust import Risk, remember, risks_in_command
from gacli.safe_text import redact


@dataclass(frozen=True, kw_only=True)
class Command:
    """What started the sweep, so that a resume can compose the same jobs."""

    working_dir: str
    config_dir: str | None
    config_name: str | None
    overrides: list[str]
    changes: list[str] = field(default_factory=list)
    """The overrides of later resumes."""
    job_count: int | None = None
    """How many jobs a sweep was given at its start, so that a lost folder is noticed."""
    first_format: int = FORMAT_VERSION
    """The format that the sweep began in, whose defaults its later jobs keep."""

    def risks(self) -> list[Risk]:
        files = (self.config_dir, self.config_name)
        return risks_in_command([*self.overrides, *self.changes], files)


@dataclass(frozen=True)
class JobState:
    status: str = "pending"
    """One of `pending`, `running`, `finished`, `pruned`, `interrupted` and `failed`."""
    steps: int | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    cause: str | None = None

    @property
    def is_done(self) -> bool:
        return self.status in ("finished", "pruned")

    @property
    def has_ended(self) -> bool:
        return self.is_done or self.status == "failed"

    def value(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class SweepJob:
    number: int
    overrides: Sequence[str]
    folder: RunFolder

    @property
    def overrides_file(self) -> Path:
        return self.folder.path / "overrides.json"

    def state(self) -> JobState:
        try:
            result = self.folder.read_result()
        except UserError as error:
            return JobState("failed", cause=str(error))
        status = result.get("status", "pending")
        return JobState(
            "pruned" if status == "finished" and result.get("pruned") else status,
            result.get("steps"),
            result.get("metrics") or {},
            redact(result.get("error") or "") or None if status == "failed" else None,
        )

    # A job on another host asks whether it is pruned by writing a file, and the coordinator replies
    # by renaming it. Both list the folder, since NFS may cache the absence of one name.

    def request_pruning(self, validations: int, value: float) -> None:
        _write_json(self.folder.path / f".prune-{validations}.request", value)

    def pruning_requests(self) -> list[tuple[int, float]]:
        return sorted(
            (int(file.stem.removeprefix(".prune-")), json.loads(file.read_text("utf-8")))
            for file in self.folder.path.glob(".prune-*.request")
        )

    def reply_to_pruning(self, validations: int, prune: bool) -> None:
        request = self.folder.path / f".prune-{validations}.request"
        request.replace(request.with_suffix(".yes" if prune else ".no"))

    def pruning_reply(self, validations: int) -> bool | None:
        """Take the reply, if it has come."""
        for file in self.folder.path.glob(f".prune-{validations}.*"):
            if file.suffix != ".request":
                file.unlink()
                return file.suffix == ".yes"
        return None


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.command = path / "sweep.json"
        self.summary = path / "summary.csv"
        self.folds = path / "folds.csv"
        self.out_of_fold = path / "out_of_fold.csv"
        self.report = path / "report.html"
        self.study = path / "study.db"
        self.best_config = path / "best.yaml"
        self.stop = path / ".stop"
        """While it exists, jobs on other hosts checkpoint and end."""

    def exists(self) -> bool:
        """Whether the folder holds a sweep, even one that has lost its `sweep.json`."""
        return self.command.is_file() or any(self.path.glob("[0-9]*/overrides.json"))

    @property
    def remedy_for_command(self) -> str:
        return (
            f"To write {self.command.name} again, remove it, and give the command that started "
            f"the sweep, with resume=auto and {shlex.quote(f'run_dir={self.path}')}."
        )

    def write_command(self, command: Command) -> None:
        remember(command.risks())
        _write_json(self.command, {"format_version": FORMAT_VERSION, **asdict(command)})

    def read_command(self) -> Command:
        try:
            fields = json.loads(self.command.read_text("utf-8"))
            refuse_newer_format(self.path, fields["format_version"])
            fields = migrate_sweep(fields, max(self.numbers(), default=-1) + 1)
            return TypeAdapter(Command).validate_python(fields)
        except ValidationError as error:
            problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            problem = getattr(error, "strerror", None) or str(error)
        raise UserError(f"Cannot read {self.command}: {problem}. {self.remedy_for_command}")

    def job_folder(self, number: int) -> RunFolder:
        return RunFolder(self.path / str(number))

    def add_job(self, number: int, overrides: Sequence[str]) -> SweepJob:
        job = SweepJob(number, list(overrides), self.job_folder(number))
        job.folder.path.mkdir(exist_ok=True)
        remember(risks_in_command(job.overrides))
        _write_json(job.overrides_file, job.overrides)
        return job

    def job(self, number: int) -> SweepJob | None:
        """The job of that number, or None if its `overrides.json` is missing or damaged."""
        job = SweepJob(number, [], self.job_folder(number))
        try:
            lines = json.loads(job.overrides_file.read_text("utf-8"))
        except (OSError, ValueError):
            return None
        is_valid = isinstance(lines, list) and all(isinstance(line, str) for line in lines)
        return replace(job, overrides=lines) if is_valid else None

    def numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.iterdir() if path.name.isdecimal())

    def jobs(self) -> list[SweepJob]:
        return [job for number in self.numbers() if (job := self.job(number))]


def _write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
