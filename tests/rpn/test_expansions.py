from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import interpolate, special, stats

from tests.contract.cases import EXPANSIONS
from tnlib import rpn

X = np.array([[-1.0, 0.0, 1.0, 0.75], [0.3, -0.75, 2.2, 0.5]])
U = 0.99 * special.expit(X) + 0.001


def by_feature(terms):
    return np.stack(terms, 2).reshape(len(X), -1)


def by_block(terms):
    return np.concatenate(terms, 1)


def degrees(function):
    return by_feature([function(k, X) + 0 * X for k in range(1, 6)])


def bessel(k, x, reverse=False):
    factorial = special.factorial
    coefficients = [
        factorial(k + j) / (factorial(k - j) * factorial(j) * 2**j) for j in range(k + 1)
    ]
    return np.polyval(coefficients if reverse else coefficients[::-1], x)


def binet(k, x, sign):
    root = np.sqrt(x**2 + 4)
    return (((x + root) / 2) ** k + sign * ((x - root) / 2) ** k) / (root if sign < 0 else 1)


def wavelets(function):
    return by_feature([2 ** (-i / 2) * function(X / 2**i - j) for i in range(2) for j in range(2)])


def meyer(t):
    t = t + 1e-8
    return (np.sin(2 * np.pi * t / 3) + 4 * t / 3 * np.cos(4 * np.pi * t / 3)) / (
        np.pi * t - 16 * np.pi * t**3 / 9
    )


def spline(j):
    return np.nan_to_num(
        interpolate.BSpline.basis_element(-1 + 0.4 * np.arange(j - 3, j + 2), False)(X)
    )


