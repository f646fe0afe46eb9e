"""Decodes an image file to its own values, and resizes it in bounded memory.

Pillow reads 8-bit images. It would cut 16-bit colour to 8 bits, and knows few of TIFF's number
types, so tifffile and imagecodecs read those.
"""

import io
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from gacli.cluster.host import usable_cores
from gacli.data.images.files import FORMATS, BadImage, PartlyUsable

if TYPE_CHECKING:
    import tifffile

MAX_PIXELS = 150_000_000
# The decoders let go of the interpreter lock.
THREADS = min(8, usable_cores())
# What all threads together may hold of decoded images. One that is larger is decoded alone.
DECODED_BYTES = 400 * 10**6
# Work that copies pixels takes a strip of this many at a time.
STRIP_PIXELS = 2**21
# GDAL and netCDF mark missing pixels with floats beyond this.
LARGEST_MEASUREMENT = 1e30

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TOO_LARGE = f"it is over the limit of {MAX_PIXELS:,} pixels"

Shape = tuple[int, int, int]

# Pillow warns from 89 megapixels; MAX_PIXELS is the limit that holds.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Raster:
    """An image of any number type but 8 bits, with the values that its file holds."""

    values: np.ndarray
    """Height × width × 1 or 3 channels."""
    alpha: np.ndarray | None = None
    """Height × width × 1, in the type of `values`."""
    no_data: float | None = None
    """The value that the file declares for missing pixels."""

    @property
    def full_scale(self) -> int:
        """White by convention: 1 for floats, and the largest 16-bit value for integers."""
        return 1 if self.values.dtype.kind == "f" else 2**16 - 1

    def is_known(self, values: np.ndarray) -> np.ndarray:
        """Return which of some of this image's values are measurements, and not missing."""
        known = np.ones(values.shape, bool)
        if values.dtype.kind == "f":
            known = np.abs(values) < np.float32(LARGEST_MEASUREMENT)  # False for NaN too
        return known if self.no_data is None else known & (values != self.no_data)


Picture = Image.Image | Raster


class Opened(NamedTuple):
    picture: Picture
    shape: Shape
    """The file's full height and width, and 1 or 3 channels. `picture` may be smaller."""


class _MemoryBudget:
    """Makes a thread wait until its image fits beside those of the other threads."""

    def __init__(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= DECODED_BYTES)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


_budget = _MemoryBudget()


@contextmanager
def opened(
    content: bytes, strict: bool, at_least: int = MAX_PIXELS, upright: bool = True
) -> Iterator[Opened]:
    """Decode a file. A JPEG may come scaled down, to sides of `at_least`, which is faster.

    The image counts against the memory budget until the block ends, so do not nest two blocks.
    """
    with ExitStack() as reservations:

        def reserve(pixels: int, pixel_bytes: int) -> None:
            if pixels > STRIP_PIXELS:
                reservations.enter_context(_budget.reserved(pixels * pixel_bytes))

        try:
            if content.startswith(_TIFF_SIGNATURES):
                result = _open_tiff(content, strict, upright, reserve)
            else:
                result = _open_with_pillow(content, strict, at_least, upright, reserve)
        except BadImage:
            raise
        except Image.DecompressionBombError as error:
            raise BadImage(_TOO_LARGE) from error
        except Image.UnidentifiedImageError as error:
            raise BadImage(f"it is not a {FORMATS} image" if content else "it is empty") from error
        except Exception as error:  # The decoders raise many kinds on damaged files.
            raise BadImage(str(error)) from error
        yield result


def _open_with_pillow(
    content: bytes, strict: bool, at_least: int, upright: bool, reserve: Callable[[int, int], None]
) -> Opened:
    image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    # The further frames of a camera's JPEG are previews and depth maps.
    if strict and image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        raise _stack(getattr(image, "n_frames", 2), "frames")
    image.draft(None, (at_least, at_least))
    has_16_bits = image.format == "PNG" and content[24] == 16  # the bit depth, in the header
    pixel_bytes = 12 if has_16_bits else 1 if image.mode in ("1", "L", "P") else 4
    reserve(image.width * image.height, pixel_bytes)
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if upright else 1
    if has_16_bits:
        if image.mode.startswith("I"):
            return _as_raster(np.asarray(image)[..., None], 1, None, orientation)
        import imagecodecs

        values = imagecodecs.png_decode(content)
        colours = 1 if values.shape[2] == 2 else 3
        return _as_raster(
            values, colours, colours if values.shape[2] > colours else None, orientation
        )
    if orientation != 1:
        ImageOps.exif_transpose(image, in_place=True)
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    return Opened(image, (height, width, 1 if Image.getmodebase(image.mode) == "L" else 3))


