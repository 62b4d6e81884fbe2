"""Checkpoints of a run, its validation, and the state that training must leave alone."""

import copy
import math
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import tnlib as tn
from tests.helpers import ROOT, assert_near, assert_unchanged, snapshot
from tnlib.embeddings import Poly, Unit
from tnlib.models import MPSLayer

fit = partial(tn.fit, epochs=3, progress=False)


@pytest.fixture
def data():
    x = torch.arange(240.0).mul(0.37).frac().view(60, 4) + torch.arange(60)[:, None] / 1000
    return x, (x[:, 0] > 0.5).long()


def stop_after(n_steps):
    calls = iter(range(n_steps))

    def augment(x):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return x

    return augment


def layer(bond_dim=2, embedding=None):
    return MPSLayer(5, None, 2, bond_dim, embedding=embedding or Poly(2))


CHANGES = {
    "data targets": lambda x, y: {"data": (x, 1 - y)},
    "data inputs": lambda x, y: {"data": (x.flip(1), y)},
    "validation": lambda x, y: {"validation": (x / 2, y)},
    "Unit": lambda x, y: {"model": layer(embedding=Unit(3)), "data": (x / 2, y)},
    "bond_dim": lambda x, y: {"model": layer(3)},
    "dtype": lambda x, y: {"model": layer().double()},
    "lr": lambda x, y: {"lr": 0.5},
    "SGD": lambda x, y: {"optimizer": torch.optim.SGD},
    "scheduler": lambda x, y: {"scheduler": "constant"},
    "loss weight": lambda x, y: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3]))},
    "augment strength": lambda x, y: {"augment": tn.RandomWarp((2, 2), 0.2)},
    "max_grad_norm": lambda x, y: {"max_grad_norm": 2},
    "seed": lambda x, y: {"seed": 1},
    "epochs": lambda x, y: {"epochs": 2},
}


def test_resuming_another_run_is_refused_by_name(data, tmp_path):
    same = {"data": data, "epochs": 1, "seed": 0, "augment": tn.RandomWarp((2, 2))}
    same |= {"loss": nn.CrossEntropyLoss(torch.ones(2)), "checkpoint": tmp_path / "run"}
    history, content = fit(layer(), **same), (tmp_path / "run").read_bytes()
    for name, change in CHANGES.items():
        arguments = {"model": layer(), **same, **change(*data)}
        before = snapshot(arguments["model"])
        with pytest.raises(tn.CheckpointError, match=f"another run.*{name}"):
            fit(**arguments, resume=True)
        assert_unchanged(arguments["model"], before)
    assert fit(layer(), **same, resume=True, device="cpu", progress=True) == history
    assert (tmp_path / "run").read_bytes() == content


class Shuffler:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 60

    def __iter__(self):
        order = list(range(60))
        self.generator.shuffle(order)
        return iter(order)


class Noisy(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + torch.rand(()) + random.random(), y


def seeded():
    return torch.Generator().manual_seed(0)


LOADERS = {
    "loader": lambda it: DataLoader(it, 16, shuffle=True, generator=seeded()),
    "batch sampler": lambda it: DataLoader(
        it, batch_sampler=BatchSampler(RandomSampler(it, generator=seeded()), 16, False)
    ),
    "numpy": lambda it: DataLoader(it, 16, sampler=Shuffler(np.random.default_rng(0))),
    "old numpy": lambda it: DataLoader(it, 16, sampler=Shuffler(np.random.RandomState(0))),
    "python": lambda it: DataLoader(it, 16, sampler=Shuffler(random.Random(0))),
    "random transform": lambda it: DataLoader(Noisy(*it.tensors), 16, shuffle=True),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("is_rebuilt", [True, False])
def test_resuming_restores_a_loaders_own_generators(kind, is_rebuilt, data, tmp_path):
    def start():
        torch.manual_seed(0), random.seed(0)
        return nn.Linear(4, 2), LOADERS[kind](TensorDataset(*data))

    fit(*(whole := start()))
    with pytest.raises(KeyboardInterrupt):
        fit(*(broken := start()), augment=stop_after(6), checkpoint=tmp_path / "run")
    resumed = start() if is_rebuilt else broken
    torch.rand(1), random.random()
    fit(*resumed, augment=stop_after(99), checkpoint=tmp_path / "run", resume=True)
    assert_unchanged(resumed[0], snapshot(whole[0]))


def test_persistent_workers_resume_exactly_or_are_refused(data, tmp_path):
    def start(kind=TensorDataset):
        torch.manual_seed(0)
        workers = {"num_workers": 1, "persistent_workers": True}
        return nn.Linear(4, 2), DataLoader(kind(*data), 16, shuffle=True, **workers)

    options = {"checkpoint": tmp_path / "run", "resume": True}
    with pytest.raises(ValueError, match="persistent_workers=False"):
        fit(*start(Noisy), **options)
    fit(*(whole := start()))
    with pytest.raises(KeyboardInterrupt):
        fit(*start(), augment=stop_after(6), **options)
    fit(*(resumed := start()), augment=stop_after(99), **options)
    assert_unchanged(resumed[0], snapshot(whole[0]))


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12),
        partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=0),
        partial(lr_scheduler.StepLR, step_size=1),
    ],
)
def test_an_optimizer_that_has_stepped_resumes_its_own_run(schedule, data, tmp_path):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    given = {
        "optimizer": optimizer,
        "scheduler": schedule(optimizer),
        "checkpoint": tmp_path / "run",
    }
    with pytest.raises(KeyboardInterrupt):
        fit(model, data, augment=stop_after(10), **given)
    assert len(fit(model, data, augment=stop_after(99), resume=True, **given)) == 3


