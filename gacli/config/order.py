"""What a supervisor asks of one training process."""

from dataclasses import dataclass
from pathlib import Path

from gacli.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class Order:
    config: Config
    folder: Path
    accum_steps: int | None = None
    """The split to try under `accum_steps=auto`."""
    fitted_on: tuple[int, list[str]] | None = None
    """The replica count and devices on which an earlier run found that split."""
