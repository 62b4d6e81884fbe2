"""Agreement with TensorKrowch and tinyBIG. These tests are skipped where those are not installed."""

import pytest
import torch

import tnlib as tn
from tests import peers
from tests.helpers import assert_near, assert_unchanged, count, snapshot
from tnlib import rpn

F64 = {"dtype": torch.float64}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def tk():
    return pytest.importorskip("tensorkrowch")


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("position", [0, 3, 11])
@pytest.mark.parametrize("boundary", ["obc", "pbc"])
def test_values_and_gradients_are_tensorkrowchs(tk, boundary, position, renormalize):
    theirs = tk.models.MPSLayer(12, 3, 4, 5, position, boundary, **F64)
    theirs.auto_stack = False
    ours = tn.interop.from_tensorkrowch(theirs.state_dict())
    x = torch.randn(7, 11, 3, requires_grad=True, **F64)
    results = []
    for model in (ours, theirs):
        output = model(x, renormalize=renormalize)
        output.square().sum().backward()
        results.append([output, x.grad, *[node.grad for node in model.mats_env]])
        x.grad = None
    for a, b in zip(*results, strict=True):
        assert_near(a, b)
    assert count(ours) == count(theirs)


@pytest.mark.parametrize("boundary", ["obc", "pbc"])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("pruned", [False, True])
def test_every_kind_of_state_dict_is_read(tk, pruned, traced, boundary):
    theirs, x = tk.models.MPSLayer(10, 3, 3, 6, 2, boundary, **F64), torch.randn(4, 9, 3, **F64)
    if pruned:
        theirs.canonicalize(cum_percentage=0.7)
    if traced:
        theirs.trace(x[:1])
    else:
        with pytest.raises(ValueError, match="out_position"):
            tn.interop.from_tensorkrowch(theirs.state_dict())
    ours = tn.interop.from_tensorkrowch(theirs.state_dict(), None if traced else 2)
    assert_near(ours(x), theirs(x))
    assert ours.bond_dim == theirs.bond_dim


@pytest.mark.parametrize(
    "options",
    [
        {"cum_percentage": 0.8},
        {"cum_percentage": 0.8, "oc": 4, "renormalize": True},
        {"cutoff": 40.0, "oc": 3},
        {"cutoff": 3.0, "renormalize": True},
        {"rank": 3},
    ],
)
def test_canonicalize_truncates_as_tensorkrowch_does(tk, options):
    theirs, x = tk.models.MPSLayer(10, 3, 4, 6, **F64), torch.randn(4, 9, 3, **F64)
    ours = tn.interop.from_tensorkrowch(theirs.state_dict())
    ours.canonicalize(**options), theirs.canonicalize(**options)
    assert ours.bond_dim == theirs.bond_dim
    assert_near(ours(x), theirs(x), 1e-7)


@pytest.mark.parametrize("between", [None, "embedding_matrices", "mpo"])
def test_complex_marginals_are_tensorkrowchs(tk, between):
    complex_ = {"dtype": torch.complex128}
    cores = [
        core.detach()
        for core in tn.models.MPS(5, 2, 3, "pbc", init_method="randn", **complex_).tensors
    ]
    matrices, operator = torch.randn(2, 2, 2, **complex_), torch.randn(2, 2, 2, 2, 2, **complex_)
    x, results = torch.randn(4, 3, 2, **complex_), []
    for library in (tn, tk):
        model = library.models.MPS(tensors=cores, out_features=[1, 2])
        given = {
            "embedding_matrices": list(matrices),
            "mpo": library.models.MPO(tensors=list(operator)),
        }
        results.append(
            model(x, marginalize_output=True, **{between: given[between]} if between else {})
        )
    assert_near(*results)


