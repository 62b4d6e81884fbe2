"""Workflows on a second device, and under ``torch.set_default_device``."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import tnlib as tn
from tests.contract.cases import CASES, MODELS
from tests.helpers import assert_near
from tests.workflows.second_device import APPLE, apple
from tnlib import embeddings, models

QUIET = {"progress": False}


def rand(*shape):
    return torch.rand(shape, device="cpu")


def pairs(n_inputs=4):
    x = rand(32, n_inputs)
    return x, (x[:, 0] * 3).long()


def layer(device, embedding=None, **options):
    """The same weights on any device, as the stand-in draws from the CPU's generator."""
    embedding = embedding or embeddings.Unit(2)
    return models.MPSLayer(5, None, 3, 3, embedding=embedding, device=device, **options)


def state(device, n=5, **options):
    return models.MPS(n, 2, 3, init_method="randn", device=device, **options)


def fitting(device):
    model, (x, y) = layer(device), pairs()
    options = {"augment": tn.RandomWarp((2, 2), flip=True), "sample_weight": rand(32) + 1}
    tn.fit(model, (x, y), epochs=1, validation=0.25, **options, **QUIET)
    return tn.evaluate(model, (x, y)).loss, tn.predict(model, x)


def loaders(device):
    model, data = layer(device), torch.utils.data.TensorDataset(*pairs())
    return tn.fit(model, torch.utils.data.DataLoader(data, 16), epochs=1, **QUIET).loss


def complex_training(device):
    model = layer(device, dtype=torch.complex64, init_method="canonical")
    loss = lambda output, y: nn.functional.cross_entropy(output.abs(), y)  # noqa: E731
    return tn.fit(model, pairs(), epochs=1, loss=loss, **QUIET).loss


def fitted_embeddings(device):
    own = [embeddings.QuantileSpline(3), embeddings.Unit(2)] * 2
    model, (x, y) = layer(device, own), pairs()
    tn.fit(model, (x, y), epochs=1, **QUIET)
    alone = embeddings.Categories(2).to(device).fit([1, 2, 2])
    return tn.interpret.baseline(model, x), alone(y.to(device))


def sweeps(device):
    return tn.fit_sweeps(layer(device), pairs(), sweeps=1, **QUIET).loss


def pruning(device):
    model, (x, y) = layer(device, std=0.3), pairs()
    both = model, tn.rpn.kan([4, 6, 3]).to(device)
    return [tn.predict(tn.prune(it, (x, y), keep=0.6).model, x) for it in both]


def sequences(device):
    model = models.UMPSLayer(5, None, 3, 3, embedding=embeddings.Poly(1), device=device)
    x = rand(2, 6).to(device)
    return model(x), model({"values": x, "lengths": [3, 6]})


def sampling(device):
    model, x = models.BornMachine(5, 2, 4, device=device), rand(32, 5).round()
    tn.fit(model, x, epochs=1, **QUIET)
    return model.sample(4), model.inpaint(x.to(device), rand(5) < 0.5)


def canonical_forms(device):
    chain, tree = (
        state(device, boundary="obc"),
        models.Tree([2, 1], [[2, 2, 3], [3, 3, 2]], device=device),
    )
    errors = [it.canonicalize(mode="svdr", rank=2).relative_error for it in (chain, tree)]
    chain.canonicalize_univocal()
    return (
        errors,
        chain.entropy(2),
        (chain + chain).entropy(2),
        tn.interpret.mutual_information(chain),
    )


def densities(device):
    model = state(device, 10, boundary="pbc")
    few, many = model.reduced_density(range(4)), model.reduced_density([0])
    return few, many, torch.autograd.grad(many.flatten()[0], list(model.parameters()))


def decompositions(device):
    vector = torch.randn(2, 3, 4, dtype=torch.complex64, device="cpu").to(device)
    function = lambda x: torch.stack([x.sum(1), x.prod(1)], 1)  # noqa: E731
    options = {"rank": 2, "device": device, "verbose": False, "return_info": True}
    _, info = tn.decompositions.tt_rss(function, embeddings.Poly(1), rand(12, 3), **options)
    cores = tn.decompositions.vec_to_mps(vector, renormalize=True)
    linear = models.MPOLinear.from_linear(nn.Linear(4, 6, device=device))
    return info["val_eps"], [core.abs() for core in cores], linear(rand(2, 4).to(device))


def explanations(device):
    model, x, explain = layer(device, std=0.3), rand(8, 4), tn.interpret
    grids = [explain.partial_dependence(model, x, 1, values=it) for it in (None, [0.1, 0.5])]
    return explain.shapley_values(model, x, x), explain.interactions(model, x), grids


def estimators(_):
    """They run on the CPU, whatever the default is."""
    table = pd.DataFrame({"a": np.arange(24.0), "b": list("xyz") * 8})
    model = tn.MPSRegressor(n_members=2, bond_dim=3, epochs=1, random_state=0).fit(table, table.a)
    dependence = tn.interpret.partial_dependence(model, table, "a", values=[1.0, 2.0])
    return model.predict(table), tn.interpret.importances(model, table).values, dependence.values


WORKFLOWS = [fitting, loaders, complex_training, fitted_embeddings, sweeps, pruning, sequences]
WORKFLOWS += [sampling, canonical_forms, densities, decompositions, explanations, estimators]


def numbers(found):
    if isinstance(found, list | tuple):
        return torch.cat([numbers(it) for it in found])
    is_tensor = isinstance(found, torch.Tensor)
    return (found.detach().cpu() if is_tensor else torch.tensor(found)).flatten().double()


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_a_second_device_gives_the_cpus_results_whatever_the_default_device(workflow, monkeypatch):
    monkeypatch.setattr("tnlib.pruning.probing.N_SAMPLES", 32)
    results = []
    for device, default in [("cpu", None), (APPLE, None), (APPLE, APPLE), ("cpu", APPLE)]:
        torch.manual_seed(0)
        with nullcontext() if device == "cpu" and not default else apple():
            with default or nullcontext():
                found = workflow(device)
            results.append(numbers(found))
    for result in results[1:]:
        assert_near(result, results[0], 1e-2)


@pytest.mark.parametrize("name", [name for name in MODELS if "pruned" not in name])
def test_a_model_is_built_on_the_default_device_and_runs_there(name):
    x = CASES[name].input(3)
    with apple():
        with APPLE:
            model = CASES[name].build()
            output = model.eval()(x.to(APPLE))
            output.sum().backward()
        assert {it.device for it in (output, *model.parameters())} == {APPLE}
        found, expected = output.cpu(), model.cpu()(x)
    assert_near(found, expected, 1e-3)


def test_the_stand_in_notices_mixed_devices():
    with apple(), pytest.raises(AssertionError, match="two devices"):
        torch.ones(2, device=APPLE) + torch.ones(2)


def test_a_warp_repeats_the_border():
    images, strength = torch.rand(9, 2, 5, 7), 0.6
    with torch.random.fork_rng():
        maps = torch.eye(2, 3) + (torch.rand(9, 2, 3) * 2 - 1) * strength
    grid = nn.functional.affine_grid(maps, images.shape, align_corners=False)
    expected = nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    assert_near(tn.RandomWarp((2, 5, 7), strength)(images), expected, 1e-5)
