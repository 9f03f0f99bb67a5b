"""Run real packages that use tflite-runtime or LiteRT, unchanged, on that peer and on this qrt.

Prints how far their results differ and how long each took, and exits non-zero on a mismatch.
The packages go into an environment of their own, since some of their models may not be passed on.
It needs Python 3.10 or 3.11 on Linux, as tflite-runtime does.

    python tools/clients.py
    python tools/clients.py --env ~/qrt-clients birdnetlib

--yolo holds qrt's decoding of Ultralytics exports against the `ultralytics` package instead:

    python tools/clients.py --yolo yolo11n_int8.tflite --yolo-python ~/ultralytics/bin/python
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
import venv
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]

# Installed without their declared dependencies, which would bring in TensorFlow.
PACKAGES = ["openwakeword==0.5.1", "birdnetlib==0.18.1", "basic-pitch==0.4.0"]
DEPENDENCIES = [
    *("numpy<2", "tflite-runtime==2.14.0", "librosa", "audioread", "resampy", "pydub", "tqdm"),
    *("matplotlib", "requests", "scikit-learn", "onnxruntime", "mir_eval", "pretty_midi"),
    "ai-edge-quantizer==0.10.0",
]

TOLERANCE = 1e-3  # of each result's largest magnitude, as float sums are taken in other orders
REPEATS = 3

Results = dict[str, np.ndarray]


def melody(rate: int, seconds: int) -> np.ndarray:
    """Plucked notes with overtones, bird-like chirps and a little noise, as 16-bit samples."""
    rng, t = np.random.default_rng(0), np.arange(rate // 2) / rate
    notes = [
        sum(np.sin(2 * np.pi * 440 * 2 ** (step / 12) * k * t) / k**2 for k in (1, 2, 3))
        * np.exp(-4 * t)
        + 0.3 * np.sin(2 * np.pi * (3500 * t + 40 * np.sin(60 * t))) * (t < 0.2)
        for step in rng.integers(-12, 12, 2 * seconds)
    ]
    signal = np.concatenate(notes)
    return (10_000 * signal + rng.normal(0, 200, signal.size)).astype(np.int16)


def recording(folder: Path, rate: int, seconds: int) -> str:
    path = str(folder / "melody.wav")
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(melody(rate, seconds).astype("<i2").tobytes())
    return path


def openwakeword(folder: Path) -> Callable[[], Results]:
    """Eight seconds, streamed in frames of 80 ms through all its wake words."""
    from openwakeword import Model

    np.random.seed(0)  # it fills its buffers with noise
    model, frames = Model(), melody(16_000, 8).reshape(-1, 1280)

    def work() -> Results:
        scores = [list(model.predict(frame).values()) for frame in frames]
        return {
            "scores": np.array(scores),
            "spectrogram": model.preprocessor.melspectrogram_buffer,
            "embeddings": model.preprocessor.feature_buffer,
        }

    return work


def birdnetlib(folder: Path) -> Callable[[], Results]:
    """Twelve seconds: the species of a place, detections and embeddings."""
    from birdnetlib import Recording
    from birdnetlib.analyzer import Analyzer

    analyzer, path = Analyzer(), recording(folder, 48_000, 12)

    def work() -> Results:
        clip = Recording(analyzer, path, lat=42.5, lon=-76.5, week_48=20, min_conf=0.01)
        clip.analyze()
        clip.extract_embeddings()
        return {
            "local species": np.sort(analyzer.custom_species_list),
            "species": np.array([found["label"] for found in clip.detections]),
            "confidence": np.array([found["confidence"] for found in clip.detections]),
            "embeddings": np.array([part["embeddings"] for part in clip.embeddings]),
        }

    return work


def basic_pitch(folder: Path) -> Callable[[], Results]:
    """Eight seconds, transcribed to notes."""
    from basic_pitch import ICASSP_2022_MODEL_PATH
    from basic_pitch.inference import Model, predict

    model, path = Model(ICASSP_2022_MODEL_PATH), recording(folder, 22_050, 8)
    if model.model_type is not Model.MODEL_TYPES.TFLITE:
        raise RuntimeError(f"basic-pitch chose {model.model_type}")

    def work() -> Results:
        activations, _, notes = predict(path, model)
        return {**activations, "pitches": np.array([note[2] for note in sorted(notes)])}

    return work


def ai_edge_quantizer(folder: Path) -> Callable[[], Results]:
    """Calibrates the float demo on 200 digits, which reads every tensor after each run."""
    from ai_edge_quantizer import quantizer, recipe
    from sklearn.datasets import load_digits

    images = (load_digits().images[:200, None, :, :, None] / 8 - 1).astype(np.float32)
    samples = {"serving_default": [{"image": image} for image in images]}

    def work() -> Results:
        tool = quantizer.Quantizer(str(ROOT / "models/digits_float32.tflite"))
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        ranges = dict(sorted(tool.calibrate(samples, num_threads=1).items()))
        bounds = [[np.min(found["min"]), np.max(found["max"])] for found in ranges.values()]
        return {"tensors": np.array(list(ranges)), "ranges": np.array(bounds)}

    return work


CLIENTS = {
    client.__name__: client for client in (openwakeword, birdnetlib, basic_pitch, ai_edge_quantizer)
}


def peer_of(client: str) -> str:
    return "ai_edge_litert" if client == "ai_edge_quantizer" else "tflite_runtime"


def measure(client: str, runtime: str, folder: Path) -> None:
    """In the clients' environment: save the first results, and the best time of the later runs."""
    if runtime == "qrt":
        import qrt.interpreter

        qrt.interpreter.install()
    work = CLIENTS[client](folder)
    results, seconds = work(), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    used = sys.modules[f"{peer_of(client)}.interpreter"].__name__
    if used.startswith("qrt") != (runtime == "qrt"):
        raise RuntimeError(f"{client} ran on {used}, not on {runtime}")
    np.savez(folder / f"{runtime}.npz", seconds=min(seconds), **results)


