"""Letters on many axes, and copy nodes, against dense einsums in double precision."""

import copy
import io
import random
from functools import partial, reduce
from itertools import count, permutations
from operator import matmul
from unittest import mock

import opt_einsum
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tnlib as tn
from tests.helpers import assert_near, einsum_of
from tnlib.compiler import cost

DOUBLE = torch.float64


def randn(*shape, names=None, **options):
    return tn.randn(shape, axes_names=names and names.split(), dtype=DOUBLE, **options)


class Sum(tn.TensorNetwork):
    """One einsum of weights and then data. Data starts with the batch's letter, ``b``."""

    def __init__(self, weights, data, output, sizes, dtype=DOUBLE, stacked=False):
        super().__init__()
        self.terms, self.output, self.stacked = [*weights, *data], output, stacked
        for term in weights:
            tn.randn([sizes[it] for it in term], True, network=self, dtype=dtype)
        for term in data:
            names = ["batch", *["feature"] * len(term[1:])]
            tn.Node([1, *[sizes[it] for it in term[1:]]], names, network=self, data=True)

    @property
    def equation(self):
        return f"{','.join(self.terms)}->{self.output}"

    def contract(self):
        nodes = list(self.nodes.values())
        if not self.stacked:
            return tn.einsum(self.equation, *nodes)
        return sum(tn.stacked_einsum(self.equation, *[[it, it / 2] for it in nodes]))

    def reference(self, tensors):
        result = opt_einsum.contract(self.equation, *tensors, optimize="greedy")
        return result * (1 + self.stacked * 0.5 ** len(tensors))


def random_sum(seed, dtype=DOUBLE):
    """Return a few weights and data that share letters at random, with chains and CP factors."""
    draw, fresh = random.Random(seed), map(chr, count(0x400))
    weights = [
        "".join(draw.choices("pqrs", k=draw.randint(1, 3))) for _ in range(draw.randint(2, 4))
    ]
    data = [
        "b" + "".join(draw.sample("pqrs", draw.randint(0, 2))) for _ in range(draw.randint(1, 2))
    ]
    bonds = [draw.choice("pqr"), *[next(fresh) for _ in range(draw.choice([0, 3, 8]))]]
    chain = zip(bonds, [*bonds[1:], draw.choice(["p", "q", ""])], strict=True)
    for left, right in [*chain, *[("r", "")] * draw.choice([0, 4, 10])]:
        letter = next(fresh)
        weights.append(left + letter + right)
        data.append("b" + letter)
    letters = sorted(set("".join(weights + data)))
    sizes = {letter: draw.choice([1, 2, 3]) if letter in "pqrs" else 2 for letter in letters}
    output = [it for it in letters if it in "bpqrs" and draw.random() < (0.7 if it == "b" else 0.3)]
    draw.shuffle(output)
    network = Sum(weights, data, "".join(output), sizes, dtype, stacked=draw.random() < 0.25)
    if draw.random() < 0.5:
        network.pack()
    return network, [
        torch.randn(5, *it.shape[1:], dtype=dtype) for it in network.data_nodes.values()
    ]


def check(network, data, call, tolerance=1e-9):
    """Compare values, and the gradients of weights and data."""
    data = [it.requires_grad_() for it in data]
    tensors = [*[it.tensor for it in network.leaf_nodes.values()], *data]
    results = call(data), network.reference([it.to(DOUBLE) for it in tensors])
    assert_near(*results, tolerance)
    probe, wanted = torch.randn_like(results[1]), [*network.parameters(), *data]
    grads = [torch.autograd.grad((it * probe).sum(), wanted) for it in results]
    assert_near(*[torch.cat([it.flatten() for it in own]) for own in grads], tolerance)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from(["eager", "torch", "bytecode"]))
def test_any_letters_give_what_a_dense_einsum_gives(seed, how):
    network, data = random_sum(seed)

    def eager(data):
        network.add_data(data)
        return network.contract().tensor

    with mock.patch.object(cost, "interpreter_wins", return_value=how == "bytecode"):
        check(network, data, eager if how == "eager" else network)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([(torch.float32, 100), (DOUBLE, 900)]))
def test_scales_that_cancel_may_leave_the_range_on_the_way(seed, case):
    (network, data), exponent = random_sum(seed, case[0]), case[1]
    network.unpack()
    tensors = [*network.parameters(), *[it.requires_grad_() for it in data]]
    plain = [it.detach().to(DOUBLE).clone().requires_grad_() for it in tensors]
    scales = [2.0**exponent, 2.0**-exponent] * 2
    chosen = dict(zip(random.Random(seed).sample(range(len(tensors)), 4), scales, strict=True))
    for i, scale in chosen.items():
        tensors[i].data *= scale
    result, expected = network(data), network.reference(plain)
    tolerance = 1e-9 if case[0] == DOUBLE else 1e-3
    assert_near(result, expected, tolerance)
    grads = torch.autograd.grad(result.sum(), tensors)
    unscaled = [it.double().flatten() * chosen.get(i, 1) for i, it in enumerate(grads)]
    wanted = [it.flatten() for it in torch.autograd.grad(expected.sum(), plain)]
    assert_near(torch.cat(unscaled), torch.cat(wanted), tolerance)


