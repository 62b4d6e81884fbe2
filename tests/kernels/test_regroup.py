import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near
from tests.kernels.test_bytecode import check_plan
from tnlib import runtime
from tnlib.compiler import ops
from tnlib.compiler.builder import Builder
from tnlib.compiler.ir import BATCH
from tnlib.compiler.layouts import regrouping
from tnlib.kernels.dense import regroup

SIZES = st.integers(1, 40)


def reference(plan, u, x, weights):
    features, copies = (u[:, :, None] * x[:, None, :]).flatten(1), []
    for copy in range(plan.copies):
        before = copy * features.shape[1] % plan.length
        after = plan.n_stretches * plan.length - before - features.shape[1]
        stretches = torch.nn.functional.pad(features, (before, after)).unflatten(
            1, (-1, plan.length)
        )
        copies.append(torch.einsum("bsl,rl->srb", stretches, weights))
    return torch.cat(copies)


def check_regroup(n_rows, width, length, rank, batch, dtype=torch.float64):
    grouping, builder = regrouping(n_rows, width, length), Builder()
    values = [
        builder.add_input(shape) for shape in [(BATCH, n_rows), (BATCH, width), (rank, length)]
    ]
    stretches = builder.permute(builder.one(ops.Regroup(grouping, (rank,)), *values), [2, 0, 1])
    plan = runtime.Executable(builder.finish(builder.one(ops.WithNumber("*", 2.0), stretches)))
    shapes = [(batch, n_rows), (batch, width), (rank, length)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    check_plan(plan, inputs, lambda *given: 2 * reference(grouping, *given).movedim(2, 0), dtype)
    assert_near(regroup(ops.Regroup(grouping, (rank,)), *inputs), reference(grouping, *inputs))


@given(SIZES, SIZES, st.integers(1, 90), st.integers(1, 3), st.sampled_from([1, 9, 65, 300]))
def test_stretches_match_the_formed_product(n_rows, width, length, rank, batch):
    check_regroup(n_rows, width, length, rank, batch)
