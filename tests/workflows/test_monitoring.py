"""Metrics, callbacks and sample weights in ``fit``, and ``predict``."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, snapshot

QUIET = {"progress": False}
MAE = {"mae": lambda output, y: (output - y).abs().mean()}


def line(n=100):
    x = torch.randn(n, 3)
    return x, x.sum(1)


def test_a_metric_gets_all_outputs_at_once():
    model, data, held = nn.Linear(3, 1), line(), line(3000)
    metrics = {**MAE, "count": lambda output, _: len(output)}
    history = tn.fit(model, data, epochs=1, validation=held, metrics=metrics, **QUIET)
    expected = (model(held[0])[:, 0] - held[1]).abs().mean().item()
    assert history.metrics["val_mae"] == [pytest.approx(expected)]
    assert (history.metrics["count"], history.metrics["val_count"]) == ([100], [3000])
    assert tn.evaluate(model, held, metrics=MAE).metrics == {"mae": pytest.approx(expected)}


@pytest.mark.parametrize(("goal", "best"), [("minimize", 1), ("maximize", 2)])
def test_a_metric_chooses_the_best_epoch_and_stops_the_run(goal, best):
    scores, model, states = iter([2, 1, 3, 2, 2, 2]), nn.Linear(3, 1), []
    metrics = {"score": lambda output, _: next(scores) if len(output) == 10 else 0}
    callbacks = [lambda it, _: states.append(snapshot(it))]
    history = tn.fit(
        model, line(), metrics=metrics, patience=2, callbacks=callbacks, **{goal: "score"}, **QUIET
    )
    assert (history.best_epoch, len(history), history.stopped_early) == (best, best + 3, True)
    assert_unchanged(model, states[best])


def test_only_a_truth_value_from_a_callback_ends_the_run():
    callbacks = [lambda *_: 7, lambda model, history: len(history) == 3 and not model.training]
    assert len(tn.fit(nn.Linear(3, 1), line(), callbacks=callbacks, **QUIET)) == 3


def test_metrics_survive_resuming(tmp_path):
    def interrupt(_, history):
        if len(history) == 3:
            raise KeyboardInterrupt

    first, data = nn.Linear(3, 1), line()
    second, options = copy.deepcopy(first), {"metrics": MAE, "minimize": "mae", "seed": 0, **QUIET}
    with pytest.raises(KeyboardInterrupt):
        tn.fit(first, data, checkpoint=tmp_path / "run", callbacks=[interrupt], **options)
    with pytest.raises(tn.CheckpointError, match="sample weights"):
        tn.fit(
            first,
            data,
            checkpoint=tmp_path / "run",
            resume=True,
            sample_weight=torch.rand(100),
            **options,
        )
    resumed = tn.fit(first, data, checkpoint=tmp_path / "run", resume=True, **options)
    assert resumed.metrics == tn.fit(second, data, **options).metrics


@pytest.mark.parametrize(
    ("n_outputs", "y", "loss"),
    [
        (3, torch.arange(12) % 3, None),
        (1, torch.arange(12) % 2, None),
        (2, torch.linspace(0, 1, 24).view(12, 2), None),
        (1, torch.linspace(0, 1, 12), functional.l1_loss),
    ],
)
def test_a_weight_counts_as_so_many_copies(n_outputs, y, loss):
    x, counts = torch.randn(12, 3).double(), torch.arange(12) % 4
    copies = x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0)
    weighted = {
        "sample_weight": 5 * counts,
        "loss": loss and (lambda *it: loss(*it, reduction="none")),
    }
    models = [copy.deepcopy(it) for it in [nn.Linear(3, n_outputs).double()] * 2]
    options = {"epochs": 3, "batch_size": 64, "optimizer": torch.optim.SGD, "lr": 0.1, **QUIET}
    a = tn.fit(models[0], Subset(TensorDataset(x, y), range(12)), **weighted, **options)
    b = tn.fit(models[1], copies, loss=loss, **options)
    assert_near(models[0].weight, models[1].weight)
    assert (a.loss, a.accuracy) == (pytest.approx(b.loss), pytest.approx(b.accuracy))
    found = tn.evaluate(models[0], (x, y), batch_size=5, **weighted).figures
    assert found == pytest.approx(tn.evaluate(models[0], copies, loss=loss).figures)


def test_weights_follow_their_samples_through_shuffling_and_holding_out():
    (x, y), is_wrong = line(400), torch.arange(400) % 2 == 1
    history = tn.fit(
        nn.Linear(3, 1),
        (x, y + 100 * is_wrong),
        lr=0.1,
        sample_weight=~is_wrong,
        validation=0.2,
        **QUIET,
    )
    assert history.val_loss[-1] < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": torch.ones(99)}, "shape"),
        ({"sample_weight": -torch.ones(100)}, "negative"),
        ({"sample_weight": torch.ones(100), "loss": nn.L1Loss()}, "reduction='none'"),
        ({"minimize": "mae"}, "none of the figures"),
        ({"maximize": "accuracy"}, "classification"),
        ({"metrics": {"loss": len}}, "is taken"),
        ({"metrics": [len]}, "dict from names"),
        ({"callbacks": print}, "list of functions"),
    ],
)
def test_bad_options_change_nothing(options, message):
    before = snapshot(model := nn.Linear(3, 1))
    with pytest.raises((TypeError, ValueError), match=message):
        tn.fit(model, line(), **options, **QUIET)
    assert_unchanged(model, before)


def test_predict_converts_checks_and_keeps_the_order():
    model, (x, y) = nn.Sequential(nn.Linear(3, 2), nn.Dropout()), line()
    for data in (x, x.double().numpy(), (x, y), DataLoader(TensorDataset(x), 7)):
        assert_near(tn.predict(model, data, batch_size=9), model[0](x), 1e-6)
    assert model.training
    with pytest.raises(ValueError, match="NaN"):
        tn.predict(model, x * torch.nan)
