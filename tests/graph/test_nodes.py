import copy
import itertools

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, snapshot


def node(shape, names, **options):
    return tn.randn(shape, axes_names=names.split(), **{"dtype": torch.float64, **options})


def test_connecting_moves_the_whole_component_and_keeps_its_parameters():
    a, b, c = [node((2, 2), "left right", param_node=True, name=name) for name in "abc"]
    parameter = c.tensor
    b["right"] ^ c["left"]
    edge = a["right"] ^ b["left"]
    assert list(a.network.nodes) == ["a", "b", "c"]
    assert a.network.param_c is parameter
    assert edge == b["left"]
    assert (edge.node1, edge.node2, edge.axis2.name) == (a, b, "left")
    assert b.neighbours() == [a, c]
    assert a.network.edges == [a["left"], c["right"]]
    first, second = edge | b["left"]
    assert (first, second) == (a["right"], b["left"])
    assert first.is_dangling()


def test_bad_connections_name_both_edges():
    a, b = node((2, 5), "right batch", name="a"), node((3, 5), "left batch", name="b")
    with pytest.raises(tn.ShapeError, match=r"a\[right\].*2.*b\[left\].*3"):
        a["right"] ^ b["left"]
    with pytest.raises(ValueError, match="batch"):
        a["batch"] ^ b["batch"]
    with pytest.raises(ValueError, match="share no bond"):
        a @ b
    assert a.network is not b.network


def test_repeated_names_are_numbered_and_a_users_own_are_kept():
    net = tn.TensorNetwork()
    for name in ("site", "site", "site_7", "site"):
        tn.ones((1,), name=name, network=net)
    assert net.nodes_names == ["site_0", "site_1", "site_7", "site_2"]
    net["site_7"].name = "last"
    assert "node_last" in net.state_dict()
    assert tn.empty((1, 2)).axes_names == ["axis_0", "axis_1"]


def test_clashing_axes_keep_their_order_and_an_ambiguous_name_raises():
    a, b = node((2, 3, 4), "input batch right"), node((4, 2, 3), "left input batch")
    a["right"] ^ b["left"]
    result = a @ b
    assert result.axes_names == ["batch", "input_0", "input_1"]
    assert_near(result.tensor, torch.einsum("ibk,kjb->bij", a.tensor, b.tensor))
    assert result.permute(["input_1", "batch", "input_0"])["input_1"] == b["input"]
    with pytest.raises(IndexError, match="several axes"):
        result["input"]


def test_operations_can_be_repeated_and_leave_their_operands_alone():
    a = node((2, 3, 4), "i j k")
    before, double, triple = a.tensor.clone(), a * 2, 3 * a
    halves = [a.split(["i"], ["j", "k"]) for _ in range(2)]
    assert_near(double.tensor, 2 * before)
    assert_near(((triple - a) / a.tensor + 1).tensor, torch.full_like(before, 3))
    assert torch.equal(halves[0][0].tensor, halves[1][0].tensor)
    assert torch.equal(a.tensor, before)
    assert all(edge.is_dangling() for edge in a.edges)
    assert list(a.network.nodes.values()) == [a]


def test_traces_outer_products_and_single_edges():
    a, b = node((3, 3, 2), "left right up"), node((4,), "free")
    a["left"] ^ a["right"]
    assert_near(((a @ a) % b).tensor, torch.einsum("iij,k->jk", a.tensor, b.tensor))
    c, d = node((2, 3), "x y"), node((2, 3), "x y")
    c["x"] ^ d["x"], c["y"] ^ d["y"]
    assert_near(c["x"].contract().tensor, c.tensor.T @ d.tensor)


def test_renormalize_survives_zeros_and_extreme_scales():
    values = torch.tensor([[0.0, 0.0], [3e30, 4e30], [3e-30, 4e-30]], requires_grad=True)
    result = tn.Node(axes_names=("batch", "x"), tensor=values).renormalize(axis="x").tensor
    torch.testing.assert_close(result, torch.tensor([[0, 0], [0.6, 0.8], [0.6, 0.8]]))
    assert torch.autograd.grad(result.sum(), values)[0].isfinite().all()


def test_ragged_stacks_contract_like_their_members():
    cores = [node((2, size, 3), "input left right") for size in (1, 2, 3)]
    data = [node((5, 2), "batch feature") for _ in cores]
    for core, vector in zip(cores, data, strict=True):
        core["input"] ^ vector["feature"]
    first, second = tn.stack(cores), tn.stack(data)
    assert not first.tensor[0, :, :2].any()
    first ^ second
    for results in (tn.unbind(first @ second), tn.stacked_einsum("ilr,bi->blr", cores, data)):
        for result, core, vector in zip(results, cores, data, strict=True):
            assert_near(result.permute(["batch", "left", "right"]).tensor, (vector @ core).tensor)
            assert result["left"] == core["left"]


def test_einsum_checks_its_letters_and_takes_more_than_52():
    nodes = [node((2, 2), "left right") for _ in range(100)]
    for a, b in itertools.pairwise(nodes):
        a["right"] ^ b["left"]
    letters = [chr(0x400 + i) for i in range(101)]
    terms = ",".join(a + b for a, b in itertools.pairwise(letters))
    result = tn.einsum(f"{terms}->{letters[0]}{letters[-1]}", *nodes)
    assert_near(result.tensor, torch.linalg.multi_dot([it.tensor for it in nodes]))
    with pytest.raises(ValueError, match="two ends of one bond"):
        tn.einsum("ab,bc->ac", nodes[0], nodes[2])


