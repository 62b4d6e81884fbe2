"""Interdependence, grids, compressions and fusions against their dense formulas and tinyBIG."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import tnlib as tn
from tests import peers
from tests.contract.cases import EDGES, dense_head
from tests.helpers import Counting, assert_near
from tnlib import rpn
from tnlib.interop.tinybig_classes import INTERDEPENDENCES, known

POINTS = torch.randn(5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
EYE, SHIFT = torch.eye(5).double(), torch.ones(4).double().diag(1)
DIRECTED = torch.zeros(5, 5).double().index_put(tuple(torch.tensor(EDGES)), EYE[0, 0])
LINKED = DIRECTED + DIRECTED.T + EYE
SYMMETRIC = LINKED / (LINKED.sum(0) * LINKED.sum(1, True)).sqrt()
GRAM, CORRELATION = POINTS @ POINTS.T, POINTS.corrcoef()


def falling(*metric, scale=1, **options):
    return torch.tensor(cdist(POINTS, POINTS, *metric, **options) * -scale).exp()


Kernel, Chain, Graph = rpn.KernelInterdependence, rpn.ChainInterdependence, rpn.GraphInterdependence
MATRICES = [
    (rpn.IdentityInterdependence(3), EYE[:, :3]),
    (rpn.IdentityInterdependence(6), torch.eye(5, 6)),
    (rpn.ConstantInterdependence(POINTS), POINTS),
    (Kernel(scale=2), 2 * GRAM),
    (Kernel("cosine"), 1 + falling("cosine").log()),
    (Kernel("pearson"), CORRELATION),
    (Kernel("polynomial", 0.5, 1, 3), (GRAM / 2 + 1) ** 3),
    (Kernel("tanh", 0.1, 1), (GRAM / 10 + 1).tanh()),
    (Kernel("gaussian", 0.1), falling("sqeuclidean", scale=0.1)),
    (Kernel("minkowski", degree=3), falling("minkowski", p=3)),
    (Kernel("manhattan"), falling("cityblock")),
    *[(Kernel(it), falling(it)) for it in ("euclidean", "chebyshev", "canberra")],
    (Kernel("rv"), (CORRELATION - EYE).relu()),
    (Kernel("mutual_information"), (1 - (CORRELATION - EYE) ** 2).log() / -2),
    (Chain(self_weight=0.5), SHIFT + EYE / 2),
    (Chain(2, accumulate=True), SHIFT + EYE + (SHIFT + EYE) @ (SHIFT + EYE)),
    (Chain(bidirectional=True, normalize=True), (it := SHIFT + SHIFT.T + EYE) / it.sum(0)),
    (rpn.InverseChainInterdependence(), (EYE - SHIFT).inverse()),
    (rpn.ExponentialChainInterdependence(), SHIFT.matrix_exp()),
    (Graph(EDGES), SYMMETRIC),
    (Graph(np.c_[EDGES, EDGES[::-1]]), SYMMETRIC),
    (Graph(EDGES, 3, directed=True, self_loops=False, normalize=None), DIRECTED.matrix_power(3)),
    (Graph(EDGES, normalize="columns"), LINKED / LINKED.sum(0)),
    (Graph(EDGES, normalize="rows"), LINKED / LINKED.sum(1, True)),
    (rpn.PageRankInterdependence(EDGES), 0.15 * (EYE - 0.85 * SYMMETRIC).inverse()),
    (rpn.HybridInterdependence([Kernel(), Chain()], [2, 3]), 2 * GRAM + 3 * (SHIFT + EYE)),
]


@pytest.mark.parametrize(("part", "expected"), MATRICES, ids=lambda it: type(it).__name__)
def test_a_matrix_follows_its_formula_on_either_side(part, expected):
    assert_near(part.matrix(POINTS), expected, 2e-6)
    for x, side in [(POINTS, "instance"), (POINTS.T, "attribute")]:
        options = {f"{side}_interdependence": part, "dtype": torch.float64}
        head = rpn.RPNHead(x.shape[1], 2, rpn.TaylorExpansion(), **options)
        mixed = expected.double().T @ head.expansion(x) if side == "instance" else None
        features = head.expansion(x @ expected.double()) if mixed is None else mixed
        assert_near(head(x), features @ head.to_dense().T, 1e-5)


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("kind", [rpn.LowRankReconciliation, rpn.DualLPHMReconciliation])
def test_learnt_matrices_follow_their_formulas_and_are_pruned(kind, length):
    x, graph = torch.randn(length, 6).double(), Graph(EDGES)
    is_linked = graph.matrix(x) > 0
    for part, formula in [
        (rpn.BilinearInterdependence(kind()), lambda w: x @ w @ x.T),
        (rpn.BilinearInterdependence(kind(), softmax=True), lambda w: (x @ w @ x.T).softmax(0)),
        (
            rpn.BilinearInterdependence(kind(), softmax=True, graph=graph),
            lambda w: (x @ w @ x.T).where(is_linked, -torch.inf).softmax(0),
        ),
        (rpn.ParameterizedInterdependence(kind(), size=length), lambda w: w.T),
    ]:
        whole = rpn.RPNHead(6, 3, instance_interdependence=part).double()
        for head in (whole, tn.prune(whole, x, rank=1).model):
            weight = head.instance_interdependence.head.to_dense()
            assert_near(head(x), formula(weight).T @ x @ head.to_dense().T)
        assert torch.linalg.matrix_rank(weight) == 1 or kind is not rpn.LowRankReconciliation


@peers.needs_tinybig
@pytest.mark.parametrize("name", INTERDEPENDENCES)
def test_a_matrix_is_tinybigs(name):
    module = peers.tinybig().interdependence
    (theirs,) = {it for it in dir(module) if it.replace("_", "") == name and it[-16] == "_"}
    options = {"p": 3} if "minkowski" in name else {"h": 2} if name.startswith("multi") else {}
    ours = known(INTERDEPENDENCES, "tinybig", f"tinybig.{theirs}", "").build(**options)
    options |= {"chain_length": 5} if "chain" in name else {}
    other = getattr(module, theirs)(b=7, m=5, interdependence_type="attribute", **options)
    x = POINTS.T.float()
    assert_near(ours(x.T, x.T).T, other(x), 1e-4)


def patches_by_loops(images, reach, steps, n_round, fill):
    """Return ``(batch, channel, patch, cell)``."""
    sizes, rows = images.shape[2:], []
    offsets = np.array([*itertools.product(*[range(-a, b + 1) for a, b in reach])])
    offsets = offsets[(offsets[:, :n_round] ** 2).sum(1) <= reach[0][0] ** 2]
    blank = images.new_full(images.shape[:2], fill)
    for centre in itertools.product(*map(range, [0] * 3, sizes, steps)):
        inside = [(it, ((it >= 0) & (it < sizes)).all()) for it in offsets + centre]
        rows.append(torch.stack([images[(..., *it)] if ok else blank for it, ok in inside], 2))
    return torch.stack(rows, 2)


@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from(["cuboid", "cylinder", "sphere"]))
def test_patches_are_those_of_plain_loops(seed, n_axes, patch):
    random, n_round = np.random.default_rng(seed), {"cuboid": 0, "cylinder": 2, "sphere": 3}[patch]
    shape, steps = (
        (2, *random.integers(1, 6, n_axes).tolist()),
        random.integers(1, 4, n_axes).tolist(),
    )
    reach = random.integers(0, 3, (n_axes, 2))
    reach[:n_round] = reach[0, 0]
    grid, images = (shape, reach.tolist(), steps, patch), torch.randn(2, *shape).double() - 2
    x, cells = images.flatten(1), patches_by_loops(images, reach, steps, n_round, 0.0)
    assert_near(rpn.PatchExpansion(*grid)(x), cells.mT.flatten(1))
    assert_near(rpn.PoolingCompression(*grid, "mean")(x), cells.mean(3).flatten(1))
    highest = patches_by_loops(images, reach, steps, n_round, -np.inf).amax(3).flatten(1)
    assert_near(rpn.PoolingCompression(*grid)(x), highest)
    assert_near(rpn.PoolingCompression(*grid, "min")(-x), -highest)
    for mode, expected in [("padding", cells.transpose(1, 2)), ("aggregation", cells.sum(3).mT)]:
        assert_near(rpn.GridInterdependence(*grid, mode)(x.T, x.T).T, expected.flatten(1))
    for expansion in (None, rpn.TaylorExpansion(1)):
        options = {"attribute_interdependence": rpn.GridInterdependence(*grid), "bias": True}
        head = rpn.RPNHead(
            x.shape[1], 3 * cells.shape[2], expansion, channels=2, **options
        ).double()
        head.bias.detach().normal_()
        assert_near(head(x), dense_head(head, x))


@peers.needs_tinybig
@pytest.mark.parametrize("mode", ["padding", "aggregation"])
def test_patches_are_in_tinybigs_order(mode):
    sizes = {"h": 4, "w": 3, "d": 2, "channel_num": 2, "cd_h": 1, "cd_w": 1, "cd_d": 1}
    kind = peers.tinybig().interdependence.cuboid_patch_based_geometric_interdependence
    x = torch.randn(3, 48)
    expected = kind(
        p_h=1, p_w=1, p_d=0, p_d_prime=1, interdependence_matrix_mode=mode, m=48, **sizes
    )(x)
    part = rpn.GridInterdependence((2, 4, 3, 2), [1, 1, (0, 1)], mode=mode)
    assert_near(part(x.T, x.T).T, expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("max", np.max),
        ("min", np.min),
        ("median", np.median),
        ("product", np.prod),
        ("l1", lambda x, axis: abs(x).sum(axis)),
        ("l2", np.linalg.norm),
    ],
)
def test_statistics_compress_a_sample_and_fuse_heads(name, formula):
    assert_near(
        rpn.StatisticCompression(name)(POINTS)[:, 0], torch.tensor(formula(POINTS.numpy(), axis=1))
    )
    heads = [rpn.RPNHead(7, 2).double().requires_grad_(False) for _ in range(3)]
    outputs = np.stack([head(POINTS) for head in heads])
    assert_near(rpn.RPNLayer(heads, name)(POINTS), torch.tensor(formula(outputs, axis=0)))
    assert_near(rpn.RPNLayer(heads, [1, 0, -2])(POINTS), torch.tensor(outputs[0] - 2 * outputs[2]))


def test_a_constant_column_has_no_correlation():
    x = torch.randn(7, 3).index_fill(1, torch.tensor([1]), 0.1).requires_grad_()
    matrix = Kernel("pearson").matrix(x.T)
    assert not matrix[1].any()
    assert torch.autograd.grad(matrix.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "part",
    [
        Kernel("pearson"),
        Chain(3),
        rpn.InverseChainInterdependence(),
        rpn.PageRankInterdependence(EDGES, 0.9),
        rpn.BilinearInterdependence(softmax=True),
        rpn.ParameterizedInterdependence(rpn.LowRankReconciliation(), size=3000),
    ],
)
def test_no_square_matrix_is_formed(part):
    head = rpn.RPNHead(4, 4, instance_interdependence=part)
    with Counting() as counted:
        head(torch.rand(3000, 4)).sum().backward()
    assert max(counted.sizes) < 3000 * 100


def test_functions_are_steps_and_torchs_own_are_saved(tmp_path):
    head = rpn.RPNHead(7, 2, preprocess=[torch.tanh, torch.nn.functional.dropout]).double().eval()
    tn.save(head, tmp_path / "head")
    assert_near(tn.load(tmp_path / "head")(POINTS), POINTS.tanh() @ head.to_dense().T)
    own = rpn.RPNHead(7, 2, postprocess=lambda y: y**3).double()
    tn.save(own, tmp_path / "own")
    into = rpn.RPNHead(7, 2, postprocess=lambda y: y**3).double()
    assert_near(tn.load(tmp_path / "own", into=into)(POINTS), (POINTS @ own.to_dense().T) ** 3)


def communities(n=1200):
    """Labels that a node's noisy features hardly tell, and its neighbours' do."""
    y, starts = torch.arange(n) % 2, torch.arange(n).repeat(6)
    edges = torch.stack([starts, (starts + 2 * torch.randint(n // 2, starts.shape)) % n])
    return torch.randn(n, 3) + y[:, None] * 0.6, y, edges


@pytest.mark.parametrize("preset", [rpn.gcn, rpn.gat])
def test_fit_trains_on_the_labelled_nodes_of_the_whole_graph(preset):
    x, y, edges = communities()
    model, seen, is_known = preset([3, 8, 2], edges), [], torch.arange(len(y)) < 100
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    data, others = (x, y.where(is_known, -100)), (x, y.where(~is_known, -100))
    history = tn.fit(model, data, epochs=60, validation=others, progress=False)
    assert all(torch.equal(it, x) for it in seen if len(it) > 2)
    result = tn.evaluate(model, others)
    assert result.n_samples == 1100
    assert result.accuracy == max(history.val_accuracy) > 0.78
    assert_near(tn.predict(model, x), model.eval()(x), 1e-6)
    assert len(tn.fit(model, data, epochs=1, validation=0.2, progress=False).seen_loss) == 1


def test_any_targets_weights_and_teachers_keep_to_the_labelled_nodes(tmp_path):
    (x, y, edges), is_known = communities(40), torch.arange(40) % 4 < 2
    model, quiet = rpn.gcn([3, 2], edges), {"epochs": 1, "progress": False}
    data = x, x[:, :2].where(is_known[:, None], -100)
    errors, weights = (model(x) - data[1]).square().mean(1)[is_known], torch.rand(40)
    expected = errors @ weights[is_known] / weights[is_known].sum()
    found = tn.evaluate(model, data, sample_weight=weights, batch_size=40).loss
    assert found == pytest.approx(expected.item(), 1e-5)
    assert len(tn.fit(rpn.mlp([3, 2]), (x, y), teacher=model, **quiet)) == 1
    tn.fit(model, data, checkpoint=tmp_path / "run", **quiet)
    for other, rows in [(edges.flip(1)[:, 1:], x), (edges, x * is_known[:, None])]:
        with pytest.raises(ValueError, match="in the file"):
            tn.fit(
                rpn.gcn([3, 2], other),
                (rows, data[1]),
                checkpoint=tmp_path / "run",
                resume=True,
                **quiet,
            )


def test_rows_are_cut_into_batches_only_on_request_and_sequences_always():
    def sizes(model, x, **options):
        found = set()
        model.register_forward_pre_hook(lambda it, given: found.add(it.training * len(given[0])))
        tn.fit(model, (x, torch.arange(len(x)) % 2), epochs=1, progress=False, **options)
        return found - {0}

    def attention():
        return rpn.RPNHead(3, 2, instance_interdependence=rpn.BilinearInterdependence(softmax=True))

    assert sizes(attention(), torch.rand(64, 3)) == {64}
    assert sizes(attention(), torch.rand(64, 3), batch_size=8) == {8}
    assert sizes(rpn.rnn([3, 4, 2]), torch.rand(64, 5, 3)) == {16}
    with pytest.raises(tn.ShapeError, match="pass all nodes"):
        rpn.gcn([3, 2], EDGES)(torch.rand(2, 3))


@pytest.mark.parametrize("preset", [rpn.rnn, rpn.transformer])
def test_a_sequence_model_learns_an_order(preset):
    x = torch.randn(1500, 6, 1)
    y = (x[:, -1, 0] > x[:, 0, 0]).long()
    history = tn.fit(preset([1, 16, 2]), (x, y), epochs=8, lr=0.02, validation=0.2, progress=False)
    assert max(history.val_accuracy) > 0.78
