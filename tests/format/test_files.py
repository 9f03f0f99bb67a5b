import gzip
import io
import json
import sys
import zipfile

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.format.schema import TFLITE
from qrt.format.writer import model_record
from qrt.limits import limits
from tests.kit import constant, one_operator, tensor, write_flatbuffer
from tests.kit.platforms import needs_posix

MODEL = one_operator("ADD", [tensor((2,)), constant([1.0, 2.0])], [tensor((2,))])


def weights(source):
    return load(source).graphs[0].tensors[1].data


def package(*models):
    return {"metadata/MANIFEST": json.dumps({"models": models}).encode(), "add.tflite": MODEL}


def as_folder(files, root):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def as_zip(files, root=None, prefix="", method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(prefix + name, content)
    return file.getvalue()


@needs_posix
def test_constants_are_read_only_views_of_the_file(tmp_path):
    (tmp_path / "add.tflite").write_bytes(MODEL)
    model = load(tmp_path / "add.tflite")
    data = model.graphs[0].tensors[1].data
    assert type(model.content.obj).__name__ == "mmap"
    assert np.shares_memory(data, np.frombuffer(model.content, np.uint8))
    assert not data.flags.writeable


@pytest.mark.skipif(sys.maxsize < 2**32, reason="needs 64-bit addresses")
def test_a_buffer_past_two_gibibytes(tmp_path):
    record = model_record(load(MODEL))
    record["buffers"][1] = {"offset": 2**31 + 16, "size": 8}
    with open(tmp_path / "large.tflite", "wb") as file:
        file.write(write_flatbuffer(TFLITE.schema, "Model", record, TFLITE.identifier))
        file.seek(2**31 + 16)
        file.write(np.float32([3, 4]).tobytes())
    assert weights(tmp_path / "large.tflite").tolist() == [3, 4]


def test_a_file_can_be_replaced_while_its_model_is_in_use(tmp_path):
    (tmp_path / "old").write_bytes(MODEL)
    (tmp_path / "new").write_bytes(bytes(len(MODEL)))
    data = weights(tmp_path / "old")
    (tmp_path / "new").replace(tmp_path / "old")
    assert data.tolist() == weights(MODEL).tolist()


def test_bytes_that_can_change_are_copied():
    content = bytearray(MODEL)
    data = weights(content)
    content[:] = bytes(len(content))
    assert data.tolist() == [1, 2]


def test_constants_are_aligned_even_if_the_bytes_are_not():
    data = weights(memoryview(b"\0" + MODEL)[1:])
    assert data.flags.aligned and data.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not a .tflite or .circle model: it starts b'<!DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (gzip.compress(MODEL), "tar xzf"),
        (MODEL[:100], "cut short"),
        (as_zip({"notes.txt": b"text"}), "holds no .tflite"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_model_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "bad.tflite").write_bytes(content)
    with pytest.raises(qrt.ModelError, match=f"bad.tflite: .*{message}"):
        load(tmp_path / "bad.tflite")


@pytest.mark.parametrize(
    "source, error, message",
    [
        (None, qrt.InputError, "a path or bytes, not NoneType"),
        (3, qrt.InputError, "a path or bytes, not int"),
        (b"", qrt.ModelError, "not a .tflite or .circle model"),
        ("nul\0", qrt.ModelError, "cannot read the file"),
    ],
)
def test_a_source_that_is_no_file(source, error, message):
    with pytest.raises(error, match=message):
        load(source)


def test_nnpackage_folder(tmp_path):
    assert weights(as_folder(package("add.tflite"), tmp_path)).tolist() == [1, 2]


@pytest.mark.parametrize("prefix", ["", "./", "package/"])
def test_nnpackage_zip(prefix):
    assert weights(as_zip(package("add.tflite"), prefix=prefix)).tolist() == [1, 2]


@pytest.mark.parametrize("pack", [as_folder, as_zip])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"add.bin": MODEL}, "metadata/MANIFEST"),
        ({"metadata/MANIFEST": b"[]"}, "must be JSON"),
        (package(3), "must be JSON"),
        (package("add.tflite", "add.tflite"), "has 2 models"),
        (package("other.tflite"), "lacks its model"),
        (package("../add.tflite"), "outside the package"),
        (package("/add.tflite"), "outside the package"),
    ],
)
def test_bad_nnpackages(pack, files, message, tmp_path):
    with pytest.raises(qrt.Error, match=message):
        load(pack(files, tmp_path))


@needs_posix
def test_a_link_out_of_an_nnpackage(tmp_path):
    (tmp_path / "outside.tflite").write_bytes(MODEL)
    folder = as_folder(package("link.tflite"), tmp_path / "package")
    (folder / "link.tflite").symlink_to(tmp_path / "outside.tflite")
    with pytest.raises(qrt.ModelError, match="out of the package"):
        load(folder)


def test_a_zip_is_not_unpacked_past_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "archive_bytes", len(MODEL))
    with pytest.raises(qrt.LimitError, match="unpacked zip"):
        load(as_zip(package("add.tflite")))


def test_a_zip_whose_output_cannot_be_bounded():
    with pytest.raises(qrt.ModelError, match="stored or deflated"):
        load(as_zip(package("add.tflite"), method=zipfile.ZIP_BZIP2))
