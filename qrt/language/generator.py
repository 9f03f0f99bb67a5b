"""The Generator: a language model that is ready to continue a prompt."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

import numpy as np

from qrt.errors import InputError, naming
from qrt.format import Source
from qrt.format.files import find_model
from qrt.language.config import read_config, with_tokenizer
from qrt.language.decoder import Decoder
from qrt.language.prompt import Message, encode_chat, encode_text
from qrt.language.sampling import Sampling
from qrt.language.stops import resolve_stops, until_text
from qrt.numerics import GENERATING
from qrt.runtime.precompiled import Paths
from qrt.tokenizing.tokenizer import Tokenizer, open_tokenizer


@dataclass
class Answer(Iterator[str]):
    """Yields text as it is generated. Its fields describe what has come so far."""

    prompt_tokens: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "max_tokens" or "cache_full"
    seconds: list[float] = field(default_factory=list, repr=False)  # that each token took
    _pieces: Iterator[str] = field(default=iter(()), repr=False, compare=False)

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece


class Generator:
    """Generates with a .litertlm, a MediaPipe .task or a .tflite, given as a path or as bytes.

    The KV cache is kept between calls, so only the part of a prompt that is new is computed.

    Args:
        tokenizer: a tokenizer.json, a SentencePiece model, or a Hugging Face folder with one.
            It takes the place of the container's.
        context: the most tokens that the KV cache holds. None is as many as the model's can.
        threads: how many cores to use. None uses as many as pay off.
        jit: False runs the NumPy kernels.
        compiled: a file that `qrt compile` made from this model, to run in place of the JIT.
    """

    capacity: int
    """How many tokens the KV cache holds: those of the prompt and of the answer together."""

    has_template: bool
    """Whether the model says how a conversation is written."""

    def __init__(
        self,
        model: Source,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        context: int | None = None,
        threads: int | None = None,
        jit: bool = True,
        compiled: Paths | None = None,
    ) -> None:
        with naming(os.fspath(model)) if isinstance(model, (str, os.PathLike)) else nullcontext():
            file = find_model(model)
            config = read_config(file.parts)
            options = {
                "threads": threads,
                "jit": jit,
                "numerics": GENERATING.name,
                "compiled": compiled,
            }
            self._decoder = Decoder(file, config.sliding_window, options, context)
        self._config = config if tokenizer is None else with_tokenizer(config, Path(tokenizer))
        self._tokenizer_name = "the model's tokenizer" if tokenizer is None else tokenizer
        self._vocabulary = self._decoder.spec.vocabulary
        self._suppressed = [id for id in config.suppressed if 0 <= id < self._vocabulary]
        self.capacity = self._decoder.capacity
        self.has_template = bool(self._config.template or self._config.affixes)

    def tokens(
        self,
        ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Yield the ids that follow `ids`, until a stop token, `max_tokens` or a full cache.

        Args:
            temperature: 0 takes the likeliest token. This, `top_k` and `top_p` default to the
                container's, and to the likeliest token if it names none.
            stop: ids that end the answer and are not yielded, in place of the model's own.
        """
        prompt = _whole_numbers(ids, "ids")
        stops = self._stops[0] if stop is None else _whole_numbers(stop, "stop")
        sampling = self._config.sampling.overridden(temperature, top_k, top_p)
        self._check(prompt, max_tokens, seed)
        return self._generate(Answer(len(prompt)), prompt, max_tokens, sampling, seed, stops)

    def stream(
        self,
        prompt: str | Sequence[Message],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Collection[str] | None = None,
    ) -> Answer:
        """Yield the answer to a user's text, or to messages with a "role" and a "content".

        Args:
            raw: continue the text itself, without the chat template.
            stop: texts that end the answer, as the model's stop tokens do. With `()`, none does.
        """
        if raw and isinstance(prompt, str):
            ids = encode_text(prompt, self._tokenizer, self._config)
        elif raw:
            raise InputError("a raw prompt is one text, not a list of messages")
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = encode_chat(messages, self._tokenizer, self._config)
        stop_ids, stop_texts = self._stops_with(stop)
        sampling = self._config.sampling.overridden(temperature, top_k, top_p)
        self._check(ids, max_tokens, seed)
        answer = Answer(len(ids))

        def pieces() -> Iterator[str]:
            tokens = self._generate(answer, ids, max_tokens, sampling, seed, stop_ids)
            text = self._tokenizer.stream(tokens, continues_text=raw or not self.has_template)
            if (yield from until_text(text, stop_texts)):
                answer.finish_reason = "stop"

        answer._pieces = pieces()
        return answer

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if not self._config.tokenizer:
            raise InputError(
                "the model comes without a tokenizer: name its tokenizer.json or SentencePiece "
                "model with --tokenizer, or with tokenizer= in Python"
            )
        with naming(self._tokenizer_name):
            return open_tokenizer(self._config.tokenizer, self._config.bytes_as_characters)

    @functools.cached_property
    def _stops(self) -> tuple[set[int], list[str]]:
        stops = self._config.stops
        if self._config.tokenizer:
            return resolve_stops(stops, self._tokenizer)
        return {stop[0] for stop in stops if isinstance(stop, tuple) and len(stop) == 1}, []

    def _stops_with(self, stop: str | Collection[str] | None) -> tuple[set[int], list[str]]:
        if stop is None:
            return self._stops
        texts = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"stop must be texts that are not empty, not {stop!r}")
        return (self._stops[0], self._stops[1] + texts) if texts else (set(), [])

    def _check(self, prompt: list[int], max_tokens: int | None, seed: int | None) -> None:
        for name, value in ("max_tokens", max_tokens), ("seed", seed):
            if value is not None and not (isinstance(value, Integral) and value >= 0):
                raise InputError(f"{name} must be a whole number from 0 up, not {value!r}")
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) > self.capacity:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, but the model's KV cache holds "
                f"{self.capacity:,}: shorten it, or export the model with a longer cache"
            )
        if foreign := [id for id in prompt if not 0 <= id < self._vocabulary]:
            raise InputError(
                f"token {foreign[0]:,} is not among the model's {self._vocabulary:,}: "
                "the tokenizer may be another model's"
            )

    def _generate(
        self,
        answer: Answer,
        prompt: list[int],
        max_tokens: int | None,
        sampling: Sampling,
        seed: int | None,
        stops: Collection[int],
    ) -> Iterator[int]:
        random, sequence = np.random.default_rng(seed), self._decoder.begin(prompt)
        while len(answer.tokens) != max_tokens:
            if len(sequence) > self.capacity:
                answer.finish_reason = "cache_full"
                return
            start = time.perf_counter()
            logits = self._decoder.logits(sequence)
            logits[self._suppressed] = -np.inf
            token = sampling.choose(logits, random)
            if token in stops:
                answer.finish_reason = "stop"
                return
            sequence.append(token)
            answer.tokens.append(token)
            answer.seconds.append(time.perf_counter() - start)
            yield token
        answer.finish_reason = "max_tokens"


def _whole_numbers(values: Iterable[int], name: str) -> list[int]:
    is_list = isinstance(values, Iterable) and not isinstance(values, (str, bytes))
    numbers = list(values) if is_list else []
    if not is_list or not all(isinstance(number, Integral) for number in numbers):
        raise InputError(f"{name} must be a flat list of token ids; `stream` takes text")
    return [int(number) for number in numbers]
