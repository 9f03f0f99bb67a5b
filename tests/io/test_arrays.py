import gc
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from qrt import InputError, LimitError
from qrt.io.arrays import fit_shape, parse_numpy
from qrt.io.files import File, check_destination, to_json
from qrt.io.inputs import read_steps
from qrt.io.outputs import OutputFile
from qrt.io.samples import Port
from qrt.limits import limits
from qrt.writing import writing
from tests.kit import tensor
from tests.kit.platforms import needs_posix


def npy(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("given", "shape", "signature", "expected"),
    [
        ((2, 3), (1, 2, 3, 1), None, (1, 2, 3, 1)),
        ((5, 2, 3), (1, 2, 3, 1), None, (5, 2, 3, 1)),
        ((6,), (1, 2, 3), None, (1, 2, 3)),
        ((6, 1), (1, 6), None, (1, 6)),
        ((5, 6), (1, 2, 3), None, (5, 2, 3)),
        ((4, 3), (1, 2, 2, 3), None, (1, 2, 2, 3)),
        ((1, 1), (), None, ()),
        ((12,), (1, 1, 3), (1, -1, 3), (1, 4, 3)),
        ((7, 1), (1, 1), (1, -1), (1, 7)),
        ((3, 2), (1, 2, 3), None, None),  # transposed
        ((1, 3, 2, 2), (1, 2, 2, 3), None, None),  # NCHW for NHWC
        ((12,), (1, 6), None, None),
        ((3, 6), (2, 6), None, None),
    ],
)
def test_shapes(given, shape, signature, expected):
    arguments = np.zeros(given), tensor(shape, signature=signature)
    if expected is None:
        with pytest.raises(InputError, match="its shape is"):
            fit_shape(*arguments)
    else:
        assert fit_shape(*arguments).shape == expected


