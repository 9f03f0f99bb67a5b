from pathlib import Path

import pytest

from qrt.io.files import File
from qrt.io.inputs import read_sample
from qrt.io.samples import Port


@pytest.fixture
def read():
    """The Sample that a file of this name and content gives for one tensor."""

    def call(name, data, tensor, **options):
        data = data.encode() if isinstance(data, str) else data
        return read_sample([Port(tensor, **options)], [(0, File(Path(name), data))])

    return call