def install(environment: Path) -> Path:
    python, done = environment / "bin" / "python", environment / "installed.txt"
    wanted = " ".join(PACKAGES + DEPENDENCIES)
    if not done.exists() or done.read_text() != wanted:
        if not python.exists():
            venv.create(environment, with_pip=True)
        pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--editable", ROOT, *DEPENDENCIES], check=True)
        subprocess.run([*pip, "install", "--no-deps", *PACKAGES], check=True)
        done.write_text(wanted)
    return python


def run_on(python: Path, client: str, runtime: str) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, __file__, client, "--measure", runtime, folder]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{client} failed on {runtime}:\n{child.stderr}")
        with np.load(Path(folder, f"{runtime}.npz")) as archive:
            return dict(archive)


def difference(got: np.ndarray, want: np.ndarray) -> float:
    """As a share of the largest magnitude. An empty result proves nothing, so it fails."""
    if got.shape != want.shape or not want.size:
        return np.inf
    if want.dtype.kind != "f":
        return 0.0 if (got == want).all() else np.inf
    return float(np.abs(got - want).max() / np.abs(want).max())


def compare(python: Path, client: str) -> bool:
    peer, ours = run_on(python, client, "peer"), run_on(python, client, "qrt")
    theirs, mine = (1e3 * float(results.pop("seconds")) for results in (peer, ours))
    times = f"qrt {mine:.0f} ms, {peer_of(client)} {theirs:.0f} ms"
    print(f"{client}: {times}, ratio {mine / theirs:.2f}")
    gaps = {name: difference(ours[name], want) for name, want in peer.items()}
    for name, gap in gaps.items():
        verdict = "matches" if gap <= TOLERANCE else "DIFFERS"
        print(f"  {name}{list(peer[name].shape)} {verdict}, off by {gap:.1e}", flush=True)
    return all(gap <= TOLERANCE for gap in gaps.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clients", nargs="*", help=f"any of {', '.join(CLIENTS)}; all by default")
    parser.add_argument("--env", type=Path, default=ROOT / ".venv-clients", help="where to install")
    parser.add_argument("--yolo", nargs="+", type=Path, metavar="MODEL", help="trained on COCO")
    parser.add_argument(
        "--yolo-python", default=sys.executable, help="one that has ultralytics and qrt"
    )
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.clients) - set(CLIENTS):
        parser.error(f"there is no client {unknown.pop()}: choose from {', '.join(CLIENTS)}")
    if args.measure:
        measure(args.clients[0], args.measure[0], Path(args.measure[1]))
        return
    if args.yolo:
        import yolo_client

        matched = [yolo_client.compare(args.yolo_python, model) for model in args.yolo]
        sys.exit(not all(matched))
    python = install(args.env.absolute())
    matched = [compare(python, client) for client in args.clients or CLIENTS]
    sys.exit(not all(matched))


if __name__ == "__main__":
    main()
