"""Opens `dataset=image_masks` as cases: checks them, chooses the patch, and fills the cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gacli.config.schema.datasets.masks import ImageMasksConfig
from gacli.data.base import Data, DataInfo
from gacli.data.cases.codec import CaseCodec, Settings
from gacli.data.cases.description import read_description
from gacli.data.cases.files import require_channels
from gacli.data.cases.formats import TIFF_SUFFIXES, format_of, naming, sides
from gacli.data.cases.intensity import Rule, fit_rules
from gacli.data.cases.patches import Case, CaseSplit, Patches
from gacli.data.cases.slabs import Shape
from gacli.data.cases.store import StoredCase
from gacli.data.cases.survey import SourceCase, in_threads, masks_of, survey
from gacli.data.holdout import Holdout, Part, hold_out, whole
from gacli.data.images.files import is_image, walk
from gacli.data.masks.folders import CHANNEL, Folders, is_volume, match_files, split_suffix
from gacli.data.masks.scheme import Scheme
from gacli.data.masks.targets import Masks
from gacli.data.splits import digest
from gacli.data.targets import Request
from gacli.errors import UserError
from gacli.messages import counted

# The most voxels in a default patch, by its rank, and what its sides are multiples of.
DEFAULT_PATCH_VOXELS, PATCH_MULTIPLE = {2: 512**2, 3: 128**3}, 8
MAX_PATCH_VOXELS = 2**27
FIXED_KEYS = {"patch_size", "spacing", "intensity", "channels"}

Sources = list[SourceCase]


class _Prepared(NamedTuple):
    stored: StoredCase
    measured: np.ndarray
    foreground: np.ndarray


def takes_patches(config: ImageMasksConfig, folders: Folders, saved: DataInfo | None) -> bool:
    """Return whether the data is read as cases. Otherwise its images are resized whole."""
    if saved and (saved.kind == "cases" or not config.asks_for_patches):
        return saved.kind == "cases"
    if config.asks_for_patches or config.legacy_reading:
        return config.asks_for_patches
    for folder in folders:
        files = list(walk(folder))
        if sum(map(is_volume, files)) > sum(map(is_image, files)):
            return True
    first = next(filter(is_image, walk(folders.masks)), None)
    if first and first.suffix.lower() in TIFF_SUFFIXES and _rank_of(str(first)) == 3:
        return True
    return not config.image_size and read_description(config.path) is not None


def open_cases(
    config: ImageMasksConfig,
    request: Request,
    targets: Masks,
    splits: Sequence[Folders],
    notices: list[str],
) -> Data:
    saved, description = request.saved, read_description(config.path)
    if saved:
        _require_same_keys(config, saved)
    found = _survey(config, request, splits, notices)
    train, *others = (whole(c, len(c), digest(*(one.content for one in c))) for c in found)
    parts = hold_out(
        train,
        next(iter(others), None),
        config,
        request,
        lambda: train.indices,
        contents=lambda cases: (case.content for case in cases),
        unit="case",
    )
    if description and not saved:
        targets = Masks(description.applied_to(targets.config))
        description.require_cases(accumulate(map(len, found)))
    # A suffix chooses one of the channels that the description lists.
    names = description.channels if description and not config.image_suffix else ()
    info = saved or replace(_fit(config, train.store, len(names)), fingerprint=train.fingerprint)
    info = targets.fit_masks(info, list(map(masks_of, found)), saved)
    prepared = _prepare([case for cases in found for case in cases], CaseCodec(info), request)
    if not saved:
        trained = [prepared[train.store[index].mask] for index in parts.train.indices]
        info = _with_intensity(info, config, names, trained)
    codec = CaseCodec(info)
    unspaced = [case.images[0] for cases in found for case in cases if not case.grid.spacing]
    train_split, validation, test = _as_splits(parts, prepared, codec, config, request.seed)
    return Data(
        train=train_split,
        validation=validation,
        test=test,
        info=saved or info,
        notices=(*notices, *codec.spacing_notice(unspaced), *parts.notices),
    )


def _survey(
    config: ImageMasksConfig, request: Request, splits: Sequence[Folders], notices: list[str]
) -> list[Sources]:
    matched = [match_files(folders, config, notices, volumes=True) for folders in splits]
    saved = request.saved
    rank = CaseCodec(saved).settings.rank if saved else _rank_of(matched[0][1][0])
    request.announce(f"Checking {counted(sum(len(masks) for _, masks in matched), 'case')}.")
    return [
        survey(images, masks, folders.masks, rank, config.strict)
        for (images, masks), folders in zip(matched, splits, strict=True)
    ]


def _rank_of(mask: str) -> int:
    with naming(mask):
        return format_of(mask).rank_of(mask)


def _require_same_keys(config: ImageMasksConfig, saved: DataInfo) -> None:
    if saved.kind != "cases":
        raise UserError("The run was trained on whole images. Leave out the keys of patches.")
    keys, asked = CaseCodec(saved).settings.keys, config.model_dump(mode="json", include=FIXED_KEYS)
    if changed := [key for key in sorted(keys) if asked[key] != keys[key]]:
        raise UserError(f"The model was trained with its own dataset.{changed[0]}. Leave it so.")


def _fit(config: ImageMasksConfig, cases: Sources, channels: int) -> DataInfo:
    """Choose the spacing and the patch. Held-out cases count, so that all folds share them."""
    rank = len(cases[0].grid.shape)
    patch_rank = len(config.patch_size) if isinstance(config.patch_size, tuple) else rank
    if config.image_size and not config.asks_for_patches:
        raise UserError(
            f"'{cases[0].images[0]}' is trained on in patches, and dataset.image_size resizes "
            "whole pictures. Give dataset.patch_size or dataset.spacing in its place."
        )
    if patch_rank > rank:
        raise UserError(
            f"dataset.patch_size has three sides, but '{cases[0].mask}' is flat. Give two."
        )
    if isinstance(config.spacing, tuple) and len(config.spacing) != patch_rank:
        raise UserError(
            f"dataset.spacing has {len(config.spacing)} sizes, but a patch has {patch_rank} sides. "
            "Give one for each."
        )
    recorded = [case.grid.spacing[-patch_rank:] for case in cases if case.grid.spacing]
    spacing = config.spacing or (np.median(recorded, axis=0) if recorded else 1)
    channels = config.channels or channels or max(sum(case.channels) for case in cases)
    settings = Settings(
        rank=rank,
        has_spacing=bool(recorded or config.spacing),
        files=0 if config.image_suffix else max(map(_numbered_files, cases)),
        overlap=config.window_overlap,
        keys=config.model_dump(mode="json", include=FIXED_KEYS),
    )
    info = DataInfo(
        kind="cases",
        input_shape=(channels,),
        input_dtype="float32",
        spacing=tuple(float(f"{size:.6g}") for size in np.broadcast_to(spacing, patch_rank)),
        preprocessing={"cases": settings.model_dump()},
    )
    patch = config.patch_size or _default_patch(CaseCodec(info), cases)
    patch = patch if isinstance(patch, tuple) else (patch,) * rank
    if math.prod(patch) > MAX_PATCH_VOXELS:
        raise UserError(
            f"A patch of {sides(patch)} is over the limit of {MAX_PATCH_VOXELS:,} voxels. Lower "
            "dataset.patch_size."
        )
    return replace(info, input_shape=(*patch, channels), target_shape=patch)


def _numbered_files(case: SourceCase) -> int:
    """Return how many files the last one's number says that the case has, as in `case_0001`."""
    image, mask = (split_suffix(Path(path).name)[0] for path in (case.images[-1], case.mask))
    named = CHANNEL.fullmatch(image)
    if not named or named[1].casefold() != mask.casefold():
        return 0
    return int(named[2]) + 1


