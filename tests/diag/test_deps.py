"""dep-gen's graph, on steps small enough to check by hand."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.diag.deps.analysis import agreement, critical_path, group_ranks, load, reduce_edges
from harness.io.run_folder import RankDir
from tests.diag.toy import dep_gen, reachable, run_steps, train_once

RAW, WAR, WAW = "read-after-write", "write-after-read", "write-after-write"


def graph_of(folder, work, model=None):
    run_steps(dep_gen(folder, model or nn.Identity()), work)
    return load(RankDir(folder / "rank0"))


def ops(graph):
    return [task["op"].split(".")[1] for task in graph.tasks]


def test_a_diamond_with_a_shortcut(tmp_path):
    def work():
        top = torch.ones(3)
        torch.addcmul(top, top.sin(), top.cos())

    graph = graph_of(tmp_path, work)
    assert ops(graph) == ["ones", "sin", "cos", "addcmul"]
    assert graph.kinds == {pair: {RAW} for pair in [(0, 1), (0, 2), (0, 3), (1, 3), (2, 3)]}
    assert graph.reduced == {(0, 1), (0, 2), (1, 3), (2, 3)}
    assert "needs [0] 1 2; feeds -" in (tmp_path / "rank0" / "deps.txt").read_text()


def test_a_write_through_a_view_comes_after_readers_and_before_the_next(tmp_path):
    def work():
        whole = torch.ones(2, 2)
        whole.sum()
        whole.t()[0].mul_(2)
        whole.exp()
        whole.view(4).zero_()

    graph = graph_of(tmp_path, work)
    assert ops(graph) == ["ones", "sum", "mul_", "exp", "zero_"]
    assert graph.kinds == {(0, 1): {RAW}, (0, 2): {RAW}, (1, 2): {WAR}, (2, 3): {RAW}, (2, 4): {WAW}, (3, 4): {WAR}}
    assert [tensor["version"] for tensor in graph.document["tensors"] if tensor["storage"] == 0] == [1, 2, 3]


def test_freed_tensors_are_neither_kept_nor_mistaken_for_new_ones(tmp_path):
    alive = []

    def work():
        for _ in range(50):
            alive.append(weakref.ref(torch.ones(8).untyped_storage())())

    graph = graph_of(tmp_path, work)
    assert (alive, len(graph.tasks), graph.kinds) == ([None] * 50, 50, {})


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_in_training(tmp_path, training):
    model, inputs = nn.BatchNorm1d(2).train(training), torch.randn(4, 2)
    graph = graph_of(tmp_path, lambda: (model(inputs), model.running_mean.sum()), model)
    assert ((ops(graph).index("native_batch_norm"), len(graph.tasks) - 1) in graph.kinds) == training


class Branches(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.recompute = recompute

    def forward(self, inputs):
        hidden = self.first(inputs).tanh()
        return checkpoint(self.second, hidden, use_reentrant=False) if self.recompute else self.second(hidden)


@pytest.mark.parametrize("recompute", [False, True])
def test_operators_belong_to_their_module_in_both_passes(tmp_path, recompute):
    model, inputs = Branches(recompute), torch.randn(2, 4)
    graph = graph_of(tmp_path, lambda: train_once(model, inputs), model)
    owners = [(task["phase"], task["module"]) for task in graph.tasks if "mm" in task["op"] or "tanh" in task["op"]]
    assert owners == [
        *(("forward", name) for name in ("first", "Branches", "second")),
        *(("backward", name) for name in ("second", "second", "Branches", "first")),
    ]


def test_a_module_that_the_loaders_thread_runs_is_not_part_of_the_step(tmp_path):
    transform, entered, released = nn.Identity(), Event(), Event()
    transform.forward = lambda: (entered.set(), released.wait())

    def work():
        with ThreadPoolExecutor() as loader:
            loader.submit(transform)
            entered.wait()
            torch.ones(1)
            released.set()

    assert [task["module"] for task in graph_of(tmp_path, work).tasks] == [None]


def test_a_parameter_without_a_gradient_path_is_named(tmp_path):
    model = Branches()
    (record,) = run_steps(dep_gen(tmp_path, model), lambda: train_once(model, torch.randn(2, 4)))
    assert load(RankDir(tmp_path / "rank0")).document["parameters_without_gradient"] == ["unused.weight"]
    assert "No gradient reaches unused.weight." in record.alerts[0]
    assert record.pages == {"diag/dep_gen": tmp_path / "rank0" / "deps.html"}


def test_two_runs_number_their_graphs_alike(tmp_path):
    def recorded(name):
        model = Branches()
        document = graph_of(tmp_path / name, lambda: train_once(model, torch.randn(2, 4)), model).document
        return json.dumps({**document, "tasks": [{**task, "dur_ns": 0} for task in document["tasks"]]})

    assert recorded("a") == recorded("b")


def test_compiled_code_is_traced_eagerly_and_is_compiled_afterwards(tmp_path):
    compiled_calls = []

    def backend(module, _):
        return lambda *inputs: compiled_calls.append(None) or module(*inputs)

    function = torch.compile(lambda inputs: inputs.sin().cos(), backend=backend)
    run_steps(dep_gen(tmp_path, nn.Identity()), lambda: function(torch.ones(2)), steps=3)
    assert (ops(load(RankDir(tmp_path / "rank0"))), len(compiled_calls)) == (["ones", "sin", "cos"], 2)


@given(st.sets(st.tuples(st.integers(0, 11), st.integers(0, 11)).filter(lambda pair: pair[0] < pair[1]), max_size=40))
def test_reduction_keeps_reachability_and_no_needless_edge(pairs):
    kept = reduce_edges(12, pairs)
    assert kept <= pairs
    assert reachable(kept) == reachable(pairs)
    assert all(pair not in reachable(kept - {pair}) for pair in kept)


def test_the_critical_path_is_the_longest_by_time_and_not_by_count():
    assert critical_path([1, 2, 2, 9, 1], [(0, 1), (1, 2), (2, 4), (0, 3), (3, 4)]) == [0, 3, 4]


def test_ranks_are_compared_by_their_collectives():
    def judged(*calls):
        return agreement(group_ranks(dict(enumerate(calls))), len(calls))

    assert (judged(["a", "b"], ["a", "b"]).same, judged(["a"], None).same) == (True, None)
    differing = judged(["a", "b"], ["a", "b"], ["a"])
    assert differing.same is False
    assert differing.message == "Ranks differ at collective 2: rank 0 issued b, and rank 2 nothing."
