"""Pictures, as they look in a viewer, to the pixels that a model takes."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import Error, InputError
from qrt.graph import Tensor
from qrt.limits import limits

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more formats, but hands some to other programs.
FORMATS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jfif"), "JPEG"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **dict.fromkeys((".ppm", ".pgm", ".pbm"), "PPM"),
    ".png": "PNG",
    ".bmp": "BMP",
    ".gif": "GIF",
    ".webp": "WEBP",
}


def open_picture(data: bytes) -> Image:
    """Upright 8-bit RGB, with anything transparent laid over white."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = None  # qrt's own limit, which can be raised, stands in for Pillow's
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=sorted({*FORMATS.values()}))
        limits.check("image_pixels", picture.width * picture.height, "the picture")
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    except UnidentifiedImageError as error:
        raise InputError("it is not a picture, or its start is damaged") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the picture is damaged: {error}") from error
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        levels = np.asarray(picture)
        if levels.dtype.kind == "f" or levels.min() < 0 or levels.max() > 65535:
            raise InputError("32-bit pixels have no fixed range: save them as .npy, or in 16 bits")
        levels = np.where(levels == picture.info.get("transparency"), 65535, levels)
        picture = Image.fromarray(((levels.astype(np.uint32) + 128) // 257).astype(np.uint8))
    if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        picture = Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@dataclass(frozen=True)
class Layout:
    """How a tensor holds a picture. A height or width of None follows the picture."""

    height: int | None
    width: int | None
    channels: int
    channels_first: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Layout | None:
        """None if the tensor cannot hold one picture."""
        signature = tensor.shape_signature or tensor.shape
        # A free dimension is stored as 1, unless the file suggests a size.
        sizes = [None if (n, free) == (1, -1) else n for n, free in zip(tensor.shape, signature)]
        if tensor.dtype.kind not in "fiu" or 0 in sizes:
            return None
        match sizes:
            case [1 | None, height, width, 1 | 3 as channels]:
                return cls(height, width, channels)
            case [1 | None, 1 | 3 as channels, height, width]:
                return cls(height, width, channels, channels_first=True)
            case [height, width, 1 | 3 as channels] if height != 1:
                return cls(height, width, channels)
            case [3, height, width]:
                return cls(height, width, 3, channels_first=True)
            case [1 | None, int(height), int(width)] if min(height, width) > 1:
                return cls(height, width, 1)
            case [1 | None, int(size)] if size > 1 and math.isqrt(size) ** 2 == size:
                return cls(math.isqrt(size), math.isqrt(size), 1)
        return None

    def pixels(self, picture: Image) -> np.ndarray:
        """The picture stretched to this size, as uint8[height, width, channels]."""
        from PIL.Image import Resampling

        width, height = self.width or picture.width, self.height or picture.height
        limits.check("image_pixels", width * height, "the model's picture")
        if self.channels == 1:
            picture = picture.convert("L")
        return np.atleast_3d(np.asarray(picture.resize((width, height), Resampling.BILINEAR)))

    def arrange(self, pixels: np.ndarray, tensor: Tensor) -> np.ndarray:
        """From [height, width, channels] to the tensor's axes."""
        if None not in (self.height, self.width):
            shape = tensor.shape
        else:
            order = (2, 0, 1) if self.channels_first else (0, 1, 2)
            shape = (1,) * (len(tensor.shape) - 3) + tuple(pixels.shape[axis] for axis in order)
        return (np.moveaxis(pixels, 2, 0) if self.channels_first else pixels).reshape(shape)


@dataclass(frozen=True)
class Normalization:
    """real = (pixel - mean) / std, for pixels from 0 to 255: one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    origin: str

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        channels = pixels.shape[-1]
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise InputError(f"{self} does not fit pictures of {channels} channels")
        if 0 in self.std or not np.isfinite([*self.mean, *self.std]).all():
            raise InputError(f"{self} has no finite result")
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def __str__(self) -> str:
        mean, std = (",".join(f"{x:g}" for x in values) for values in (self.mean, self.std))
        return f"(pixel - {mean}) / {std} from {self.origin}"
