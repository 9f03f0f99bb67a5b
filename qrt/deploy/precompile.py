"""`qrt compile` as a function: every plan that a run may ask for, ahead of time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from qrt.bundle.bundle import Bundle
from qrt.bundle.image import OVER_CAPACITY, WRONG_GUESS
from qrt.bundle.keys import model_key
from qrt.bundle.request import Bucket, Request, initializing_request, largest
from qrt.bundle.store import Store
from qrt.bundle.target import BEST_FIRST, Target
from qrt.compiler.pipeline import compile
from qrt.deploy import shapes as declaring
from qrt.deploy.entries import (
    Entry,
    entries_with,
    generator_entries,
    plain_entries,
    supported_signatures,
)
from qrt.deploy.shapes import Declared, Span, Spans
from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from qrt.format import Source, load
from qrt.format.files import find_model
from qrt.graph import Model
from qrt.graph.batches import find_batch
from qrt.graph.calls import reachable_initializers
from qrt.numerics import FLOAT32
from qrt.planning.configure import configure
from qrt.runtime.dispatch import is_free, require_no_state
from qrt.runtime.misfits import blaming_inputs
from qrt.runtime.replanning import enlarged_requests


@dataclass(frozen=True)
class Coverage:
    """What to plan for, beyond every signature at the file's own shapes."""

    numerics: Sequence[str] = ("default",)
    precisions: Sequence[str] = (FLOAT32,)
    shapes: Sequence[Declared] = ()
    outputs: Sequence[str | int] = ()
    feedback: Mapping[str, str] = field(default_factory=dict)


def precompile(
    source: Source, targets: Sequence[Target], coverage: Coverage, notes: list[str]
) -> dict[Model, list[Bundle]]:
    """For each model of the source that a run needs, a Bundle for each target.

    What is left out, and may be missed, is added to `notes`.
    """
    in_order = [x for best in BEST_FIRST for x in dict.fromkeys(targets) if x.name == best.name]
    bundles = {}
    for model, requests in _requests(source, coverage, notes).items():
        store = Store()  # Targets that pack a constant alike share it.
        bundles[model] = [_bundle(model, requests, target, store) for target in in_order]
    return bundles


def _requests(source: Source, coverage: Coverage, notes: list[str]) -> dict[Model, list[Request]]:
    model = load(source)
    entries = generator_entries(find_model(source), model)
    keys = supported_signatures(model, notes, may_be_none=bool(entries))
    for numerics in sorted(set(coverage.numerics)):
        entries += plain_entries(model, keys, numerics)
        if coverage.outputs or coverage.feedback:
            entries += entries_with(model, keys, numerics, coverage.outputs, coverage.feedback)
    if not coverage.shapes:
        notes += declaring.placeholder_notes(x for entry in entries for x in entry.inputs)
    models = {model_key(entry.model): entry.model for entry in entries}
    requests: dict[Model, list[Request]] = {model: [] for model in models.values()}
    for entry, request in _at_shapes(entries, coverage.shapes):
        graphs = reachable_initializers(entry.model, request.graph)
        initializers = (initializing_request(at, request.numerics) for at in graphs)
        each = (request._replace(precision=x) for x in sorted(set(coverage.precisions)))
        requests[models[model_key(entry.model)]] += [*initializers, *each]
    return {model: [*dict.fromkeys(own)] for model, own in requests.items()}


def _at_shapes(
    entries: Sequence[Entry], declared: Sequence[Declared]
) -> Iterator[tuple[Entry, Request]]:
    """A declared shape is for each entry that can take it, and at least one must."""
    used: set[Declared] = set()
    errors: dict[Declared, Error] = {}
    # A graph comes under its signature, as the first graph, and as the drop-in runs it.
    for entry in {(x.model, x.request): x for x in entries}.values():
        found = []
        for spans, sources in declaring.combined(declared, entry.inputs, entry.names):
            try:
                found += declaring.buckets(_as_planned(entry, spans))
                used.update(sources)
            except (InputError, ModelError) as error:
                errors |= dict.fromkeys(sources, error)
        # The file's own shapes may be mere placeholders.
        if not found or _takes(entry, entry.request.shapes):
            yield entry, entry.request
        yield from ((entry, entry.request._replace(shapes=bucket)) for bucket in found)
    for unused in (x for x in declared if x not in used):
        lacking = declaring.no_such_input([tensor for x in entries for tensor in x.inputs])
        raise InputError(f"--shape {unused}: {errors.get(unused, lacking)}")


def _as_planned(entry: Entry, spans: Spans) -> Spans:
    """Those of one sample, where a run would take a batch sample by sample."""
    batch = find_batch(declaring.highest(spans), entry.inputs)
    if batch and not (is_free(batch, entry.inputs) and _takes(entry, declaring.highest(spans))):
        require_no_state(entry.model, entry.request, batch)
        spans = tuple(
            (Span(1, 1), *x[1:]) if at in batch.positions else x for at, x in enumerate(spans)
        )
    # A plan for a range that the graph cannot take would only fail its guards.
    for shapes in dict.fromkeys([declaring.highest(spans), declaring.lowest(spans)]):
        with blaming_inputs(entry.inputs, shapes):
            _try_shapes(entry, shapes)
    return spans


def _try_shapes(entry: Entry, shapes: Bucket) -> None:
    configure(entry.model, entry.request._replace(shapes=shapes, capacity_scale=0))


def _takes(entry: Entry, shapes: Bucket) -> bool:
    with contextlib.suppress(ModelError):
        _try_shapes(entry, shapes)
        return True
    return False


def _bundle(model: Model, requests: Sequence[Request], target: Target, store: Store) -> Bundle:
    parts: list[Bundle] = []
    covered = set()
    for request in requests:
        at_largest = request._replace(shapes=largest(request.shapes)), request.is_bucket
        try:
            with declaring.suggesting_a_shape():
                parts += _with_fallbacks(model, request, target, store)
        except (LimitError, UnsupportedError) as error:
            if not request.is_bucket:
                raise
            if at_largest not in covered:  # Otherwise a bucket that assumes more has to do.
                advice = "Give smaller ranges, or a --shape for each size"
                raise type(error)(f"{error}. {advice}") from error
        covered.add(at_largest)
    images = {request: image for part in parts for request, image in part.images.items()}
    segments = {name: segment for part in parts for name, segment in part.segments.items()}
    return Bundle(target, images, segments, parts[0].driver)


def _with_fallbacks(
    model: Model, request: Request, target: Target, store: Store
) -> Iterator[Bundle]:
    """The request's plan, and those that a run turns to when a guard of it fails."""
    unguarded = request._replace(capacity_scale=0)
    try:
        yield (bundle := compile(model, [request], target, store))
    except (LimitError, UnsupportedError):  # It may only be due to a capacity or a live extent.
        if request.is_bucket:
            raise
        yield compile(model, [unguarded], target, store)
        return
    manifest = bundle.images[request].manifest
    if manifest.may_fail(OVER_CAPACITY):
        with contextlib.suppress(LimitError):
            yield from (compile(model, [x], target, store) for x in enlarged_requests(request))
    if manifest.may_fail(WRONG_GUESS, OVER_CAPACITY) and not request.is_bucket:
        yield compile(model, [unguarded], target, store)
