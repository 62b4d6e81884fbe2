import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, dense_state, snapshot
from tnlib.models import MPS, MPOLinear, MPSLayer

QUIET = {"progress": False}


@pytest.fixture
def halves(digits):
    """The samples that ``trained`` has not seen: some to validate on, and the rest to test."""
    return [[part[start::2] for part in digits.test] for start in (0, 1)]


def test_data_aware_pruning_meets_the_budget_and_beats_weights_alone(
    trained, digits, halves, device
):
    before, budget = snapshot(trained), count(trained) // 4
    aware = tn.prune(trained, digits.train, max_params=budget, validation=halves[0], device=device)
    blind = tn.prune(trained, max_params=budget, validation=halves[0])
    assert_unchanged(trained, before)
    assert 0.97 * budget < aware.parameters == count(aware.model) <= budget
    assert aware.ranks[1:-1] == aware.model.bond_dim
    assert aware.accuracy == tn.evaluate(aware.model, halves[0]).accuracy > blind.accuracy
    assert aware.accuracy > aware.accuracy_before - 0.05
    assert "validation accuracy" in repr(aware)


def test_labels_are_not_needed(trained, digits):
    result = tn.prune(trained, digits.train.x, keep=0.5)
    assert result.accuracy is None
    assert_near(result.model(digits.train.x), trained(digits.train.x), 1.01 * result.error)


@pytest.mark.parametrize("max_drop", [0, 0.1])
def test_a_largest_drop_is_kept_to(trained, digits, halves, max_drop):
    result = tn.prune(trained, digits.train, max_drop=max_drop, validation=halves[0])
    assert result.accuracy >= result.accuracy_before - max_drop
    assert result.parameters < (0.3 if max_drop else 0.9) * count(trained)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("boundary", ["obc", "pbc"])
def test_a_state_that_was_padded_and_regauged_shrinks_back_exactly(boundary, with_data, dtype):
    small = MPS(7, 3, 2, boundary, init_method="randn", dtype=dtype)
    cores = [nn.functional.pad(core, (0, 2, 0, 0, 0, 2)) for core in small.closed_cores()]
    for i in range(7):
        gauge = torch.randn(cores[i].shape[2], cores[i].shape[2], dtype=dtype)
        cores[i] = cores[i] @ gauge
        cores[(i + 1) % 7] = torch.tensordot(gauge.inverse(), cores[(i + 1) % 7], 1)
    result = tn.prune(MPS(tensors=cores), torch.randn(200, 7, 3) if with_data else None, rank=2)
    assert max(result.ranks) == 2
    assert_near(dense_state(result.model), dense_state(small), 1e-5)


def test_without_data_the_spectra_are_schmidt_values():
    model = MPS(6, 3, 5, init_method="randn", dtype=torch.float64)
    result, state = tn.prune(model, rank=4), dense_state(model).detach()
    assert_near(
        torch.tensor(result.spectra[3]), torch.linalg.svdvals(state.view(27, 27) / state.norm())[:5]
    )
    assert_near(dense_state(result.model), state, result.error)