def _default_patch(codec: CaseCodec, cases: Sources) -> Shape:
    """Return the median case, with its longest side in space shortened until it is small enough."""
    median = np.median([codec.shape_of(case.grid, case.images[0]) for case in cases], axis=0)
    patch = np.ceil(median / PATCH_MULTIPLE).astype(int) * PATCH_MULTIPLE
    while math.prod(patch.tolist()) > DEFAULT_PATCH_VOXELS[len(patch)]:
        extents = patch * np.array(codec.info.spacing) * (patch > PATCH_MULTIPLE)
        patch[extents.argmax()] -= PATCH_MULTIPLE
    return tuple(patch.tolist())


def _prepare(cases: Sources, codec: CaseCodec, request: Request) -> dict[str, _Prepared]:
    """Return the cached form of each case, by its mask's path."""
    for case in cases:
        codec.require_files(case.images)
        require_channels(case.images, case.channels, codec.channels, case.is_picture)
    scheme = Scheme.of(codec.info)
    stored = [
        StoredCase(case, codec.shape_of(case.grid, case.images[0]), codec.channels, scheme)
        for case in cases
    ]
    known = [one.statistics() for one in stored]
    if absent := [one for one, found in zip(stored, known, strict=True) if not found]:
        request.announce(f"Preparing {counted(len(absent), 'case')} in the cache.")
    made = iter(list(in_threads(StoredCase.prepare, absent)))
    return {
        one.source.mask: _Prepared(one, *(found or next(made)))
        for one, found in zip(stored, known, strict=True)
    }


def _with_intensity(
    info: DataInfo, config: ImageMasksConfig, names: Sequence[str], trained: list[_Prepared]
) -> DataInfo:
    sources = [case.stored.source for case in trained]
    are_pictures = 2 * sum(source.is_picture for source in sources) > len(sources)
    if are_pictures and config.intensity in ("auto", "dtype"):
        return info
    if config.intensity == "dtype":
        raise UserError(
            f"dataset.intensity=dtype is for pictures, and '{sources[0].images[0]}' is not one. "
            "Give its range, as in 'dataset.intensity=[0,65535]'."
        )
    measured = np.array([case.measured for case in trained])
    rules: list[Rule] = fit_rules(
        config.intensity,
        names if len(names) == measured.shape[1] else (),
        measured,
        [case.foreground for case in trained],
    )
    saved = {"channels": [rule.model_dump(mode="json") for rule in rules]}
    return replace(info, preprocessing=info.preprocessing | {"intensity": saved})


def _as_splits(
    parts: Holdout[Sources],
    prepared: dict[str, _Prepared],
    codec: CaseCodec,
    config: ImageMasksConfig,
    seed: int,
) -> tuple[CaseSplit, CaseSplit | None, CaseSplit | None]:
    def as_case(source: SourceCase) -> Case:
        stored, measured, _ = prepared[source.mask]
        return Case(stored, codec.scale_for(measured, source.is_picture, source.images[0]))

    def as_split(part: Part[Sources]) -> CaseSplit:
        patches = Patches([as_case(part.store[i]) for i in part.indices], codec, config, seed)
        return patches.as_split(part.fingerprint, is_training=part is parts.train)

    return parts.apply(as_split)
