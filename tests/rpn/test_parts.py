"""Parts that a head was built from, the ends of a spline's grid, and tinyBIG's steps."""

import importlib.util

import pytest
import torch
from torch import nn

import tnlib as tn
from tests import peers
from tests.helpers import assert_near, assert_unchanged, snapshot
from tnlib import rpn


def test_what_a_head_was_built_from_cannot_change():
    head = rpn.RPNHead(6, 4, rpn.TaylorExpansion(2), rpn.LowRankReconciliation(2))
    for owner, name, value in [
        (head, "expansion", rpn.IdentityExpansion()),
        (head, "reconciliation", rpn.IdentityReconciliation()),
        (head.expansion, "d", 3),
        (head.reconciliation, "r", 3),
    ]:
        with pytest.raises(AttributeError, match="build a new"):
            setattr(owner, name, value)


def test_an_expansion_with_the_same_features_may_take_anothers_place():
    head, x = rpn.RPNHead(6, 4, rpn.ChebyshevExpansion(d=2)), torch.rand(2, 6)
    head(x)
    head.expansion = rpn.LegendreExpansion(d=2)
    assert_near(head(x), rpn.LegendreExpansion(d=2)(x) @ head.to_dense().T, 1e-6)


def test_a_setting_of_a_users_reconciliation_is_noticed():
    class Scaled(rpn.IdentityReconciliation):
        scale = 1.0

        def weight(self, nodes, n, features):
            return super().weight({"W": nodes["W"] * self.scale}, n, features)

    head, x = rpn.RPNHead(6, 4, reconciliation=Scaled()), torch.rand(2, 6)
    before = head(x)
    head.reconciliation.scale = 3.0
    assert_near(head(x), 3 * before, 1e-6)


@pytest.mark.parametrize("d", [0, 1, 2, 3])
@pytest.mark.parametrize("grid", [(-1, 1), (0.1, 0.7), (0, 255)])
def test_splines_sum_to_one_on_the_whole_grid(grid, d):
    splines, ends = rpn.BSplineExpansion(grid, 7, d), torch.tensor(grid, dtype=torch.float32)
    x = torch.cat([ends, ends.nextafter(ends.mean()), torch.linspace(*grid, 15)])[:, None]
    assert_near(splines(x).sum(1), torch.ones(len(x)), 1e-6)
    assert not splines(ends.mean() + 2 * (ends - ends.mean())).any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"postprocess": "batch_norm"}, "batch_norm"),
        ({"preprocess": nn.LayerNorm(3)}, "LayerNorm"),
        ({"expansion": rpn.IdentityExpansion(postprocess=nn.PReLU())}, "PReLU"),
        ({"expansion": rpn.LaguerreExpansion(d=1)}, "Laguerre"),
    ],
)
def test_load_tinybig_refuses_what_the_file_cannot_hold(options, cause):
    head = rpn.RPNHead(3, 2, **options)
    before = snapshot(head)
    with pytest.raises(ValueError, match=cause):
        tn.interop.load_tinybig(head, {"w": torch.ones(1, 6)})
    assert_unchanged(head, before)


@pytest.mark.skipif(not importlib.util.find_spec("tinybig"), reason="needs tinyBIG")
@pytest.mark.filterwarnings("ignore")
def test_batch_norm_without_state_gives_tinybigs_outputs():
    theirs = peers.tinybig().head.perceptron_head(
        m=8, n=4, enable_bias=False, with_batch_norm=True, with_dropout=False
    )
    step, x = nn.BatchNorm1d(4, affine=False, track_running_stats=False), torch.rand(32, 8)
    ours = tn.interop.load_tinybig(rpn.RPNHead(8, 4, postprocess=step), theirs.state_dict())
    assert_near(ours.eval()(x), theirs.eval()(x), 1e-4)


@pytest.mark.parametrize(
    ("reconciliation", "most"),
    [
        (rpn.RandomMatrixAdaptionReconciliation(64), 1.3),
        (rpn.HypernetReconciliation(), 1.7),
        (rpn.RandomMatrixHypernetReconciliation(64), 1.9),
    ],
    ids=lambda it: type(it).__name__,
)
def test_few_numbers_learn_to_steer_random_matrices(reconciliation, most, digits):
    x, y = digits.train[0].flatten(1), digits.train[1]
    head = rpn.RPNHead(64, 10, reconciliation=reconciliation)
    assert head(x).std() < 1
    assert tn.fit(head, (x, y), epochs=5, progress=False).loss[-1] < most


@pytest.mark.parametrize(
    "kind", [rpn.LaguerreExpansion, rpn.GegenbauerExpansion, rpn.JacobiExpansion]
)
def test_every_degree_follows_a_changed_alpha(kind):
    changed, x = kind(3, alpha=1.0), torch.rand(2, 4)
    changed.alpha = 2.5
    assert torch.equal(changed(x), kind(3, alpha=2.5)(x))


def test_a_users_reconciliation_may_settle_its_sizes_and_order_in_factors():
    class Halves(rpn.Reconciliation):
        def factors(self, n, D):
            self.p, self.order = n // 2, ("two", "p", "D")
            return {"A": rpn.Factor({"two": 2}), "B": rpn.Factor({"p": self.p, "D": D})}

    halves, x = Halves(), torch.rand(2, 3)
    for head in [rpn.RPNHead(3, n, reconciliation=halves) for n in (4, 6)]:
        A, B = [node.tensor for node in head.factor_nodes().values()]
        assert_near(head(x), x @ torch.kron(A[:, None], B).T, 1e-6)
