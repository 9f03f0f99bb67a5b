"""Hold `qrt run` on Ultralytics exports against the `ultralytics` package. See clients.py.

That package and its models are AGPL, so it runs in a process of its own, on its own two photos, and
the models are the caller's.
"""

from __future__ import annotations

import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]

THRESHOLD = 0.3
# Each looks this far below the threshold, so that a box at the threshold finds its twin.
MOST_SCORE_GAP = 0.001
LEAST_OVERLAP, MOST_KEYPOINT_GAP = 0.99, 0.002
LEAST_MASK_OVERLAP = 0.98

Found = tuple[np.ndarray, np.ndarray | None]  # an object's row, and its mask


def use_qrts_kernels() -> None:
    """So that only preparing and decoding can differ: kernels are for `qrt compare` to check.
    Ultralytics also truncates a quantized input, where this rounds it."""
    import qrt.interpreter

    qrt.interpreter.install()
    litert = importlib.import_module("ai_edge_litert.interpreter")

    class Interpreter(litert.Interpreter):
        def get_input_details(self) -> list[dict]:
            return [details | {"dtype": np.float32} for details in super().get_input_details()]

        def set_tensor(self, index: int, value: np.ndarray) -> None:
            (details,) = super().get_input_details()
            scale, zero_point = details["quantization"]
            stored = np.rint(value / scale + zero_point) if scale else value
            super().set_tensor(index, stored.astype(details["dtype"]))

    litert.Interpreter = Interpreter


def predict(model: str, destination: str) -> None:
    """In the peer's Python: for each photo, rows of corners, score, class and any keypoints, and
    any masks."""
    use_qrts_kernels()
    from ultralytics import ASSETS, YOLO

    detector, found = YOLO(model), {}
    for photo in sorted(ASSETS.glob("*.jpg")):
        (result,) = detector(
            photo, conf=THRESHOLD - MOST_SCORE_GAP, retina_masks=True, verbose=False
        )
        columns = [result.boxes.data.numpy()]
        if result.keypoints is not None:
            columns.append(result.keypoints.xyn.flatten(1).numpy())
        masks = result.masks.data.numpy() > 0 if result.masks is not None else []
        found[str(photo)] = list(zip_longest(np.hstack(columns), masks))
    Path(destination).write_bytes(pickle.dumps(found))


def output_of(*command: object, **environment: str) -> str:
    environment["PYTHONPATH"] = str(ROOT)
    child = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    if child.returncode:
        sys.exit(f"{command[0]} failed:\n{child.stderr}")
    return child.stdout


def qrt_objects(model: Path, photo: str) -> list[Found]:
    from pycocotools.mask import decode

    flags = "--json", "--threshold", THRESHOLD - MOST_SCORE_GAP
    text = output_of(sys.executable, "-m", "qrt", "run", model, photo, *flags)
    (prediction,) = json.loads(text)["predictions"]
    rows = [[*box["pixels"], box["score"], box["index"]] for box in prediction["boxes"]]
    for row, pose in zip(rows, prediction.get("poses", [])):
        row += np.clip([(point["x"], point["y"]) for point in pose], 0, 1).ravel().tolist()
    masks = [decode(mask) > 0 for mask in prediction.get("masks", [])]
    # Ultralytics drops a box whose mask is empty.
    return [
        (np.array(x), mask) for x, mask in zip_longest(rows, masks) if mask is None or mask.any()
    ]


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Intersection over union, or 0 between classes."""
    shared = (np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    union = (a[2:4] - a[:2]).prod() + (b[2:4] - b[:2]).prod() - shared
    return float(shared / union) if a[5] == b[5] else 0.0


def mask_overlap(a: np.ndarray | None, b: np.ndarray | None) -> float:
    if a is None or b is None:
        return float(a is b)
    return np.count_nonzero(a & b) / np.count_nonzero(a | b)


def gap(one: Found, other: Found) -> tuple[float, ...]:
    """How their boxes and their masks overlap, and how far their scores and keypoints are apart."""
    (a, its_mask), (b, other_mask) = one, other
    keypoints = np.abs(a[6:] - b[6:]).max(initial=0)
    return overlap(a, b), mask_overlap(its_mask, other_mask), abs(a[4] - b[4]), keypoints


def gaps(objects: list[Found], others: list[Found]) -> list[tuple[float, ...]]:
    """From each object above the threshold to its twin. None of the others is the twin of two."""
    found, left = [], dict(enumerate(others))
    for one in (one for one in objects if one[0][4] >= THRESHOLD):
        # Boxes that reach past the picture are cut to the same edges, and a quantized model gives
        # them the same score too. Only their masks tell them apart.
        near = [at for at in left if overlap(one[0], left[at][0]) >= LEAST_OVERLAP]
        each = {at: gap(one, left[at]) for at in near} or {None: (0, 0, 1, 0)}
        twin = max(each, key=lambda at: np.dot(each[at], (1, 1, -1, -1)))
        found.append(each[twin])
        left.pop(twin, None)
    return found


def compare(python: str, model: Path) -> bool:
    """A model that finds nothing proves nothing, so it fails."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "objects.pickle")
        quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": folder}
        output_of(python, __file__, model, results, **quiet)
        peer = pickle.loads(results.read_bytes())
    theirs, ours = [], []
    for photo, want in peer.items():
        got = qrt_objects(model, photo)
        theirs += gaps(want, got)
        ours += gaps(got, want)
    overlaps, masks, scores, keypoints = np.transpose(theirs + ours or [(0, 0, 0, 0)])
    has_masks = any(mask is not None for want in peer.values() for _, mask in want)
    matches = (
        overlaps.min() >= LEAST_OVERLAP
        and masks.min() >= LEAST_MASK_OVERLAP
        and scores.max() <= MOST_SCORE_GAP
        and keypoints.max() <= MOST_KEYPOINT_GAP
    )
    print(
        f"{model.name} {'matches' if matches else 'DIFFERS'}: {len(ours)} boxes beside "
        f"{len(theirs)}, IoU from {overlaps.min():.3f}, scores off by {scores.max():.3f}"
        + (f", keypoints by {keypoints.max():.3f}" if keypoints.any() else "")
        + (f", masks' IoU from {masks.min():.3f}" if has_masks else ""),
        flush=True,
    )
    return bool(matches)


if __name__ == "__main__":
    predict(*sys.argv[1:])
