import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tnlib as tn
from tests.contract.cases import dense_head
from tests.helpers import assert_near, assert_unchanged, count, snapshot
from tnlib import rpn
from tnlib.compiler.passes import factorized
from tnlib.runtime import compile_program

F64 = {"dtype": torch.float64}


def factors(head):
    return {name: node.tensor for name, node in head.factor_nodes().items()}


def outer(a, b):
    return torch.outer(a.flatten(), b.flatten()).view(6, 20)


def tensor_train(f):
    first, last, out = f["core_0"][0], f["core_1"], f["out"]
    return torch.cat(
        [
            torch.einsum("r,rjs,sn->nj", first[0], last, out),
            torch.einsum("ir,rjs,sn->nij", first[1:], last, out).flatten(1),
        ],
        1,
    )


@pytest.mark.parametrize(
    ("reconciliation", "formula"),
    [
        (rpn.IdentityReconciliation(), lambda f: f["W"]),
        (rpn.ConstantReconciliation(3), lambda f: torch.full((6, 20), 3.0)),
        (rpn.EyeReconciliation(), lambda f: torch.eye(6, 20)),
        (rpn.MaskingReconciliation(), lambda f: f["W"] * f["mask"]),
        (rpn.LowRankReconciliation(), lambda f: f["A"] @ f["B"]),
        (rpn.DuplicatedPaddingReconciliation(2, 4), lambda f: f["B"].repeat(2, 4)),
        (
            rpn.DuplicatedPaddingReconciliation(2, 4, layout="outer"),
            lambda f: f["B"].flatten().repeat(8).view(6, 20),
        ),
        (rpn.HMReconciliation(2, 5), lambda f: outer(f["A"], f["B"])),
        (rpn.HMReconciliation(2, 5, layout="kronecker"), lambda f: torch.kron(f["A"], f["B"])),
        (rpn.LPHMReconciliation(3, 4), lambda f: outer(f["A"], f["S"] @ f["T"])),
        (rpn.DualLPHMReconciliation(), lambda f: outer(f["P"] @ f["Q"], f["S"] @ f["T"])),
        (
            rpn.DualLPHMReconciliation(layout="kronecker"),
            lambda f: torch.kron(f["P"] @ f["Q"], f["S"] @ f["T"]),
        ),
        (
            rpn.HypernetReconciliation(3, 7),
            lambda f: torch.tensordot((f["w"] @ f["first"] + f["bias"]).sigmoid(), f["second"], 1),
        ),
        (
            rpn.RandomMatrixAdaptionReconciliation(),
            lambda f: f["rows"] * f["A"] @ f["ranks"].diag() @ f["B"],
        ),
        (
            rpn.RandomMatrixHypernetReconciliation(),
            lambda f: torch.tensordot((f["w"] @ f["P"] @ f["Q"]).sigmoid() @ f["S"], f["T"], 1),
        ),
        (rpn.TensorTrainReconciliation(3), tensor_train),
    ],
    ids=lambda it: type(it).__name__,
)
def test_weights_follow_their_formula(reconciliation, formula):
    head = rpn.RPNHead(4, 6, rpn.TaylorExpansion(), reconciliation, **F64)
    if bias := head.factor_nodes().get("bias"):
        bias.tensor = torch.randn(bias.shape, **F64)
    assert_near(head.to_dense(), formula(factors(head)))
    assert count(head) == reconciliation.n_parameters(6, 20) or formula is tensor_train


def divisors(n):
    return st.sampled_from([k for k in range(1, n + 1) if n % k == 0])


@settings(max_examples=80)
@given(st.data())
def test_every_way_to_contract_gives_the_dense_result(data):
    m = data.draw(st.integers(1, 7))
    n = data.draw(st.sampled_from([1, 4, 6, 12]))
    d = data.draw(st.integers(2, 3))
    expansion = rpn.TaylorExpansion(d, postprocess=data.draw(st.sampled_from([None, "layer_norm"])))
    kind = data.draw(
        st.sampled_from([rpn.HMReconciliation, rpn.LPHMReconciliation, rpn.DualLPHMReconciliation])
    )
    sizes = data.draw(divisors(n)), data.draw(divisors(expansion.output_dim(m)))
    head = rpn.RPNHead(
        m,
        n,
        expansion,
        kind(*sizes, layout=data.draw(st.sampled_from(["outer", "kronecker"]))),
        **F64,
    )
    x = torch.randn(3, m, requires_grad=True, **F64)
    expected, candidates = dense_head(head, x), factorized._candidates
    wanted = torch.autograd.grad(expected.square().sum(), [x, head.weights_0])
    for number in range(5):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                factorized,
                "_candidates",
                lambda *args, k=number: list(candidates(*args))[: k + 1][-1:],
            )
            compile_program.cache_clear(), head.reset()
            output = head(x)
        assert_near(output, expected, 1e-7)
        for grad, reference in zip(
            torch.autograd.grad(output.square().sum(), [x, head.weights_0]), wanted, strict=True
        ):
            assert_near(grad, reference, 1e-6)
    compile_program.cache_clear()


def test_the_quickstart_forms_neither_large_array():
    model = rpn.taylor_network()
    head = model.layers[0].heads[0]
    assert (count(head), count(model), head.expansion.output_dim(784)) == (7925, 9330, 615_440)
    head.memory_budget = 3 * 10**6
    assert model(torch.randn(64, 784)).shape == (64, 10)
    assert "regrouped" in model.explain()


