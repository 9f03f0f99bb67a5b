import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, features

from qrt import InputError, LimitError, UnsupportedError
from qrt.io.files import File
from qrt.io.inputs import read_steps
from qrt.io.picture_files import open_frames
from qrt.io.picture_layout import Normalization
from qrt.io.samples import Port
from qrt.limits import limits
from tests.kit import tensor

PIXELS = (np.arange(2 * 4 * 3, dtype=np.uint8) * 11).reshape(2, 4, 3)
GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def open_picture(data):
    count, frames = open_frames(data)
    assert count == 1
    return next(frames)


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file, format, **options)
    return file.getvalue()


def palette_picture():
    picture = Image.new("P", (1, 1), 1)
    picture.putpalette([0, 0, 0, 10, 20, 30])
    return picture


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("RGBA", (1, 1), (9, 9, 9, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (1, 1), (0, 255, 0, 51))), (204, 255, 204)),
        (encoded(Image.new("LA", (1, 1), (7, 255))), (7, 7, 7)),
        (encoded(Image.new("1", (1, 1), 1)), (255, 255, 255)),
        (encoded(palette_picture()), (10, 20, 30)),
        (encoded(palette_picture(), transparency=1), (255, 255, 255)),
        (encoded(palette_picture(), "GIF"), (10, 20, 30)),
        (encoded(np.array([[100 * 257]], np.uint16)), (100, 100, 100)),
        (encoded(np.array([[100 * 257]], ">u2"), "TIFF"), (100, 100, 100)),
        (encoded(np.array([[25700]], np.uint16), transparency=25700), (255, 255, 255)),
        (b"P5 1 1 65535\n\x64\x64", (100, 100, 100)),
        (encoded(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (encoded(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(data, colour):
    assert open_picture(data).getpixel((0, 0)) == colour


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(orientation, turns):
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(np.rot90(upright, turns), "JPEG", exif=exif, quality=100)
    assert np.array_equal(np.asarray(open_picture(data))[..., 0], upright)


@pytest.mark.parametrize(
    ("pixels", "shape", "signature", "expected"),
    [
        (PIXELS, (1, 2, 4, 3), None, PIXELS[None]),
        (PIXELS, (1, 3, 2, 4), None, PIXELS.transpose(2, 0, 1)[None]),
        (PIXELS, (2, 4, 3), None, PIXELS),
        (PIXELS, (1, 1, 1, 3), (-1, -1, -1, 3), PIXELS[None]),
        (PIXELS, (1, 3, 1, 1), (1, 3, -1, -1), PIXELS.transpose(2, 0, 1)[None]),
        (GREY, (1, 16, 16, 3), None, np.dstack([GREY] * 3)[None]),
        (GREY, (1, 1, 16, 16), None, GREY[None, None]),
        (GREY, (1, 16, 16), None, GREY[None]),
        (GREY, (1, 256), None, GREY.reshape(1, -1)),
    ],
)
def test_layouts(read, pixels, shape, signature, expected):
    (array,) = read("x.png", encoded(pixels), tensor(shape, "uint8", signature=signature)).arrays
    assert np.array_equal(array, expected)


@pytest.mark.parametrize(
    ("type", "rule", "expected", "note"),
    [
        (["float32"], None, GREY / 127.5 - 1, "(pixel - 127.5) / 127.5 from qrt's default"),
        (["float32"], (0, 255), GREY / 255, "(pixel - 0) / 255 from the test"),
        (["uint8", 0.02, 3], None, GREY, "(pixel - 3) / 50 from the quantized"),
        (["int32"], None, GREY, "(pixel - 0) / 1 from the input's type"),
        (["int8", 1 / 255, -128], None, GREY - 128.0, "(pixel - 0) / 255 from the quantized"),
        (["uint8", 1 / 128, 128], (127.5, 127.5), GREY, "from the test"),
        (["int8", 1.0, -100], (0, 3), np.rint(GREY / 3) - 100, "from the test"),
        (["int16", 1 / 510, 0], None, GREY * 4.0 - 510, "127.5"),
    ],
)
def test_normalization(read, type, rule, expected, note):
    rule = rule and Normalization(rule[:1], rule[1:], "the test")
    sample = read("x.png", encoded(GREY), tensor((1, 16, 16), *type), rule)
    assert sample.arrays[0].dtype == type[0]
    np.testing.assert_allclose(sample.arrays[0][0], expected, atol=1e-6)
    assert note in sample.notes[0]
    assert not sample.warnings


def test_each_channel_has_its_own_mean_in_nchw_too(read):
    rule = Normalization((1, 2, 3), (2,), "the test")
    (array,) = read("x.png", encoded(PIXELS), tensor((1, 3, 2, 4)), rule).arrays
    assert array[0, :, 0, 0].tolist() == [-0.5, 4.5, 9.5]


@pytest.mark.parametrize(
    ("data", "shape", "rule", "message"),
    [
        (b"<html>", (1, 2, 4, 3), None, "x.png: it is not a picture"),
        (encoded(GREY)[:48], (1, 2, 4, 3), None, "damaged"),
        (encoded(GREY.astype(np.float32), "TIFF"), (1, 2, 4, 3), None, "no fixed range"),
        (encoded(GREY.astype(np.int32), "TIFF"), (1, 2, 4, 3), None, "no fixed range"),
        (encoded(GREY), (1, 640), None, "not a picture's shape"),
        (encoded(GREY), (1, 2, 4, 3), Normalization((1, 2), (1,), ""), "3 channels"),
        (encoded(GREY), (1, 2, 4, 3), Normalization((1,), (0,), ""), "no finite result"),
    ],
    ids=range(7),
)
def test_refusals(read, data, shape, rule, message):
    with pytest.raises(InputError, match=message):
        read("x.png", data, tensor(shape), rule)


def test_a_huge_picture_is_refused_by_its_header(monkeypatch):
    with pytest.raises(LimitError, match="QRT_MAX_IMAGE_PIXELS"):
        open_picture(b"P5 100000 100000 255\n")
    monkeypatch.setattr(limits, "image_pixels", 255)
    with pytest.raises(LimitError):
        open_picture(encoded(GREY))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PIXELS, format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(open_picture(data), expected)


TURNED = b"Exif\0\0II*\0\x08\0\0\0\2\0" + struct.pack("<HHII", 274, 3, 1, 6)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"exif": TURNED + struct.pack("<HHI4sI", 282, 2, 3, b"72", 0)}, (2, 4)),
        ({"exif": TURNED}, (2, 4)),
        ({"exif": b"Exif\0\0nonsense"}, (4, 2)),
        ({"icc_profile": bytes(3 << 20)}, (4, 2)),
    ],
    ids=["mistyped", "cut short", "nonsense", "large profile"],
)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_odd_tags_do_not_stop_a_picture(format, options, size):
    assert open_picture(encoded(PIXELS, format, **options)).size == size


