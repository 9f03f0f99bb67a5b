"""Lines of text as the samples of a language model with a KV cache.

Its weights are fitted on the prefill, which takes many tokens in one run, and the other
signatures share them. It is judged as it generates: on the logits of each next token.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qrt.errors import InputError, ModelError, UnsupportedError, naming
from qrt.format.files import ModelFile
from qrt.graph import Model
from qrt.io.files import File
from qrt.io.spool import Spool
from qrt.io.text_files import read_texts
from qrt.language.config import read_config
from qrt.language.decoder import Decoder
from qrt.language.inputs import Inputs
from qrt.language.prompt import encode_text
from qrt.language.signatures import ROLES, DecoderSpec, decoder_spec
from qrt.language.steps import Step
from qrt.numerics import GENERATING
from qrt.optimize.quantizing.answers import Findings, tally_classes
from qrt.optimize.quantizing.quality import Kind, OutputQuality, Quality
from qrt.optimize.quantizing.samples import Progress, Samples, held_out_among
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import spread
from qrt.tokenizing.tokenizer import Tokenizer, open_tokenizer

_MOST_FITTED_TOKENS, _MOST_CHECKED_TOKENS = 16384, 1024
_MOST_LINES = 2048  # that are tokenized, from all over the files
_MOST_CHARACTERS = 8192  # of a line


def spec_if_decoder(model: Model) -> DecoderSpec | None:
    try:
        return decoder_spec(model)
    except (ModelError, UnsupportedError):
        return None


class Corpus:
    """The tokens of the lines that calibrate, and of those that are held out."""

    def __init__(
        self, model: LoadedModel, spec: DecoderSpec, paths: Sequence[Path], progress: Progress
    ) -> None:
        self._model, self._spec, self._progress = model, spec, progress
        self._config = read_config(model.file.parts)
        self._options = {"threads": model.options.threads, "jit": model.options.jit}
        self._prefill = max(spec.forwards, key=lambda forward: forward.length)
        tokenizer, texts = self._tokenizer(), Spool(_texts_in(paths))
        chosen = (texts[at][:_MOST_CHARACTERS] for at in spread(range(len(texts)), _MOST_LINES))
        lines = list(filter(None, (encode_text(x, tokenizer, self._config) for x in chosen)))
        if not lines:
            raise InputError(f"{paths[0]} has no text")
        if (highest := max(map(max, lines))) >= spec.vocabulary:
            raise InputError(
                f"the tokenizer gives the token {highest}, but the model has {spec.vocabulary}: "
                "give the tokenizer that it was trained with"
            )
        held_out = set(held_out_among(range(len(lines))))
        others = [line for at, line in enumerate(lines) if at not in held_out]
        self.calibrating = _within(others or lines, _MOST_FITTED_TOKENS)
        checked = [lines[at][: spec.capacity] for at in sorted(held_out)]
        self.held_out = _within(checked, _MOST_CHECKED_TOKENS)

    def prefills(self) -> Samples:
        """Each starts from an empty cache. Lines follow each other, so that none is padding."""
        forward, spec = self._prefill, self._spec
        inputs = Inputs(spec, self._model.file, self._config.sliding_window, self._options)
        signature = self._model.model.signatures[forward.key]
        order = self._model.model.graphs[signature.graph].inputs
        names = sorted(signature.inputs, key=lambda name: order.index(signature.inputs[name]))
        tokens = np.concatenate(self.calibrating)
        windows = np.resize(tokens, (-(-len(tokens) // forward.length), forward.length))
        # The caches and the masks are large, and the same each time.
        shared = {name: np.zeros(x.shape, x.dtype) for name, x in forward.cache.items()}
        runs = []
        for window in windows.tolist():
            arrays = inputs.of(Step(forward, 0, tuple(window)), spec.capacity) | shared
            shared |= {name: x for name, x in arrays.items() if "mask" in ROLES.get(name, "")}
            runs.append([arrays[name] for name in names])
        options = replace(self._model.options, signature=forward.key)
        return Samples(runs, range(len(runs)), options, False, {}, self._progress)

    def judged(self, quantized: ModelFile) -> tuple[Quality, list[float]]:
        """And the median time of a token, in the float model and in this one."""
        options = self._options | {"numerics": GENERATING.name}
        window, files = self._config.sliding_window, (self._model.file, quantized)
        decoders = [Decoder(file, window, options) for file in files]
        output = OutputQuality("logits", Kind.LOGITS)
        times: list[list[float]] = [[], []]
        with self._progress(self.held_out, len(self.held_out), "checking") as lines:
            for line in lines:
                runs = (_logits(decoder, line, own) for decoder, own in zip(decoders, times))
                for expected, found in zip(*runs):
                    # Adding one number to all logits changes no probability.
                    output.deviation.add(expected - expected.mean(), found - found.mean())
                    tally_classes(output.classes, expected, found, least_lead=0)
        return Quality([output], Findings(0)), list(map(statistics.median, times))

    def _tokenizer(self) -> Tokenizer:
        if given := self._model.input_options.tokenizer:
            return given.open()
        if not self._config.tokenizer:
            raise InputError("the model has no tokenizer for this text: add --tokenizer")
        return open_tokenizer(self._config.tokenizer, self._config.bytes_as_characters)


def _texts_in(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        with naming(path):
            yield from (line.text for line in read_texts(File(path)) if line.text)


def _within(lines: Sequence[list[int]], most_tokens: int) -> list[list[int]]:
    """Lines from all over, with about that many tokens."""
    count = len(lines) * most_tokens // sum(map(len, lines))
    return [line[:most_tokens] for line in spread(lines, max(count, 1))]


def _logits(decoder: Decoder, tokens: list[int], times: list[float]) -> Iterator[np.ndarray]:
    """After each token."""
    sequence = decoder.begin(tokens[:1])
    for at, token in enumerate(tokens):
        if at:
            sequence.append(token)
        start = time.perf_counter()
        logits = decoder.logits(sequence)
        times.append(time.perf_counter() - start)
        yield logits
