"""Label files that programs write: JSON, Python literals, label maps and Ultralytics' YAML."""

from __future__ import annotations

import ast
import json
import re

from qrt.errors import InputError

Pairs = list[tuple[int, str]]  # classes and their names

INDEX_TITLES = ("classindex", "index", "idx", "classid", "labelid", "categoryid", "id")
NAME_TITLES = (
    *("displayname", "label", "name", "classname", "labelname", "categoryname", "class"),
    *("category", "labels", "names", "classnames", "classes", "categories"),
)

_LONGEST_LITERAL = 1 << 22  # Python's parser is not made for more
_LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?([\[{(]\s*(?:["'{]|\d+\s*:).*)""", re.DOTALL)
_HOLDERS = ("id2label", "names", "labels", "classes", "class_names", "categories")
_ITEM = re.compile(r"(?m)^\s*item\s*:?\s*\{")
_FIELD = re.compile(r"""\b(id|name|display_name)\s*:\s*(\d{1,9}|"[^"\n]*"|'[^'\n]*')""")
# The list or the mapping, up to the next key. "names:" may as well head a plain list.
_YAML_NAMES = re.compile(r"(?ms)^names:\s*(?:#[^\n]*\n\s*)?(?:[-\[{]|[ \t]\d+:).*?(?=^\w+:|\Z)")


def from_structured(text: str) -> Pairs | None:
    """None if the text is of none of these formats."""
    if literal := _LITERAL.match(text):
        return _from_value(_evaluate(literal[1]))
    if _ITEM.search(text):  # TensorFlow's label_map.pbtxt
        items = [_FIELD.findall(item) for item in _ITEM.split(text)[1:]]
        # Reversed, so that an item's own id prevails over those of its keypoints.
        return [_from_record({key: x.strip("\"'") for key, x in item[::-1]}) for item in items]
    names = _YAML_NAMES.search(text)
    return _from_yaml(names[0]) if names else None


def _from_yaml(text: str) -> Pairs:
    """Read as nodes, so that a name such as `no` stays text, and a repeated number is seen."""
    import yaml

    try:
        names = yaml.compose(text.expandtabs(), yaml.BaseLoader).value[0][1]
    except (yaml.YAMLError, RecursionError) as error:
        problem = getattr(error, "problem", error)
        raise InputError(f"its names are not YAML ({problem}): mend them") from error
    if isinstance(names, yaml.MappingNode):
        pairs = [(str(index.value), name.value) for index, name in names.value]
    elif isinstance(names, yaml.SequenceNode):
        pairs = [(str(index), name.value) for index, name in enumerate(names.value)]
    else:
        return []
    if not all(index.isdecimal() and isinstance(name, str) for index, name in pairs):
        raise InputError("as YAML, names are `- cat` or `0: cat`, with quotes if one has a colon")
    return [(int(index), name) for index, name in pairs if name]


def _evaluate(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(text[:_LONGEST_LITERAL].strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise InputError(
            f"it starts as JSON or Python does, but is neither ({error}): "
            "mend it, or write one name a line"
        ) from error


def _from_value(value: object) -> Pairs:
    """["cat"], {"0": "cat"}, or as Keras writes them: {"cat": 0} and {"0": ["n0212", "cat"]}."""
    if isinstance(value, dict):
        held = (value[key] for key in _HOLDERS if isinstance(value.get(key), (list, dict)))
        value = next(held, value)
    if not isinstance(value, (dict, list, tuple)):
        raise InputError('a set has no order: write a list, such as ["cat", "dog"]')
    pairs = []
    for entry in value.items() if isinstance(value, dict) else enumerate(value):
        match entry:
            case (index, str(name) | [*_, str(name)]) if str(index).isdecimal():
                pairs.append((int(index), name))
            case (str(name), int(index)) if index >= 0:
                pairs.append((index, name))
            case (int(index), dict(record)):
                pairs.append(_from_record({"id": index, **record}))
            case _:
                raise InputError('as JSON, labels are ["cat", ...] or {"0": "cat", ...}')
    return pairs


def _from_record(record: dict[str, object]) -> tuple[int, str]:
    fields = {str(key).replace("_", "").lower(): str(value) for key, value in record.items()}
    index = next((fields[title] for title in INDEX_TITLES if title in fields), "")
    name = next((fields[title] for title in NAME_TITLES if title in fields), "")
    if not (index.isdecimal() and name):
        raise InputError(f"each class needs a whole number as its id, and a name: {record}")
    return int(index), name