def test_sites_are_described_as_tensorkrowch_does(tk):
    found = []
    for library in (tn, tk):
        layer, uniform = (
            library.models.MPSLayer(8, 2, 3, 2),
            library.models.UMPSLayer(4, 2, 3, 2, 1),
        )
        layer.in_features = [0, 1, 4, 4, 7]
        uniform.uniform_memory.tensor = torch.ones(2, 2, 2)
        state = library.models.MPS(9, 2, 4, in_features=[])
        state.initialize(None, "unit", "cpu", torch.float64)
        found.append(
            [
                (layer.in_regions, layer.out_regions, layer.out_position),
                [bool((node.tensor == 1).all()) for node in uniform.mats_env],
                library.models.MPSData(3, 2, 2).mats_env[1].axes_names,
                (state.mats_env[4].dtype, round(state.norm().item() ** 2) < 2**9),
            ]
        )
    assert found[0] == found[1]


def merging_layer(library):
    """Return a layer whose nodes may hold several sites."""

    class Merging(library.models.MPSLayer):
        def contract(self):
            result = self.left_node
            for node in self.mats_env:
                while inputs := [axis for axis in node.axes if "input" in axis.name]:
                    node = node @ node.neighbours(inputs[0])
                result = result @ node
            return result @ self.right_node

    torch.manual_seed(0)
    model = Merging(7, 2, 3, 3, init_method="randn_eye", std=0.3, **F64)
    model._left_node = model._left_node.parameterize(False)
    model._right_node = model._right_node.parameterize(False)
    model.out_node.get_axis("input").name = "output"
    model.set_data_nodes()
    return model


