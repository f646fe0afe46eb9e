"""`gacli evaluate`: a run's model scored on its validation data, or on other data."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from gacli.accumulation.objective import loss_variables
from gacli.assembly.build import (
    BASE_MODEL,
    Assembly,
    adapt,
    base_digest,
    load_data,
    starting_model,
    with_objective,
)
from gacli.assembly.loss_weights import load_loss_weights
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.inference.load import open_trained
from gacli.inference.own_data import load_checked
from gacli.layout.inference import batches_like_run, make_scorer
from gacli.layout.streaming import hold_or_stream
from gacli.runs.evaluation import ClassFigures, Evaluation
from gacli.runs.events import Channel, Notice
from gacli.runs.folder import RunFolder
from gacli.scoring.baseline import score_baseline
from gacli.scoring.evaluator import Evaluator
from gacli.scoring.mistakes import find_mistakes, is_classifier, most_examples
from gacli.strategies.context import DistributedContext
from gacli.tasks import make_task
from gacli.tasks.base import Output, Report, TrainedModel
from gacli.tasks.objective import OfOutput


def evaluate(channel: Channel, config: Config, model_path: Path, on_test: bool) -> Evaluation:
    trained, folder = open_trained(config, model_path), RunFolder(model_path.parent)
    data = load_checked(
        lambda: load_data(config, trained.family, saved=trained.info),
        config,
        folder,
        on_test=on_test,
    )
    if on_test and not data.test:
        raise UserError("The run has no test split. Leave out --test, or add dataset.test_path.")
    data = replace(data, validation=data.test if on_test else data.validation, test=None)
    task = make_task(config.task)
    assembly = with_objective(config, task, trained.problem, trained.model, trained.outputs, data)
    load_loss_weights(loss_variables(assembly.loss, assembly.model), model_path)
    assembly = replace(assembly, family=trained.family)
    return _score(channel, config, assembly, trained, model_path, on_test)


def _score(
    channel: Channel,
    config: Config,
    assembly: Assembly,
    trained: TrainedModel,
    model_path: Path,
    on_test: bool,
) -> Evaluation:
    """Score as the run's validation does, but on the one device that holds the model."""
    data, outputs = assembly.data, assembly.outputs
    split, notices = data.validation or data.train, [*data.notices, *data.warnings]
    if data.validation is None:
        notices.append("The run had no validation data, so these figures are of its training data.")
    reports = [output.task.report(output, notices.append) for output in outputs]
    counters = [
        OfOutput(report.metric, output) if output.name else report.metric
        for output, report in zip(outputs, reports, strict=True)
        if report and report.metric
    ]
    finds_mistakes = any(map(is_classifier, outputs)) and split.size <= most_examples(outputs)
    keeps_outputs = finds_mistakes or any(report and not report.metric for report in reports)

    result = RunFolder(model_path.parent).read_result()
    batch, tokens = config.global_batch_size or split.size, result.get("micro_batch_tokens")
    plan = batches_like_run(batch, trained.micro_batch_size, tokens, split.padding)
    dist = DistributedContext.alone()
    metrics = [*assembly.metrics, *counters]
    scorer = make_scorer(config, assembly, metrics, plan, dist.accelerator, result)
    evaluator = Evaluator(assembly, scorer, plan, dist, lambda text: channel.send(Notice(text)))
    with closing(evaluator):
        load_start = partial(_starting_model, config, trained, RunFolder(model_path.parent))
        evaluator.prepare_task(lambda _: None, load_start, [split])
        scores, kept = evaluator.score_and_keep(split, keeps_outputs)

    mistakes = None
    if finds_mistakes:
        indices = np.arange(split.size)
        mistakes = find_mistakes(config, assembly, split, indices, kept, model_path.name)
    prefix = "test_" if on_test else "" if data.validation is None else "val_"
    cases = evaluator.cases.by_case(split)
    return Evaluation(
        examples=len(cases.rows) if cases else split.size,
        cases=cases,
        metrics={prefix + name: value for name, value in scores.items()},
        outputs={
            output.name: _figures(output, report, kept)
            for output, report in zip(outputs, reports, strict=True)
        },
        notices=tuple(dict.fromkeys(notices)),
        mistakes=mistakes,
        baseline=score_baseline(assembly, scorer.forward.losses, {prefix: split}),
    )


def _figures(output: Output, report: Report | None, kept: Sequence[Any]) -> ClassFigures:
    if report is None:
        return ClassFigures()
    return report.figures(*([report.metric.result()] if report.metric else output.pick(*kept)))


def _starting_model(
    config: Config, trained: TrainedModel, folder: RunFolder, with_adapter: bool
) -> keras.Model:
    """Build the model that the run began with, which the saved one no longer holds."""
    keras.config.set_dtype_policy(config.precision)
    model, _ = starting_model(
        config, trained.problem, trained.example, trained.family, in_files=True
    )
    if with_adapter and config.lora.path:
        config.lora.check_files()
        _, digests = adapt(model, config, trained.problem, trained.family)
    else:
        digests = {BASE_MODEL: base_digest(config, model)}
    recorded = folder.read_result().get("starting_weights", {})
    if changed := [name for name, now in digests.items() if recorded.get(name, now) != now]:
        raise UserError(
            f"The {' and '.join(changed)} changed since the run began, and the scores are measured "
            "against the model that it began with. Put the files back as they were."
        )
    hold_or_stream(config, model, beside=trained.model)
    return model
