"""Sound through a front end, against its frames as TFLite Micro computes them."""

import pickle

import numpy as np
import pytest
import soundfile

import qrt
from qrt.io.front_end import FrontEndFile
from tests.kit import GraphBuilder, constant, one_operator, tensor
from tests.kit.micro import micro_runs
from tests.kit.signal import CHANNELS, FEATURE_SCALE, RATE, front_end, keyword_spotter, tone
from tests.runtime.models import handle

BYTES, FLOATS = front_end(), front_end("float32")


def sound(seconds):
    rng = np.random.default_rng(0)
    return rng.integers(-9000, 9000, round(seconds * RATE)).astype(np.int16)


def micro_frames(samples, hop, count, model=BYTES):
    padded = np.pad(samples, (0, count * hop + 480))
    return np.stack(micro_runs(model, [[padded[None, n * hop :][:, :480]] for n in range(count)]))


def echo(*shape, type="int8", has_state=False, signature=None, scale=(FEATURE_SCALE, -128)):
    """A model that gives its input back."""
    graph, scale = GraphBuilder(), scale if type == "int8" else ()
    x = graph.input(tensor(shape, type, *scale, signature=signature))
    if has_state:
        graph.operator("ASSIGN_VARIABLE", [handle(graph), x], [])
    return graph.model(graph.operator("RESHAPE", [x, constant([-1])], tensor((1,), type, *scale)))


def given(predictions):
    return np.stack([one.outputs[0].reshape(-1, CHANNELS) for one in predictions])