def test_sixteen_bits_of_which_few_are_used_are_refused(read):
    with pytest.raises(InputError, match="its levels reach only 255 of 65535"):
        read("x.tif", encoded(GREY.astype(np.uint16), "TIFF"), tensor((1, 16, 16)))


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF"])
def test_every_frame_of_an_animation_runs(format):
    data = encoded(GREY, format, save_all=True, append_images=[Image.fromarray(~GREY)])
    port = Port(tensor((1, 16, 16), "uint8"), (Normalization((0,), (1,)),))
    samples = list(read_steps([port], [(0, File(Path(f"x.{format}"), data))]))
    assert np.array_equal([x.arrays[0][0] for x in samples], [GREY, ~GREY])
    assert np.array_equal([np.asarray(x.picture)[..., 0] for x in samples], [GREY, ~GREY])
    assert [x.step.last for x in samples] == [False, True]
    assert len(samples[1].notes) == 1


def test_a_preview_in_a_tiff_is_no_page():
    preview = Image.fromarray(GREY[::4, ::4])
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    data = encoded(GREY, "TIFF", save_all=True, append_images=[preview])
    with Image.open(io.BytesIO(data)) as file:
        file.seek(1)
        if 254 not in file.tag_v2:
            pytest.skip("this Pillow gives every page the same tags")
    assert open_picture(data).size == (16, 16)


def test_a_colour_profile_is_applied():
    cms = pytest.importorskip("PIL.ImageCms")
    srgb = cms.ImageCmsProfile(cms.createProfile("sRGB")).tobytes()
    # The same primaries, with red and blue in each other's place.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "test".encode("utf-16-be"))
    orange = np.full((2, 2, 3), (240, 120, 20), np.uint8)
    shown = open_picture(encoded(orange[..., ::-1], icc_profile=swapped))
    np.testing.assert_allclose(np.asarray(shown), orange, atol=1)
    for ignored in srgb, b"no profile":
        assert np.array_equal(open_picture(encoded(orange, icc_profile=ignored)), orange)


@pytest.mark.skipif(
    not ("avif" in features.modules and features.check("avif")), reason="needs Pillow 11.3"
)
def test_avif_whatever_its_name(read):
    for name in ("x.avif", "x.jpg"):
        sample = read(name, encoded(GREY, "AVIF", quality=100), tensor((1, 16, 16), "uint8"))
        np.testing.assert_allclose(sample.arrays[0][0].astype(int), GREY, atol=2)


def test_heic_is_read_with_its_extra(pytestconfig, monkeypatch):
    data = (pytestconfig.rootpath / "tests/io/orange.heic").read_bytes()
    with (
        monkeypatch.context() as patch,
        pytest.raises(UnsupportedError, match="pip install pi-heif"),
    ):
        patch.setitem(sys.modules, "pi_heif", None)
        open_picture(data)
    pytest.importorskip("pi_heif")
    assert open_picture(data).getpixel((9, 9)) == pytest.approx((240, 120, 20), abs=3)


def test_a_crop_keeps_the_middle(read):
    wide = np.pad(GREY, ((0, 0), (8, 8)))
    sample = read("x.png", encoded(wide), tensor((1, 16, 16), "uint8"), fit="crop")
    assert np.array_equal(sample.arrays[0][0], GREY)
    assert sample.placement.to_picture(np.array([0, 1])).tolist() == [0.25, 1]


def test_a_letterbox_has_opencvs_pixels(read):
    """The expected rows are from cv2.resize."""
    data = encoded((np.arange(15, dtype=np.uint8) ** 2).reshape(3, 5))
    (small,) = read("x.png", data, tensor((1, 3, 3), "uint8"), fit="letterbox").arrays[0]
    assert small.tolist() == [[7, 15, 29], [87, 120, 159], [114] * 3]
    (large,) = read("x.png", data, tensor((1, 6, 7), "uint8"), fit="letterbox").arrays[0]
    assert large[2].tolist() == [16, 20, 25, 32, 40, 49, 57]
