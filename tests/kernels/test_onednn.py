"""Products through oneDNN against torch's own in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near
from tnlib.kernels import bridge, onednn

SIZES, LAYOUTS = st.integers(1, 70), st.sampled_from(["rows", "columns", "gaps", "repeated"])


def matrix(m, n, layout):
    made = {
        "rows": torch.randn(m, n),
        "columns": torch.randn(n, m).T,
        "gaps": torch.randn(m, 2 * n)[:, ::2],
        "repeated": torch.randn(n).expand(m, n),
    }
    return made[layout].requires_grad_()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, LAYOUTS)
def test_it_matches_torch_in_any_layout(m, k, n, first, second, third):
    a, b, probe = matrix(m, k, first), matrix(k, n, second), matrix(m, n, third).detach()
    results = bridge.run(onednn.ProductCall(), [a, b])[0], (a.double() @ b.double()).float()
    found, expected = [(it, *torch.autograd.grad(it, [a, b], probe)) for it in results]
    for own, wanted in zip(found, expected, strict=True):
        assert_near(own, wanted, 1e-4)
