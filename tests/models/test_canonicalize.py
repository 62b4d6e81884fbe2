import pytest
import torch

from tests.helpers import assert_near, assert_unchanged, count, dense_state, einsum_of, snapshot
from tnlib.models import MPO, MPS, UMPS, MPSLayer, Tree


def random_state(n=6, **options):
    return MPS(n, 3, 5, **{"init_method": "randn", "dtype": torch.float64, **options})


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "svdr"}, {"mode": "qr"}, {"orthogonalize": True}, {"renormalize": True}],
)
@pytest.mark.parametrize("oc", [0, 2, 4, None])
@pytest.mark.parametrize("boundary", ["obc", "pbc"])
def test_the_state_stays_and_the_cores_become_isometries(boundary, oc, options, dtype):
    model = random_state(boundary=boundary, dtype=dtype)
    before = dense_state(model)
    report = model.canonicalize(oc, **options)
    assert_near(dense_state(model), before)
    assert report.relative_error < 1e-6
    assert max(model.bond_dim) <= 5
    center = 5 if oc is None else oc
    for site, core in enumerate(model.closed_cores()):
        matrix = core.flatten(0, 1) if site < center else core.flatten(1).mH
        gram = matrix.mH @ matrix
        if site != center:
            assert_near(
                gram / (gram[0, 0] if "renormalize" in options else 1), torch.eye(len(gram))
            )


@pytest.mark.parametrize(
    "build",
    [
        random_state,
        lambda: random_state(boundary="pbc"),
        lambda: MPO(4, 2, 2, 4),
        lambda: Tree([4, 2, 1], [[3, 3, 4], [4, 4, 4], [4, 4, 3]]),
    ],
)
def test_truncating_frees_parameters_and_reports_the_true_error(build):
    model = build().double()
    before, size = einsum_of(model).detach(), count(model)
    report = model.canonicalize(rank=2)
    assert (report.parameters_before, report.parameters) == (size, count(model))
    assert count(model) < size
    assert report.relative_error == pytest.approx(
        ((einsum_of(model) - before).norm() / before.norm()).item(), 1e-6
    )


def test_orthogonalizing_first_removes_the_dependence_on_the_gauge():
    model = random_state()
    cores, gauge = model.tensors, torch.diag(torch.logspace(-3, 3, 5, dtype=torch.float64))
    cores[2], cores[3] = cores[2] @ gauge, torch.tensordot(gauge.inverse(), cores[3], 1)
    other = MPS(tensors=cores)
    for each in (model, other):
        each.canonicalize(cum_percentage=0.8, orthogonalize=True)
    assert_near(dense_state(other), dense_state(model), 1e-7)


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_norm_beyond_the_dtype_is_no_obstacle(renormalize):
    model = MPS(200, 3, 10, init_method="randn")
    before = model.norm(log_scale=True)
    model.canonicalize(renormalize=renormalize)
    assert before > 100
    assert_near(model.norm(log_scale=True), before, 1e-5)


@pytest.mark.parametrize("method", [None, "zeros"])
def test_degenerate_chains_are_fine(method):
    model, x = MPSLayer(100, 2, 3, 6, init_method=method), torch.rand(2, 99, 2)
    x[..., 0] = 1
    before = model(x)
    model.canonicalize(renormalize=True)
    assert_near(model(x), before, 1e-4)


def test_a_failed_svd_loses_nothing(monkeypatch):
    model, svd, calls = random_state(), torch.linalg.svd, []

    def fails_from_the_third(*args, **options):
        calls.append(None)
        if len(calls) >= 3:
            raise torch.linalg.LinAlgError
        return svd(*args, **options)

    before, optimizer = snapshot(model), torch.optim.SGD(model.parameters())
    monkeypatch.setattr(torch.linalg, "svd", fails_from_the_third)
    with pytest.raises(torch.linalg.LinAlgError):
        model.canonicalize(rank=2)
    assert_unchanged(model, before)
    optimizer.step()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_from_before_raises(options, packed):
    model, x = MPSLayer(9, 2, 3, 4, packed=packed), torch.rand(2, 8, 2)
    stale, old_loss = torch.optim.Adam(model.parameters(), **options), model(x).sum()
    model.canonicalize(rank=2)
    (model(x).sum() + old_loss.detach()).backward()
    with pytest.raises(RuntimeError, match="new optimizer"):
        stale.step()
    before = snapshot(model)
    torch.optim.Adam(model.parameters(), **options).step()
    assert all((value != before[name]).any() for name, value in model.named_parameters())


def test_what_cannot_be_canonicalized_is_refused():
    with pytest.raises(ValueError, match="uniform"):
        UMPS(4, 2, 3).canonicalize()
    model = random_state()
    model.mats_env[2].tensor = torch.full((5, 3, 5), torch.nan, dtype=torch.float64)
    with pytest.raises(ValueError, match="NaN"):
        model.canonicalize()