def test_shared_tensors_are_one_parameter():
    net = tn.TensorNetwork()
    a, b = node((2, 2), "l r", param_node=True, network=net), tn.ParamNode((2, 2), network=net)
    b.set_tensor_from(a)
    a["r"] ^ b[0]
    (a @ b).sum().backward()
    assert count(net) == 4
    assert torch.equal(a.grad, b.grad)
    assert b.tensor_address() == a.name
    clone = copy.deepcopy(net)
    assert clone[a.name].tensor is clone[b.name].tensor is not a.tensor
    net.delete_node(a)
    assert b.tensor.shape == (2, 2)


def test_change_size_keeps_leading_entries():
    a, b = node((2, 3), "l r", param_node=True), node((3,), "l")
    before = a.tensor.detach().clone()
    (a["r"] ^ b["l"]).change_size(4)
    assert torch.equal(a.tensor, torch.nn.functional.pad(before, (0, 1)))
    b["l"].change_size(2)
    assert (a.shape, b.shape) == ((2, 2), (2,))


def test_initializers():
    assert torch.equal(tn.copy((3, 3)).tensor, torch.eye(3))
    assert tn.copy((3,)).tensor.tolist() == [1, 0, 0]
    assert tn.rand((50,), low=2, high=3).tensor.min() >= 2
    assert isinstance(tn.zeros((2,), param_node=True).tensor, torch.nn.Parameter)
    with pytest.raises(TypeError, match="sdt"):
        tn.randn((2,), sdt=1)
    with pytest.raises(tn.ShapeError):
        tn.ones((2,)).tensor = torch.ones(3)


def test_merging_and_splitting_two_sites_of_a_packed_layer_keeps_its_function():
    model = tn.models.MPSLayer(9, 2, 3, 4, init_method="randn", dtype=torch.float64)
    x = torch.rand(5, 8, 2, dtype=torch.float64)
    expected = model(x)
    model.unset_data_nodes()
    block = tn.contract_between_(*model.mats_env[1:3])
    left, right = tn.split_(block, ["left", "input_0"], ["input_1", "right"], side="right")
    left.get_axis("split").name, right.get_axis("split").name = "right", "left"
    model.mats_env[1:3] = left.parameterize(), right.parameterize()
    assert_near(model(x), expected)
    assert model.bond_dim[1] == 8
    assert len(list(model.parameters())) == 11


OPERATIONS = {
    "@": lambda a, b: [a @ b],
    "%": lambda a, b: [a % b.alias()],
    "arithmetic": lambda a, b: [a + b, a - b, a * b, a / b, -a],
    "entrywise": lambda a, b: [a.conj(), a.renormalize(), a.log_abs(), tn.entrywise(a, "tanh")],
    "views": lambda a, b: [a.permute([2, 0, 1]), tn.narrow(a, "input", 1, 2)],
    "einsum": lambda a, b: [tn.einsum("lir,rjs->lijs", a, b), a["right"].contract()],
    "stack": lambda a, b: tn.unbind(tn.stack([a, b])),
    "split": lambda a, b: a.split(["left"], ["input", "right"], rank=1),
    "svd": lambda a, b: a["right"].svd(),
    "qr": lambda a, b: [*a["right"].qr(), *a["right"].rq()],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_gives_the_same_twice_and_changes_nothing(name):
    a, b = [node((2, 3, 2), "left input right", param_node=True) for _ in range(2)]
    edge = a["right"] ^ b["left"]
    before, edges = snapshot(a.network), a.network.edges
    first, second = [OPERATIONS[name](a, b) for _ in range(2)]
    assert all(torch.equal(x.tensor, y.tensor) for x, y in zip(first, second, strict=True))
    assert_unchanged(a.network, before)
    assert (a.network.edges, edge.nodes) == (edges, [a, b])
    assert edge.is_attached_to(b)
    assert not a["left"].is_attached_to(b)


def test_an_axis_becomes_a_batch_axis_by_its_name():
    a, b = tn.randn((2, 3), axes_names=("left", "x")), tn.randn((2, 3), axes_names=("batch", "x"))
    a["x"] ^ b["x"]
    a.get_axis("left").name = "batch"
    torch.testing.assert_close((a @ b).tensor, (a.tensor * b.tensor).sum(1))
    with pytest.raises(ValueError, match="disconnect"):
        a.get_axis("x").name = "batch_2"


def test_empty_nodes_share_the_first_tensor_that_any_gets():
    a = tn.ParamNode((2,))
    b, c, d = [tn.ParamNode((2,), network=a.network) for _ in range(3)]
    for node, source in ((b, a), (c, b), (d, a)):
        node.set_tensor_from(source)
    a.network.delete_node(d)
    c.tensor = torch.ones(2)
    assert a.tensor is b.tensor is c.tensor
    assert d.tensor is None
    assert len(list(a.network.parameters())) == 1


def test_tensorkrowchs_small_methods():
    a, b, network = tn.ones((2,), dtype=torch.complex64), tn.ones((2,)), tn.TensorNetwork()
    edge = a[0] ^ b[0]
    a.network = network
    assert b.network is network
    assert edge.copy().nodes == [a, b]
    assert isinstance(a, tn.AbstractNode)
    assert (a.is_floating_point(), b.is_floating_point()) == (False, True)
    assert not a.is_conj()
    assert b.make_tensor(init_method="copy").tolist() == [1, 0]
