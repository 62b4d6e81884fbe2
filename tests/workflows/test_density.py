"""MPSDensity against quadrature and enumeration, and on tables as users have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.utils.estimator_checks import check_estimator

import tnlib as tn
from tnlib.cli import main

GRID = np.sinh(np.linspace(-6, 6, 1201)) * 3
SMALL = {"bond_dim": 8, "n_members": 3, "random_state": 0}


def people(n=400, seed=0):
    random = np.random.default_rng(seed)
    kind = random.choice(["child", "adult"], n, p=[0.3, 0.7])
    height = random.normal(np.where(kind == "child", -2, 2), 1)
    return pd.DataFrame({"a": height, "kind": kind, "b": 2 * height + random.normal(0, 0.5, n)})


@pytest.fixture(scope="module")
def density():
    table = people()
    return tn.MPSDensity(**SMALL).fit(
        table.mask(np.random.default_rng(1).random(table.shape) < 0.2)
    )


def rows(**cells):
    return pd.DataFrame({"a": np.nan, "kind": None, "b": np.nan} | cells)


def chances(density, **cells):
    return np.exp(density.score_samples(rows(**cells)))


def test_it_passes_scikit_learns_checks():
    results = check_estimator(tn.MPSDensity(bond_dim=3, n_members=2, epochs=1), on_fail=None)
    assert len(results) > 30
    assert [(it["check_name"], it["exception"]) for it in results if it["status"] == "failed"] == []


def test_marginals_are_sums_and_integrals_of_the_density(density):
    assert chances(density, a=[np.nan]) == pytest.approx(1)
    assert np.trapezoid(chances(density, a=GRID), GRID) == pytest.approx(1, 1e-4)
    joint = chances(density, a=1.0, kind="adult", b=GRID)
    assert np.trapezoid(joint, GRID) == pytest.approx(chances(density, a=[1.0], kind="adult"), 1e-4)
    each = chances(density, a=1.0, kind=["child", "adult", "new"])
    assert each.sum() == pytest.approx(chances(density, a=[1.0]))


def test_imputations_and_samples_follow_the_conditional_density(density):
    given = rows(b=[0.5], kind="adult")
    curve = chances(density, a=GRID, b=0.5, kind="adult") / np.exp(density.score_samples(given))
    below = np.r_[0, np.cumsum((curve[1:] + curve[:-1]) / 2 * np.diff(GRID))]
    assert density.impute(given).a[0] == pytest.approx(np.trapezoid(curve * GRID, GRID), abs=1e-3)
    found = [it.a[0] for it in density.impute(given, [0.05, 0.5, 0.9])]
    assert np.interp(found, GRID, below) == pytest.approx([0.05, 0.5, 0.9], abs=2e-3)
    drawn = density.sample(4000, {"b": 0.5, "kind": "adult"}, random_state=0)
    assert stats.kstest(drawn.a, lambda x: np.interp(x, GRID, below)).pvalue > 0.01
    assert drawn[["b", "kind"]].drop_duplicates().to_numpy().tolist() == [[0.5, "adult"]]
    child, adult = chances(density, a=0.0, kind=["child", "adult"])
    share = (density.sample(4000, rows(a=[0.0]), random_state=0).kind == "child").mean()
    assert share == pytest.approx(child / (child + adult), abs=0.025)


def test_it_learns_from_incomplete_rows(density):
    table = people(seed=2)
    assert (density.impute(table.assign(a=np.nan)).a - table.a).abs().mean() < 0.4
    assert (density.impute(table.assign(kind=None)).kind == table.kind).mean() > 0.93
    drawn = density.sample(2000, random_state=0)
    assert drawn.a.corr(drawn.b) > 0.85
    assert drawn.a.std() == pytest.approx(table.a.std(), 0.15)


def test_values_beyond_the_training_range_are_ever_more_unusual(density):
    scores = density.score_samples(rows(a=[2, 10, 1e3, 1e9, 1e25], kind="adult", b=4.0))
    assert np.isfinite(scores).all()
    assert (np.diff(scores) < -10).all()


def test_the_surprise_names_the_value_that_does_not_fit(density):
    odd = rows(a=[2, 2, -2, 2], kind=["adult", "robot", "adult", "adult"], b=[4, 4, 4, np.nan])
    found = density.surprises(odd)
    assert found.loc[0].max() < 3
    assert found.idxmax(axis=1)[1:3].tolist() == ["kind", "a"]
    assert found.isna().equals(odd.isna())


def test_outliers_among_the_training_rows_score_lowest():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 3)) @ random.normal(size=(3, 20)) + random.normal(
        0, 0.3, (300, 20)
    )
    x[:3], x[3, 5] = random.normal(0, 2, (3, 20)), 1e6
    scores = tn.MPSDensity(random_state=0).fit(x).score_samples(x)
    assert set(scores.argsort()[:4]) == {0, 1, 2, 3}


@pytest.mark.parametrize("n_rows", [50, 2000])
def test_one_column_gets_a_smooth_density(n_rows):
    train, test = np.random.default_rng(0).normal(5e6, 100, (2, n_rows, 1))
    best = stats.norm(5e6, 100).logpdf(test).mean()
    assert tn.MPSDensity(random_state=0).fit(train).score(test) > best - 0.2


def test_a_table_comes_back_in_its_own_types():
    steps = np.arange(30)
    days = pd.date_range("2024-01-01", periods=30, tz="Europe/Oslo")
    table = pd.DataFrame(
        {
            "single": np.float32(steps / 7),
            "count": pd.array(steps, "Int64"),
            "flag": pd.array(steps > 14, "boolean"),
            "grade": pd.Categorical(steps // 10 + 1),
            "when": days,
            "naive": days.tz_localize(None).as_unit("s"),
            "wait": pd.to_timedelta(steps, "h"),
            "price": [f"{it:,}" for it in steps * 1000],
            "name": [f"person {it}" for it in steps],
            "same": 7.0,
        }
    ).set_axis([*"abc"] * 10)
    density, is_gap = tn.MPSDensity(**SMALL).fit(table), np.eye(30, 10, dtype=bool)
    given = table.mask(is_gap)
    filled = density.impute(given)
    assert given.isna().to_numpy().sum() == 10
    assert filled.index.equals(table.index)
    assert filled.columns[filled.isna().any()].tolist() == ["name"]
    for name in ("single", "grade", "when", "naive", "wait"):
        assert filled[name].dtype == table[name].dtype
        assert filled[name][10:].equals(table[name][10:])
    assert filled.flag.tolist() == table.flag.tolist()
    assert filled.price.tolist()[10:] == list(range(10_000, 30_000, 1000))
    assert abs(filled.when.iloc[4] - days[4]) < pd.Timedelta(days=3)
    drawn = density.sample(5, random_state=0)
    assert "".join(it.kind for it in drawn.dtypes) == "ffbiMMmfOf"
    assert drawn.same.tolist() == pytest.approx([7] * 5, 1e-4)


def test_unusual_columns_keep_their_own_values(tmp_path, capsys):
    steps = np.arange(30)
    when = pd.date_range("2024-01-01", periods=30, tz="dateutil/Europe/Berlin")
    table = pd.DataFrame({9: pd.cut(steps, 3), 0: steps % 2, 5: steps * 3, 1: when})
    tn.save(tn.MPSDensity(**SMALL).fit(table), tmp_path / "density")
    density, given = tn.load(tmp_path / "density"), table.mask(np.eye(30, 4, dtype=bool))
    filled = density.impute(given)
    assert filled[9].equals(table[9])
    assert filled[1].dtype == table[1].dtype
    drawn = density.sample(50, {0: 1}, random_state=0)
    assert set(drawn[0]) == {1}
    assert set(density.sample(50, random_state=0)[0]) == {0, 1}
    assert not (drawn[5] % 1).any()
    assert main(["info", str(tmp_path / "density")]) == 0
    assert "of 4 columns" in capsys.readouterr().out


def test_arrays_give_arrays_in_any_of_torchs_modes():
    x = people()[["a", "b"]].to_numpy()
    with torch.inference_mode(), torch.autocast("cpu"):
        density = tn.MPSDensity(**SMALL).fit(x)
        assert density.sample(3, {1: 4.0})[:, 1].tolist() == [4] * 3
        assert density.impute(np.ma.masked_equal([[-9, 4]], -9), 0.5)[0] == pytest.approx(
            [2, 4], abs=0.3
        )


def test_it_is_pruned_saved_and_loaded(density, tmp_path):
    table, small = people(seed=3), density.prune(people(), keep=0.5)
    assert 0.3 < small.n_parameters() / density.n_parameters() <= 0.5
    assert small.score(table) > density.score(table) - 0.3
    tn.save(small, tmp_path / "density")
    loaded = tn.load(tmp_path / "density")
    assert loaded.score_samples(table).tolist() == small.score_samples(table).tolist()
    assert loaded.sample(5, random_state=0).equals(small.sample(5, random_state=0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.fit(people().assign(b=np.nan)), "'b' has no values"),
        (lambda it: it.sample(1, {"c": 1}), "'c', which is not among"),
        (lambda it: it.sample(10**9), "n_samples must be"),
        (lambda it: it.impute(people(), [5, 95]), "between 0 and 1"),
        (lambda it: it.prune(people(), max_params=3), "smallest density"),
        (lambda it: it.model_(torch.tensor([[0, 3, 0]]).double()), "below n_categories, got 3"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(density, call, message):
    model = density.model_
    with pytest.raises(ValueError, match=message):
        call(density)
    assert density.model_ is model


def test_a_markov_chain_refuses_one_number_for_all_sites():
    with pytest.raises(TypeError, match="one number for each site, got 3"):
        tn.models.HiddenMarkov(3, 2)
