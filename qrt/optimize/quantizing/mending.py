"""Move as few layers as possible to more bits, until the outputs are good enough."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from qrt.graph import Graph
from qrt.optimize.quantizing.judging import Judge
from qrt.optimize.quantizing.kernels import ALL_FLOAT, BITS, Precision, readers_of
from qrt.optimize.quantizing.placement import follows_its_input
from qrt.optimize.quantizing.quality import Quality
from qrt.optimize.quantizing.quantizer import Candidate, Quantizer
from qrt.optimize.quantizing.sensitivity import NoiseSource, output_noise

_MOST_RETRACTIONS = 12  # each builds and runs a model


class Move(NamedTuple):
    gain: float  # the noise that it should take from the outputs
    layers: frozenset[int]
    precision: Precision  # the least that they then have


def mend(quantizer: Quantizer, judge: Judge, is_met_by: Callable[[Quality], bool]) -> Candidate:
    """Rank the moves by their gain for each layer, and take the shortest run that is enough.

    If none is, the result has every move.
    """
    # Weights that make up for a layer's error would be wrong once that layer has moved.
    base = quantizer.fitted({}, corrects=False)
    noises = output_noise(quantizer, base, judge)
    moves = sorted(_moves(quantizer, base, noises), key=lambda move: -move.gain / len(move.layers))

    def varied(chosen: Iterable[Move]) -> Candidate:
        return quantizer.varied(base, _overrides(base, chosen))

    def passes(candidate: Candidate) -> bool:
        return is_met_by(judge(quantizer.samples.executor(candidate.model)))

    def is_enough(chosen: Iterable[Move]) -> bool:
        return passes(varied(chosen))

    count = _shortest_prefix(moves, is_enough)
    if count is None:
        return varied(moves)
    # The last move was needed, and may have made weaker ones before it needless.
    chosen = moves[:count]
    for move in chosen[-2::-1][:_MOST_RETRACTIONS]:
        others = [other for other in chosen if other is not move]
        if _overrides(base, others) == _overrides(base, chosen) or is_enough(others):
            chosen = others
    refitted = quantizer.fitted(_overrides(base, chosen))
    return refitted if passes(refitted) else varied(chosen)


def _shortest_prefix(
    moves: Sequence[Move], is_enough: Callable[[Sequence[Move]], bool]
) -> int | None:
    """It is usually short, so the search doubles before it bisects."""
    too_few, count = 0, 1
    while not is_enough(moves[:count]):
        if count >= len(moves):
            return None
        too_few, count = count, min(2 * count, len(moves))
    return bisect.bisect_left(range(count), True, too_few + 1, key=lambda n: is_enough(moves[:n]))


def _moves(
    quantizer: Quantizer, base: Candidate, noises: Mapping[NoiseSource, float]
) -> Iterator[Move]:
    """Each source of noise can go to twice its bits, and from there to float."""
    graph, precisions = quantizer.graph, base.placement.precisions
    movable = {
        index for index, operator in enumerate(graph.operators) if precisions[index] != ALL_FLOAT
    }
    makers = {at: index for index, op in enumerate(graph.operators) for at in op.outputs}
    readers = readers_of(graph)
    for source, noise in noises.items():
        if source.is_weights:
            layers, type = {source.at}, precisions[source.at].weights
            doubled = Precision("int8", "int8") if type == "int4" else None
        elif source.at in quantizer.ends:
            continue
        else:
            layers = {
                makers.get(source.at, -1),
                *_computing_readers(graph, readers, source.at),
            }
            type = base.activations[source.at].type
            doubled = Precision("int8", "int16") if type == "int8" else None
        if not (layers := layers & movable):
            continue
        if doubled:
            yield Move(noise, frozenset(layers), doubled)
            noise /= 4 ** BITS[type]  # each bit is worth 6 dB
        yield Move(noise, frozenset(layers), ALL_FLOAT)
    for index in sorted(movable):  # for the noise that has no switch, as inside an LSTM
        yield Move(0, frozenset([index]), ALL_FLOAT)


def _computing_readers(graph: Graph, readers: dict[int, list[int]], at: int) -> Iterator[int]:
    for index in readers[at]:
        operator = graph.operators[index]
        if not follows_its_input(operator):
            yield index
        else:
            for output in operator.outputs:
                yield from _computing_readers(graph, readers, output)


def _overrides(base: Candidate, moves: Iterable[Move]) -> dict[int, Precision]:
    overrides: dict[int, Precision] = {}
    for move in moves:
        for index in move.layers:
            pairs = zip(overrides.get(index, base.placement.precisions[index]), move.precision)
            overrides[index] = Precision(*(max(pair, key=BITS.__getitem__) for pair in pairs))
    return overrides
