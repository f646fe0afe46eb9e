"""Reading volumes and large images, their cache, and the patches that are drawn from them."""

import gzip
import itertools
import json
import shutil

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import gacli.data
from gacli.config.batch import BatchPlan
from gacli.data.cache import cache_path
from gacli.data.cases.formats import format_of, read_scan
from gacli.data.cases.slabs import resampled, resampled_mask, slabs_of
from gacli.data.masks.scheme import Scheme
from gacli.errors import UserError
from gacli.pipeline.example_order import ExampleOrder
from gacli.tasks import make_task
from tests.harness import configure
from tests.segmentation.samples import paletted
from tests.segmentation.volumes import CLASSES, MASKS, nifti, phantom, save, write_nnunet, zscored

IMAGE, MASK = phantom(0)
TWO = np.stack([IMAGE, IMAGE[::-1]], axis=-1)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr("gacli.data.cases.slabs.SLAB_VALUES", 500)


def load(path, *overrides, seed=0, **options):
    keys = [*MASKS, f"dataset.path={path}", "dataset.validation_fraction=0"]
    config = configure([*keys, "model=unet", *overrides])
    return gacli.data.load(
        config.dataset, task=make_task(config.task).targets, seed=seed, **options
    )


def whole(case):
    return np.concatenate(list(case.slabs())), case.stored.read("mask")


def tiff(**options):
    return lambda path, values: tifffile.imwrite(f"{path}.tif", values, **options)


def pages(path, values):
    with tifffile.TiffWriter(f"{path}.TIFF") as file:
        for page in values:
            file.write(page)


def nii(axes, suffix=".nii.gz", change=lambda values: values):
    return lambda path, values: nifti(change(values), (3, 1, 2), axes).to_filename(
        f"{path}{suffix}"
    )


def scaled(path, values):
    image = nifti(values.astype(np.float32), (3, 1, 2))
    image.set_data_dtype(np.uint8 if values.max() < 256 else np.int32)
    nibabel.Nifti2Image.from_image(image).to_filename(f"{path}.nii")


def with_sidecar(path, values):
    np.save(path, np.moveaxis(values, -1, 0) if values.ndim == 4 else values.astype(">i8"))
    path.with_suffix(".json").write_text('{"spacing": [3, 1, 2]}')


def imagej(path, values):
    metadata = {"axes": "ZCYX", "spacing": 3000, "unit": "nm"}
    options = {"imagej": True, "resolution": (1 / 2000, 1 / 1000), "metadata": metadata}
    tifffile.imwrite(f"{path}.tif", np.moveaxis(values, -1, 1), **options)


