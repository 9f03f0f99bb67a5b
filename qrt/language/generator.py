"""The Generator: a language model that is ready to continue a prompt."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import InputError, naming
from qrt.format import Source
from qrt.format.files import find_model
from qrt.language.config import read_config, with_template, with_tokenizer
from qrt.language.decoder import Decoder
from qrt.language.messages import read_messages
from qrt.language.prompt import Prompt, chat_prompts, encode_text
from qrt.language.sampling import Sampling
from qrt.language.schema import JsonConstraint, json_vocabulary
from qrt.language.stops import marker_ids, resolve_stops, until_text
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
    dropped_messages: int = 0  # the oldest ones, for which the context had no room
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
        template: a chat template in place of the model's: Jinja, or the path of a file with it.
        context: the most tokens that the KV cache holds. None is as many as the model's can.
        threads: how many cores to use. None uses as many as pay off.
        precision: "half" lets products with float32 weights round their factors to 16 bits.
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
        template: str | os.PathLike[str] | None = None,
        context: int | None = None,
        threads: int | None = None,
        precision: str = "float32",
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
                "precision": precision,
                "compiled": compiled,
            }
            self._decoder = Decoder(file, config.sliding_window, options, context)
        self._config = config if tokenizer is None else with_tokenizer(config, Path(tokenizer))
        if template is not None:
            self._config = with_template(self._config, template)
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
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Yield the ids that follow `ids`, until a stop token, `max_tokens` or a full cache.

        Args:
            temperature: 0 takes the likeliest token. This, `top_k` and `top_p` default to the
                container's, and to the likeliest token if it names none.
            repetition_penalty: above 1, tokens that the answer already has are less likely.
            stop: ids that end the answer and are not yielded, in place of the model's own.
        """
        prompt = _whole_numbers(ids, "ids")
        stops = self._stops[0] if stop is None else _whole_numbers(stop, "stop")
        sampling = self._config.sampling.overridden(temperature, top_k, top_p, repetition_penalty)
        _check_counts(max_tokens=max_tokens, seed=seed)
        self._check(prompt)
        answer, prompts = Answer(len(prompt)), [Prompt(prompt)]
        return self._generate(answer, prompts, max_tokens, sampling, seed, stops)

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        raw: bool = False,
        thinking: bool | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Collection[str] | None = None,
    ) -> Answer:
        """Yield the answer to a user's text, or to messages with a "role" and a "content".

        A content is a text, or a list of parts such as `{"type": "text", "text": "Hello"}`.
        When the context is full, before the answer or during it, the oldest turns are dropped.

        Args:
            raw: continue the text itself, without the chat template.
            thinking: whether the model reasons before it answers, if its template has a switch.
            json_schema: the answer is JSON that follows it.
            stop: texts that end the answer, as the model's stop tokens do.
        """
        _check_counts(max_tokens=max_tokens, seed=seed)
        sampling = self._config.sampling.overridden(temperature, top_k, top_p, repetition_penalty)
        thinking = _checked_thinking(thinking, raw=raw, is_json=json_schema is not None)
        prompts = self._prompts(prompt, raw, thinking)
        first = next(prompts)
        self._check(first.ids)
        answer = Answer(len(first.ids), dropped_messages=first.dropped_messages)
        stop_ids, stop_texts = self._stops
        constraint = None
        if json_schema is not None:
            # The model's stop texts would end the answer in the middle of a value.
            constraint, stop_texts = JsonConstraint(json_schema, self._json_vocabulary), []
        stop_texts = stop_texts + _texts(stop)
        # A special token has no text in the answer, so it is known by its id.
        controls = self._tokenizer.controls
        stop_ids = stop_ids | {controls[text] for text in stop_texts if text in controls}
        prompts = itertools.chain([first], prompts)

        def pieces() -> Iterator[str]:
            text = self._tokenizer.stream(
                self._generate(answer, prompts, max_tokens, sampling, seed, stop_ids, constraint),
                continues_text=raw or not self.has_template,
                shown=marker_ids(self._config, self._tokenizer),
            )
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
        if self._config.tokenizer:
            return resolve_stops(self._config, self._tokenizer)
        stops = self._config.stops
        return {stop[0] for stop in stops if isinstance(stop, tuple) and len(stop) == 1}, []

    @functools.cached_property
    def _json_vocabulary(self) -> Any:
        excluded = {*self._stops[0], *self._suppressed}
        return json_vocabulary(self._tokenizer, self._vocabulary, excluded)

    def _prompts(
        self, prompt: str | Sequence[Mapping[str, Any]], raw: bool, thinking: bool | None
    ) -> Iterator[Prompt]:
        if not raw:
            messages = read_messages(prompt)
            return chat_prompts(messages, self._tokenizer, self._config, thinking, self.capacity)
        if not isinstance(prompt, str):
            raise InputError("a raw prompt is one text, not a list of messages")
        return iter([Prompt(encode_text(prompt, self._tokenizer, self._config))])

    def _check(self, prompt: list[int]) -> None:
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) > self.capacity:
            is_limited = self.capacity < self._decoder.spec.capacity
            way_out = "give more context" if is_limited else "export the model with a longer cache"
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, but the model's KV cache holds "
                f"{self.capacity:,}: shorten it, or {way_out}"
            )
        if foreign := [id for id in prompt if not 0 <= id < self._vocabulary]:
            raise InputError(
                f"token {foreign[0]:,} is not among the model's {self._vocabulary:,}: "
                "the tokenizer may be another model's"
            )

    def _generate(
        self,
        answer: Answer,
        prompts: Iterable[Prompt],
        max_tokens: int | None,
        sampling: Sampling,
        seed: int | None,
        stops: Collection[int],
        constraint: JsonConstraint | None = None,
    ) -> Iterator[int]:
        """Each time that the cache is full, the answer goes on after the next of the prompts."""
        random, prompts = np.random.default_rng(seed), iter(prompts)
        sequence = self._decoder.begin(next(prompts).ids)
        while len(answer.tokens) != max_tokens:
            if len(sequence) > self.capacity:
                room = self.capacity - len(answer.tokens)
                shorter = next((each for each in prompts if len(each.ids) <= room), None)
                if shorter is None:
                    answer.finish_reason = "cache_full"
                    return
                answer.prompt_tokens = len(shorter.ids)
                answer.dropped_messages = shorter.dropped_messages
                sequence = self._decoder.begin(shorter.ids + answer.tokens)
            start = time.perf_counter()
            logits = self._decoder.logits(sequence)
            sampling.penalize(logits, answer.tokens)
            logits[self._suppressed] = -np.inf
            if constraint:
                constraint.mask(logits, stops)
            token = sampling.choose(logits, random)
            if token in stops:
                answer.finish_reason = "stop"
                return
            sequence.append(token)
            answer.tokens.append(token)
            if constraint:
                constraint.append(token)
            answer.seconds.append(time.perf_counter() - start)
            yield token
            if constraint and constraint.is_complete:
                answer.finish_reason = "stop"
                return
        answer.finish_reason = "max_tokens"


def _check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and not (isinstance(value, Integral) and value >= 0):
            raise InputError(f"{name} must be a whole number from 0 up, not {value!r}")


def _checked_thinking(thinking: bool | None, *, raw: bool, is_json: bool) -> bool | None:
    if thinking not in (None, True, False):
        raise InputError(f"thinking must be True, False or None, not {thinking!r}")
    if thinking is not None and raw:
        raise InputError("thinking is a switch of the chat template, which a raw prompt leaves out")
    if thinking and is_json:
        raise InputError("an answer that follows a JSON schema has no place for thinking")
    return None if thinking is None and not is_json else bool(thinking)


def _texts(stop: str | Collection[str] | None) -> list[str]:
    if stop is None:
        return []
    texts = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"stop must be texts that are not empty, not {stop!r}")
    return texts


def _whole_numbers(values: Iterable[int], name: str) -> list[int]:
    is_list = isinstance(values, Iterable) and not isinstance(values, (str, bytes))
    numbers = list(values) if is_list else []
    if not is_list or not all(isinstance(number, Integral) for number in numbers):
        raise InputError(f"{name} must be a flat list of token ids; `stream` takes text")
    return [int(number) for number in numbers]
