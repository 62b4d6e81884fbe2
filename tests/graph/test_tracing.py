import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tnlib as tn
from tests.contract.cases import MODELS, HandWired
from tests.helpers import assert_near, einsum_of
from tnlib.models.contractions import ordered, product
from tnlib.runtime import compile_program


class Custom(tn.TensorNetwork):
    """``x @ weight``, followed by any function of the network and that result."""

    def __init__(self, then):
        super().__init__()
        self.weight = tn.randn((3, 4), True, axes_names=("input", "output"), network=self)
        self.gain = torch.nn.Parameter(torch.tensor(2.0))
        self.then = then
        self.set_data_nodes([self.weight["input"]], 1)

    def contract(self, **options):
        return self.then(self, self["data_0"] @ self.weight, **options)

    def plain(self, x):
        return x[:, 0] @ self.weight.tensor


X = torch.linspace(-1, 1, 15).view(5, 1, 3)


class Random(tn.TensorNetwork):
    """A long chain, perhaps, and scalars, self-loops, size-1 bonds and disconnected parts."""

    def __init__(self, random, dtype):
        super().__init__()
        n_chain, n_others = int(random.choice([0, 5, 9])), random.integers(1, 5)
        axes = [[] for _ in range(n_chain + n_others)]
        links = [(i, i + 1) for i in range(n_chain)]
        loose = [0, *range(n_chain, len(axes))]
        links += [tuple(random.choice(loose, 2)) for _ in range(random.integers(4))]
        for number, ends in enumerate(links):
            size = int(random.integers(1, 4))
            for side, end in enumerate(ends):
                axes[end].append((f"bond{number}_{side}", size))
        for i, own in enumerate(axes):
            own += [("input", int(random.integers(2, 4)))] * (i <= n_chain or random.random() < 0.5)
            own += [("output", 2)] * (i >= n_chain and random.random() < 0.5)
            random.shuffle(own)
        shapes = [{"shape": [n for _, n in own], "axes_names": [k for k, _ in own]} for own in axes]
        self.all = [tn.randn(**it, param_node=True, network=self, dtype=dtype) for it in shapes]
        for number, (a, b) in enumerate(links):
            self.all[a][f"bond{number}_0"] ^ self.all[b][f"bond{number}_1"]
        self.set_data_nodes([it["input"] for it in self.all if "input" in it.axes_names], 1)
        self.order = random.permutation(len(self.all))
        if random.random() < 0.5:
            self.pack()

    def contract(self):
        sites = [product([it, *[n for n in it.neighbours() if n.is_data()]]) for it in self.all]
        return ordered(product([sites[i] for i in self.order]), self.edges)


@given(st.integers(0, 10**6), st.sampled_from([torch.float64, torch.float64, torch.complex128]))
def test_random_networks_agree_traced_eagerly_and_densely(seed, dtype):
    net = Random(np.random.default_rng(seed), dtype)
    data = [
        torch.randn(3, it.size(1), dtype=dtype, requires_grad=True)
        for it in net.data_nodes.values()
    ]
    expected, traced = einsum_of(net, data), net(data)
    net.add_data(data)
    assert_near(net.contract().tensor, expected)
    assert_near(traced, expected)
    wanted = [*net.parameters(), *data]
    grads = [torch.autograd.grad(y.abs().square().sum(), wanted) for y in (traced, expected)]
    assert_near(*[torch.cat([grad.flatten() for grad in each]) for each in grads])


def test_a_chain_wired_by_hand_is_fused():
    text = HandWired(40).explain()
    assert "40 sites" in text
    assert "flops at batch 64; largest temporary" in text


def test_one_plan_serves_every_batch_size_until_the_structure_changes():
    model = tn.models.MPSLayer(12, 2, 3, 5)
    model.trace(torch.zeros(1, 11, 2))
    before = compile_program.cache_info()
    for size in (1, 500, 37):
        assert model(torch.rand(size, 11, 2)).shape == (size, 3)
    assert compile_program.cache_info() == before
    plan = model.explain()
    model.canonicalize(rank=2)
    assert model.explain() != plan


def test_options_attributes_and_modes_are_never_replayed_stale():
    net = Custom(lambda net, y, shift=0: y * net.factor + shift + net.training)
    for factor, shift, training in [(1, 0, True), (1, 5, True), (3, 5, True), (3, 5, False)]:
        net.factor = factor
        assert_near(
            net.train(training)(X, shift=shift), net.plain(X) * factor + shift + training, 1e-6
        )