def test_order_three_is_cheap_with_a_tensor_train_and_refused_where_it_cannot_be():
    expansion = rpn.TaylorExpansion(3, postprocess="layer_norm")
    head = rpn.RPNHead(784, 64, expansion, rpn.TensorTrainReconciliation(), memory_budget=10**7)
    assert 0.05 < head(torch.randn(64, 784)).std() < 20
    with pytest.raises(MemoryError, match="124 GB"):
        head.to_dense()
    with pytest.raises(MemoryError, match=r"124 GB.*TensorTrainReconciliation"):
        rpn.RPNHead(784, 64, expansion)
    with pytest.raises(MemoryError, match=r"1\.93 GB.*layer_norm"):
        rpn.RPNHead(
            784, 64, rpn.TaylorExpansion(3, postprocess="tanh"), rpn.DualLPHMReconciliation()
        )


def test_features_that_must_be_formed_are_formed_in_parts():
    head = rpn.RPNHead(
        20,
        4,
        rpn.TaylorExpansion(postprocess="tanh"),
        rpn.LowRankReconciliation(),
        memory_budget=10_000,
        **F64,
    )
    x, sizes = torch.randn(10, 20, **F64), []
    head.expansion.register_forward_hook(lambda module, given, output: sizes.append(output.nbytes))
    output = head(x)
    assert max(sizes) <= 10_000
    (grad,) = torch.autograd.grad(output.sum(), head.weights_0)
    head.memory_budget = 10**6
    assert_near(grad, torch.autograd.grad(dense_head(head, x).sum(), head.weights_0)[0])


def test_layer_norm_is_accurate_on_nearly_constant_input():
    head = rpn.RPNHead(
        64, 8, rpn.TaylorExpansion(postprocess="layer_norm"), rpn.DualLPHMReconciliation()
    )
    x = 1 + 0.01 * torch.randn(4, 64)
    assert_near(head(x), dense_head(head.copy().double(), x.double()), 1e-3)


def test_leading_dimensions_work_as_in_linear():
    head = rpn.RPNHead(5, 3, rpn.TaylorExpansion(), preprocess="batch_norm").eval()
    x = torch.randn(2, 4, 5)
    assert_near(head(x), head(x.view(8, 5)).view(2, 4, 3), 1e-6)
    assert head(x[0, 0]).shape == (3,)


def test_steps_obey_eval_train_and_are_saved():
    expansion = rpn.ExtendedExpansion(
        [rpn.IdentityExpansion(postprocess=[nn.Linear(5, 5), "batch_norm"])]
    )
    head, x = rpn.RPNHead(5, 3, expansion, postprocess="dropout"), torch.randn(40, 5)
    assert not torch.equal(head(x), head(x))
    assert torch.equal(head.eval()(x), head(x))
    assert count(head) == 15 + 30 + 10
    assert any(key.endswith("running_mean") for key in head.state_dict())
    with pytest.raises(ValueError, match="layernorm"):
        rpn.TaylorExpansion(postprocess="layernorm")
    with pytest.raises(TypeError, match="degree"):
        rpn.TaylorExpansion(degree=3)


@pytest.mark.parametrize(
    ("fusion", "join"),
    [
        ("mean", lambda a, b: (a + b) / 2),
        ("learned", lambda a, b: (a + b) / 2),
        ("sum", torch.add),
        ("product", torch.mul),
        ("concat", lambda *ys: torch.cat(ys, 1)),
    ],
)
def test_wrapping_heads_fuses_them_and_keeps_their_weights(fusion, join):
    remainder, x = rpn.LinearRemainder(), torch.randn(3, 5)
    heads = [rpn.RPNHead(5, 4, remainder=remainder) for _ in range(2)]
    before, model = snapshot(heads[0]), rpn.RPN([rpn.RPNLayer(heads, fusion)])
    assert_near(model(x), join(heads[0](x), heads[1](x)), 1e-6)
    assert_unchanged(heads[0], before)
    assert count(model) == 80 + 2 * (fusion == "learned")


def test_sizes_that_do_not_fit_are_refused_when_building():
    with pytest.raises(ValueError, match=r"q must divide .* 20, got 7; try"):
        rpn.RPNHead(4, 6, rpn.TaylorExpansion(), rpn.HMReconciliation(2, 7))
    with pytest.raises(tn.ShapeError, match="4 outputs"):
        rpn.RPN([rpn.RPNHead(3, 4), rpn.RPNHead(5, 2)])
    with pytest.raises(tn.ShapeError, match="LinearRemainder"):
        rpn.RPNHead(3, 4, remainder=rpn.IdentityRemainder())


def test_a_new_part_is_one_small_class():
    class Cubes(rpn.Expansion):
        def expand(self, x):
            return torch.cat([x, x**3], 1)

    class ThreeFactors(rpn.Reconciliation):
        def factors(self, n, D):
            return {
                "A": rpn.Factor({"n": n, "a": 2}),
                "B": rpn.Factor({"a": 2, "b": 3}),
                "C": rpn.Factor({"b": 3, "D": D}),
            }

    head, x = rpn.RPNHead(4, 5, Cubes(), ThreeFactors(), **F64), torch.randn(3, 4, **F64)
    assert_near(
        head(x), torch.cat([x, x**3], 1) @ torch.linalg.multi_dot(list(factors(head).values())).T
    )
    assert tn.prune(head, rank=1).ranks == [1, 1]
