"""Fill in what the user left open: try recipes from the fastest to the safest, until one works."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from qrt.errors import InputError, UnsupportedError
from qrt.optimize.quantizing import structure
from qrt.optimize.quantizing.float_ends import FloatEnds
from qrt.optimize.quantizing.judging import Judge
from qrt.optimize.quantizing.kernels import ALL_FLOAT, FLOAT, Precision
from qrt.optimize.quantizing.mending import mend
from qrt.optimize.quantizing.prepare import prepared
from qrt.optimize.quantizing.quality import Quality
from qrt.optimize.quantizing.quantizer import Candidate, Quantizer
from qrt.optimize.quantizing.recipe import Recipe
from qrt.optimize.quantizing.samples import FEWEST_INPUTS, Samples
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import Executor

_PROBING_SAMPLES = 32
_TRANSFORMER = (
    "the model is a transformer, whose activations have outliers that one int8 scale cannot hold"
)


@dataclass(frozen=True)
class Choice:
    quantizer: Quantizer
    candidate: Candidate
    content: bytes
    executor: Executor  # of the content, so that the figures are those of the file itself
    reasons: list[str]
    quality: Quality | None  # None without samples


@dataclass
class Chooser:
    model: LoadedModel
    recipe: Recipe  # as it was asked for
    samples: Samples  # to calibrate on
    judge: Judge | None  # None without samples
    to_file: Callable[[Candidate], bytes]
    _ends: FloatEnds | None = None  # of the last recipe with integer activations

    def choose(self) -> Choice:
        """A result that does not work comes back only if flags asked for it."""
        reasons: list[str] = []
        failures: list[Choice] = []
        obstacles: list[str] = []
        recipes = self._recipes()
        if recipes[0].is_dynamic and not self.recipe.is_dynamic:
            reasons.append(_TRANSFORMER)
        for recipe in recipes:
            quantizer, findings = self._quantizer(recipe)
            if obstacle := _why_nothing_changes(quantizer):
                obstacles.append(obstacle)
                reasons.append(f"{_described(recipe)} would leave every layer float")
                continue
            choice = self._judged(quantizer, quantizer.fitted({}), [*reasons, *findings])
            if not (shortfall := self._shortfall(choice.quality)):
                return choice
            failures.append(choice)
            reasons.append(f"with {_described(recipe)}, {shortfall}")
        if not failures:
            raise UnsupportedError(f"nothing in the model can be quantized: {obstacles[0]}")
        if self.recipe.names_types and not self.recipe.has_goal:
            return failures[0]
        return self._mended(failures[-1], failures[0])

    def _recipes(self) -> list[Recipe]:
        recipe = self.recipe
        if recipe.names_activations:
            return [recipe]
        dynamic = []
        if recipe.runtime.has_dynamic_range and recipe.io in (None, "float"):
            dynamic = [replace(recipe, activations="float")]
        # A goal is reached by mending, which moves no more layers than it must.
        int16 = replace(recipe, activations="int16", io=recipe.io or "float")
        last = [] if recipe.has_goal else [int16]
        if dynamic and structure.is_transformer(prepared(self.model.model, self.model.graph_index)):
            return [*dynamic, recipe, *last]
        return [recipe] if recipe.has_goal else [recipe, *dynamic, *last]

    def _quantizer(self, recipe: Recipe) -> tuple[Quantizer, list[str]]:
        """With the ends that must stay float, and a sentence about each."""
        quantizer = Quantizer(self.model.model, self.model.graph_index, recipe, self.samples)
        if self.recipe.names_activations or not self.judge:
            return quantizer, []
        if not recipe.is_dynamic:
            # These are within the ranges, so that only rounding shows.
            probes = self.samples.at_most(_PROBING_SAMPLES)
            self._ends = FloatEnds(quantizer, self.judge.on(probes))
        if not self._ends:
            return quantizer, []
        reasons = self._ends.reasons_for(quantizer)
        # Where the ends are the whole model, its layers have to be tried in integers after all.
        if not _has_integer_weights(quantizer, dict.fromkeys(reasons, ALL_FLOAT)):
            graph = quantizer.graph
            layers = {n for n in reasons if structure.has_weights(graph, graph.operators[n])}
            reasons = {n: why for n, why in reasons.items() if n not in layers}
        quantizer.leave_float(reasons)
        return quantizer, self._ends.findings if reasons else []

    def _judged(self, quantizer: Quantizer, candidate: Candidate, reasons: list[str]) -> Choice:
        content = self.to_file(candidate)
        executor = self.samples.executor(content)
        quality = self.judge(executor) if self.judge else None
        return Choice(quantizer, candidate, content, executor, reasons, quality)

    def _shortfall(self, quality: Quality | None) -> str | None:
        if quality is None:
            return None
        if self.recipe.has_goal:
            return None if self.recipe.is_met_by(quality) else f"the outputs have {quality}"
        return quality.fault()

    def _mended(self, last: Choice, first: Choice) -> Choice:
        assert self.judge
        quantizer = last.quantizer
        candidate = mend(quantizer, self.judge, lambda x: not self._shortfall(x))
        reason = (
            f"with {_described(quantizer.recipe)} alone, {self._shortfall(last.quality)}, "
            "so some layers have more bits"
        )
        choice = self._judged(quantizer, candidate, [*last.reasons, reason])
        is_met = not self._shortfall(choice.quality)
        if self.recipe.has_goal and not is_met:
            has_float_ends = quantizer.recipe.io_type == FLOAT
            advice = "" if has_float_ends else ": integer ends cost some too, see --io float"
            raise InputError(
                f"the goal is out of reach, as moving every layer gives {choice.quality}{advice}"
            )
        is_quantized = _has_integer_weights(quantizer, candidate.overrides)
        if not self.recipe.has_goal and not (is_met and is_quantized):
            way_out = "Use the float model, check that the inputs are like those that it will meet"
            if len(self.judge.samples) < FEWEST_INPUTS:
                way_out = f"Give about 100 inputs, as {len(self.judge.samples)} may be too few"
            raise InputError(
                "quantizing ruins this model, so nothing was written: with "
                f"{_described(first.quantizer.recipe)}, {self._shortfall(first.quality)}, and no "
                f"safer recipe works while any weights are integers. {way_out}, or name a "
                "recipe to have it written all the same, such as --activations int8"
            )
        return choice


def _described(recipe: Recipe) -> str:
    return "dynamic range" if recipe.is_dynamic else f"{recipe.precision.activations} activations"


def _has_integer_weights(quantizer: Quantizer, overrides: Mapping[int, Precision]) -> bool:
    graph, precisions = quantizer.graph, quantizer.placement(overrides).precisions
    return bool(quantizer.other_graphs) or any(
        precision != ALL_FLOAT and structure.has_weights(graph, operator)
        for operator, precision in zip(graph.operators, precisions)
    )


def _why_nothing_changes(quantizer: Quantizer) -> str | None:
    placement = quantizer.placement({})
    if quantizer.other_graphs or any(one != ALL_FLOAT for one in placement.precisions):
        return None
    operators, reasons = quantizer.graph.operators, placement.reasons | quantizer.kept
    causes = {f"{operators[n].name} stays float, as {why}": None for n, why in reasons.items()}
    if causes:
        return "; ".join(causes)
    is_dynamic = quantizer.recipe.is_dynamic
    return "no layer has enough weights" if is_dynamic else "no layer computes in float32"
