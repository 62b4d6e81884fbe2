import copy

import pytest
import torch
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, snapshot

QUIET = {"progress": False}


def test_a_teacher_needs_no_labels_and_stays_as_it_is(trained, digits):
    student, before = tn.baselines.mlp([64, 64, 10]), snapshot(trained)
    history = tn.fit(student, digits.train.x, teacher=trained, epochs=6, validation=0.1, **QUIET)
    assert history.val_loss[-1] < history.val_loss[0] / 2
    assert tn.evaluate(student, digits.test).accuracy > 0.9
    assert_unchanged(trained, before)
    assert trained.training
    assert all(parameter.grad is None for parameter in trained.parameters())


@pytest.mark.parametrize("n_outputs", [1, 4])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_with_targets_the_teacher_makes_half_of_the_gradient(task, n_outputs):
    student, teacher, x = (
        nn.Linear(3, n_outputs),
        nn.Linear(3, n_outputs).double(),
        torch.randn(8, 3),
    )
    y, taught = torch.eye(max(2, n_outputs))[torch.arange(8) % 2, :n_outputs], teacher(x.double())
    expected, taught = copy.deepcopy(student), taught.detach().float()
    if task == "regression":
        loss = nn.functional.mse_loss(expected(x), (y + taught) / 2)
    elif n_outputs == 1:
        loss = nn.functional.binary_cross_entropy_with_logits(
            expected(x), (y + taught.sigmoid()) / 2
        )
    else:
        loss = nn.functional.cross_entropy(expected(x), (y + taught.softmax(1)) / 2)
    loss.backward()
    options = {"optimizer": torch.optim.SGD, "lr": 1.0, "epochs": 1, "batch_size": 8, **QUIET}
    tn.fit(student, (x, y), teacher=teacher, task=task, **options)
    assert_near(student.weight, expected.weight - expected.weight.grad, 1e-5)


def test_the_teacher_sees_the_augmented_inputs():
    student, teacher = nn.Linear(2, 1), nn.Linear(2, 1)
    options = {"augment": torch.randn_like, "lr": 0.1, "epochs": 4, **QUIET}
    tn.fit(student, torch.zeros(800, 2), teacher=teacher, **options)
    assert_near(student.weight, teacher.weight, 1e-2)


def test_a_teacher_that_does_not_fit_is_refused(tmp_path):
    student, x = nn.Linear(2, 3), torch.rand(20, 2)
    with pytest.raises(tn.ShapeError, match=r"\(4,\) in the teacher"):
        tn.fit(student, x, teacher=nn.Linear(2, 4))
    with pytest.raises(ValueError, match="its own teacher"):
        tn.fit(student, x, teacher=student)
    options = {"checkpoint": tmp_path / "run", "resume": True, "epochs": 1, **QUIET}
    tn.fit(student, x, teacher=nn.Linear(2, 3), **options)
    with pytest.raises(tn.CheckpointError, match="teacher"):
        tn.fit(student, x, teacher=nn.Linear(2, 3), **options)


def test_retraining_that_does_harm_is_undone_without_validation_data(trained, digits):
    result = tn.prune_and_retrain(trained, digits.train, keep=0.7, lr=0.05, final_epochs=1, **QUIET)
    at_once = tn.prune(trained, digits.train, keep=0.7).model
    assert torch.equal(result.model(digits.test.x), at_once(digits.test.x))
