"""Text to the arrays that a model takes: token ids with their mask and the like, or a string."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from qrt.errors import Error, InputError, OptionError
from qrt.graph import Graph, Tensor, is_quantized
from qrt.io import text_files
from qrt.io.arrays import fit_type
from qrt.io.files import File, Line
from qrt.io.samples import Sample, TextStep
from qrt.io.spool import Spool
from qrt.io.text_layout import Role, TextLayout, find_layout
from qrt.runtime.values import as_input
from qrt.tokenizing.files import TokenizerFile
from qrt.tokenizing.tokenizer import Tokenizer

Arrays = dict[int, np.ndarray]  # by an input's position

_CHARACTERS_PER_TOKEN = 32  # more than any usual text has
_UNSETTLED_TOKENS = 64  # at the end of a prefix, which the rest of the text might change


@dataclass(eq=False)
class TextInputs:
    """How a model takes text. Nothing is looked into until a text comes."""

    graph: Graph
    indices: Sequence[int]  # of the inputs' tensors
    names: Sequence[Sequence[str]]  # all that each input goes by, the most telling first
    file: TokenizerFile | None  # None for a model whose one input is a string
    zeros: Collection[int] = ()  # the positions of inputs that the user wants left at zero
    padded_length: int | None = None  # where the model leaves the length free

    def takes(self, file: File | Path) -> bool:
        """Whether the file is text. Unless a tokenizer was asked for, one of numbers has ids."""
        file = File(file) if isinstance(file, Path) else file
        if not text_files.may_be_text(file.path) or (file.content is None and file.path.is_dir()):
            return False
        if self.file is None or not self.file.is_own:
            return True
        try:
            return not text_files.holds_numbers(file)
        except (Error, OSError):  # Reading it reports that.
            return True

    def is_among(self, files: Iterable[tuple[int, Path]]) -> bool:
        """Whether one of a run's files, which go to inputs by position, is text."""
        return any(self.takes(path) and at == self.position for at, path in files)

    @property
    def position(self) -> int:
        """Of the input that a text file is said to feed."""
        return self._layout.ids if self.file else 0

    @property
    def positions(self) -> list[int]:
        """Of all the inputs that a text feeds."""
        return list(self._layout.roles) if self.file else [0]

    @property
    def can_pad(self) -> bool:
        """Whether texts may be padded to any one length, with the same results."""
        return bool(self.file) and not self._layout.length and "mask" in self._layout.roles.values()

    def read_line(self, line: Line, sample: Sample) -> Arrays:
        arrays, is_cut = self._arrays(line.text, sample)
        if is_cut:
            sample.warnings.append(f"texts are cut to {self._limit}")
        return arrays

    def read_file(self, file: File, sample: Sample) -> Iterator[tuple[Arrays, TextStep]]:
        """A step for each text. All are read first, so that a bad line costs no work."""
        lines = Spool((line.number, line.text) for line in text_files.read_texts(file))
        if not lines:
            raise InputError("the file has no text")
        first_cut = cut = 0
        for at, (number, text) in enumerate(lines):
            arrays, is_cut = self._arrays(text, sample)
            if is_cut:
                first_cut, cut = first_cut or number, cut + 1
            is_last = at == len(lines) - 1
            if is_last and cut:
                sample.warnings.append(
                    f"{cut} of {len(lines)} texts {'is' if cut == 1 else 'are'} cut to "
                    f"{self._limit}, the first in line {first_cut}"
                )
            yield arrays, TextStep(at, is_last, line=number, text=text, truncated=is_cut)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self.file
        try:
            return self.file.open()
        except Error as error:
            raise OptionError(str(error)) from error

    @cached_property
    def _layout(self) -> TextLayout:
        fed = {at: index for at, index in enumerate(self.indices) if at not in self.zeros}
        return find_layout(self.graph, fed, self.names, self._tokenizer.frame.pad)

    @property
    def _limit(self) -> str:
        return f"the {self._layout.most_tokens} tokens that the model takes"

    def _tensor(self, position: int) -> Tensor:
        return self.graph.tensors[self.indices[position]]

    def _arrays(self, text: str, sample: Sample) -> tuple[Arrays, bool]:
        """And whether the text was cut."""
        if self.file is None:
            return {0: np.array([text.encode()], object).reshape(self._tensor(0).shape)}, False
        ids, is_cut = self._ids(text)
        layout, pad = self._layout, self._tokenizer.frame.pad
        if layout.vocabulary and (highest := max(ids, default=pad)) >= layout.vocabulary:
            raise OptionError(
                f"{self.file.name} gives the token {highest}, but the model has "
                f"{layout.vocabulary}: give the tokenizer that it was trained with"
            )
        places = np.arange(layout.length or max(self.padded_length or 1, len(ids)))
        values: dict[Role, np.ndarray] = {
            "ids": np.array(ids + [pad] * (len(places) - len(ids))),
            "mask": places < len(ids),
            "padding": places >= len(ids),
            "segments": np.zeros_like(places),
            "positions": places,
            "length": np.array([len(ids)]),
        }
        sample.assume(self._description)
        roles = layout.roles.items()
        return {at: _fitted(values[role], self._tensor(at)) for at, role in roles}, is_cut

    def _ids(self, text: str) -> tuple[list[int], bool]:
        """A text that is too long loses its end, and keeps the tokens that frame it."""
        assert self.file
        start, end, _ = self._tokenizer.frame
        text = text.lower() if self.file.lowercases else text
        if (most := self._layout.most_tokens) is None:
            return [*start, *self._tokenizer.encode([text]), *end], False
        room = most - len(start) - len(end)
        if room < 2:
            raise OptionError(
                f"input {self._tensor(self.position).name!r} has room for {most}, which is too "
                "few tokens for a text: see `qrt inspect` for another --signature"
            )
        # A tokenizer needs a hundred times a text's memory, so it sees only enough of a long one.
        size = _CHARACTERS_PER_TOKEN * (room + _UNSETTLED_TOKENS)
        ids = self._tokenizer.encode([text[:size]])
        while size < len(text) and len(ids) < room + _UNSETTLED_TOKENS:
            size *= 2
            ids = self._tokenizer.encode([text[:size]])
        return [*start, *ids[:room], *end], len(ids) > room

    @cached_property
    def _description(self) -> str:
        assert self.file
        roles = sorted(self._layout.roles.items())
        fed = ", ".join(f"{role} to {self._tensor(at).name!r}" for at, role in roles)
        origin = f"the model's own {self.file.name}" if self.file.is_own else self.file.name
        return f"text goes through {origin}: {fed}"


def _fitted(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    shaped = values.reshape(*tensor.shape[:-1], -1) if tensor.shape else values[0]
    if is_quantized(tensor):
        return as_input(shaped.astype(np.float32), tensor)
    return fit_type(np.asarray(shaped), tensor)
