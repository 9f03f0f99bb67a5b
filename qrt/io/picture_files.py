"""Picture files, to the pixels that a viewer shows."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import warnings as python_warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from qrt.errors import Error, InputError, UnsupportedError
from qrt.limits import limits

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

# Pillow knows more formats, but hands some to other programs. It tries them in this order, and
# imports all its plugins once it is past the first five.
WRITTEN_FORMATS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "JPEG"),
    **dict.fromkeys((".png", ".apng"), "PNG"),
    ".bmp": "BMP",
    ".gif": "GIF",
    **dict.fromkeys((".ppm", ".pgm", ".pbm", ".pnm"), "PPM"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    ".webp": "WEBP",
}
FORMATS = {**WRITTEN_FORMATS, ".avif": "AVIF", ".heic": "HEIF", ".heif": "HEIF"}

_LARGEST_PROFILE = 64 << 20  # Pillow refuses a PNG whose profile or text is above 1 MiB
_ORIENTATION, _BITS_PER_SAMPLE, _SUBFILE_TYPE = 274, 258, 254  # TIFF and EXIF tags
_PREVIEW_OR_MASK = 0b101  # of the subfile type
_SRGB_MODES = {"RGB": "RGB", "RGBA": "RGBA", "CMYK": "RGB"}  # from those that have colour profiles
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def open_frames(data: bytes) -> tuple[int, Iterator[Image]]:
    """How many frames or pages there are, and each as upright 8-bit sRGB over white."""
    from PIL import Image, PngImagePlugin

    if not data:
        raise InputError("the file is empty")
    Image.MAX_IMAGE_PIXELS = None  # qrt's own limit, which can be raised, stands in for Pillow's
    PngImagePlugin.MAX_TEXT_CHUNK = _LARGEST_PROFILE
    python_warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # about odd tags
    with _decoding():
        file = Image.open(io.BytesIO(data), formats=_formats(data))
        numbers = _frame_numbers(file)

    def frame(number: int) -> Image.Image:
        with _decoding():
            if len(numbers) > 1 or file.format == "TIFF":
                file.seek(number)
        return shown(file, may_change=len(numbers) > 1)

    return len(numbers), map(frame, numbers)


def orientation_of(data: bytes) -> int:
    """EXIF's, which is 1 for a picture that is stored upright."""
    from PIL import Image

    with _decoding():
        return Image.open(io.BytesIO(data), formats=_formats(data)).getexif().get(_ORIENTATION, 1)


def is_picture(value: object) -> TypeGuard[Image]:
    """Without importing Pillow, which a program that has a picture has done."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def shown(picture: Image, *, may_change: bool = True) -> Image:
    """Its current frame as upright 8-bit sRGB over white."""
    if not (picture.width and picture.height):
        raise InputError("it has no pixels")
    limits.check("image_pixels", picture.width * picture.height, "the picture")
    with _decoding():
        picture.load()
        result = _as_shown(picture)
    return result.copy() if result is picture and may_change else result


def from_array(pixels: np.ndarray) -> Image:
    """uint8[height, width], with or without an axis of grey, RGB or RGBA."""
    from PIL import Image

    if pixels.shape[2:] != (3,):
        return shown(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
    # A camera's frames. NumPy is slow to copy OpenCV's `frame[..., ::-1]`, so Pillow turns it.
    order, stored = ("BGR", pixels[..., ::-1]) if pixels.strides[2] < 0 else ("RGB", pixels)
    picture = Image.new("RGB", pixels.shape[1::-1], None)
    picture.frombytes(np.ascontiguousarray(stored).data, "raw", order)
    return picture


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError("it is not a picture, or its start is damaged") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the picture is damaged: {error}") from error


def _frame_numbers(file: Any) -> Sequence[int]:
    """Without the previews that cameras and scanners add."""
    numbers = range(1 if file.format in ("MPO", "HEIF") else getattr(file, "n_frames", 1))
    if file.format != "TIFF":
        return numbers
    pages = []
    for number in numbers:
        file.seek(number)
        if not file.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            pages.append(number)
    return pages or [0]


def _as_shown(picture: Image) -> Image:
    from PIL import Image

    profile = picture.info.get("icc_profile")
    turn = None
    with contextlib.suppress(Exception):  # a viewer, too, ignores a tag that it cannot read
        turn = Image.Transpose[_TO_UPRIGHT[picture.getexif()[_ORIENTATION]]]
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        picture = Image.fromarray(_eight_bits(picture))
    if profile and picture.mode in _SRGB_MODES and (to_srgb := _to_srgb(profile, picture.mode)):
        picture = to_srgb.apply(picture)
    if picture.mode in ("RGBa", "La"):  # premultiplied
        picture = picture.convert(picture.mode.upper())
    if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        picture = Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)


@functools.lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that a viewer, too, would ignore as unfit."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(source):
            target = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, target, mode, _SRGB_MODES[mode])
    return None


def _formats(data: bytes) -> list[str]:
    """By content, since phones and browsers save any of them as .jpg."""
    if data[4:8] != b"ftyp":
        return list(dict.fromkeys(WRITTEN_FORMATS.values()))
    brands = data[8 : int.from_bytes(data[:4], "big")]
    if b"avif" in brands or b"avis" in brands:
        from PIL import features

        # Listing all the supported modules would load each of them, Tk included.
        if not ("avif" in features.modules and features.check("avif")):
            raise UnsupportedError("AVIF needs Pillow 11.3 or later: pip install --upgrade pillow")
        return ["AVIF"]
    try:
        import pi_heif
    except ImportError:
        raise UnsupportedError("HEIC needs pi-heif: pip install pi-heif") from None
    pi_heif.register_heif_opener()
    return ["HEIF"]


def _eight_bits(picture: Image) -> np.ndarray:
    is_tiff, levels = picture.format == "TIFF", np.asarray(picture)
    is_wide = picture.mode == "I" and (is_tiff or np.any(levels >> 16))
    if picture.mode == "F" or is_wide:
        raise InputError(
            "its pixels are signed, or have 32 bits, so they have no fixed range: "
            "save them as .npy, or in 8 or 16 bits"
        )
    white = (1 << (picture.getexif()[_BITS_PER_SAMPLE] if is_tiff else 16)) - 1
    levels = levels.astype(np.uint32)
    if 0 < levels.max() <= white >> 4:
        raise InputError(
            f"its levels reach only {levels.max()} of {white}, so it is nearly black, or uses "
            "only the low bits: save it in 8 bits, or scaled to the whole range"
        )
    levels = np.where(levels == picture.info.get("transparency"), white, levels)
    return ((levels * 255 + white // 2) // white).astype(np.uint8)
