"""Evaluates a recorded run's weights, on its own held-out data or on other data. It writes nothing in the run."""

import logging
import tempfile
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from harness.config.fields import Paths
from harness.data.config import DataConfig, TextConfig
from harness.data.examples import ConcatDataset, Splits, TextExample
from harness.data.images.config import ImageConfig
from harness.data.text.load import load_eval_data
from harness.diag.watchdog.monitor import Watchdog
from harness.distributed.rendezvous import join_world
from harness.distributed.world import World
from harness.engine.observer import Findings
from harness.engine.saved_weights import SavedWeights
from harness.errors import UserError
from harness.io.digests import value_digest
from harness.io.run_folder import RunFolder, RunRecord
from harness.losses.config import BuildContext
from harness.models.source import ModelSource
from harness.models.structure import max_positions
from harness.run.build import build_context, build_trainer
from harness.run.config import Config
from harness.run.failure import reporting_failure
from harness.run.plugins import PluginData
from harness.run.resume import changed_companion
from harness.run.signals import StopSignals
from harness.run.weights import InitialWeights, trained_weights
from harness.terminal import shown_path
from harness.trained.evaluate_spec import EvaluationSpec
from harness.trained.export import model_source

log = logging.getLogger(__name__)


def evaluate_run(spec: EvaluationSpec) -> tuple[SavedWeights, Findings] | None:
    """Every rank calls it, and rank 0 gets the result. After an error has been printed, it raises `JobEndedError`."""
    config = spec.config
    with StopSignals() as signals, join_world(config.train.device, config.train.timeout) as world, ExitStack() as stack:
        watchdog = None
        if config.diag.watchdog.enabled:  # it has a folder of its own, to leave the run's hang report alone
            folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-"))))
            watchdog = stack.enter_context(Watchdog(config.diag.watchdog, world, folder.diag, folder.logs))
        find_lost_rank = watchdog.find_lost_rank if watchdog else lambda: None
        with reporting_failure(world, signals, spec.record.path, find_lost_rank):
            result = _evaluate(spec, world)
            return result if world.is_main else None


def _evaluate(spec: EvaluationSpec, world: World) -> tuple[SavedWeights, Findings]:
    record, config, found = spec.record, spec.config, None
    if world.is_main:
        found = trained_weights(record)[0], InitialWeights.find(config.init_from, record) if config.init_from else None
    world.barrier("checking the weights")
    weights, initial = world.broadcast(found) or (None, None)
    assert weights is not None

    context, warnings = _context(spec, world)
    for warning in warnings if world.is_main else ():
        log.warning("%s", warning)
    trainer = build_trainer(config, context, initial)  # from the initial weights, which are DPO's reference
    if world.is_main and (change := changed_companion(record, context.source.companion_records())):
        log.warning("%s The results may differ from the run's.", change)
    try:
        weights.load(trainer.loss)
    except FileNotFoundError:
        raise UserError(f"The run deleted {weights.path} meanwhile. Try again, or raise checkpoint.keep.") from None
    world.barrier("loading the weights")
    findings = Findings()
    findings.include(
        trainer.last_evaluation() if weights.step == trainer.steps else trainer.evaluate(weights.step), "eval/"
    )
    if world.is_main and not findings.numbers:
        raise UserError(
            f"{shown_path(record.path)} has no held-out data to evaluate. Name some with data.eval_path=FILE."
        )
    world.barrier("the evaluation")
    return weights, findings


def _context(spec: EvaluationSpec, world: World) -> tuple[BuildContext, list[str]]:
    record, config = spec.record, spec.config
    source = model_source(record, config.model)
    source.pinned = record.companions
    collator = config.loss.build_collator(config.collator, source)
    splits, warnings = _own_data(record, config, source) if spec.path is None else _other_data(spec, spec.path, source)
    context = replace(build_context(config, world, source, collator, splits, trains=True), only_evaluates=True)
    if record.status == "finished":  # other data may give other epochs
        context = replace(context, steps=record.metadata["steps"])
    if spec.path is not None:  # a loss may prepare for every planned example, as DPO scores its reference
        plan = context.training.plan
        short = replace(plan, lengths=plan.lengths[: len(next(plan.steps(1)).positions)], mixture=None)
        context = replace(context, training=replace(context.training, plan=short))
    return context, warnings


def _own_data(record: RunRecord, config: Config, source: ModelSource) -> tuple[Splits[Any], list[str]]:
    splits = config.load_data(source)
    warnings = list(splits.summary.get("warnings", []))
    if splits.fingerprint != record.metadata["data"]["fingerprint"]:
        warnings.append("The data or its split differs from the run's, so held-out examples may have been trained on.")
    return splits, warnings


def _other_data(spec: EvaluationSpec, path: Paths, source: ModelSource) -> tuple[Splits[Any], list[str]]:
    """The loss is still built from the run's training data: k-NN searches it, and it gives a draft's vocabulary."""
    config, data = spec.config, spec.reading
    if isinstance(data, ImageConfig):
        splits = replace(config, data=replace(data, eval_path=path)).load_data(source)
        return splits, splits.summary["warnings"]
    own, warnings = _training_data(config, source)
    other = _load_named(config, data, path, source, own)
    warnings += other.summary.get("warnings", [])
    own = own or other
    fingerprint = value_digest([own.fingerprint, other.fingerprint])
    return replace(own, eval=other.eval, eval_sets=other.eval_sets, fingerprint=fingerprint), warnings


def _training_data(config: Config, source: ModelSource) -> tuple[Splits[Any] | None, list[str]]:
    try:
        config.data.check_paths()
    except UserError as error:
        return None, [f"The loss is built without the run's training data, which cannot be read: {error}"]
    return config.load_data(source), []


def _load_named(
    config: Config, data: DataConfig, path: Paths, source: ModelSource, own: Splits[Any] | None
) -> Splits[Any]:
    if isinstance(data, PluginData) and "path" in data.call.arguments:  # only it can read such files
        call = replace(data.call, arguments={**data.call.arguments, "path": path})
        whole = replace(data, call=call, eval_path=None, eval_fraction=0.0, limit=data.eval_max_examples)
        splits = whole.load(config.loss, source)
        return replace(splits, eval=ConcatDataset.of([splits.train, splits.eval]) if splits.eval else splits.train)
    if own and not isinstance(own.train.filler(), TextExample):
        raise UserError("This run's data._target_ makes its own examples, and takes no `path`. Change its own keys.")
    text = TextConfig(**{field.name: getattr(data.as_kind(TextConfig), field.name) for field in fields(TextConfig)})
    positions = max_positions(source.config) or text.max_length
    text = replace(text, path=path, eval_path=None, mix={}, max_length=min(text.max_length, positions))
    text.check_paths()
    return load_eval_data(text, source.tokenizer, pairs=config.loss.reads_pairs)
