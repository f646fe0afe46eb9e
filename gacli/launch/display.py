"""A run's events as text: a progress bar in a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from gacli.config.metric_names import overall
from gacli.launch.streams import discard_output, ignore_write_errors
from gacli.runs.events import Event, LoggedMetrics, Notice, Progress, Started
from gacli.safe_text import shown

SECONDS_BETWEEN_LINES = 10


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {_number(metrics[name])}" for name in overall(metrics))


def _number(value: float | None) -> str:
    if value is None:  # JSON has no NaN.
        return "nan"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


def describe(event: Notice | Started | LoggedMetrics) -> str:
    """The event as a line that is safe for a terminal or a log."""
    if isinstance(event, Notice):
        return shown(f"Warning: {event.text}" if event.warning else event.text)
    if isinstance(event, Started):
        return event.sentence
    return shown(f"epoch {event.epoch}  step {event.step:,}  {describe_metrics(event.metrics)}")


class Screen(Console):
    """Prints users' text as text, and ignores write errors: `| head` must not end a run."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(
            stderr=stderr,
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            force_jupyter=False,
        )
        ignore_write_errors(self.file)

    def say(self, text: str, style: str | None = None) -> None:
        text = shown(text).encode(self.encoding, "replace").decode(self.encoding)
        try:
            self.print(text, style=style)
        except OSError:
            self.on_broken_pipe()

    def say_figures(self, text: str, style: str | None = None) -> None:
        """Print a line of figures, wrapped at double spaces so that no number is cut in two."""
        lines = [""]
        for field in text.split("  "):
            if self.is_terminal and lines[-1] and len(lines[-1]) + 2 + len(field) > self.width:
                lines.append(f"  {field}")
            else:
                lines[-1] += f"  {field}" if lines[-1] else field
        self.say("\n".join(lines), style)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        discard_output(self.file.fileno())


class Display:
    def __init__(self) -> None:
        self.screen = Screen()
        self._bar = Bar(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(),
            console=self.screen,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("starting", total=None, figures="")
        self._live = self.screen.is_interactive and sys.stdout.isatty()
        self._total_steps = 0
        self._last_line: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            try:
                self._bar.stop()
            except OSError:  # The terminal has hung up.
                self.screen.on_broken_pipe()

    def show(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._advance(event)
            return
        if isinstance(event, LoggedMetrics):
            self.screen.say_figures(describe(event))
            return
        if isinstance(event, Started):
            self._total_steps = event.total_steps
            self._last_line = None
            self._bar.reset(self._task, total=event.total_steps, completed=event.step)
            self._bar.update(self._task, description="compiling", figures="")
        warning = isinstance(event, Notice) and event.warning
        self.screen.say(describe(event), style="bold yellow" if warning else None)

    def _advance(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._last_line is None:  # The first step's time is mostly compiling.
            self._last_line = (now, progress.step)
            self._bar.reset(self._task, completed=progress.step)
            return
        figures = f"loss {progress.loss:.4f}  {progress.examples_per_second:,.0f} examples/s"
        epoch = f"epoch {progress.epoch}"
        if self._live:
            self._bar.update(
                self._task, completed=progress.step, description=epoch, figures=figures
            )
            return
        then, step_then = self._last_line
        if now - then >= SECONDS_BETWEEN_LINES and progress.step > step_then:
            left = (now - then) / (progress.step - step_then) * (self._total_steps - progress.step)
            self.screen.say(
                f"{epoch}  step {progress.step:,}/{self._total_steps:,}  {figures}  "
                f"{timedelta(seconds=round(left))} left"
            )
            self._last_line = (now, progress.step)