OME = {"axes": "ZYX", "PhysicalSizeZ": 3, "PhysicalSizeY": 1, "PhysicalSizeX": 2}
# How the image is saved, how the mask is, the image, and the spacing that its file records.
FORMS = {
    "NIfTI": (nii("RAS"), nii("RAS"), IMAGE, (3, 1, 2)),
    "NIfTI in two orientations": (nii("AIL"), nii("LPS", ".nii", np.float32), TWO, (3, 1, 2)),
    "NIfTI-2 with a slope": (scaled, scaled, IMAGE, (3, 1, 2)),
    "npy": (np.save, np.save, TWO, None),
    "npy, channels first": (with_sidecar, with_sidecar, TWO, (3, 1, 2)),
    "TIFF": (tiff(compression="zlib"), pages, IMAGE, None),
    "ImageJ": (imagej, tiff(), TWO, (3, 1, 2)),
    "OME": (tiff(ome=True, metadata=OME), tiff(), IMAGE, (3, 1, 2)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_case_and_gets_its_own_mask(tmp_path, form):
    save_image, save_mask, image, spacing = FORMS[form]
    for folder, write, values in (("images", save_image, image), ("masks", save_mask, MASK)):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "a", values)
    data = load(tmp_path)
    (case,) = data.train.cases
    x, y = whole(case)
    np.testing.assert_allclose(x, zscored(image).reshape(*MASK.shape, -1), atol=1e-5)
    np.testing.assert_array_equal(y, MASK)
    assert data.info.spacing == (spacing or (1, 1, 1)) and data.info.target_shape == (16, 16, 16)

    (source,) = case.stored.source.images
    scan, written = read_scan(source, 3), tmp_path / source.rpartition("/")[2]
    scan.write_mask(MASK, Scheme(values=[0, 5, 300]), written)
    back = read_scan(str(written), 3)
    np.testing.assert_array_equal(back.values[..., 0], np.array([0, 5, 300])[MASK])
    assert back.spacing == pytest.approx(scan.spacing) or form.startswith("npy")
    assert format_of(written).is_prediction(written)
    assert not format_of(source).is_prediction(type(written)(source))
    if form.startswith("NIfTI"):
        ours, theirs = nibabel.load(written), nibabel.load(source)
        assert type(ours) is type(theirs) and ours.shape == theirs.shape[:3]
        for field in ("sform_code", "qform_code", "srow_x", "srow_z", "quatern_b", "qoffset_y"):
            np.testing.assert_array_equal(ours.header[field], theirs.header[field])


def test_each_of_the_48_orientations_is_turned_and_turned_back(tmp_path):
    for pairs in itertools.permutations(("LR", "PA", "IS")):
        for axes in itertools.product(*pairs):
            save(tmp_path / "a.nii", stored := nifti(IMAGE, (3, 1, 2), axes))
            scan = read_scan(str(tmp_path / "a.nii"), 3)
            assert np.array_equal(scan.values[..., 0], IMAGE) and scan.spacing == (3, 1, 2)
            assert np.array_equal(scan.restore(IMAGE), stored.dataobj)


@pytest.mark.parametrize("shape", [(1, 6, 5), (6, 1, 5), (6, 5, 1)])
def test_a_single_slice_is_flat_in_any_plane(tmp_path, shape):
    mask = np.uint8(np.arange(30).reshape(shape) % 4 == 0)
    for folder in ("images", "masks"):
        save(tmp_path / folder / "a.nii", nifti(mask, (3, 1, 2), "ALI"))
    data = load(tmp_path)
    np.testing.assert_array_equal(whole(data.train.cases[0])[1], mask.squeeze())
    assert data.info.spacing == tuple(np.delete((3, 1, 2), shape.index(1)))
    source = tmp_path / "images/a.nii"
    read_scan(str(source), 2).write_mask(mask.squeeze(), Scheme(values=[0, 1]), tmp_path / "b.nii")
    np.testing.assert_array_equal(*(nibabel.load(p).dataobj for p in (tmp_path / "b.nii", source)))


def test_resampling_in_slabs_is_scipys():
    random = np.random.default_rng(0)
    for _ in range(40):
        shape, to = map(tuple, random.integers(1, 20, (2, random.integers(2, 4))).tolist())
        values, zoom = random.normal(size=(*shape, 2)), np.divide(to, shape)
        expected = ndimage.zoom(values, (*zoom, 1), order=1, mode="nearest", grid_mode=True)
        ours = np.concatenate(list(resampled(slabs_of(values), shape, to)))
        np.testing.assert_allclose(ours, expected, atol=1e-5)
        places = np.indices(shape)[-1]
        nearest = np.concatenate(list(resampled_mask(places, to)))
        centres = (np.arange(to[-1]) + 0.5) / zoom[-1] - 0.5
        assert nearest.shape == to and np.abs(nearest - centres).max() <= 0.5 + 1e-9


def test_a_folder_with_fewer_cases_than_its_description_lists_is_refused(tmp_path):
    write_nnunet(tmp_path, [(IMAGE, MASK)] * 2)
    path = tmp_path / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"numTraining": 3}))
    with pytest.raises(UserError, match="lists 3 training cases, but the folders have 2"):
        load(tmp_path)