def cp(n_modes, size, rank, output="bk"):
    letters = [chr(0x400 + i) for i in range(n_modes)]
    sizes = {"k": 10, "r": rank, **dict.fromkeys(letters, size)}
    weights, data = [it + "r" for it in (*letters, "k")], ["b" + it for it in letters]
    return Sum(weights, data, output, sizes), [torch.randn(64, size, dtype=DOUBLE) for _ in data]


@pytest.mark.parametrize("output", ["bk", "k"])
@pytest.mark.parametrize(("n_modes", "size"), [(2, 50), (3, 20), (20, 2)])
def test_a_cp_layer_needs_only_a_vector_of_its_rank_for_each_mode(n_modes, size, output):
    network, data = cp(n_modes, size, 50, output)
    network.memory_budget = 8 * 64 * 50 * (n_modes if n_modes > 3 else 1)  # Like steps are stacked.
    with mock.patch("torch.cat", side_effect=torch.cat) as cat, torch.no_grad():
        result = network(data)
    *factors, last = network.parameters()
    expected = reduce(torch.mul, map(matmul, data, factors)) @ last.T
    assert_near(result, expected if output == "bk" else expected.sum(0))
    assert not cat.called  # It did not run in parts.


def test_a_batch_runs_in_parts_only_if_it_is_not_summed():
    network, data = cp(2, 50, 12)
    network.memory_budget = 8 * 12 * 10
    check(network, data, network)
    network, data = cp(2, 50, 12, "k")
    network.memory_budget = 8 * 12 * 50
    with pytest.raises(MemoryError):
        network(data)


@pytest.mark.parametrize("output", ["", "b"])
def test_a_chain_keeps_its_kernel_when_its_batch_is_summed(output):
    weights = ["Ap", "pBq", "qCr", "rDs", "sEt", "tF"]
    sizes = dict.fromkeys("".join(weights), 3)
    network = Sum(weights, ["b" + it for it in "ABCDEF"], output, sizes)
    check(network, [torch.randn(7, 3, dtype=DOUBLE) for _ in weights], network)
    assert "chain" in network.explain().lower()


def test_a_letter_names_dangling_axes_or_all_ends_of_one_edge():
    a, b, c, d, other = [randn(2, 3, names="up rank") for _ in range(5)]
    assert_near(tn.einsum("ir,jr->irj", a, b).tensor, a.tensor[..., None] * b.tensor.T)
    with pytest.raises(ValueError, match=r"has size 3, but .* has size 4"):
        tn.einsum("ir,jr,kr->ijk", a, b, randn(2, 4))
    with pytest.raises(ValueError, match="batch axes and others"):
        tn.einsum("ir,i->r", a, randn(2, names="batch"))
    c["rank"] ^ other["rank"]
    for string, third in [("ir,jr,kr->ijk", b), ("ir,jr,kr->ijk", other), ("ir,js,kr->ijs", b)]:
        with pytest.raises(ValueError, match=r"'r'.*\[rank\].* is bonded"):
            tn.einsum(string, a, third, c)
    hub = tn.copy((3, 3, 3), dtype=DOUBLE)
    for node, edge in zip((a, b, d), hub.edges, strict=True):
        node["rank"] ^ edge
    expected = torch.einsum("ir,jr,kr->ijk", a.tensor, b.tensor, d.tensor)
    assert_near(tn.einsum("ir,jr,kr->ijk", a, b, d).tensor, expected)
    for string in ("ir,js,kt,rst->ijk", "ir,jr,kr,rrr->ijk"):
        assert_near(tn.einsum(string, a, b, d, hub).tensor, expected)
    for string, nodes in [("ir,jr->ij", (a, b)), ("ir,jr,kr->r", (a, b, d))]:
        with pytest.raises(ValueError, match="is bonded"):
            tn.einsum(string, *nodes)


def test_padding_never_hides_unequal_sizes():
    first, second = [randn(2), randn(3)], [randn(3), randn(2)]
    with pytest.raises(ValueError, match="sizes"):
        tn.stacked_einsum("r,r->", first, second)
    with pytest.raises(ValueError, match="sizes"):
        tn.einsum("sr,r->s", tn.stack(first), second[0])
    for result, node in zip(tn.stacked_einsum("r,r,r->", first, first, first), first, strict=True):
        assert_near(result.tensor, (node.tensor**3).sum())


