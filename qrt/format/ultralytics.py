"""What an Ultralytics export says about itself, in a file zipped onto the model."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrt.errors import ModelError

_LARGEST = 1 << 22  # Python's parser is not made for more


@dataclass(frozen=True)
class Export:
    names: Mapping[int, str]
    task: str = "detect"  # or "segment", "pose", "obb", "classify"
    keypoints: tuple[int, int] = (0, 0)  # of a pose: how many, and the values for each
    is_detr: bool = False
    is_end_to_end: bool = False  # or has NMS built in


def is_export_file(name: str) -> bool:
    return name.endswith(("metadata.json", "meta.txt"))


def read_export(files: Mapping[str, bytes]) -> Export | None:
    """Newer exports hold JSON in metadata.json. Older ones hold a Python literal in temp_meta.txt
    or meta.txt, which their TFLITE_METADATA lists as if it were labels."""
    for name in files:
        if not is_export_file(name):
            continue
        fields = _parse(files[name], is_json=name.endswith(".json"))
        if isinstance(fields, dict) and {"names", "stride"} <= fields.keys():
            try:
                return _export(fields)
            except (TypeError, ValueError, AttributeError) as error:
                raise ModelError(f"the model's {name} cannot be read: {error}") from error
    return None


def _parse(data: bytes, is_json: bool) -> object:
    """None for a file that only shares the name."""
    try:
        return json.loads(data) if is_json else ast.literal_eval(data[:_LARGEST].decode())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _export(fields: dict[str, Any]) -> Export:
    names = fields["names"]
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    task = str(fields.get("task", "detect"))
    count, values = fields.get("kpt_shape", (17, 3)) if task == "pose" else (0, 0)
    is_detr = "detr" in f"{fields.get('head')} {fields.get('description', '')[:24]}".lower()
    is_end_to_end = bool(fields.get("end2end") or (fields.get("args") or {}).get("nms"))
    by_index = {int(at): str(name) for at, name in pairs}
    return Export(by_index, task, (int(count), int(values)), is_detr, is_end_to_end)