def test_a_released_checkpoint_resumes(data, tmp_path):
    path = shutil.copy(ROOT / "tests/files/run-format-1.safetensors", tmp_path)
    torch.manual_seed(0)
    whole, resumed = nn.Linear(4, 2), nn.Linear(4, 2)
    fit(whole, data, seed=0, validation=0.2)
    fit(resumed, data, validation=0.2, checkpoint=path, resume=True)
    assert_near(resumed.weight, whole.weight, 1e-5)


@pytest.mark.parametrize("patience", [None, 1])
def test_a_finished_runs_checkpoint_is_the_model_that_fit_returned(patience, data, tmp_path):
    options = {"validation": (data[0] + 0.01, 1 - data[1]), "patience": patience, "lr": 0.1}
    model, again = nn.Linear(4, 2), nn.Linear(4, 2)
    history = fit(model, data, epochs=6, checkpoint=tmp_path / "run", **options)
    assert history.best_epoch < len(history) - 1
    fit(again, data, epochs=6, checkpoint=tmp_path / "run", resume=True, **options)
    for same in (tn.load(tmp_path / "run"), again):
        assert_unchanged(same, snapshot(model))


def test_a_loss_that_is_not_finite_is_never_the_best(data):
    model, values = nn.Linear(4, 1), iter([2.0, -math.inf, 1.0, math.nan])

    def loss(output, y):
        return (output - y).square().mean() if model.training else torch.tensor(next(values))

    targets = data[0][:, :1]
    assert fit(model, (data[0], targets), epochs=4, loss=loss, validation=0.2).best_epoch == 2


@pytest.mark.parametrize(
    "train", [fit, partial(tn.fit_sweeps, sweeps=1, max_bond=2, progress=False)]
)
def test_data_that_was_trained_on_is_never_shown_as_validation(train, data):
    model = layer()
    for _ in range(2):  # The same share is held out each time.
        assert train(model, data, validation=0.25).val_accuracy
    for arguments in ({"validation": data}, {"validation": 0.25}):
        with pytest.warns(UserWarning, match="trained on the validation data"):
            history = train(model, data, **arguments)
        assert (history.val_loss, history.val_accuracy) == ([], [])
        assert len(history.seen_accuracy) == len(history)
    assert train(model, data, validation=(data[0] / 2, data[1])).val_accuracy


@pytest.mark.parametrize(
    ("prepare", "stays"),
    [
        (lambda model: model[1].eval() and model, True),
        (lambda model: model[1].requires_grad_(False) and model.eval(), True),
        (lambda model: nn.Sequential(model.eval(), nn.Linear(2, 2)), True),
        (lambda model: model.eval(), False),
        (lambda model: nn.Sequential(model.eval()), False),
    ],
)
def test_only_a_batch_norm_that_was_frozen_on_purpose_stays(prepare, stays, data):
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    fit(prepare(model), data, validation=0.2)
    assert (model[1].num_batches_tracked == 0) == stays


@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(4, 2), layer, lambda: tn.rpn.taylor_network([4, 4, 2])]
)
def test_fit_learns_inside_autocast_as_it_does_outside(build, data):
    model = build()
    other, options = copy.deepcopy(model), {"epochs": 5, "lr": 0.03, "seed": 0, "validation": 0.2}
    expected = fit(other, data, **options)
    with torch.autocast("cpu", torch.bfloat16):
        model(data[0])
        history = fit(model, data, **options)
        output = model(data[0]).float()
    assert history.loss == pytest.approx(expected.loss, abs=0.02)
    assert history.val_loss == pytest.approx(expected.val_loss, abs=0.02)
    assert_near(output, model(data[0]), 0.05)
