"""The scikit-learn estimators, on tables as users have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from sklearn.metrics import recall_score
from sklearn.utils.estimator_checks import check_estimator

import tnlib as tn
from tnlib.estimators import chains, kernel_machine

SMALL = {"n_members": 2, "random_state": 0}


def houses(n=500, seed=0):
    random = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "area": random.normal(1e9, 30, n),
            "town": random.choice(["Ash", "Bay", "$x^$"], n),
            "grade": pd.Categorical(random.choice([10, 30, 20], n)),
            "garden": random.random(n) < 0.5,
            "rooms": pd.array(random.integers(1, 6, n), "Int64"),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, n), "D"),
            "key": [f"k{seed}-{i}" for i in range(n)],
        }
    )
    y = (
        (x.area - 1e9)
        + 40 * (x.town == "Bay") * x.garden
        + 20 * (x.grade == 30)
        + (x.sold - x.sold.min()).dt.days / 30
    )
    return x, (1e3 * y + 5e5).rename("price")


@pytest.fixture(scope="module")
def regressor():
    x, y = houses()
    x = x.assign(garden=x.garden.astype("boolean")).mask(
        np.random.default_rng(0).random(x.shape) < 0.03
    )
    x.loc[0, "area"] = 1e15
    return tn.MPSRegressor(**SMALL).fit(x, y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [tn.MPSClassifier, tn.MPSRegressor])
def test_scikit_learns_checks_pass(kind):
    results = check_estimator(kind(bond_dim=3, epochs=8, n_members=1), on_fail=None)
    assert len(results) > 50
    assert [(it["check_name"], it["exception"]) for it in results if it["status"] == "failed"] == []


def test_a_data_frame_is_taken_as_it_comes(regressor):
    x, y = houses(seed=1)
    kinds = [it.kind for it in regressor.columns_]
    assert kinds == ["number", "category", "category", "category", "number", "date", "category"]
    assert regressor.score(x, y) > 0.95
    assert regressor.predict(x.astype(str)) == pytest.approx(regressor.predict(x))
    assert regressor.predict(x.assign(town="New")) == pytest.approx(
        regressor.predict(x.assign(town=None))
    )
    assert np.abs(regressor.predict(x.assign(area=-1e300)) - y.mean()).max() < 10 * y.std()


def test_a_failed_fit_leaves_the_estimator_as_it_was(regressor):
    x, y = houses(seed=1)
    before = regressor.predict(x)
    for bad, message in [(np.inf, "'area' has infinite"), ("12 m", "but also '12 m'")]:
        with pytest.raises(ValueError, match=message):
            regressor.fit(x.assign(area=[bad, *x.area[1:]]).iloc[:, :2], y)
    assert np.array_equal(regressor.predict(x), before)


def test_few_distinct_rows_are_all_learnt():
    x = np.random.default_rng(0).integers(2, size=(300, 3))
    assert tn.MPSClassifier(**SMALL).fit(x, x[:, 0] ^ x[:, 2]).score(x, x[:, 0] ^ x[:, 2]) == 1


def test_noise_is_not_learnt():
    random = np.random.default_rng(0)
    classifier = tn.MPSClassifier(random_state=0).fit(
        random.random((200, 10)), np.arange(200) % 4 == 0
    )
    assert np.abs(classifier.predict_proba(random.random((200, 10)))[:, 1] - 0.25).mean() < 0.06


def test_weights_move_the_decision():
    random = np.random.default_rng(0)
    y = np.where(random.random(800) < 0.1, "rare", "usual")
    x = random.normal(size=(800, 2)) + (y == "rare")[:, None]
    fitted = [
        tn.MPSClassifier(**SMALL).fit(x, y),
        tn.MPSClassifier(**SMALL, class_weight="balanced").fit(x, y),
        tn.MPSClassifier(**SMALL, class_weight={"rare": 9}).fit(x, y),
        tn.MPSClassifier(**SMALL).fit(x, y, np.where(y == "rare", 9e6, 1e6)),
    ]
    plain, *weighted = [recall_score(y, it.predict(x), pos_label="rare") for it in fitted]
    assert plain < 0.4 < 0.65 < min(weighted)


def test_an_estimator_is_pruned_saved_and_loaded(regressor, tmp_path):
    (x, _), (new, y) = houses(), houses(seed=1)
    small = regressor.prune(x, keep=0.3)
    assert small.n_parameters() <= 0.3 * regressor.n_parameters()
    assert small.score(new, y) > 0.93
    assert regressor.prune(new, y, max_drop=0.1).n_parameters() < regressor.n_parameters()
    labels = pd.qcut(y, 3, labels=["low", "=mid", "high"])
    classifier = tn.MPSClassifier(epochs=2, class_weight={"low": 2}, **SMALL).fit(new, labels)
    for estimator in (small, classifier):
        tn.save(estimator, tmp_path / "model")
        loaded = tn.load(tmp_path / "model")
        assert (loaded.get_params(), loaded.target_name_) == (estimator.get_params(), "price")
        assert np.array_equal(loaded.predict(x), estimator.predict(x))
    with pytest.raises(ValueError, match="unseen data"):
        classifier.prune(new, labels, max_drop=0.1)


def test_explanations_are_under_the_columns_names(regressor):
    x, _ = houses(100, seed=1)
    values = tn.interpret.shapley_values(regressor, x)
    assert values.sum(1)[:, 0] + tn.interpret.baseline(regressor) == pytest.approx(
        regressor.predict(x), rel=1e-9
    )
    assert (
        values.frame().abs().mean().idxmax()
        == tn.interpret.importances(regressor, x).idxmax()
        == "area"
    )
    assert set(tn.interpret.interactions(regressor, x).stack().idxmax()) == {"town", "garden"}
    for name in ("town", "area", "sold"):
        found = tn.interpret.partial_dependence(regressor, x, name)
        assert found.iloc[1, 0] == pytest.approx(
            regressor.predict(x.assign(**{name: found.index[1]})).mean()
        )
        tn.plots.partial_dependence(found).figure.canvas.draw()
    assert "area" in [it.get_text() for it in tn.plots.shapley_values(values).get_yticklabels()]
    pyplot.close("all")


def _machine_problem(n_columns):
    x = torch.randn(12, n_columns).double()
    embedding = tn.embeddings.QuantileSpline(4).double().fit(x)
    targets, weights = torch.randn(12, 2).double(), torch.rand(12).double() + 0.5
    return list(embedding(x).unbind(1)), targets, weights


def _kernel(machine, vectors):
    return torch.stack([a @ b.T for a, b in zip(vectors, machine.states, strict=True)]).prod(0)


def test_a_kernel_machine_knows_what_it_would_give_without_each_row():
    vectors, targets, weights = _machine_problem(5)
    machine = kernel_machine.best_machine(vectors, targets, weights)
    kernel = _kernel(machine, vectors)
    ridges = ((targets - kernel @ machine.coefficients) / machine.coefficients)[:, 0]
    assert torch.allclose(ridges * weights, ridges[0] * weights[0])
    for row in range(12):
        rest = torch.arange(12) != row
        solution = torch.linalg.solve((kernel + ridges.diag())[rest][:, rest], targets[rest])
        assert torch.allclose(machine.left_out[row], kernel[row, rest] @ solution)


@pytest.mark.parametrize("n_columns", [1, 2, 5])
def test_a_wide_enough_chain_equals_the_kernel_machine(n_columns):
    vectors, targets, weights = _machine_problem(n_columns)
    machine = kernel_machine.best_machine(vectors, targets, weights).affine(2.0, targets[0])
    order = torch.randperm(n_columns).tolist()
    chain = chains.chain_of(*kernel_machine.truncated(machine, vectors, order, 13), order, None)
    expected = _kernel(machine, vectors) @ machine.coefficients
    assert torch.allclose(chain(torch.stack(vectors, 1)), expected, atol=1e-6)


def test_few_rows_are_enough_to_learn_a_ring():
    x = np.random.default_rng(0).normal(size=(500, 2)) @ np.random.default_rng(1).normal(
        size=(2, 30)
    )
    y = (radius := np.square(x).sum(1)) > np.median(radius)
    assert (
        tn.MPSClassifier(epochs=1, random_state=0).fit(x[:100], y[:100]).score(x[100:], y[100:])
        > 0.9
    )
