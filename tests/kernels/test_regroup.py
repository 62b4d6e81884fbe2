import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near
from tnlib.kernels import regroup
from tnlib.planning.tables import regrouping

SIZES = st.integers(1, 40)


def reference(plan, u, x, weights):
    features, copies = (u[:, :, None] * x[:, None, :]).flatten(1), []
    for copy in range(plan.copies):
        before = copy * features.shape[1] % plan.length
        after = plan.n_segments * plan.length - before - features.shape[1]
        segments = torch.nn.functional.pad(features, (before, after)).unflatten(
            1, (-1, plan.length)
        )
        copies.append(torch.einsum("bsl,rl->srb", segments, weights))
    return torch.cat(copies)


def check_regroup(n_rows, width, length, rank, batch):
    plan = regrouping(n_rows, width, length)
    shapes = [(batch, n_rows), (batch, width), (rank, length)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected = reference(plan, *inputs)
    probe = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, inputs, probe)
    for output in (
        regroup.regroup(plan, (rank,), *inputs),
        regroup._portable((plan, (rank,)), *inputs),
    ):
        assert_near(output, expected)
        for grad, reference_grad in zip(
            torch.autograd.grad(output, inputs, probe), wanted, strict=True
        ):
            assert_near(grad, reference_grad)


@given(SIZES, SIZES, st.integers(1, 90), st.integers(1, 3), st.sampled_from([1, 9, 65, 300]))
def test_segments_match_the_formed_product(n_rows, width, length, rank, batch):
    check_regroup(n_rows, width, length, rank, batch)
