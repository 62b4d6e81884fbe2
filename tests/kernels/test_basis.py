"""The fused expansion against the expansions' own formulas in float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near
from tnlib import rpn
from tnlib.compiler import cost
from tnlib.kernels import bridge, jit

COUNTS, DEGREES = st.integers(1, 40), st.integers(1, 5)
POLYNOMIALS = [rpn.ChebyshevExpansion, rpn.JacobiExpansion, rpn.ReverseBesselExpansion]
RADIAL = [rpn.GaussianRBFExpansion, rpn.InverseQuadraticRBFExpansion]
EXPANSIONS = st.one_of(
    st.builds(rpn.BSplineExpansion, st.sampled_from([(-1, 1), (0.5, 3)]), COUNTS, DEGREES),
    *[st.builds(kind, DEGREES) for kind in [*POLYNOMIALS, rpn.FibonacciExpansion]],
    *[st.builds(kind, st.just((-1, 2)), COUNTS, st.sampled_from([0.5, 9.0])) for kind in RADIAL],
)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
@given(EXPANSIONS, COUNTS, st.integers(1, 3))
def test_it_matches_the_portable_form(dtype, tolerance, expansion, m, threads):
    x = (
        torch.randn(7, m, generator=torch.Generator().manual_seed(m), dtype=dtype) * 2
    ).requires_grad_()
    with mock.patch.object(bridge, "suits", return_value=False):
        expected = expansion(x.double())
    probe = torch.linspace(-1, 2, expected.numel()).view(expected.shape)
    with pytest.MonkeyPatch.context() as patch, jit._pool:
        patch.setattr(jit, "n_threads", lambda: threads)
        patch.setattr(cost, "EXPANSIONS_PER_THREAD", 1)
        found = expansion.expand(x)
        assert type(found.grad_fn).__name__ == "_BridgeBackward"
        grads = [torch.autograd.grad(it, x, probe.to(it))[0] for it in (found, expected)]
    assert_near(found, expected, tolerance)
    assert_near(*grads, tolerance)


@pytest.mark.parametrize("kind", [rpn.BSplineExpansion, *RADIAL])
def test_far_values_give_zeros_and_nan_stays_where_it_is(kind):
    features = kind()(torch.tensor([[1e30, -torch.inf, torch.nan, 0.3]])).view(4, -1)
    assert not features[:2].any()
    assert features[2].isnan().any()
    assert features[3].isfinite().all()
