"""Pruning tells validation data from training data, and classifiers from regressors."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tnlib as tn
from tests.helpers import assert_unchanged, count, snapshot
from tnlib.pruning.floors import judged, passes
from tnlib.training.data import as_source
from tnlib.training.distributed import World
from tnlib.training.evaluation import Evaluation
from tnlib.training.tasks import Task

fit = partial(tn.fit, epochs=1, progress=False)
retrain = partial(tn.prune_and_retrain, epochs=1, final_epochs=1, batch_size=100, progress=False)
both = pytest.mark.parametrize("shrink", [tn.prune, retrain], ids=["prune", "retrain"])


def samples(count=200):
    x = torch.rand(count, 4)
    return x, (x[:, 0] > x[:, 3]).long()


def new_model():
    return tn.models.MPSLayer(5, None, 2, 2, embedding=tn.embeddings.Poly(2), std=0.1)


def trained_on(data, **options):
    model = new_model()
    fit(model, data, **options)
    return model


@both
def test_a_floor_is_refused_on_data_that_was_trained_on(shrink, tmp_path):
    data = x, y = samples()
    tn.save(trained_on(DataLoader(TensorDataset(x, y), 32, shuffle=True)), tmp_path / "model")
    model = tn.load(tmp_path / "model")
    mixed = [torch.cat([old[:20], new]) for old, new in zip(data, samples(40), strict=True)]

    for validation in (None, 0.2, data, (x[:10].double().numpy(), y[:10]), mixed):
        with pytest.raises(ValueError, match=r"unseen data.*validation="):
            shrink(model, data, max_drop=0.5, validation=validation)
    with pytest.raises(ValueError, match="trained on the validation data"):
        shrink(nn.Sequential(model, nn.Identity()), samples(), max_drop=0.5, validation=data)
    with pytest.raises(ValueError, match="held out none"):
        shrink(model, (torch.cat([x, x]) / 2, torch.cat([y, y])), max_drop=0.5)
    assert shrink(model, data, max_drop=0.5, validation=samples()).is_validated


@both
def test_the_share_that_fit_held_out_serves_a_floor(shrink):
    data, model = samples(), new_model()
    history = fit(model, data, validation=0.25)
    result = shrink(model, data, max_drop=0.5)

    assert (result.before.n_samples, result.before.accuracy) == (50, history.val_accuracy[0])
    assert "validation accuracy" in repr(result)
    assert shrink(model, data, max_drop=0.5, validation=0.1).before.n_samples == 20
    with pytest.raises(ValueError, match="only 50 samples"):
        shrink(model, data, max_drop=0.5, validation=0.3)
    fit(model, [part[:150] for part in data])
    with pytest.raises(ValueError, match="held out none"):
        shrink(model, data, max_drop=0.5)


@both
def test_a_size_needs_no_unseen_data_and_says_what_it_measured(shrink):
    data = samples()
    for validation in (None, data):
        result = shrink(trained_on(data), data, keep=0.8, validation=validation)
        assert not result.is_validated
        assert "training accuracy" in repr(result)
        assert "validation" not in repr(result)
        assert not any(it.history.val_loss for it in getattr(result, "rounds", []))


def test_training_outside_fit_is_never_taken_for_known():
    data, model = samples(), new_model()
    with pytest.raises(ValueError, match="repeats samples"):
        tn.prune(model, data, max_drop=0.5, validation=data)
    assert tn.prune(model, data, max_drop=0.5, validation=samples()).is_validated
    with pytest.raises(ValueError, match="nothing records"):
        retrain(retrain(model, data, keep=0.9).model, data)


def test_a_few_rows_of_a_large_training_set_are_recognized():
    data = x, y = samples(30_000)
    with pytest.raises(ValueError, match="unseen data"):
        tn.prune(trained_on(data, batch_size=10_000), data, max_drop=0, validation=(x[:2], y[:2]))


def test_fresh_discrete_data_serves_a_floor():
    data, fresh = [(x.round(), y) for x, y in (samples(), samples())]
    model = trained_on(data, validation=0.2)
    assert tn.prune(model, data, max_drop=0.5).is_validated
    assert retrain(model, data, max_drop=0.5, validation=fresh).is_validated
    with pytest.raises(ValueError, match="unseen data"):
        tn.prune(trained_on(data), data, max_drop=0.5)


@pytest.mark.parametrize("loss", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("accuracy", [None, 1.0])
def test_a_loss_that_is_not_finite_passes_no_floor(loss, accuracy):
    result, before = Evaluation(loss, accuracy, 9), Evaluation(1.0, accuracy, 9)
    assert not passes(result, before, 0.5, None)
    assert not passes(result, before, None, 0.0)


def test_outputs_that_are_not_finite_pass_no_floor_whatever_the_loss():
    model, data = nn.Threshold(0, -math.inf), (torch.tensor([[1.0, -1.0]]), torch.tensor([0]))
    start = tn.evaluate(model, data)
    assert (start.loss, start.accuracy) == (0, 1)
    result = judged(model, as_source(data, model), Task("classification", (2,)), World())
    assert not passes(result, start, 0.5, None)


def test_a_rank_does_not_override_a_floor():
    model, x = tn.models.MPS(4, 2, 4, init_method="randn"), torch.randn(100, 4, 2)
    options = {"max_drop": 0.1, "validation": (x, model(x).detach() + 0.01)}
    with pytest.raises(ValueError, match="rank=1 alone"):
        tn.prune(model, rank=1, **options)


def test_without_targets_a_model_is_pruned_for_its_own_task():
    x, labels = samples()
    for y, task in ((labels, "classification"), (x[:, :2], "regression")):
        model, unknown = trained_on((x, y)), new_model()
        unknown.load_state_dict(model.state_dict())
        expected = snapshot(tn.prune(model, (x, y), keep=0.8).model)

        assert_unchanged(tn.prune(model, x, keep=0.8).model, expected)
        assert_unchanged(tn.prune(unknown, x, keep=0.8, task=task).model, expected)
    assert_unchanged(tn.prune(unknown, x, keep=0.8).model, expected)


@both
def test_a_given_task_stays_with_the_result(shrink):
    x, labels = samples()
    data, model = (x, nn.functional.one_hot(labels)), new_model()
    result = shrink(model, data, keep=0.8, task="regression")
    assert count(result.model) < count(model)
    assert result.accuracy is tn.evaluate(result.model, data).accuracy is None


def test_a_share_of_no_data_is_refused_and_any_number_is_a_share():
    data, model = samples(), new_model()
    with pytest.raises(ValueError, match="no data is given"):
        tn.prune(model, keep=0.9, validation=0.1)
    with pytest.raises(ValueError, match="share of 1"):
        tn.prune(model, data, keep=0.9, validation=1)
    assert tn.prune(model, data, keep=0.9, validation=np.float32(0.25)).before.n_samples == 50


def test_a_round_that_diverges_keeps_its_pruned_weights(monkeypatch):
    def diverge(model, data, **options):
        nn.init.constant_(next(model.parameters()), math.nan)
        return tn.training.History()

    monkeypatch.setattr("tnlib.pruning.iterative.fit", diverge)
    result = retrain(new_model(), samples(), keep=0.9)
    assert math.isfinite(result.after.loss)
    assert all(parameter.isfinite().all() for parameter in result.model.parameters())
