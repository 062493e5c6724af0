"""Warnings about settings that are valid, but probably not what the user meant."""

import math
from collections.abc import Iterator
from typing import Any

from harness.config.compose import Composer, override_key, resume_command, without_demo
from harness.config.record import Settings, flattened
from harness.diag import autoload
from harness.engine.config import in_steps
from harness.errors import UserError, listed, nearest
from harness.io.run_folder import RunFolder
from harness.models.config import NEW_VIT, TINY
from harness.run.config import Config
from harness.run.plugins import PluginLoss

_RATE_JUMP = 0.1  # relative


def demo_size_warnings(config: Config, settings: Settings, composer: Composer) -> Iterator[str]:
    if config.model.name == TINY or not config.loss.demo_keys:
        return
    values, has_config_file = flattened(settings), config.loss.name in composer.choices("loss")
    with without_demo():
        demo = flattened(composer.compose([f"loss={config.loss.name}"])) if has_config_file else values
    deeper = config.model.name == NEW_VIT and values["model.vit.depth"] > demo.get("model.vit.depth", 0)
    if config.model.name == demo["model.name"] and not deeper:
        return
    unchanged = [
        f"{key}={values[key]}"
        for key in config.loss.demo_keys
        if values[key] == demo[key] and not (key == "train.steps" and config.train.epochs)
    ]
    if unchanged:
        recipes = [name for name in composer.choices("experiment") if _loss_of(composer, name) == config.loss.name]
        pointer = f"these choices of experiment: {listed(recipes)}" if recipes else "the recipes in conf/experiment"
        yield (
            f"{', '.join(unchanged)}: these defaults are sized for a demo on a CPU, and are too small to train "
            f"{config.model.name} well. For real settings see {pointer}."
        )


def idle_override_warnings(config: Config, overrides: list[str]) -> Iterator[str]:
    """A warning, not an error, because a sweep may switch a key off in some of its jobs only."""
    data, diag = config.data, config.diag
    switched_off = {
        "train.steps": config.train.epochs and "train.epochs is set, and wins. Set train.epochs=null",
        "diag.straggler.": not diag.straggler.active and "straggler reports are off. Set diag.straggler.enabled=true",
        "diag.dep_gen.": not diag.dep_gen.enabled and "dep-gen is off. Set diag.dep_gen.enabled=true",
        "diag.scope_stats.": not diag.scope_stats.enabled and "scope-stats is off. Set diag.scope_stats.enabled=true",
        "diag.profiler.": not diag.profiler.enabled and "the profiler is off. Set diag.profiler.enabled=true",
        **dict.fromkeys(
            ("adapter.rank", "adapter.alpha", "adapter.target_"),
            config.adapter.warm_start and "the adapter of adapter.warm_start has its own. Drop one of them",
        ),
        "model.vit.": config.model.name != NEW_VIT and f"{config.model.name} has its own sizes. Drop one of them",
        "optim.min_lr": config.optim.schedule == "constant" and "the rate is constant. Set optim.schedule=cosine",
        "optim.decay": config.optim.schedule != "wsd" and "only wsd reads it. Set optim.schedule=wsd",
        **config.loss.idle_keys(),
        "data.builtin": data.describe() and "data.path or data.mix is set. Drop one of them",
        "data.eval_fraction": data.eval_path and "data.eval_path is set. Drop one of them",
    }
    for key in map(override_key, overrides):
        for start, reason in switched_off.items():
            if reason and key.startswith(start) and not key.endswith((".enabled", ".level")):
                yield f"{key} has no effect: {reason}."


def rate_warnings(config: Config, folder: RunFolder, before: float | None, done: int, steps: int) -> Iterator[str]:
    """`before` is the rate at which step `done` was trained, or for a new run the last rate of `init_from`."""
    from harness.engine.optim import learning_rate

    if before is None or done == steps:
        return
    optim = config.optim.at_batch_size(config.loader.batch_size)
    after, is_warming = learning_rate(optim, done + 1, steps), in_steps(optim.warmup, steps) > 1
    # A schedule that has not changed may itself move fast, so the two are compared at one step.
    compared = learning_rate(optim, done, steps) if done else after
    if math.isclose(before, compared, rel_tol=_RATE_JUMP) or (not done and is_warming and after < before):
        return
    if not done:
        fix = "To start more gently, raise optim.warmup or lower optim.lr." if after > before else ""
        yield f"The learning rate jumps from {before:.3g} in init_from to {after:.3g} at step 1. {fix}".strip()
        return
    fix = ""
    if after > before and (stable := folder.checkpoints.last_stable()) and stable.step < done:
        command = resume_command(
            stable.path, f"train.epochs={config.train.epochs}" if config.train.epochs else f"train.steps={steps}"
        )
        fix = f"To go on from before the decay instead, stop this and run:\n  {command}"
    elif after > before:
        fix = "A lower optim.lr softens that. A run with optim.schedule=wsd can be made longer without a jump."
    yield f"The learning rate jumps from {before:.3g} at step {done} to {after:.3g} at step {done + 1}. {fix}".strip()


def retraining_warnings(done: int, finished: int, named_step: int | None) -> Iterator[str]:
    if done < finished and named_step is None:
        yield f"The run has no checkpoint of its last step, so steps {done + 1} to {finished} are trained again."


def other_model_warnings(before: str, now: str, config: Config) -> Iterator[str]:
    if before != now:
        yield (
            f"init_from was trained with another model than {config.model.name}. Only the trained weights come from "
            "it: the tokeniser and any frozen model, such as a draft's target, are those of model.name."
        )


def quality_warnings(config: Config, last_row: dict[str, Any]) -> Iterator[str]:
    """A built-in loss lacks its metric only when asked to; a user's own may have misspelt it."""
    metric, logged = config.loss.quality.metric, [name for name in last_row if name.startswith("eval/")]
    if isinstance(config.loss, PluginLoss) and logged and metric not in last_row:
        yield (
            f"The loss's quality, {metric}, was not logged, so it can neither pick the best checkpoint nor rank a "
            f"sweep. Did you mean {nearest(metric, logged)}?"
        )


def autoload_warnings(asked: autoload.AutoloadRequest, records: list[dict[str, Any]]) -> Iterator[str]:
    if asked.too_late:
        yield f"The autoload switch came too late: torch was imported already. Set {autoload.VARIABLE} in the shell."
    if any(record["setting"] == "invalid" for record in records):
        yield f"{autoload.VARIABLE} is neither 0 nor 1, which torch takes as 0: no device plug-in is loaded."
    lines = [autoload.as_line(record) for record in records]
    if differing := [rank for rank, line in enumerate(lines) if line != lines[0]]:
        yield f"Ranks {differing} differ from rank 0 in their autoload state, which can skew timings. See run.json."


def _loss_of(composer: Composer, experiment: str) -> str | None:
    try:
        return composer.compose([f"experiment={experiment}", "data.path=any"])["loss"]["name"]
    except UserError:
        return None  # a user's own recipe that needs more keys; naming it is only a hint