def _open_tiff(
    content: bytes, strict: bool, upright: bool, reserve: Callable[[int, int], None]
) -> Opened:
    import tifffile

    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        if not tiff.pages:
            raise BadImage("it is a TIFF with no image in it")
        page = tiff.pages.first
        if strict and (count := _count_slices(tiff)) > 1:
            raise _stack(count, "slices or pages")
        colours, alpha = _find_bands(page, strict)
        is_plain = page.photometric in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB)
        is_8_bit = page.dtype in (np.uint8, np.bool_)
        has_grey_bands = page.photometric != kinds.RGB and page.samplesperpixel > 2
        if is_plain and (has_grey_bands or not is_8_bit):
            result = _read_page(page, colours, alpha, upright, reserve)
        else:
            result = _open_with_pillow(content, strict, MAX_PIXELS, upright, reserve)
    if strict and alpha is not None and _is_mostly_translucent(result.picture):
        raise _too_many_bands(colours + 1)
    return result


def _count_slices(tiff: "tifffile.TiffFile") -> int:
    """Count a TIFF's images, without thumbnails, overviews and transparency masks."""
    pages = (page.aspage() for page in tiff.pages)
    count = sum(page.imagedepth for page in pages if not (page.is_reduced or page.is_mask))
    if tiff.is_imagej or tiff.is_stk or tiff.is_shaped:  # These may keep a stack behind one page.
        count = max(count, tiff.series[0].size // tiff.pages.first.size)
    return count


def _find_bands(page: "tifffile.TiffPage", strict: bool) -> tuple[int, int | None]:
    """Return how many of a page's bands make its picture, and the index of its alpha band."""
    bands = page.samplesperpixel
    declared = {0: 1, 1: 1, 3: 1, 5: 4}.get(page.photometric, min(bands, 3))  # grey, palette, CMYK
    # OpenCV writes RGBA without saying what the fourth band is.
    extras = page.extrasamples or (2,) * (declared == 3 and bands == 4)
    alpha = next((bands - len(extras) + index for index, kind in enumerate(extras) if kind), None)
    measured = bands - (alpha is not None)
    # GDAL writes three bands of over 8 bits as grey with two extras.
    colours = 3 if declared == 1 and measured == 3 else declared
    if strict and measured > colours:
        raise _too_many_bands(measured)
    return colours, alpha


def _read_page(
    page: "tifffile.TiffPage",
    colours: int,
    alpha: int | None,
    upright: bool,
    reserve: Callable[[int, int], None],
) -> Opened:
    if page.dtype is None or page.dtype.kind not in "iuf":
        raise BadImage("its pixels are not real numbers")
    pixels = page.imagelength * page.imagewidth * page.imagedepth
    if pixels > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    reserve(pixels, page.samplesperpixel * page.dtype.itemsize)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # plane, height, width, band
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    orientation = page.tags.valueof("Orientation", 1) if upright else 1
    no_data = page.tags.valueof("GDAL_NODATA")
    no_data = None if no_data is None else float(no_data.replace(",", "."))
    return _as_raster(values, colours, alpha, orientation, no_data)


def _as_raster(
    values: np.ndarray,
    colours: int,
    alpha: int | None,
    orientation: int,
    no_data: float | None = None,
) -> Opened:
    """Turn an array upright by its EXIF orientation, and part its colours from its alpha band."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    values = values[:: -1 if orientation in (3, 4, 7, 8) else 1]
    values = values[:, :: -1 if orientation in (2, 3, 6, 7) else 1]
    shape = (values.shape[0], values.shape[1], colours)
    if values.dtype == np.uint8:
        bands = [*range(colours), *([] if alpha is None else [alpha])]
        return Opened(Image.fromarray(values[..., bands if len(bands) > 1 else 0]), shape)
    opacity = None if alpha is None else values[..., alpha, None]
    return Opened(Raster(values[..., :colours], opacity, no_data), shape)


def _is_mostly_translucent(picture: Picture) -> bool:
    """Return whether the alpha band holds measurements. GDAL labels any fourth band as alpha."""
    if isinstance(picture, Raster):
        assert picture.alpha is not None
        return bool(np.mean((picture.alpha != 0) & (picture.alpha != picture.full_scale)) > 0.5)
    if picture.getbands()[-1].upper() != "A":
        return False
    return 2 * sum(picture.histogram()[-255:-1]) > picture.width * picture.height


def _stack(count: int, parts: str) -> PartlyUsable:
    return PartlyUsable(
        f"it has {count:,} {parts}, and an example is one flat image. Save each as a file of its "
        "own or, for volumes, use dataset=arrays"
    )


def _too_many_bands(count: int) -> PartlyUsable:
    return PartlyUsable(
        f"it has {count} bands, and an image has one or three. Save the bands that you want or, "
        "for all of them, use dataset=arrays"
    )


def lossy_compression(content: bytes) -> str | None:
    """Return what kind of lossy file this is, or None if it keeps every pixel as it was."""
    if content.startswith(b"\xff\xd8"):
        return "a JPEG"
    if content.startswith(_TIFF_SIGNATURES):
        import tifffile

        with tifffile.TiffFile(io.BytesIO(content)) as tiff:
            codec = getattr(tiff.pages.first.compression, "name", "unknown")
        is_lossy = any(name in codec for name in ("JPEG", "JPG", "JP2", "WEBP", "JETRAW"))
        return f"a TIFF with {codec} inside" if is_lossy else None
    start = 12 if content[8:12] == b"WEBP" else len(content)
    while name := content[start : start + 4]:  # A WebP's chunks each have a name and a length.
        if name == b"VP8 ":
            return "a lossy WebP"
        length = 16 if name == b"ANMF" else int.from_bytes(content[start + 4 : start + 8], "little")
        start += 8 + length + length % 2
    return None


def strips(height: int, width: int) -> list[tuple[int, int]]:
    """Return the first row of each strip of an image, and the row after its last."""
    rows = max(1, STRIP_PIXELS // width)
    return [(top, min(top + rows, height)) for top in range(0, height, rows)]


def resize_strips(
    read_strip: Callable[[int, int], Image.Image], size: Sequence[int], to: Sequence[int]
) -> Image.Image:
    """Resize an image that is made a strip at a time. Both sizes are a height and a width.

    Pillow resizes the rows and then the columns, so this gives what one call would.
    """
    spans = strips(size[0], size[1])
    image = read_strip(*spans[0])
    if len(spans) > 1:
        narrow = Image.new(image.mode, (to[1], size[0]))
        for top, bottom in spans:
            strip = read_strip(top, bottom) if top else image
            narrow.paste(strip.resize((to[1], bottom - top), Image.Resampling.BILINEAR), (0, top))
        image = narrow
    return image.resize((to[1], to[0]), Image.Resampling.BILINEAR)


def as_bytes(picture: Picture, shape: Sequence[int]) -> np.ndarray:
    """Resize to uint8 of this shape, over white. A raster is scaled by its type's full range."""
    height, width, channels = shape
    if isinstance(picture, Raster):
        image = resize_strips(
            lambda top, bottom: _flattened(_to_8_bits(picture, top, bottom)),
            picture.values.shape,
            shape,
        )
    elif picture.mode not in ("L", "RGB") or picture.has_transparency_data:
        image = resize_strips(
            lambda top, bottom: _flattened(picture.crop((0, top, picture.width, bottom))),
            picture.size[::-1],
            shape,
        )
    elif picture.size != (width, height):
        image = picture.resize((width, height), Image.Resampling.BILINEAR)
    else:
        image = picture
    mode = "L" if channels == 1 else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(shape)


def _to_8_bits(raster: Raster, top: int, bottom: int) -> Image.Image:
    bands = [band[top:bottom] for band in (raster.values, raster.alpha) if band is not None]
    values = np.nan_to_num(np.concatenate(bands, axis=2, dtype=np.float32))
    pixels = (values.clip(0, raster.full_scale) * (255 / raster.full_scale)).round()
    return Image.fromarray((pixels[..., 0] if pixels.shape[2] == 1 else pixels).astype(np.uint8))


def _flattened(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (
        image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")
    )
