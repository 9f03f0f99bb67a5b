from pathlib import Path

import pytest

from qrt.io.files import File
from qrt.io.inputs import read_sample
from qrt.io.picture_layout import PictureLayout
from qrt.io.pixel_scales import scales_of_type
from qrt.io.samples import Port


@pytest.fixture
def read():
    """The Sample that a file of this name and content gives for one tensor."""

    def call(name, data, tensor, scale=None, **options):
        data = data.encode() if isinstance(data, str) else data
        layout = PictureLayout.of(tensor)
        scales = [scale] if scale else scales_of_type(tensor, layout.channels) if layout else []
        return read_sample([Port(tensor, tuple(scales), **options)], [(0, File(Path(name), data))])

    return call