def test_an_nnunet_folder_is_resampled_to_the_median_spacing(tmp_path):
    spacings = [(2, 1, 1), (4, 0.5, 1), (1, 1, 1.5)]
    labels = {"background": 0, "all": [1, 2], "lesion": 2, "ignore": 3}
    ignoring = np.where(np.indices(MASK.shape)[0] == 9, np.uint8(3), MASK)
    write_nnunet(tmp_path, [(IMAGE, ignoring)] * 3, spacings, ("T1", "noNorm"), labels=labels)
    with pytest.raises(UserError, match=r"has regions, .*={class_0:0,class_1:1,class_2:2}"):
        load(tmp_path)
    data = load(tmp_path, "dataset.patch_size=8", classes := "task.classes=[none,edema,lesion]")
    assert (data.info.spacing, data.info.input_shape) == ((2, 1, 1), (8, 8, 8, 2))
    shapes = [case.stored.shape for case in data.train.cases]
    assert shapes == [(10, 14, 12), (20, 7, 12), (5, 14, 18)]
    x, y = whole(data.train.cases[1])
    expected = ndimage.zoom(2.0 * IMAGE, (2, 0.5, 1), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(x[..., 1], expected, rtol=1e-6)
    assert (y[18:] == -1).all() and (y[:18] >= 0).all()

    slices = load(tmp_path, "dataset.patch_size=[8,6]", "dataset.spacing=0.5", classes)
    assert slices.train.cases[2].stored.shape == (10, 28, 36)
    assert slices.train.fetch(np.arange(2))[0].shape == (2, 8, 6, 2)


def ct(seed):
    image, mask = phantom(seed)
    return np.where(np.indices(mask.shape)[2] > 10, np.int16(-1000), image - 300), mask


@pytest.mark.parametrize("modality", ["CT", None])
def test_ct_is_clipped_to_the_training_foreground(tmp_path, modality):
    cases = [ct(seed) for seed in range(4)]
    held = int(np.random.default_rng(0).integers(4))
    for number, (image, mask) in enumerate(cases):
        split = "val" if number == held else "train"
        save(tmp_path / f"{split}/images/{number}.nii.gz", nifti(image + 90 * (number == held)))
        save(tmp_path / f"{split}/labels/{number}.nii.gz", nifti(mask))
    (tmp_path / "train/images/._0.nii.gz").write_text("macOS leaves these in the Decathlon.")
    if modality:
        names = {str(number): name for name, number in CLASSES.items()}
        described = json.dumps({"modality": {"0": modality}, "labels": names})
        (tmp_path / "dataset.json").write_text(described, "utf-8-sig")
    data = load(tmp_path, "dataset.validation_fraction=null")
    del cases[held]
    foreground = np.concatenate([image[mask > 0] for image, mask in cases])
    limits = np.percentile(foreground, (0.5, 99.5))
    clipped = foreground.clip(*limits)
    expected = (cases[0][0].clip(*limits) - clipped.mean()) / clipped.std()
    np.testing.assert_allclose(whole(data.train.cases[0])[0][..., 0], expected, atol=0.05)
    assert data.info.class_names == (tuple(CLASSES) if modality else ("0", "1", "2"))

    window = load(tmp_path, "dataset.intensity=[-50,150]").train.cases[0]
    np.testing.assert_allclose(whole(window)[0][..., 0], (cases[0][0].clip(-50, 150) + 50) / 200)
    save(tmp_path / f"val/images/{held}.nii.gz", nifti(ct(held)[0] + 1024))
    with pytest.raises(UserError, match=rf"val/images/{held}.nii.gz' go from 24 "):
        load(tmp_path, "dataset.validation_fraction=null")


def test_a_large_picture_keeps_its_bytes_and_its_colours(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (14, 12, 3), np.uint8)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for name, image in (("a.png", pixels), ("b.tif", pixels[..., 0])):
        Image.fromarray(image).save(tmp_path / "images" / name)
        paletted(MASK[MASK.max(axis=(1, 2)).argmax()]).save(tmp_path / f"masks/{name[0]}.png")
    data = load(tmp_path, "dataset.patch_size=[16,12]", "dataset.shuffle=false")
    x, y, _ = data.train.fetch(np.arange(2))
    np.testing.assert_array_equal(x[:, 1:15], [pixels, pixels[..., [0, 0, 0]]])
    assert x.dtype == np.uint8 and (y[:, 0].numpy() == -1).all() and not x[:, 15].numpy().any()
    assert Scheme.of(data.info).mode == "P" and data.info.classes == 3


def test_a_map_of_five_bands_keeps_its_place_and_loses_its_gaps(tmp_path):
    bands, mask = np.float32(IMAGE[:5]), MASK[MASK.max(axis=(1, 2)).argmax()]
    filled, bands[2, 3, 4] = bands.copy(), np.nan
    filled[2, 3, 4] = np.nanmin(bands[2])
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    source, place = tmp_path / "images/a.tif", (0.0, 0.0, 0.0, 500_000.0, 6_000_000.0, 0.0)
    options = {"planarconfig": "separate", "extratags": [(33922, "d", 6, place, True)]}
    tifffile.imwrite(source, bands, photometric="minisblack", **options)
    Image.fromarray(mask).save(tmp_path / "masks/a.png")
    x = whole(load(tmp_path, "dataset.patch_size=8").train.cases[0])[0]
    np.testing.assert_allclose(x, np.stack(list(map(zscored, filled)), axis=-1), atol=1e-5)
    read_scan(str(source), 2).write_mask(mask, Scheme(values=[0, 1, 2]), tmp_path / "b.tif")
    with tifffile.TiffFile(tmp_path / "b.tif") as written:
        np.testing.assert_array_equal(written.asarray(), mask)
        assert written.pages.first.tags[33922].value == place


def test_new_cases_take_the_runs_spacing_and_classes(tmp_path):
    write_nnunet(tmp_path / "old", [(IMAGE, MASK)], [(2, 1, 1)])
    write_nnunet(tmp_path / "new", [(IMAGE, MASK // 2)], labels={"a": 0, "b": 1})
    saved = load(tmp_path / "old").info
    new = load(tmp_path / "new", saved=saved)
    assert new.info == saved and new.validation.cases[0].stored.shape == (5, 14, 12)
    with pytest.raises(UserError, match=r"its own dataset\.spacing"):
        load(tmp_path / "new", "dataset.spacing=1", saved=saved)


def test_patches_follow_from_the_seed_the_step_and_the_position(tmp_path):
    shape = (12, 30, 30)
    places = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    mask = np.zeros(shape, np.uint8)
    mask[0, 3, 28], mask[9:, 20:23, :3] = 1, 2
    cases = [(places + 20_000 * number, mask) for number in range(3)]
    write_nnunet(tmp_path, cases, channels=["noNorm"])
    train = load(tmp_path, "dataset.patch_size=[3,4,5]").train
    assert train.size == 3 * places.size // 60

    x, y, _ = (np.asarray(part) for part in train.fetch(np.arange(180)))
    of_case, at = np.divmod(x[..., 0].astype(int), 20_000)
    np.testing.assert_array_equal(y, mask.reshape(-1)[at])
    assert (np.sort(of_case[:, 0, 0, 0].reshape(-1, 3)) == [0, 1, 2]).all()
    assert y[2::3].any(axis=(1, 2, 3)).all() and y.any(axis=(1, 2, 3)).mean() < 0.4
    assert 20 < (y == 1).sum() < 40  # One voxel is drawn as often as a class of 27.
    other = load(tmp_path, "dataset.patch_size=[3,4,5]", seed=1).train.fetch(np.arange(180))[0]
    assert (other != x).numpy().mean() > 0.8

    plan = BatchPlan(global_batch_size=6, replicas=2, accum_steps=1)
    order = ExampleOrder(size=12, plan=plan, steps_per_epoch=2, seed=0, is_endless=True)
    np.testing.assert_array_equal(train.fetch(order.indices(7, replica=1))[0], x[45:48])


def test_folds_keep_cases_whole_and_share_the_cache(tmp_path):
    write_nnunet(tmp_path, [phantom(seed) for seed in range(20, 25)])
    announced, held = [], []
    for fold in range(5):
        keys = "dataset.validation_fraction=null", f"dataset.fold={fold}"
        data = load(tmp_path, *keys, announce=announced.append)
        held += [case.name for case in data.validation.cases]
        assert held[-1] not in {data.train.name_of(index) for index in range(20)}
    assert sorted(held) == [f"case{number}" for number in range(5)]
    assert [text for text in announced if "Preparing" in text] == [
        "Preparing 5 cases in the cache."
    ]


def test_the_cache_is_private_and_never_stale(tmp_path, monkeypatch):
    monkeypatch.setattr("gacli.data.cache.SETTLING_SECONDS", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root, cache = tmp_path / "data", cache_path("cases", "")
    for folder, values in (("images", IMAGE), ("masks", MASK)):
        (root / folder).mkdir(parents=True)
        np.save(root / folder / "a.npy", values)
    first = load(root)
    assert cache.stat().st_mode & 0o777 == 0o700
    assert (
        load(shutil.copytree(root, tmp_path / "copy")).train.fingerprint == first.train.fingerprint
    )

    np.save(tmp_path / "new.npy", IMAGE[::-1])
    shutil.copystat(root / "images/a.npy", tmp_path / "new.npy")
    shutil.copy2(tmp_path / "new.npy", root / "images/a.npy")  # the same size and time
    changed = load(root)
    assert changed.train.fingerprint != first.train.fingerprint
    for entry in cache.glob("*.image.npy"):
        entry.write_bytes(entry.read_bytes()[:-9])
    x = whole(load(root).train.cases[0])[0]
    np.testing.assert_allclose(x[..., 0], zscored(IMAGE[::-1]), atol=1e-5)
    (root / "images/a.json").write_text('{"spacing": [2, 1, 1]}')
    assert load(root, "dataset.spacing=1").train.cases[0].stored.shape == (20, 14, 12)


def replaced(name, image):
    return lambda root: save(root / name, image)


def edited(name, change):
    return lambda root: (root / name).write_bytes(change((root / name).read_bytes()))


def with_sides(content):
    header = bytearray(gzip.decompress(content))
    header[42:48] = np.array([30_000] * 3, "<i2").tobytes()
    return gzip.compress(header)


def with_a_wrong_byte(content):
    stored = bytearray(gzip.compress(gzip.decompress(content), compresslevel=0))
    stored[-100] ^= 1
    return stored


FIRST, SECOND, LABEL = *(f"imagesTr/case1_000{n}.nii.gz" for n in (0, 1)), "labelsTr/case1.nii.gz"
FAULTS = {
    "size": (replaced(LABEL, nifti(MASK[1:])), f"{LABEL}' has 9 × 14 × 12 voxels"),
    "origin": (replaced(LABEL, nifti(MASK, origin=(5, -7, 12))), f"{LABEL}' lies up to 1 mm"),
    "spacing": (replaced(SECOND, nifti(IMAGE, (1, 1, 1.1))), f"{SECOND}' lies up to 1.2 mm"),
    "no channel 0": (lambda root: (root / FIRST).unlink(), f"{FIRST}' is missing"),
    "no channel 1": (lambda root: (root / SECOND).unlink(), f"{SECOND}' is missing"),
    "a third channel": (replaced(SECOND, nifti(TWO)), f"{SECOND}'.* has 3 channels"),
    "cut short": (edited(FIRST, lambda content: content[:-200]), f"Cannot read .*{FIRST}'"),
    "empty": (edited(LABEL, lambda content: b""), f"Cannot read .*{LABEL}'"),
    "a wrong byte": (edited(FIRST, with_a_wrong_byte), f"{FIRST}': CRC"),
    "huge": (edited(FIRST, with_sides), f"{FIRST}': its header claims 30,000 × "),
    "all NaN": (replaced(FIRST, nifti(IMAGE * np.nan)), f"{FIRST}': a channel has no finite"),
    "interpolated": (replaced(LABEL, nifti(MASK * 0.75)), f"{LABEL}': it holds (0.75|1.5)"),
    "unknown class": (replaced(LABEL, nifti(MASK * 2)), f"value 4 in .*{LABEL}'"),
    "description": (edited("dataset.json", lambda content: content[:-1]), "dataset.json'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_by_its_name(tmp_path, fault):
    write_nnunet(tmp_path, [phantom(1), (IMAGE, MASK)], channels=("T1", "T2"))
    damage, message = FAULTS[fault]
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("write", [tiff(), tiff(imagej=True), tiff(ome=True), pages])
def test_a_stack_that_is_cut_short_is_never_read_as_a_smaller_one(tmp_path, write):
    write(tmp_path / "a", IMAGE)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for length in range(4, len(content) - 400, 257):
        path.write_bytes(content[:length])
        try:  # The list of pages may follow the last of their voxels.
            np.testing.assert_array_equal(read_scan(str(path), 3).values[..., 0], IMAGE)
        except UserError as error:
            assert f"{path.name}'" in str(error)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("spacing=0.001", r"case0_0000.nii.gz' has voxels of 1 × 1 × 1.* Check the units"),
        ("spacing=[1,1]", "a patch has 3 sides"),
        ("image_size=8", "Give dataset.patch_size"),
        ("patch_size=1000", "over the limit"),
        ("intensity=[0,1]", "leaves the cases blank"),
    ],
)
def test_keys_that_do_not_suit_the_cases_are_refused(tmp_path, key, message):
    write_nnunet(tmp_path, [(IMAGE, MASK)])
    with pytest.raises(UserError, match=message):
        load(tmp_path, f"dataset.{key}")
