"""Picture files, to the pixels that a viewer shows."""

from __future__ import annotations

import contextlib
import io
import warnings as python_warnings
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import Error, InputError, UnsupportedError
from qrt.limits import limits

if TYPE_CHECKING:
    from PIL.Image import Image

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
_ORIENTATION, _BITS_PER_SAMPLE = 274, 258  # TIFF and EXIF tags
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def open_picture(data: bytes, warnings: list[str] | None = None) -> Image:
    """Upright 8-bit RGB, with anything transparent laid over white."""
    from PIL import Image, PngImagePlugin, UnidentifiedImageError

    warnings = [] if warnings is None else warnings
    Image.MAX_IMAGE_PIXELS = None  # qrt's own limit, which can be raised, stands in for Pillow's
    PngImagePlugin.MAX_TEXT_CHUNK = _LARGEST_PROFILE
    python_warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # about odd tags
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=_formats(data))
        limits.check("image_pixels", picture.width * picture.height, "the picture")
        # A camera's MPO is a JPEG with previews.
        if getattr(picture, "is_animated", False) and picture.format != "MPO":
            warnings.append("the picture is animated or has pages: only its first frame ran")
        picture.load()
    except UnidentifiedImageError as error:
        raise InputError("it is not a picture, or its start is damaged") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the picture is damaged: {error}") from error
    turn = None
    with contextlib.suppress(Exception):  # a viewer, too, ignores a tag that it cannot read
        turn = Image.Transpose[_TO_UPRIGHT[picture.getexif()[_ORIENTATION]]]
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        picture = Image.fromarray(_eight_bits(picture, warnings))
    if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        picture = Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)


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


def _eight_bits(picture: Image, warnings: list[str]) -> np.ndarray:
    is_tiff = picture.format == "TIFF"
    if picture.mode == "F" or (is_tiff and picture.mode == "I"):
        raise InputError(
            "its pixels are signed, or have 32 bits, so they have no fixed range: "
            "save them as .npy, or in 8 or 16 bits"
        )
    white = (1 << (picture.getexif()[_BITS_PER_SAMPLE] if is_tiff else 16)) - 1
    levels = np.asarray(picture).astype(np.uint32)
    if 0 < levels.max() <= white >> 4:
        warnings.append(
            f"the picture is nearly black: its levels reach {levels.max()} of {white}. "
            "If it uses only the low bits, scale it to the whole range"
        )
    levels = np.where(levels == picture.info.get("transparency"), white, levels)
    return ((levels * 255 + white // 2) // white).astype(np.uint8)