@pytest.mark.parametrize(
    ("shape", "hop"),
    [((1, 49 * CHANNELS), 320), ((1, 49, CHANNELS, 1), 320), ((1, 98, CHANNELS), 160)],
)
def test_a_second_is_one_window_and_its_frames_tell_their_hop(shape, hop):
    predictor = qrt.Predictor(echo(*shape), front_end=BYTES)
    want = micro_frames(sound(1), hop, np.prod(shape) // CHANNELS)
    for _ in range(2):  # The noise estimate starts afresh.
        np.testing.assert_array_equal(given([predictor.predict(sound(1))])[0], want)


def test_time_may_be_the_last_axis():
    got = qrt.Predictor(echo(1, CHANNELS, 49), front_end=BYTES).predict(sound(1)).outputs[0]
    np.testing.assert_array_equal(got.reshape(CHANNELS, 49).T, micro_frames(sound(1), 320, 49))


@pytest.mark.parametrize("seconds", [0.01, 0.505])
def test_a_short_sound_is_padded_with_silence(seconds):
    found = qrt.Predictor(echo(1, 49, CHANNELS), front_end=BYTES).predict(sound(seconds))
    np.testing.assert_array_equal(given([found])[0], micro_frames(sound(seconds), 320, 49))


@pytest.mark.parametrize(("hop", "firsts"), [(None, range(0, 80, 10)), (1, [0, 50, 100])])
@pytest.mark.parametrize("is_live", [False, True])
def test_the_front_end_hears_a_long_sound_without_a_break(hop, firsts, is_live):
    samples, frames = sound(2.3), micro_frames(sound(2.3), 320, 150)
    source = iter(np.array_split(samples, 101)) if is_live else samples
    found = list(qrt.Predictor(echo(1, 49, CHANNELS), front_end=BYTES, hop=hop).stream(source))
    np.testing.assert_array_equal(given(found), [frames[at : at + 49] for at in firsts])
    assert [one.start for one in found] == [at / 50 for at in firsts]
    assert (found[0].end, found[-1].end) == (0.99, 2.3)


def test_a_live_window_comes_with_its_last_sample():
    blocks = iter(np.split(sound(2), 200))
    next(qrt.Predictor(echo(1, 49, CHANNELS), front_end=BYTES).stream(blocks))
    assert len(list(blocks)) == 101


@pytest.mark.parametrize(("count", "options"), [(3, {}), (1, {"frame_hop": 0.01})])
def test_a_streaming_model_gets_each_frame_once(count, options):
    predictor = qrt.Predictor(echo(1, count, CHANNELS, has_state=True), front_end=BYTES, **options)
    got = given(predictor.stream(sound(0.32))).reshape(-1, CHANNELS)
    np.testing.assert_array_equal(got, micro_frames(sound(0.32), 160, 30))


def test_a_front_end_with_a_framer_has_its_own_hop_and_only_valid_frames_count():
    model = echo(1, 20, CHANNELS)
    got = given([qrt.Predictor(model, front_end=front_end(step=480)).predict(sound(0.6))])
    np.testing.assert_array_equal(got[0], micro_frames(sound(0.6), 480, 20))
    found = qrt.Predictor(model, front_end=front_end(step=160)).predict(sound(0.1))
    late = micro_frames(np.pad(sound(0.1), (320, 0)), 160, 22)  # after two frames of warming up
    np.testing.assert_array_equal(given([found])[0], late[2:])


def test_a_model_of_any_length_gets_the_whole_sound_or_a_window():
    model, want = echo(1, 1, CHANNELS, signature=(1, -1, CHANNELS)), micro_frames(sound(1), 160, 98)
    whole = qrt.Predictor(model, front_end=BYTES, frame_hop=0.01).predict(sound(1))
    np.testing.assert_array_equal(given([whole])[0], want)
    parts = qrt.Predictor(model, front_end=BYTES, frame_hop=0.01, window=0.25).stream(sound(1))
    np.testing.assert_array_equal(given(parts), [want[at : at + 23] for at in range(0, 98, 25)])


def test_a_front_end_may_make_a_whole_window_from_floats():
    folding = one_operator("RESHAPE", [tensor((1, RATE)), constant([100, 160])], tensor((100, 160)))
    predictor = qrt.Predictor(echo(1, 100, 160, 1, type="float32"), front_end=folding)
    got = [one.outputs[0] * 2**15 for one in predictor.stream(sound(1.2))]
    np.testing.assert_array_equal(got, [sound(1.2)[:RATE], sound(1.2)[-RATE:]])


def test_real_features_are_quantized_for_the_model():
    found = qrt.Predictor(echo(1, 49, CHANNELS), front_end=FLOATS).predict(sound(1))
    np.testing.assert_array_equal(given([found])[0], micro_frames(sound(1), 320, 49))


@pytest.mark.parametrize("front", [BYTES, FLOATS], ids=["bytes", "floats"])
def test_stored_is_said_of_bytes_and_leaves_real_features_real(front):
    model = echo(1, 49, CHANNELS, scale=(0.5 if front is BYTES else FEATURE_SCALE, -128))
    found = qrt.Predictor(model, front_end=front, stored=True).predict(sound(1))
    np.testing.assert_array_equal(given([found])[0], micro_frames(sound(1), 320, 49))


def test_wider_integers_mean_the_same_to_a_model_and_to_its_quantized_twin():
    samples = tensor((480,), "int16")
    passing = one_operator("RESHAPE", [samples, constant([480])], samples)
    for type in [("float32",), ("int16", 2.0, 0)]:
        model = one_operator(
            "RESHAPE", [tensor((1, 480), *type), constant([-1])], tensor((480,), *type)
        )
        (got,) = qrt.Predictor(model, front_end=passing).predict(2 * sound(0.03)).outputs
        np.testing.assert_array_equal(got, sound(0.03) * (2 if type == ("float32",) else 1))


@pytest.mark.parametrize(
    ("shape", "taps"), [((1, 1, 10, 160), (1, 3)), ((1, 10, 160, 1), (2, 160))], ids=str
)
def test_a_model_that_folds_a_waveform_into_frames_needs_no_front_end(shape, taps):
    graph, window = GraphBuilder(), {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    x = graph.operator("RESHAPE", [tensor((1, 1600)), constant(shape)], tensor(shape))
    weights = constant(np.ones((1, *taps, shape[3]), np.float32)), constant([0.0])
    sums = tensor((1, shape[1] - taps[0] + 1, shape[2] - taps[1] + 1, 1))
    model = graph.model(graph.operator("CONV_2D", [x, *weights], sums, **window))
    (got,) = qrt.Predictor(model).predict(np.full(1600, 0.5), rate=RATE).outputs
    assert (got == 0.5 * np.prod(taps) * shape[3]).all()


def test_quantize_takes_a_front_end(tmp_path):
    for channel in range(5):
        soundfile.write(tmp_path / f"{channel}.wav", tone(channel), RATE)
    report = qrt.quantize(keyword_spotter(), tmp_path, front_end=FLOATS, activations="int8")
    assert qrt.Predictor(report.content, front_end=FLOATS).predict(tone(3)).classes[0].index == 3


def test_a_sound_is_resampled_to_the_front_ends_rate():
    predictor = qrt.Predictor(keyword_spotter(), front_end=FLOATS)
    assert predictor.predict(tone(3, rate=44100), rate=44100).classes[0].index == 3


@pytest.mark.parametrize(
    ("model", "options", "advice"),
    [
        (echo(1, 1, CHANNELS, has_state=True), {}, "frame_hop="),
        (echo(1, 30, CHANNELS), {}, "frame_hop="),
        (echo(1, 3, CHANNELS, has_state=True), {"hop": 0.5}, "drop hop="),
        (echo(1, 49, CHANNELS), {"window": 2}, "drop window="),
        (echo(1, 49, 7), {}, "the front end that it was trained with"),
        (echo(1, 49, CHANNELS, type="float32"), {}, "a front end that gives floats"),
        (echo(1, 49, CHANNELS, scale=(0.09, -128)), {}, "stand for 0 to 22.95"),
        (echo(1, 49, CHANNELS, scale=(0.2, 0)), {}, "stand for -25.6 to 25.4"),
        (echo(1, 49, CHANNELS), {"front_end": front_end(length=240)}, "sample_rate="),
        (
            echo(1, 49, CHANNELS),
            {"front_end": front_end(step=160), "frame_hop": 1},
            "fixes its hop",
        ),
        (echo(1, 49, CHANNELS), {"front_end": echo(1, 49, CHANNELS)}, "float32 or int16 samples"),
        (echo(1, 49, CHANNELS), {"front_end": None, "frame_hop": 0.01}, "front end too"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_known_stops_with_the_way_out(model, options, advice):
    with pytest.raises(qrt.Error, match=advice):
        qrt.Predictor(model, **{"front_end": BYTES} | options).predict(sound(1), rate=RATE)


def test_a_cluster_gets_the_front_end_itself(tmp_path):
    (tmp_path / "front.tflite").write_bytes(BYTES)
    sent = pickle.dumps(FrontEndFile.read(tmp_path / "front.tflite"))
    (tmp_path / "front.tflite").unlink()
    assert pickle.loads(sent).model.content == BYTES


def test_a_stacker_that_skips_frames_stretches_the_time():
    graph, frame = GraphBuilder(), tensor((480,), "int16")
    context = {"stacker_left_context": 1, "stacker_right_context": 0, "stacker_step": 2}
    outputs = [tensor((960,), "int16"), tensor((), "bool")]
    stacking = graph.model(
        *graph.operator("SignalStacker", [frame], outputs, num_channels=480, **context)
    )
    model = echo(1, 960, type="int16", has_state=True)
    found = list(qrt.Predictor(model, front_end=stacking, frame_hop=0.03).stream(sound(0.15)))
    assert [one.start for one in found] == [0, 0.06, 0.12]
    np.testing.assert_array_equal(found[2].outputs[0], sound(0.15)[3 * 480 :])