class Star(tn.TensorNetwork):
    """Matrices on the first axes of a copy node, multiplied into it in some order."""

    def __init__(self, rank, size, n_arms):
        super().__init__()
        self.hub = tn.copy((size,) * rank, name="hub", network=self, dtype=DOUBLE)
        self.arms = [randn(2, size, param_node=True, network=self) for _ in range(n_arms)]
        for arm, edge in zip(self.arms, self.hub.edges, strict=False):
            arm[1] ^ edge

    def contract(self, order=None):
        first, *others = [self.arms[i] for i in order or range(len(self.arms))]
        result = reduce(matmul, others, first @ self.hub.permute(self.hub.axes[::-1]).conj())
        edges = [arm[0] for arm in self.arms] + self.hub.edges[len(self.arms) :]
        return result.permute([result.in_which_axis(edge) for edge in edges])

    def reference(self):
        return torch.einsum("ir,jr,kr,lr,mr->ijklm", *self.parameters())


def test_a_huge_copy_node_costs_nothing(tmp_path):
    star = Star(5, 1000, 5)
    star.memory_budget = 10**6
    for order in list(permutations(range(5)))[::25]:
        assert_near(star.contract(order).tensor, star.reference())
        assert_near(star(None, order), star.reference())
    tn.save(star, tmp_path / "star")
    torch.save(star, pickled := io.BytesIO())
    assert max((tmp_path / "star").stat().st_size, pickled.tell()) < 200_000
    for other in (tn.load(tmp_path / "star", into=Star(5, 1000, 5)), copy.deepcopy(star).float()):
        assert_near(other(), star.reference(), 1e-5)
        assert other.hub.shape == other.hub.copy().alias().shape == (1000,) * 5
    for form in (lambda: star.hub.tensor, lambda: star.hub + 1, Star(5, 1000, 1)):
        with pytest.raises(MemoryError, match="memory_budget"):
            form()


class Tangle(tn.TensorNetwork):
    """Copy nodes and tensors, wired at random and multiplied in a random order."""

    def __init__(self, seed):
        super().__init__()
        draw, options = random.Random(seed), {"network": self, "dtype": DOUBLE}
        for make in [tn.copy] * 3 + [partial(tn.randn, param_node=True)] * 3:
            make((2,) * draw.randint(2, 4), **options)
        edges = draw.sample(self.edges, len(self.edges))
        for _ in range(len(edges) // 2 - draw.randint(0, 2)):
            edges.pop() ^ edges.pop()
        self.open, self.picks = edges, [draw.sample(range(n), 2) for n in range(6, 1, -1)]

    def contract(self):
        nodes = [it @ it if it.is_connected_to(it) else it for it in self.leaf_nodes.values()]
        for i, j in self.picks:
            a, b = nodes[i], nodes[j]
            nodes[i] = a @ b if a.is_connected_to(b) else a % b
            del nodes[j]
        return nodes[0].permute([nodes[0].in_which_axis(edge) for edge in self.open])


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_copy_nodes_contract_in_any_order(seed):
    network = Tangle(seed)
    results = einsum_of(network, outputs=network.open), network(), network.contract().tensor
    grads = [torch.autograd.grad(it.sin().sum(), list(network.parameters())) for it in results]
    for result, own in zip(results[1:], grads[1:], strict=True):
        assert_near(result, results[0])
        assert_near(*[torch.cat([it.flatten() for it in side]) for side in (own, grads[0])])


@pytest.mark.parametrize(
    "change",
    [
        lambda hub: hub.set_tensor(2 * hub.tensor),
        lambda hub: hub.tensor.mul_(2),
        lambda hub: hub.tensor.data.view(-1).__imul__(2),
        lambda hub: hub.parameterize().tensor.data.mul_(2),
    ],
)
def test_a_copy_node_that_is_changed_becomes_an_ordinary_one(change):
    star, fresh = Star(3, 3, 3), Star(3, 3, 3)
    before, dense = star(), star.hub.tensor
    assert torch.nn.Parameter(dense).sum() == 3
    assert star.hub.is_copy()
    change(star.hub)
    assert_near(star(), 2 * before)
    assert_near(star.hub.tensor, 2 * dense)
    fresh.hub.parameterize(star.hub.is_parameter())
    fresh.load_state_dict(star.state_dict())
    assert_near(fresh(), 2 * before)
    if not fresh.hub.is_parameter():
        fresh.load_state_dict(Star(3, 3, 3).state_dict())
        assert fresh.hub.is_copy()


def test_copy_nodes_that_were_stored_dense_load_and_odd_ones_stay_dense():
    star, fresh = Star(3, 3, 3), Star(3, 3, 3)
    fresh.load_state_dict({**star.state_dict(), "node_hub": star.hub.tensor})
    assert_near(fresh(), star())
    assert fresh.state_dict()["node_hub"].shape == (3,)
    odd, vector = tn.copy((2, 3, 4), name="odd"), tn.copy((3,))
    odd[1] ^ vector[0]
    assert odd.network.state_dict()["node_odd"].shape == (2, 3, 4)
    assert (odd @ vector).tensor.nonzero().tolist() == [[0, 0]]