def test_tensors_from_outside_the_graph_are_never_frozen():
    net = Custom(lambda net, y, offset: y * net.gain * net.gain.exp() + offset)
    for gain in (2.0, 0.5):
        net.gain.data.fill_(gain)
        offset = torch.randn(4)
        output = net(X, offset=offset)
        assert_near(output, net.plain(X) * net.gain * net.gain.exp() + offset, 1e-6)
        assert torch.autograd.grad(output.sum(), net.gain)[0] != 0


@pytest.mark.parametrize(
    "then",
    [
        lambda net, y: y / y.norm(),
        lambda net, y: y * net.weight.tensor[0],
        lambda net, y: tn.permute_(net.weight, [1, 0]),
    ],
)
def test_reading_or_changing_values_while_tracing_raises(then):
    with pytest.raises(tn.TraceError, match="traced contract"):
        Custom(then)(X)


def test_a_failed_first_call_leaves_no_trace():
    def then(net, y, fail):
        twin = y.alias()
        y["output"] ^ twin["output"]
        if fail:
            raise KeyError
        return y @ twin

    net = Custom(then)
    with pytest.raises(KeyError):
        net(X, fail=True)
    assert net.weight["output"].is_dangling()
    assert_near(net(X, fail=False), net.plain(X).square().sum(1), 1e-6)


def test_a_split_that_reads_values_finds_its_rank_on_every_call():
    net = Custom(lambda net, y: net.weight.split([0], [1], cutoff=0.5)[0])
    for values in ([3.0, 2.0, 1.0], [3.0, 0.1, 0.1]):
        net.weight.tensor.data.copy_(torch.eye(3, 4) * torch.tensor(values)[:, None])
        assert net(X).shape == (3, sum(value > 0.5 for value in values))


def test_an_overridden_add_data_runs_on_every_call():
    class Doubling(Custom):
        def add_data(self, data):
            self["data_0"].tensor = 2 * data[:, 0]

    net = Doubling(lambda net, y: y)
    for x in (X, X[:2] + 1):
        assert_near(net(x), 2 * net.plain(x), 1e-6)
    assert net["data_0"].tensor is None


def test_a_batch_over_the_memory_budget_runs_in_parts():
    model, x = tn.models.MPO(4, 2, 3, 2), torch.rand(50, 4, 2)
    expected = model(x)
    model.memory_budget = 4000
    output = model(x)
    assert_near(output, expected, 1e-6)
    assert_near(
        *[torch.autograd.grad(y.sum(), model.weights_0)[0] for y in (output, expected)], 1e-5
    )


def test_an_impossible_contraction_is_refused_before_it_allocates():
    with pytest.raises(MemoryError, match=r"needs a temporary of .* TB.*memory_budget"):
        tn.models.MPO(20, 2, 5, 2)(torch.rand(1, 20, 2))


@pytest.mark.parametrize("name", ["MPO", "UMPO", "Tree", "PEPS", "MPOLinear", "kan"])
def test_no_step_allocates_more_than_the_plan_predicts(name):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = filter(torch.is_tensor, tree_leaves(result))
            sizes.extend(tensor.untyped_storage().nbytes() for tensor in tensors)
            return result

    model = MODELS[name].build()
    network = next(it for it in model.modules() if isinstance(it, tn.TensorNetwork))
    data = [torch.rand(500, *node.shape[1:]) for node in network.data_nodes.values()]
    data = data or MODELS[name].input(500)
    data = network.embed(data) if isinstance(data, torch.Tensor) else data
    given = sum(part.nbytes for part in data)
    text = network.explain(batch_size=500)
    predicted = 4 * int(re.search(r"temporary ([\d,]+)", text)[1].replace(",", ""))
    network.memory_budget = predicted
    with torch.no_grad(), Watching():
        network._replay("contract", data)
    assert predicted <= max(sizes) <= max(predicted, given)


def test_bonds_of_size_one_do_not_pile_up_as_axes():
    model = tn.models.Tree([64, 32, 16, 8, 4, 2, 1], [[1, 1, 1]] * 7, dtype=torch.float64)
    x = torch.rand(3, 128, 1, dtype=torch.float64) + 0.5
    assert_near(model(x), x.prod(1))
    assert_near(torch.func.vmap(model)(x[:, None])[:, 0], x.prod(1))
