"""A step of any small module, under the tracers of a world of one."""

from contextlib import ExitStack

from harness.diag.deps.recorder import DepGen
from harness.diag.diagnostic import DiagnosticContext
from harness.diag.failure_locator import FailureLocator
from harness.diag.scopes.recorder import ScopeStats
from harness.distributed.world import World
from harness.engine.observer import StepRecord
from harness.io.run_folder import DiagDir
from harness.report.page.deps import publish_graph
from harness.report.page.scopes import publish_scopes
from harness.trace import scope


def run_steps(observers, work, steps=1, done=0):
    records = [StepRecord(step=number) for number in range(done + 1, done + steps + 1)]
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer)
        for record in records:
            with scope("step"):
                work()
            for observer in observers:
                observer.on_step(record)
    return records


def dep_gen(diag, model, step=1, done=0):
    return [DepGen(DiagnosticContext(World(), DiagDir(diag), done), step, model, publish_graph)]


def scope_stats(diag, model, steps=(1,), done=0):
    locator = FailureLocator(context := DiagnosticContext(World(), DiagDir(diag), done), model)
    return [locator, ScopeStats(context, list(steps), model, locator, publish_scopes)]


def train_once(model, inputs):
    with scope("forward"):
        loss = model(inputs).sum()
    with scope("backward"):
        loss.backward()
    with scope("optimizer"):
        model.zero_grad()


def reachable(pairs):
    """Every (task, later task) that a path joins."""
    ancestors = {}
    for pred, succ in sorted(pairs, key=lambda pair: pair[1]):
        ancestors.setdefault(succ, set()).update({pred}, ancestors.get(pred, ()))
    return {(pred, succ) for succ, preds in ancestors.items() for pred in preds}