@pytest.mark.parametrize(
    ("array", "type", "expected"),
    [
        (np.array([1, 2], ">f8"), ["float32"], [1, 2]),
        (np.array([1, 2], ">i2"), ["int16", 0.5], [1, 2]),
        (np.array([1, 2]), ["int32"], [1, 2]),
        (np.array([0.26, 1e9]), ["int8", 0.5, 3], [4, 127]),
        (np.array([1, 0]), ["bool"], [True, False]),
        (np.array([1.5, 2]), ["int32"], "such as 1.5"),
        (np.array([-1, 2]), ["uint8"], "such as -1"),
        (np.array([1, 2], np.uint8), ["int8", 0.5], "it holds uint8"),
        (np.array([np.nan, 2]), ["int8", 0.5], "NaN"),
        (np.array(["1", "2"]), ["float32"], "it holds text"),
        (np.array([1, None]), ["float32"], "NumPy cannot read it"),
    ],
)
def test_types(read, array, type, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read("x.npy", npy(array), tensor((2,), *type))
    else:
        (got,) = read("x.npy", npy(array), tensor((2,), *type)).arrays
        assert (got.dtype, got.tolist()) == (type[0], expected)


def test_values_clip_unless_they_are_of_another_scale(read):
    quantized = tensor((100,), "uint8", 0.5, 0, name="x")
    assert not read("x.npy", npy(np.linspace(0, 130, 100)), quantized).warnings
    assert read("x.npy", npy(np.linspace(-100, 100, 100)), quantized).warnings == [
        "over 5% of the values clip, as input 'x' holds 0 to 127.5"
    ]
    with pytest.raises(InputError, match="go from 0 to 1000, but input 'x' holds 0 to 127"):
        read("x.npy", npy(np.linspace(0, 1000, 100)), quantized)


def test_raw_bytes_are_the_tensors_own(read):
    assert read("x.bin", b"\1\0\xff\xff", tensor((1, 2), "int16", 9)).arrays[0].tolist() == [
        [1, -1]
    ]
    with pytest.raises(InputError, match="takes int8.1, 2."):  # noqa: RUF043
        read("x.bin", bytes(8), tensor((1, 2), "int8", 9))


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_a_file_cut_short_anywhere_is_refused(save):
    data = npy(np.arange(4), save)
    for length in range(len(data)):
        with pytest.raises(InputError):
            parse_numpy(data[:length])


def test_an_archive_past_the_limit_is_not_unpacked(monkeypatch):
    monkeypatch.setattr(limits, "archive_bytes", 10_000)
    with pytest.raises(LimitError):
        parse_numpy(npy(np.zeros(10_000), np.savez_compressed))


def save(path, *steps, type="float32"):
    file = OutputFile(path, [tensor(steps[0].shape, type, name="y")])
    for step in steps:
        file.add_step([step])
    file.save()


def test_strings_are_saved_without_pickle(tmp_path):
    save(tmp_path / "y.npy", np.array([b"a", b"bc"], object), np.array([b"def", b""], object))
    assert np.load(tmp_path / "y.npy").tolist() == [[b"a", b"bc"], [b"def", b""]]


@pytest.mark.parametrize(
    ("shape", "count", "joined"),
    [((), 1, ()), ((1, 2), 1, (1, 2)), ((), 3, (3,)), ((1, 2), 3, (3, 2)), ((2, 0), 3, (3, 2, 0))],
)
def test_steps_are_joined_alike_in_every_format(tmp_path, shape, count, joined):
    expected = np.arange(np.prod(joined), dtype=np.float32).reshape(joined)
    for name in ("y.npy", "y.npz", "y.json", "y.bin"):
        save(tmp_path / name, *map(np.asarray, expected.reshape(count, *shape)))
    assert (tmp_path / "y.npy").read_bytes() == npy(expected)
    assert np.load(tmp_path / "y.npz")["y"].tolist() == expected.tolist()
    assert (tmp_path / "y.json").read_text() == json.dumps({"y": expected.tolist()}) + "\n"
    assert (tmp_path / "y.bin").read_bytes() == expected.tobytes()


def test_steps_of_other_shapes_are_not_joined(tmp_path):
    with pytest.raises(InputError, match="changes its shape"):
        save(tmp_path / "y.npy", np.zeros(2), np.zeros(3))


def test_json_is_strict():
    assert to_json({"x": np.array([np.nan, 1]), "y": 1j}) == '{"x": [null, 1.0], "y": [0.0, 1.0]}'


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "y"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), writing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [kept.read_bytes() for kept in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("link", [pytest.param("symlink_to", marks=needs_posix), "hardlink_to"])
def test_an_input_is_known_under_another_name(tmp_path, link):
    (tmp_path / "x").touch()
    getattr(tmp_path / "y", link)(tmp_path / "x")
    with pytest.raises(InputError, match="would be overwritten"):
        check_destination(tmp_path / "y", [tmp_path / "absent", tmp_path / "x"])


def test_bfloat16_has_two_bytes_a_value(read, tmp_path):
    stored, port = b"\x80\x3f\x20\xc0", tensor((1, 2), "bfloat16")
    np.save(tmp_path / "x.npy", np.frombuffer(stored, "V2"))
    for name, data in {"x.bin": stored, "x.npy": (tmp_path / "x.npy").read_bytes()}.items():
        assert read(name, data, port).arrays[0].tolist() == [[1, -2.5]]
    save(tmp_path / "y.bin", np.float32([[1, -2.5]]), type="bfloat16")
    assert (tmp_path / "y.bin").read_bytes() == stored


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".json", ".bin"])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_write_that_runs_out_of_room_keeps_the_old_file(tmp_path, suffix, steps, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # The limit would cut that short too.
    (path := tmp_path / f"y{suffix}").write_bytes(b"old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, before[1]))
        try:
            save(path, *np.zeros((steps, 300)))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("shape", [(4, 3), (2, 2, 3), (2, 6)])
def test_frames_are_quantized_like_any_input(tmp_path, shape):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(shape))
    port = Port(tensor((1, 2, 3), "int8", 0.5, -1), has_state=True)
    samples = read_steps([port], [(0, File(tmp_path / "x.npy"))])
    expected = 2 * np.arange(12).reshape(2, 1, 2, 3) - 1
    assert [sample.arrays[0].tolist() for sample in samples] == expected.tolist()


def test_threads_read_numpy_files_side_by_side():
    """In Python 3.11 the parser of a header fails if a collection lets another thread into it."""
    data, thresholds, others = npy(np.ones(2)), gc.get_threshold(), []

    def read_meanwhile(phase, info):
        if threading.current_thread() is threading.main_thread():
            others.append(pool.submit(parse_numpy, data))
            wait(others[-1:], timeout=0.002)

    with ThreadPoolExecutor(1) as pool:
        gc.callbacks.append(read_meanwhile)
        gc.set_threshold(1, 10**6)
        try:
            array = parse_numpy(data)
        finally:
            gc.callbacks.remove(read_meanwhile)
            gc.set_threshold(*thresholds)
    assert array.tolist() == others[-1].result().tolist() == [1, 1]
