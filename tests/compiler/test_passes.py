"""The passes keep a program's value, and an operation needs only its class and its kernel."""

from dataclasses import dataclass

import pytest
import torch

from tests.contract.cases import MODELS
from tests.helpers import ROOT, assert_near
from tests.test_examples import blocks_of
from tnlib import runtime
from tnlib.compiler import ops, plan
from tnlib.compiler.builder import Builder
from tnlib.compiler.ir import BATCH, BatchDim, DynamicDim, Op, Term
from tnlib.kernels import KERNELS, implements
from tnlib.runtime.explain import explain

OPTIONAL = [rewrite for rewrite in plan.PASSES if rewrite not in plan.ESSENTIAL_PASSES]


@pytest.mark.parametrize("left_out", OPTIONAL, ids=lambda rewrite: rewrite.__name__)
def test_an_optional_pass_changes_no_result(left_out, monkeypatch):
    names = ("MPSLayer", "MPSLayer-ring", "Tree", "BornMachine", "hand-wired", "taylor_network")
    cases = [(MODELS[it].build().double(), MODELS[it].input(3).double()) for it in names]
    expected = [model(x) for model, x in cases]
    others, lower = [it for it in plan.PASSES if it is not left_out], plan.lower
    monkeypatch.setattr(plan, "lower", lambda program: lower(program, others))
    monkeypatch.setattr(runtime, "compile_program", runtime.Executable)
    for (model, x), output in zip(cases, expected, strict=True):
        for module in model.modules():
            getattr(module, "reset", list)()
        assert_near(model(x), output)


def test_every_operation_that_reaches_the_runtime_has_a_kernel():
    kinds = {it for it in vars(ops).values() if isinstance(it, type) and issubclass(it, Op)}
    abstract = {Op, ops.Movement, ops.View, ops.Fusing, ops.TakesExponents}
    assert kinds - abstract - KERNELS.keys() == {ops.Densify, ops.FactorizedProduct}


def test_a_new_operation_is_one_class_and_one_kernel(monkeypatch):
    @dataclass(frozen=True)
    class RunningSum(Op):
        axis: int
        n_factors, is_multilinear = 2, True

    monkeypatch.setitem(KERNELS, RunningSum, None)
    implements(RunningSum)(lambda op, tensor: tensor.cumsum(op.axis))
    builder = Builder()
    value = builder.one(RunningSum(1), builder.add_input((BATCH, 3)))
    for _ in range(4):
        terms = [Term(value, (0, 1)), Term(builder.add_input((3,)), (1,))]
        value = builder.one(RunningSum(1), builder.einsum(terms, (0, 1)))
    executable = runtime.Executable(builder.finish(value))
    x = expected = torch.rand(5, 3, dtype=torch.float64)
    for _ in range(5):
        expected = expected.cumsum(1)
    for scale in (1.0, 1e250):  # The second leaves the range of doubles on the way.
        scales = [x.new_full((3,), it) for it in (scale, scale, 1 / scale, 1 / scale)]
        assert_near(runtime.run(executable, [x, *scales]), expected)
    assert "RunningSum" in explain(executable, [x, *scales], 5, 0)


def test_a_dynamic_size_equals_no_plain_one():
    assert len({(64,), (BatchDim(64),), (DynamicDim(64),), (BATCH,)}) == 3


def test_the_manual_shows_what_explain_prints(capsys):
    page = ROOT / "docs" / "architecture.md"
    exec(blocks_of(page, "python")[0], {})
    assert capsys.readouterr().out in blocks_of(page, "text")
