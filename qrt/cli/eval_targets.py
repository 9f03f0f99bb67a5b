"""`qrt eval` on data with quantities, or with several labels for a sample."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from qrt.cli import terminal
from qrt.cli.jobs import Remarks
from qrt.errors import InputError, naming
from qrt.io.examples import Dataset
from qrt.predict.estimating import Estimator, MultilabelScore, RegressionScore
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Labels

_MOST_LABELS = 20


def score_estimators(
    arguments: argparse.Namespace,
    models: Sequence[LoadedModel],
    dataset: Dataset,
    labels: Labels | None,
    remarks: Remarks,
) -> tuple[int, int]:
    """Returns how many samples were scored, and of how many."""
    if arguments.plot:
        raise InputError(f"the task {dataset.task} has no confusion matrix: leave out --plot")
    remarks.add(dataset.notes, dataset.warnings)
    estimators = []
    for path, model in zip(arguments.models, models):
        with naming(path):
            estimators.append(one := Estimator(str(path), model, dataset, labels))
        remarks.add(one.notes, model.warnings, one.name)
    for one in estimators:
        records = remarks.run(
            one.name, one.job, dataset.examples, arguments.scheduler, alone=len(models) == 1
        )
        one.answers = {example: record["values"] for example, record in records.items()}
    examples = [x for x in dataset.examples if all(x in one.answers for one in estimators)]
    if not examples:
        raise InputError(f"no sample of {dataset.path} could be scored")
    scores = [one.score(examples) for one in estimators]
    if arguments.json:
        figures = {"task": dataset.task, "samples": len(examples), "models": scores}
        terminal.show_json({"data": dataset.path, **figures, **vars(remarks)})
    elif dataset.task == "regression":
        _show_errors([x for x in scores if isinstance(x, RegressionScore)], len(examples))
    else:
        _show_labels([x for x in scores if isinstance(x, MultilabelScore)], len(examples))
    return len(examples), len(dataset.examples)


def _show_errors(scores: Sequence[RegressionScore], samples: int) -> None:
    header = ("model", "target", "samples", "MAE", "RMSE", "R2")
    rows = [
        (score.model, name, samples, f"{x.mae:.5g}", f"{x.rmse:.5g}", f"{x.r2:.4f}")
        for score in scores
        for name, x in score.targets.items()
    ]
    terminal.show_table(header, rows, right=header[2:])


def _show_labels(scores: Sequence[MultilabelScore], samples: int) -> None:
    header: Sequence[str] = ("model", "samples", "micro F1", "macro F1", "average precision")
    rows = [
        (x.model, samples, *_percents(x.micro_f1, x.macro_f1, x.average_precision)) for x in scores
    ]
    terminal.show_table(header, rows, right=header[1:])
    header = ("label", "samples", "precision", "recall", "F1", "average precision")
    for score in scores:
        labels = [(name, x) for name, x in score.labels.items() if x.count]
        title = f"labels of {score.model}"
        if len(labels) > _MOST_LABELS:
            title = f"the {_MOST_LABELS} hardest of {len(labels)} {title} (--json has all)"
            labels = sorted(labels, key=lambda pair: pair[1].f1)[:_MOST_LABELS]
        rows = [
            (name, x.count, *_percents(x.precision, x.recall, x.f1, x.average_precision))
            for name, x in labels
        ]
        terminal.show(f"\n{title}")
        terminal.show_table(header, rows, right=header[1:])


def _percents(*shares: float) -> list[str]:
    return [f"{share:.1%}" for share in shares]
