import math
from unittest import mock

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near
from tnlib.linalg.splitting import MODES, Truncation, split_matrix

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_halves_contract_to_the_whole(dtype, mode, side, device):
    if device == "mps" and torch.finfo(dtype).bits == 64:
        pytest.skip("Apple's device has no double precision")
    node = tn.randn((2, 5, 3, 4), axes_names=("i", "batch", "j", "k"), dtype=dtype, device=device)
    a, b = tn.split(node, ["k", "i"], ["j"], mode, side)
    assert (a.axes_names, b.axes_names) == (["batch", "k", "i", "split"], ["batch", "split", "j"])
    assert_near((a @ b).permute(node.axes_names).tensor, node.tensor, 1e-5)
    on_left = mode == "qr" or (mode != "rq" and side == "right")
    isometry = a.tensor.flatten(1, 2) if on_left else b.tensor.mH
    assert_near(isometry.mH @ isometry, torch.eye(3).expand(5, 3, 3), 1e-5)


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        *[
            ({"cum_percentage": c}, k)
            for c, k in [(0.5, 1), (0.51, 2), (0.75, 2), (0.76, 3), (1, 4)]
        ],
        *[({"cutoff": c}, k) for c, k in [(1, 4), (1.01, 2), (2, 2), (9, 1)]],
        ({"rank": 3, "cutoff": 0.5}, 3),
    ],
)
def test_truncation_rules(rule, kept):
    spectrum = torch.tensor([4.0, 2.0, 1.0, 1.0])
    assert tn.split(tn.Node(tensor=spectrum.diag()), [0], [1], **rule)[0].size(1) == kept
    if "cum_percentage" in rule:
        assert Truncation(**rule).n_kept(spectrum * 2.0**-60) == kept


@pytest.mark.parametrize(
    "rule",
    [
        {"rank": 0},
        {"cum_percentage": 1.5},
        {"cutoff": -1},
        {"mode": "qr", "rank": 2},
        {"mode": "lu"},
    ],
)
def test_rules_that_make_no_sense_are_refused(rule):
    with pytest.raises(ValueError, match=next(iter(rule))):
        tn.split(tn.ones((2, 2)), [0], [1], **rule)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rank", [0, 1, 3, "identity"])
def test_gradients_are_exact_on_degenerate_matrices(mode, rank):
    matrix = torch.eye(8) if rank == "identity" else torch.randn(8, rank) @ torch.randn(rank, 8)
    matrix, probe = matrix.double().requires_grad_(), torch.randn(8, 8, dtype=torch.float64)
    a, b = split_matrix(matrix, mode, "right", Truncation())
    assert_near(torch.autograd.grad(a @ b, matrix, probe, retain_graph=True)[0], probe, 1e-6)
    assert torch.autograd.grad(a.sum() + b.sum(), matrix)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("mode", ["svd", "qr"])
def test_gradients_match_finite_differences(mode, dtype, shape):
    def function(matrix):
        a, b = split_matrix(matrix, mode, "right", Truncation(rank=2 if mode == "svd" else None))
        return a @ b, a.abs(), b.abs().triu()

    matrix = torch.randn(shape, dtype=dtype, requires_grad=True)
    assert torch.autograd.gradcheck(function, matrix, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, matrix)


def test_a_failed_svd_is_retried_in_double_precision(monkeypatch):
    svd = torch.linalg.svd

    def fails_in_single(matrix, **options):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError
        return svd(matrix, **options)

    monkeypatch.setattr(torch.linalg, "svd", fails_in_single)
    node = tn.randn((5, 3))
    a, b = tn.split(node, [0], [1], side="right")
    assert_near((a @ b).tensor, node.tensor, 1e-5)


@pytest.mark.parametrize("name", ["svd", "svdr", "qr", "rq"])
@pytest.mark.parametrize("suffix", ["", "_"])
def test_refactoring_a_bond_keeps_axes_and_product(name, suffix):
    a = tn.randn((3, 5, 2), True, axes_names=("right", "batch", "input"), dtype=torch.float64)
    b = tn.randn((5, 4, 3), True, axes_names=("batch", "input", "left"), dtype=torch.float64)
    edge = a["right"] ^ b["left"]
    expected = (a @ b).tensor
    first, second = getattr(edge, name + suffix)()
    assert (first.axes_names, second.axes_names) == (a.axes_names, b.axes_names)
    assert_near((first @ second).tensor, expected)
    assert first.size("right") == 2
    assert (first is a, isinstance(a, tn.ParamNode)) == (bool(suffix), not suffix)


def test_a_failed_eigensolver_gives_way_to_an_svd():
    node = tn.randn((3, 5))
    with mock.patch("torch.linalg.eigh", side_effect=torch.linalg.LinAlgError) as eigh:
        a, b = tn.split(node, [0], [1], side="right")
    assert eigh.called
    assert_near((a @ b).tensor, node.tensor, 1e-5)


@pytest.mark.parametrize(
    ("rule", "dropped"),
    [
        ({"rank": 2}, [1.5]),
        ({"cutoff": 1.5}, []),
        ({"cutoff": 2.5}, [2, 1.5]),
        ({"cum_percentage": 0.75}, [1.5]),
        ({"cum_percentage": 0.4}, [2, 1.5]),
    ],
)
def test_the_reported_error_is_that_of_the_dropped_values(rule, dropped):
    spectrum = torch.tensor([2.5, 2, 1.5], dtype=torch.float64)
    model = tn.models.MPS(tensors=[spectrum.diag(), torch.eye(3, dtype=torch.float64)])
    report = model.canonicalize(**rule)
    assert model.bond_dim == [3 - len(dropped)]
    assert report.relative_error == pytest.approx(
        math.hypot(*dropped) / spectrum.norm().item(), abs=1e-6
    )


@pytest.mark.parametrize("shape", [(911, 3, 3), (1, 128, 128)])
def test_many_small_nodes_and_one_large_one_split(shape, device):
    node = tn.randn(shape, axes_names=("batch", "i", "j"), device=device)
    a, b = node.split(["i"], ["j"])
    assert_near((a @ b).tensor, node.tensor, 1e-4)
