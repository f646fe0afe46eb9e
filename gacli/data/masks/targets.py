"""The target codec of masks. It takes the classes from the training masks and the task's keys."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gacli.config.schema.tasks import IGNORED_LABEL, MAX_MASK_NUMBER, SegmentationConfig
from gacli.data import checks
from gacli.data.base import DataInfo
from gacli.data.labels import listed
from gacli.data.masks.scan import (
    MAX_VALUES,
    TOO_MANY_VALUES,
    FoundValues,
    MaskContents,
    ScannedMasks,
)
from gacli.data.masks.scheme import COLOUR, WHITE, Scheme, from_config, spelled
from gacli.data.targets import TargetCodec
from gacli.errors import UserError
from gacli.messages import counted

MOST_GREY_LEVELS = 16
BY_COLOUR = "task.classes={background: '#000000', road: '#804080'}"


class Masks(TargetCodec):
    """A class number for each pixel, or -1 where it does not count."""

    def __init__(self, config: SegmentationConfig) -> None:
        super().__init__(config.name)
        self.config = config

    def encode_array(self, values: np.ndarray, name: str) -> np.ndarray:
        checks.require_numbers(values, name)
        if values.ndim < 3:
            raise UserError(
                f"{name} has shape {values.shape}, but task={self.task} needs a mask for each "
                "example. For one label each, use task=classification."
            )
        numbers = checks.as_integers(values, name, "A mask holds whole class numbers.")
        outside = (numbers < IGNORED_LABEL) | (numbers > MAX_MASK_NUMBER)
        remedy = f"Classes go from 0 to {MAX_MASK_NUMBER:,}, and -1 means ignored."
        checks.refuse_values(outside, numbers, name, remedy)
        return numbers[..., 0] if numbers.ndim > 3 and numbers.shape[-1] == 1 else numbers

    def fit_arrays(self, info: DataInfo, seen: np.ndarray, saved: DataInfo | None) -> DataInfo:
        image, mask = info.input_shape, info.target_shape
        if mask != (image if len(image) == 2 else image[:-1]):
            raise UserError(
                f"An input has shape {image} and its mask {mask}. A mask needs one class number "
                "for each pixel, and the input its channels last. For one-hot masks, save "
                "masks.argmax(-1)."
            )
        if len(seen) > MAX_VALUES:
            raise UserError(f"The masks have {TOO_MANY_VALUES}.")
        masks = ScannedMasks(MaskContents.of_numbers(seen.tolist()), lambda index: "the masks")
        return self.fit_masks(info, [masks], saved)

    def renumber(self, encoded: np.ndarray, info: DataInfo) -> np.ndarray:
        return Scheme.of(info).classes_of(encoded)

    def fit_masks(
        self, info: DataInfo, splits: Sequence[ScannedMasks], saved: DataInfo | None
    ) -> DataInfo:
        """Describe the targets, given what the masks hold. The training split comes first."""
        if saved:
            scheme, names = Scheme.of(saved), saved.class_names or ()
            remedy = "Save the new masks as the run's own were."
        else:
            scheme, chosen = choose_classes(splits[0], self.config)
            names = tuple(chosen)
            remedy = "Correct the mask, or give that value in task.classes or task.ignore_label."
        for masks in splits:
            _require_known(scheme, masks, remedy)
        return scheme.saved_in(replace(info, classes=len(scheme.values), class_names=names))

    def describe(self, info: DataInfo) -> str:
        scheme = Scheme.of(info)
        names = [
            name if name == scheme.spelled(value) else f"{name} ({scheme.spelled(value)})"
            for name, value in zip(info.class_names or (), scheme.values, strict=False)
        ]
        masks = f"masks of {counted(len(scheme.values), 'class')}"
        if scheme.ignored is not None:
            masks += f", with {scheme.spelled(scheme.ignored)} ignored"
        return f"{masks}: {listed(names)}" if names else masks


def _require_known(scheme: Scheme, masks: ScannedMasks, remedy: str) -> None:
    found = masks.contents.by_colour if scheme.by_colour else masks.contents.by_index
    unknown = found.first_mask.keys() - {*scheme.values, scheme.ignored, IGNORED_LABEL}
    if unknown:
        index, value = min((found.first_mask[value], value) for value in unknown)
        kind = "colour" if scheme.has_colours or value >= COLOUR else "value"
        raise UserError(
            f"The {kind} {scheme.spelled(value)} in {masks.place(index)} belongs to no class. "
            f"The classes have {listed([scheme.spelled(one) for one in scheme.values])}. {remedy}"
        )


def choose_classes(masks: ScannedMasks, config: SegmentationConfig) -> tuple[Scheme, list[str]]:
    """Return the scheme, and each class's name."""
    contents, given = masks.contents, config.classes
    by_colour = _reads_colours(contents, config)
    found = contents.by_colour if by_colour else contents.by_index
    present = sorted(found.first_mask.keys() - {IGNORED_LABEL})
    mapping = {k: from_config(v) for k, v in given.items()} if isinstance(given, dict) else {}
    has_colours = max([0, *(mapping.values() or present)]) >= COLOUR

    ignored = None if config.ignore_label is None else from_config(config.ignore_label)
    is_white_a_class = WHITE in mapping.values() if mapping else _are_grey_levels(present)
    if config.ignore_label == WHITE and (is_white_a_class or has_colours):
        ignored = None
    used = [value for value in present if value != ignored]

    if mapping:
        names = {value: name for name, value in mapping.items()}
    elif given:
        names = _named_in_order(list(given), used, has_colours)
    else:
        _refuse_blends(found, used, masks.place)
        _refuse_two_foregrounds(found, masks.place)
        names = {value: spelled(value, has_colours) for value in _with_gaps_filled(used)}
    names = {value: name for value, name in names.items() if value != ignored}
    if len(names) < 2 or not used:
        _refuse_too_few(present, ignored)

    mode = _mode(contents, max(names), by_colour)
    palette = [contents.palette.get(value, value) for value in names] if mode == "P" else []
    scheme = Scheme(
        values=list(names), ignored=ignored, by_colour=by_colour, mode=mode, palette=palette
    )
    return scheme, list(names.values())


