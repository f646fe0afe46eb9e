"""The `dataset.json` of the Medical Segmentation Decathlon and of nnU-Net."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gacli.config.schema.tasks import MAX_MASK_NUMBER, SegmentationConfig
from gacli.errors import UserError


@dataclass(frozen=True)
class Description:
    path: Path
    channels: tuple[str, ...]
    classes: dict[str, int]
    ignored: int | None
    has_regions: bool
    """Whether some labels are unions of classes, which nnU-Net can train as such."""
    cases: int | None

    def applied_to(self, task: SegmentationConfig) -> SegmentationConfig:
        """Fill in the classes and the ignored label, unless the config gives them."""
        if self.has_regions and not task.classes:
            classes = ",".join(f"class_{number}:{number}" for number in self.classes.values())
            raise UserError(
                f"'{self.path}' has regions, which overlap, and gacli gives each voxel one class. "
                "To train and score the classes that they consist of, set "
                f"'task.classes={{{classes}}}', with names of your own."
            )
        keys: dict[str, Any] = {} if task.classes else {"classes": self.classes}
        if task.ignore_label == SegmentationConfig().ignore_label and (keys or self.ignored):
            keys["ignore_label"] = self.ignored
        return task.model_copy(update=keys)

    def require_cases(self, counts: Iterable[int]) -> None:
        """`counts` are those of the training folder, and of it with each held-out folder added."""
        if self.cases and self.cases not in (counts := list(counts)):
            raise UserError(
                f"'{self.path}' lists {self.cases:,} training cases, but the folders have "
                f"{counts[0]:,}. Complete the copy, or correct numTraining there."
            )


def read_description(folder: Path) -> Description | None:
    """Return None if the folder has no `dataset.json`, or one of another kind."""
    if not (path := folder / "dataset.json").is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if not (isinstance(fields, dict) and fields.keys() & {"channel_names", "modality"}):
            return None
        names = fields.get("channel_names") or fields["modality"]
        channels = tuple(str(names[number]) for number in sorted(names, key=int))
        labels = _by_name(fields["labels"])
        cases = int(fields.get("numTraining") or 0) or None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"Cannot read '{path}': {cause}. It needs channels and labels, as in "
            '{"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}}.'
        ) from error
    ignored = next((numbers[0] for name, numbers in labels if name == "ignore"), None)
    alone = {numbers[0]: name for name, numbers in labels if len(numbers) == 1}
    classes: dict[str, int] = {}
    for number in sorted({one for _, numbers in labels for one in numbers} - {ignored}):
        name = alone.get(number) or str(number)
        classes[f"{name} {number}" if name in classes else name] = number
    has_regions = any(len(numbers) > 1 for _, numbers in labels)
    return Description(path, channels, classes, ignored, has_regions, cases)


def _by_name(labels: dict[str, Any]) -> list[tuple[str, list[int]]]:
    """Return each label's numbers. The Decathlon maps numbers to names, and nnU-Net the reverse."""
    pairs = list(labels.items())
    if all(key.isdecimal() and isinstance(name, str) for key, name in pairs):
        pairs = [(name, key) for key, name in pairs]
    named = [
        (name, list(map(int, numbers if isinstance(numbers, list) else [numbers])))
        for name, numbers in pairs
    ]
    if not all(0 <= min(numbers) <= max(numbers) <= MAX_MASK_NUMBER for _, numbers in named):
        raise ValueError(f"a label is not from 0 to {MAX_MASK_NUMBER:,}")
    return named
