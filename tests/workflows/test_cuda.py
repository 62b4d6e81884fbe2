"""Whole workflows on a real CUDA GPU. Elsewhere these tests are skipped."""

import copy
import warnings

import pytest
import torch
from torch import nn

import tnlib as tn
from tests.contract.cases import CASES, MODELS
from tests.helpers import assert_near, count, snapshot
from tests.workflows.test_devices import WORKFLOWS, numbers
from tnlib.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
QUIET = {"progress": False}


@pytest.fixture(autouse=True)
def _nothing_steps_aside():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without (a CUDA graph|its Triton kernel)")
        yield


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: found.append(replay(graph)))
    return found


def layer():
    return tn.models.MPSLayer(65, None, 10, 8, embedding=tn.embeddings.Poly(2))


@pytest.mark.parametrize("name", CASES)
def test_fit_replays_a_graph_and_gives_the_cpus_losses(name, replays):
    model, x = CASES[name].build(), CASES[name].input(64)
    data = x if CASES[name].integers else (x, torch.rand(model(x).shape))
    options = {"epochs": 3, "batch_size": 8, "lr": 1e-3, "seed": 0, **QUIET}
    found = tn.fit(copy.deepcopy(model), data, device="cuda", **options)
    assert found.loss == pytest.approx(tn.fit(model, data, **options).loss, 0.01)
    assert len(replays) > 15


@pytest.mark.parametrize("name", MODELS)
def test_single_precision_matches_the_cpus_double_precision(name):
    model, x = CASES[name].build().eval(), CASES[name].input(37)
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.2)
    found = []
    for like in [("cuda", torch.float32), ("cpu", torch.float64)]:
        own = copy.deepcopy(model).to(*like)
        output = own(x.to(*like))
        grads = torch.autograd.grad(output.square().sum(), list(own.parameters()))
        found.append((output, torch.cat([it.flatten() for it in grads])))
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected, 1e-3)


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_a_workflow_runs(workflow, is_default):
    with torch.device("cuda" if is_default else "cpu"):
        found = workflow("cuda")
    assert numbers(found).isfinite().all()


def test_a_model_is_trained_pruned_and_loaded(digits, tmp_path):
    model = layer()
    tn.fit(model, digits.train, epochs=8, validation=0.1, device="cuda", **QUIET)
    small = tn.prune_and_retrain(model, digits.train, keep=0.5, **QUIET).model
    tn.save(small, tmp_path / "small")
    accuracies = [
        tn.evaluate(tn.load(tmp_path / "small", it), digits.test).accuracy for it in ("cuda", "cpu")
    ]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.003)
    assert accuracies[0] > 0.9


def test_a_resumed_run_ends_like_a_whole_one(digits, tmp_path):
    def interrupt(model, history):
        if len(history) == 2:
            raise KeyboardInterrupt

    whole = layer().cuda()
    parts, options = copy.deepcopy(whole), {"epochs": 3, "seed": 0, **QUIET}
    tn.fit(whole, digits.train, **options)
    options["checkpoint"] = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        tn.fit(parts, digits.train, callbacks=[interrupt], **options)
    tn.fit(parts, digits.train, resume=True, **options)
    for name, expected in snapshot(whole).items():
        assert torch.equal(parts.state_dict()[name], expected)


def test_values_beyond_the_range_do_not_stop_a_graph(replays):
    model = tn.models.MPSLayer(9, 2, 3, 3, std=0.3)
    x, y = torch.rand(160, 8, 2), torch.randint(3, (160,))
    x[7, :2] *= torch.tensor([[1e-36], [1e36]])
    options = {"epochs": 3, "batch_size": 8, "seed": 0, **QUIET}
    found = tn.fit(copy.deepcopy(model), (x, y), device="cuda", **options)
    assert found.loss == pytest.approx(tn.fit(model, (x, y), **options).loss, 1e-3)
    assert len(replays) > 50


def test_a_dense_network_is_tensorized(digits):
    convolution = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3)]
    model = nn.Sequential(*convolution, nn.Flatten(), nn.Linear(512, 64), nn.Linear(64, 10))
    tn.fit(model, digits.train, epochs=4, device="cuda", **QUIET)
    small = tn.tensorize(model, digits.train, keep=0.4, **QUIET)
    tn.fit(small, digits.train, epochs=1, teacher=model, **QUIET)
    assert count(small) <= 0.4 * count(model)
    assert tn.evaluate(small, digits.test).accuracy > 0.9


def test_fit_trains_under_autocast(digits):
    model = nn.Sequential(nn.Linear(64, 64), nn.Sigmoid(), layer()).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        history = tn.fit(model, digits.train, epochs=3, **QUIET)
    assert history.loss[-1] < history.loss[0]


def test_the_commands_run(tmp_path):
    path = tmp_path / "model"
    for line in (f"train --data digits -q -o {path}", f"eval {path} --data digits"):
        assert not main([*line.split(), "--device", "cuda"])