def _reads_colours(contents: MaskContents, config: SegmentationConfig) -> bool:
    """Return whether a palette mask is read by its colours, and not by its indices.

    Tools that shrink PNGs give each file a palette of its own, whose indices mean nothing.
    """
    if isinstance(config.classes, dict):
        return any(isinstance(value, str) for value in config.classes.values())
    beside_rgb = max(contents.by_index.first_mask) >= COLOUR
    return beside_rgb or isinstance(config.ignore_label, str) or not contents.palettes_agree


def _are_grey_levels(values: Sequence[int]) -> bool:
    """Return whether the values go from black to white in equal steps, as 0, 128 and 255 do."""
    levels = np.linspace(0, WHITE, len(values))
    is_even = 2 <= len(values) <= MOST_GREY_LEVELS and np.abs(levels - values).max() < 1
    return bool(is_even)


def _with_gaps_filled(values: Sequence[int]) -> Sequence[int]:
    """Add the few class numbers that do not occur. Scattered values are left as they are."""
    if values and values[0] <= 1 and values[-1] < 2 * len(values):
        return range(values[0], values[-1] + 1)
    return values


def _named_in_order(names: list[str], used: Sequence[int], has_colours: bool) -> dict[int, str]:
    is_pair_on_black = len(used) == 2 and used[0] == 0
    if len(names) == len(used) and (is_pair_on_black or _are_grey_levels(used)):
        return dict(zip(used, names, strict=True))
    if has_colours:
        raise UserError(
            f"The masks have the colours {listed([spelled(value, True) for value in used])}, which "
            f"have no order. Give each name its colour, as in {BY_COLOUR}."
        )
    counts_from_1 = 0 not in used and len(names) in used
    return dict(enumerate(names, start=int(counts_from_1)))


def _refuse_blends(found: FoundValues, used: Sequence[int], place: Callable[[int], str]) -> None:
    """Refuse anti-aliased masks. Among small numbers, a blend cannot be told from a thin class."""
    has_colours = max([0, *used]) >= COLOUR
    light_greys = [value for value in used if WHITE // 2 <= value < WHITE]
    may_blend = has_colours or (light_greys and max(found.first_mask) == WHITE)
    thin = [value for value in used if value not in found.solid]
    if not (may_blend and thin and len(found.first_mask) > 2):
        return
    index, value = min((found.first_mask[value], value) for value in thin)
    others = f", as do {len(thin) - 1:,} more" if len(thin) > 1 else ""
    raise UserError(
        f"The {'colour' if has_colours else 'value'} {spelled(value, has_colours)} in "
        f"{place(index)} occurs only in specks and thin lines{others}. Anti-aliasing, smooth "
        "resizing and lossy compression leave such pixels. Export the masks with hard edges, or, "
        "if these are classes, give every class in task.classes."
    )


def _refuse_two_foregrounds(found: FoundValues, place: Callable[[int], str]) -> None:
    first = found.first_mask
    if first.keys() == {0, 1, WHITE} and not found.has_1_beside_255:
        raise UserError(
            f"Some masks have 0 and 1, such as {place(first[1])}, and others 0 and 255, such as "
            f"{place(first[WHITE])}. Save all in one way. If 255 does mark pixels to ignore, set "
            "task.classes=[background,object]."
        )


def _refuse_too_few(present: Sequence[int], ignored: int | None) -> None:
    held = listed([spelled(value) for value in present]) or "-1"
    remedy = "Check that these are the masks."
    if ignored is not None and ignored in present:
        remedy = f"If {spelled(ignored)} is a class, set task.ignore_label=null."
    raise UserError(
        f"The training masks hold only {held}, which leaves fewer than two classes. {remedy}"
    )


def _mode(contents: MaskContents, largest: int, by_colour: bool) -> str:
    if largest >= COLOUR:
        return "RGB"
    if largest > WHITE or any(mode.startswith("I") for mode in contents.modes):
        return "I;16"
    if "P" in contents.modes and not by_colour:
        return "P"
    if contents.modes == {"1"}:
        return "1"
    return "RGB" if contents.modes & {"RGB", "RGBA"} else "L"