def test_training_merged_pairs_takes_tensorkrowchs_steps(tk):
    x, results = torch.rand(5, 6, 2, **F64), []
    for library in (tn, tk):
        model = merging_layer(library)
        for first in (0, 1, 0):
            for i in range(first, first + model.n_features // 2):
                block = library.contract_between_(*model.mats_env[i : i + 2]).parameterize(True)
                model._mats_env = [*model.mats_env[:i], block, *model.mats_env[i + 2 :]]
            model.trace(x[:1])
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            model(x).square().mean().backward()
            optimizer.step()
            model.reset()
            for i in reversed(range(first, first + model.n_features // 2)):
                block = model.mats_env[i]
                a, b = library.split_(block, block.axes[:2], block.axes[2:], rank=2)
                a.get_axis("split").name, b.get_axis("split").name = "right", "left"
                model._mats_env = [*model.mats_env[:i], a, b, *model.mats_env[i + 1 :]]
        model.update_bond_dim()
        results.append((model(x), model.bond_dim, model.phys_dim))
    assert_near(results[0][0], results[1][0], 1e-7)
    assert results[0][1:] == results[1][1:]


def test_randn_eye_draws_the_same_numbers(tk):
    models = []
    for library in (tn, tk):
        torch.manual_seed(0)
        models.append(library.models.MPSLayer(7, 3, 4, 5, init_method="randn_eye", std=0.1))
    assert all(map(torch.allclose, models[0].tensors, models[1].tensors))


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("MPS", (6, 2, 3), (6, 2)),
        ("UMPS", (6, 2, 3), (6, 2)),
        ("UMPSLayer", (7, 2, 4, 3), (6, 2)),
        ("MPO", (3, 2, 3, 4, "pbc"), (3, 2)),
        ("UMPO", (3, 2, 3, 4), (3, 2)),
        ("Tree", ([4, 2, 1], [[2, 2, 3], [3, 3, 4], [4, 4, 5]]), (8, 2)),
        ("UTree", ([2, 1], [3, 3, 3]), (4, 3)),
        ("PEPS", (3, 3, 2, [2, 3]), (9, 2)),
        ("PEPS", (3, 3, 2, [2, 2], ["pbc", "obc"]), (9, 2)),
        ("UPEPS", (2, 3, 2, [2, 2]), (6, 2)),
        ("ConvMPS", (2, 3, 2, 2, 1), (2, 4, 5)),
        ("ConvUMPS", (2, 3, 2), (2, 4, 5)),
        ("ConvMPSLayer", (2, 4, 3, (2, 3)), (2, 4, 5)),
        ("ConvUMPSLayer", (2, 4, 3, 2), (2, 4, 5)),
        ("ConvTree", ([2, 1], [[2, 2, 3], [3, 3, 5]], 2), (2, 4, 5)),
        ("ConvUTree", ([2, 1], [2, 2, 2], 2), (2, 4, 5)),
        ("ConvPEPS", (2, [2, 2], 2), (2, 4, 5)),
        ("ConvUPEPS", (2, [2, 2], 2), (2, 4, 5)),
    ],
)
def test_the_other_models_are_tensorkrowchs(tk, name, arguments, shape):
    ours, theirs = [getattr(library.models, name)(*arguments) for library in (tn, tk)]
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_()
    theirs.auto_stack = False
    theirs.set_data_nodes()
    ours.set_data_nodes() if not ours.data_nodes else None
    fed = [
        [node.neighbours("feature") for node in model.data_nodes.values()]
        for model in (ours, theirs)
    ]
    pairs = dict(zip(*fed, strict=True)) | {
        node: theirs[key] for key, node in ours.leaf_nodes.items() if "PEPS" not in name
    }
    ours.replace_tensors({mine: node.tensor.detach() for mine, node in pairs.items()})
    x = torch.rand(3, *shape)
    assert_near(ours(x), theirs(x), 1e-3)


def test_embeddings_and_decompositions_are_tensorkrowchs(tk):
    x = torch.cat([torch.rand(20), torch.tensor([0.0, 1.0])])
    for name, arguments in [
        ("poly", (3,)),
        ("unit", (4,)),
        ("fourier", (4,)),
        ("add_ones", ()),
        ("discretize", (3, 3)),
    ]:
        assert_near(
            *[getattr(library.embeddings, name)(x, *arguments) for library in (tn, tk)], 1e-5
        )
    tensor = torch.randn(2, 3, 4, 3, 2, 2, **F64)
    for name in ("vec_to_mps", "mat_to_mpo"):
        both = [
            getattr(library.decompositions, name)(tensor, cum_percentage=0.8)
            for library in (tn, tk)
        ]
        for a, b in zip(*both, strict=True):
            assert_near(a.abs(), b.abs())


@peers.needs_tinybig
@pytest.mark.parametrize(
    "sizes", [peers.QUICKSTART, [(30, 12, 3, 31), (12, 10, 2, 13)], [(64, 64, 4, 65)]]
)
def test_outputs_and_gradients_are_tinybigs(sizes):
    theirs, x = peers.tinybig_taylor(sizes), torch.randn(2, sizes[0][0], requires_grad=True)
    expansion = rpn.TaylorExpansion(2, postprocess="layer_norm")
    ours = rpn.RPN(
        [rpn.RPNHead(m, n, expansion, rpn.DualLPHMReconciliation(p, q, 5)) for m, n, p, q in sizes]
    )
    tn.interop.load_tinybig(ours, theirs.state_dict())
    outputs = [model(x) for model in (ours, theirs)]
    grads = [
        torch.autograd.grad(y.square().sum(), [x, *m.parameters()])
        for y, m in zip(outputs, (ours, theirs), strict=True)
    ]
    for a, b in [outputs, *zip(*grads, strict=True)]:
        assert_near(a.flatten(), b.flatten(), 1e-4)


@peers.needs_tinybig
def test_channels_biases_and_remainders_load_from_tinybig():
    peer = peers.tinybig()
    options = {"channel_num": 2, "remainder": peer.remainder.linear_remainder(enable_bias=True)}
    parts = (
        peer.expansion.bspline_expansion(),
        peer.reconciliation.lorr_reconciliation(r=3, enable_bias=True),
    )
    theirs, x = peers.tinybig_model([(5, 4, *parts, options)]), torch.randn(3, 5)
    ours = rpn.RPN(
        [
            rpn.RPNHead(
                5,
                4,
                rpn.BSplineExpansion(),
                rpn.LowRankReconciliation(3),
                rpn.LinearRemainder(True),
                2,
                bias=True,
            )
        ]
    )
    before = snapshot(ours)
    with pytest.raises(tn.ShapeError, match="b_remainder"):
        tn.interop.load_tinybig(
            ours, theirs.state_dict() | {"layers.0.heads.0.b_remainder": torch.ones(9)}
        )
    assert_unchanged(ours, before)
    assert_near(tn.interop.load_tinybig(ours, theirs.state_dict())(x), theirs(x), 1e-5)