TWO = {"s": 2, "t": 2}
CENTRES = np.linspace(-1, 1, 10)
SUBSETS = [list(subset) for k in (1, 2, 3) for subset in combinations(range(4), k)]
S = special.expit(X)
SQUARE = np.einsum("bi,bj->bij", X, X).reshape(2, -1)
FORMULAS = [
    (rpn.IdentityExpansion(), X),
    (rpn.ReciprocalExpansion(), 1 / np.where(X == 0, 1e-6, X)),
    (rpn.LinearExpansion(2, [[1.0]] * 4), 2 * X.sum(1, keepdims=True)),
    (
        rpn.TaylorExpansion(3),
        by_block([X, SQUARE, np.einsum("bi,bj->bij", SQUARE, X).reshape(2, -1)]),
    ),
    (
        rpn.FourierExpansion(7, 2),
        by_block([f(2 * np.pi * k * X / 7) for k in (1, 2) for f in (np.cos, np.sin)]),
    ),
    (rpn.BSplineExpansion(), by_feature([spline(j) for j in range(8)])),
    (rpn.GaussianRBFExpansion(epsilon=2), by_feature([np.exp(-4 * (X - c) ** 2) for c in CENTRES])),
    (
        rpn.InverseQuadraticRBFExpansion(epsilon=2),
        by_feature([1 / (1 + 4 * (X - c) ** 2) for c in CENTRES]),
    ),
    (rpn.TrigonometricExpansion(), by_block([np.sin(X), np.cos(X), np.tan(X)])),
    (rpn.HyperbolicExpansion(), by_block([np.sinh(X), np.cosh(X), np.tanh(X)])),
    (
        rpn.ArcTrigonometricExpansion(),
        by_block([np.arcsin(0.99 * S), np.arccos(0.99 * S), np.arctan(S)]),
    ),
    (
        rpn.ArcHyperbolicExpansion(),
        by_block([np.arcsinh(S), np.arccosh(S + 1.01), np.arctanh(0.99 * S)]),
    ),
    (rpn.ChebyshevExpansion(5), degrees(special.eval_chebyt)),
    (rpn.HermiteExpansion(5), degrees(special.eval_hermitenorm)),
    (rpn.LegendreExpansion(5), degrees(special.eval_legendre)),
    (rpn.LaguerreExpansion(5, 0.7), degrees(lambda k, x: special.eval_genlaguerre(k, 0.7, x))),
    (rpn.GegenbauerExpansion(5, 0.7), degrees(lambda k, x: special.eval_gegenbauer(k, 0.7, x))),
    (rpn.JacobiExpansion(5, 0.7, 2), degrees(lambda k, x: special.eval_jacobi(k, 0.7, 2, x))),
    (rpn.BesselExpansion(5), degrees(bessel)),
    (rpn.ReverseBesselExpansion(5), degrees(lambda k, x: bessel(k, x, True))),
    (rpn.FibonacciExpansion(5), degrees(lambda k, x: binet(k, x, -1))),
    (rpn.LucasExpansion(5), degrees(lambda k, x: binet(k, x, 1))),
    (
        rpn.NormalExpansion(),
        by_block([stats.norm.logpdf(X, m, s) for s in (1, 0.1) for m in (0, 1, -1)]),
    ),
    (rpn.NormalExpansion(naive=True), stats.norm.logpdf(X)),
    (
        rpn.CauchyExpansion(),
        by_block([stats.cauchy.logpdf(X, m, s) for m in (0, 1, -1) for s in (1, 0.5)]),
    ),
    (
        rpn.LaplaceExpansion(),
        by_block([stats.laplace.logpdf(X, m, s) for m in (0, 1, -1) for s in (1, 2)]),
    ),
    (
        rpn.GammaExpansion(),
        by_block([stats.gamma.logpdf(U, a, 0, 1 / r) for a in (0.5, 1, 2) for r in (1, 2)]),
    ),
    (
        rpn.ExponentialExpansion(),
        by_block([stats.expon.logpdf(U, 0, 1 / r) for r in (0.5, 0.75, 1, 2, 3, 5)]),
    ),
    (rpn.Chi2Expansion(), by_block([stats.chi2.logpdf(S + 0.001, k) for k in (1, 2)])),
    (
        rpn.HybridProbabilisticExpansion(),
        by_block(
            [
                stats.norm.logpdf(X),
                stats.cauchy.logpdf(X),
                stats.chi2.logpdf(U, 1),
                stats.gamma.logpdf(U, 0.5),
                stats.laplace.logpdf(X),
                stats.expon.logpdf(U),
            ]
        ),
    ),
    (
        rpn.HaarWaveletExpansion(**TWO),
        wavelets(lambda t: ((t >= 0) & (t < 1)) * np.where(t < 0.5, 1, -1)),
    ),
    (rpn.BetaWaveletExpansion(alpha=2, beta=3, **TWO), wavelets(stats.beta(2, 3).pdf)),
    (rpn.ShannonWaveletExpansion(**TWO), wavelets(lambda t: 2 * np.sinc(2 * t) - np.sinc(t))),
    (rpn.MeyerWaveletExpansion(**TWO), wavelets(meyer)),
    (
        rpn.RickerWaveletExpansion(sigma=2, **TWO),
        wavelets(lambda t: 2 * (1 - t**2 / 4) * np.exp(-(t**2) / 8) / (6**0.5 * np.pi**0.25)),
    ),
    (
        rpn.DoGWaveletExpansion(**TWO),
        wavelets(lambda t: stats.norm.pdf(t) - stats.norm.pdf(t, 0, 2)),
    ),
    (rpn.CombinatorialExpansion(3), by_block([X[:, subset] for subset in SUBSETS])),
    (
        rpn.CombinatorialNormalExpansion(3),
        np.stack([stats.norm.logpdf(X[:, subset]).sum(1) for subset in SUBSETS], 1),
    ),
    (
        rpn.ExtendedExpansion([rpn.TaylorExpansion(), rpn.IdentityExpansion(postprocess="tanh")]),
        by_block([X, SQUARE, np.tanh(X)]),
    ),
    (
        rpn.NestedExpansion([rpn.LinearExpansion(2), rpn.TaylorExpansion()]),
        by_block([2 * X, 4 * SQUARE]),
    ),
]


def test_every_expansion_has_a_formula():
    elsewhere = {name for name in EXPANSIONS if name.endswith(("Compression", "PatchExpansion"))}
    assert {type(it).__name__ for it, _ in FORMULAS} == EXPANSIONS.keys() - elsewhere


@pytest.mark.parametrize(
    ("expansion", "expected"), FORMULAS, ids=[type(it).__name__ for it, _ in FORMULAS]
)
def test_features_follow_their_formula(expansion, expected):
    assert expansion.output_dim(4) == expected.shape[1]
    np.testing.assert_allclose(expansion(torch.tensor(X)), expected, 1e-6, 1e-6)


@pytest.mark.parametrize("name", sorted(EXPANSIONS.keys() - {"HyperbolicExpansion"}))
def test_the_edges_of_the_domain_are_finite(name):
    x = torch.tensor([[0.0, 1, -1, 1e3, -1e3], [0.75, -0.75, 0.5, 1e-9, 0]], requires_grad=True)
    (expansion := EXPANSIONS[name]()).bind(5)
    features = expansion(x)
    assert features.isfinite().all()
    assert torch.autograd.grad(features.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("expansion", [rpn.HyperbolicExpansion(), rpn.ChebyshevExpansion(20)])
def test_an_overflow_names_its_cause(expansion):
    with pytest.raises(OverflowError, match="x = 1000"):
        expansion(torch.tensor([[0.5, 1e3]]))
