"""A plan is replayed only while all that contract() can read stays the same."""

import argparse
import math
import operator
import os
import random
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tnlib as tn
from tests.graph.test_tracing import Custom, X
from tests.helpers import assert_near

SCALE = 1.0


@dataclass(slots=True)
class Settings:
    scale: float = 1.0


class Scaler(nn.Module):
    scale = 1.0

    def forward(self, node):
        return node * self.scale


def stateful(then):
    net = Custom(then)
    net.register_buffer("level", torch.tensor(1.0))
    net.sub, net.subs = Scaler(), nn.ModuleList([Scaler()])
    net.table, net.settings, net.array = {"scales": [1.0]}, Settings(), np.ones(1)
    net.inner, net.log = Custom(None), []
    net.inner.scale = 1.0
    return net


def plan_of(net):
    (recording,) = net._recordings.values()
    return recording


def replace_member(net):
    net.subs[0] = Scaler()
    net.subs[0].scale = 3.0


WATCHED = {
    "submodule": (lambda net, y: net.sub(y), lambda net: setattr(net.sub, "scale", 3.0)),
    "mode": (lambda net, y: y * (1 if net.sub.training else 3), lambda net: net.sub.eval()),
    "member": (lambda net, y: net.subs[0](y), replace_member),
    "list": (
        lambda net, y: y * sum(net.table["scales"]),
        lambda net: net.table["scales"].append(2),
    ),
    "dict": (lambda net, y: y * net.table.get("k", 1), lambda net: net.table.update(k=3)),
    "slot": (lambda net, y: y * net.settings.scale, lambda net: setattr(net.settings, "scale", 3)),
    "getattr": (lambda net, y: y * getattr(net.sub, "k", 1), lambda net: setattr(net.sub, "k", 3)),
    "network": (lambda net, y: y * net.inner.scale, lambda net: setattr(net.inner, "scale", 3)),
    "size": (
        lambda net, y: y * (net.inner.weight.size(1) / 4),
        lambda net: net.inner.weight[1].change_size(12),
    ),
}
VALUES = {
    "item": (lambda net, y: y * net.level.item(), lambda net: net.level.data.fill_(3)),
    "branch": (lambda net, y: y * 3 if net.level > 2 else y, lambda net: net.level.fill_(3)),
    "derived": (lambda net, y: y * (net.gain / 2).tolist(), lambda net: net.gain.data.fill_(6)),
    "array": (lambda net, y: y * float(net.array[0]), lambda net: net.array.fill(3)),
}


@pytest.mark.parametrize("name", [*WATCHED, *VALUES])
def test_a_change_to_what_contract_reads_is_noticed(name):
    then, triple = (WATCHED | VALUES)[name]
    net = stateful(then)
    assert_near(net(X), net.plain(X), 1e-6)
    triple(net)
    assert_near(net(X), 3 * net.plain(X), 1e-6)


@pytest.mark.parametrize("name", sorted(WATCHED.keys() - {"getattr"}))  # That could read anything.
def test_a_plan_is_kept_while_only_other_things_change(name):
    net = stateful(WATCHED[name][0])
    net(X)
    plan = plan_of(net)
    net.gain.data.add_(1)
    net.log.append(1)
    net(X)
    assert plan_of(net) is plan


def test_globals_closures_and_class_attributes_are_noticed(monkeypatch):
    local = 1.0
    net = stateful(lambda net, y: net.sub(y) * SCALE * local)
    net(X)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_near(net(X), 2 * net.plain(X), 1e-6)
    local = 3.0
    assert_near(net(X), 6 * net.plain(X), 1e-6)
    monkeypatch.setattr(Scaler, "scale", 5.0)
    assert_near(net(X), 30 * net.plain(X), 1e-6)


@pytest.mark.parametrize("draw", [lambda: random.random(), np.random.rand, lambda: torch.rand(())])
def test_random_numbers_are_drawn_on_every_call(draw):
    net = Custom(lambda net, y: y * float(draw()))
    assert not torch.equal(net(X), net(X))


def test_a_contract_that_changes_what_it_reads_runs_every_time():
    scales = [3.0, 2.0, 1.0]
    net = Custom(lambda net, y: y * scales.pop())
    for scale in (1, 2, 3):
        assert_near(net(X), scale * net.plain(X), 1e-6)


@pytest.mark.parametrize("option", [Settings(), SimpleNamespace(), Scaler()])
def test_an_option_that_changes_is_noticed(option):
    net = Custom(lambda net, y, option: y * option.scale)
    for option.scale in (1.0, 3.0):
        assert_near(net(X, option=option), option.scale * net.plain(X), 1e-6)


def test_equal_options_of_different_kinds_get_their_own_plans():
    net = Custom(lambda net, y, option: y * len(repr(option)))
    for option in (1, True, 1.0, 0.0, -0.0, [1], (1,), {1: 0}, {True: 0}):
        assert_near(net(X, option=option), len(repr(option)) * net.plain(X), 1e-6)