def test_layers_inside_any_module_share_one_budget(digits):
    head = tn.rpn.RPNHead(16, 10, tn.rpn.TaylorExpansion(), tn.rpn.LowRankReconciliation(8))
    model = nn.Sequential(MPOLinear(64, 16, rank=12), nn.BatchNorm1d(16), nn.Tanh(), head)
    tn.fit(model, digits.train, epochs=3, **QUIET)
    model[0].requires_grad_(False)
    result = tn.prune(model, digits.train, keep=0.8)
    assert count(result.model) <= 0.8 * count(model)
    assert result.accuracy > result.accuracy_before - 0.15
    assert not result.model[0].weights_0.requires_grad
    assert result.model.training
    assert_unchanged(result.model[1], snapshot(model[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one target"),
        ({"keep": 0.5, "max_drop": 0.1}, "one target"),
        ({"keep": 50}, "fraction"),
        ({"max_params": 10}, "every bond at 1"),
        ({"max_drop": 0.1}, "needs data"),
    ],
)
def test_impossible_targets_are_refused(trained, options, message):
    with pytest.raises(ValueError, match=message):
        tn.prune(trained, **options)


def test_a_failed_svd_loses_nothing(trained, digits, monkeypatch):
    def fail(*args, **options):
        raise torch.linalg.LinAlgError

    before = snapshot(trained)
    monkeypatch.setattr(torch.linalg, "svd", fail)
    with pytest.raises(torch.linalg.LinAlgError):
        tn.prune_and_retrain(trained, digits.train, keep=0.5, **QUIET)
    assert_unchanged(trained, before)


def test_rounds_reach_the_size(trained, digits, halves):
    before = snapshot(trained)
    result = tn.prune_and_retrain(
        trained, digits.train, max_params=2500, validation=halves[0], **QUIET
    )
    sizes = [it.parameters for it in result.rounds]
    assert_unchanged(trained, before)
    assert sizes == sorted(sizes, reverse=True)
    assert count(result.model) == sizes[-1] <= 2500
    assert all(it.retrained.score >= it.pruned.score for it in result.rounds)
    assert tn.evaluate(result.model, halves[1]).accuracy > 0.9


def test_rounds_stop_at_a_floor_with_the_last_good_model(trained, digits, halves):
    result = tn.prune_and_retrain(
        trained, digits.train, min_accuracy=0.9, validation=halves[0], epochs=1, **QUIET
    )
    assert not result.rounds[-1].accepted
    assert tn.evaluate(result.model, halves[0]).accuracy == result.accuracy >= 0.9
    assert count(result.model) == min(it.parameters for it in result.rounds if it.accepted)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 61), nn.Linear(61, 10)

    def forward(self, x):
        return self.out(self.hidden(x).relu())


def test_a_tensorized_network_prunes_retrains_and_loads(digits, tmp_path):
    model = Dense()
    tn.fit(model, digits.train, epochs=5, **QUIET)
    before, small = snapshot(model), tn.tensorize(model, digits.train, keep=0.6, n_cores=2)
    assert_unchanged(model, before)
    assert isinstance(small.hidden, MPOLinear)
    assert count(small) <= 0.6 * count(model)
    small = tn.prune_and_retrain(small, digits.train, keep=0.8, **QUIET).model
    assert tn.evaluate(small, digits.test).accuracy > 0.9
    tn.save(small, tmp_path / "small")
    assert_near(
        tn.load(tmp_path / "small", into=Dense())(digits.test.x), small(digits.test.x), 1e-6
    )
    assert tn.tensorize(model, rank=3, layers=["out"]).out.bond_dim[0] == 3
    with pytest.raises(ValueError, match="'hidden', 'out'"):
        tn.tensorize(model, rank=3, layers=["last"])


@settings(max_examples=15)
@given(
    st.lists(
        st.sampled_from(
            ["train", "trace", "prune", "canonicalize", "copy", "pickle", "file", "state", "unpack"]
        ),
        min_size=3,
        max_size=8,
    )
)
def test_any_sequence_of_operations_preserves_what_it_should(tmp_path_factory, operations):
    def build():
        return MPSLayer(
            11, None, 3, 4, embedding=tn.embeddings.Unit(2), std=0.1, dtype=torch.float64
        )

    model, x, y = build(), torch.rand(20, 10, dtype=torch.float64), torch.randint(3, (20,))
    path = tmp_path_factory.mktemp("sequence") / "model"
    for name in operations:
        before = model(x).detach()
        if name == "train":
            tn.fit(model, (x, y), epochs=1, **QUIET)
            assert not torch.equal(model(x), before)
        elif name == "prune":
            model = tn.prune(model, x, rank=2).model
            assert max(model.bond_dim) <= 2
        else:
            if name == "file":
                tn.save(model, path)
                model = tn.load(path)
            elif name == "state":
                state, model = model.state_dict(), build()
                model.load_state_dict(state)
            elif name in ("copy", "pickle"):
                model = (
                    copy.deepcopy(model) if name == "copy" else pickle.loads(pickle.dumps(model))
                )
            else:
                getattr(model, name)(*[x[:1]] * (name == "trace"))
            assert_near(model(x), before, 1e-8)
        assert count(model) == sum(node.numel() for node in model.leaf_nodes.values())