def test_a_parameter_that_was_passed_or_tied_once_is_not_kept():
    net = Custom(lambda net, y, factor: y * factor * net.sub.gain)
    net.sub = nn.Module()
    net.sub.gain = net.gain
    assert_near(net(X, factor=net.gain), 4 * net.plain(X), 1e-6)
    net.sub.gain = nn.Parameter(torch.tensor(5.0))
    assert_near(net(X, factor=net.gain), 10 * net.plain(X), 1e-6)
    assert_near(net(X, factor=torch.tensor(3.0)), 15 * net.plain(X), 1e-6)


def test_a_new_dtype_is_noticed():
    net = Custom(lambda net, y: y * y.dtype.itemsize)
    net(X)
    assert_near(net.double()(X.double()), 8 * net.plain(X.double()))


def test_a_built_in_model_notices_a_change_to_its_list_of_nodes():
    model = tn.models.MPS(2, [2, 3], 2, in_features=[])
    assert model().shape == (2, 3)
    model.mats_env.reverse()
    assert model().shape == (3, 2)


def test_a_compiled_network_notices_too():
    torch.compiler.reset()
    net = stateful(lambda net, y: net.sub(y) * net.table["scales"][0] * SCALE)
    net(X)
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    assert_near(compiled(X), net.plain(X), 1e-6)
    net.table["scales"][0] = 3.0
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(X)
    net(X)
    assert_near(compiled(X), 3 * net.plain(X), 1e-6)


def test_contract_may_store_results_over_its_nodes():
    def then(net, y):
        net.rows[0][0] = net.rows[0][0] * 2
        net.weight = net.weight * 3
        net.last = net["data_0"] @ (net.rows[0].pop() + net.weight)
        return net.last

    net = Custom(then)
    net.rows = [[net.weight]]
    for training in (True, False, True):
        assert_near(net.train(training)(X), 5 * net.plain(X), 1e-6)
    assert net.rows == [[net.weight]]
    assert len(net._recordings) == 2


def test_a_result_from_an_earlier_call_is_refused():
    def then(net, y):
        nonlocal kept
        kept = kept or y
        return y + kept

    kept, net = None, Custom(then)
    net(X)
    with pytest.raises(tn.TraceError, match="earlier call"):
        net.eval()(X)


def test_a_node_made_of_a_tensor_option_needs_only_one_plan():
    net = Custom(lambda net, y, factor: y * tn.Node(tensor=factor))
    net(X, factor=torch.ones(4))
    plan = plan_of(net)
    assert_near(net(X, factor=torch.full((4,), 3.0)), 3 * net.plain(X), 1e-6)
    assert plan_of(net) is plan


class Loaded:
    def __init__(self):
        self.scale = float(os.environ["TNLIB_SCALE"])


class Factor:
    def __float__(self):
        return SCALE


def imports_inside(folder):
    def read():
        import linecache

        linecache.clearcache()
        return linecache.getline(f"{folder}/scale.txt", 1)

    return read()


READERS = {
    "np.load": lambda folder: np.load(f"{folder}/scale.npy"),
    "np.loadtxt": lambda folder: np.loadtxt(f"{folder}/scale.txt"),
    "renamed": lambda folder, read=np.load: read(f"{folder}/scale.npy"),
    "torch.load": lambda folder: torch.load(f"{folder}/scale.pt"),
    "Path": lambda folder: Path(folder, "scale.txt").read_text(),
    "bound method": lambda folder, get=os.environ.get: get("TNLIB_SCALE"),
    "environ": lambda folder: os.environ["TNLIB_SCALE"],
    "inner import": imports_inside,
    "constructor": lambda folder: Loaded().scale,
    "operator": lambda folder, factor=Factor(): factor,  # noqa: B008
}


@pytest.mark.parametrize("name", READERS)
def test_files_and_the_environment_are_read_on_every_call(name, tmp_path, monkeypatch):
    read, folder = READERS[name], str(tmp_path)
    net = Custom(lambda net, y: y * float(read(folder)))
    for scale in (1.0, 3.0):
        np.save(tmp_path / "scale.npy", scale)
        torch.save(scale, tmp_path / "scale.pt")
        (tmp_path / "scale.txt").write_text(str(scale))
        monkeypatch.setenv("TNLIB_SCALE", str(scale))
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_near(net(X), scale * net.plain(X), 1e-6)


def test_pure_libraries_and_built_in_models_leave_a_plan_in_use():
    class Scaled(tn.models.MPSLayer):
        def contract(self):
            scale = reduce(operator.mul, [math.sqrt(self.options.scale), np.sqrt(4.0).item()])
            return super().contract() * (scale if self.dtype == torch.float32 else 1)

    model, x = Scaled(4, 2, 3, 2), torch.rand(5, 3, 2)
    model.options = argparse.Namespace(scale=4.0)
    before, plan = model(x), plan_of(model)
    model(x)
    assert plan_of(model) is plan
    model.options.scale = 16.0
    assert_near(model(x), 2 * before, 1e-6)


def test_a_full_cache_drops_only_its_oldest_plan():
    net = Custom(lambda net, y, k: y * k)
    for k in range(40):
        net(X, k=k)
    assert len(net._recordings) == 32


def test_a_node_that_gets_another_dtype_is_noticed():
    net = Custom(lambda net, y: y * net.weight.dtype.itemsize)
    net(X)
    net.weight.tensor = net.weight.tensor.detach().double()
    assert_near(net(X.double()), 8 * net.plain(X.double()))
