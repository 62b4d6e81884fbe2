"""A result that the dtype can hold is right, with its gradient, whatever the scales on the way."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tnlib as tn
from tests.contract.cases import CASES, MODELS, RECONCILIATIONS, Case, network
from tests.helpers import assert_near
from tnlib.compiler import cost
from tnlib.kernels import bridge
from tnlib.models import MPO, MPS, PEPS, BornMachine, MPOLinear, MPSLayer, Tree
from tnlib.runtime import checked

NARROW = {
    "chain of bond 1": Case(lambda: MPSLayer(13, 2, 3, 1), (12, 2), network),
    "ragged ring": Case(lambda: MPSLayer(9, 2, 3, [1, 3, 2] * 3, boundary="pbc"), (8, 2), network),
    "MPO of bond 1": Case(lambda: MPO(5, 2, 2, 1), (5, 2), network),
    "tree of bond 1": Case(lambda: Tree([4, 2, 1], [[2, 2, 1], *[[1] * 3] * 2]), (8, 2), network),
    "grid of bond 1": Case(lambda: PEPS(3, 3, 2, 1), (9, 2), network),
    "four cores": Case(lambda: MPOLinear(16, 16, n_cores=4), (16,), MODELS["MPOLinear"].reference),
}
EVERY = {**MODELS, **NARROW, **{name: CASES[name] for name in RECONCILIATIONS}}


@pytest.fixture(params=["compiled", "portable"])
def path(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(bridge, "suits", lambda tensors, **_: False)


def cores_of(model):
    """Return a parameter node for each tensor, network by network."""
    networks = [it for it in model.modules() if isinstance(it, tn.TensorNetwork)]
    nodes = [[node for node in it.leaf_nodes.values() if node.is_parameter()] for it in networks]
    return [[node for node in own if node.tensor_address() == node.name] for own in nodes]


def generic(case):
    model = case.build().double().eval()
    model(case.input(1, dtype=torch.float64))  # The references need its data nodes.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def scale_cores(model, most):
    """Multiply the cores by powers of two whose product is 1, and return those."""
    factors = []
    for nodes in cores_of(model):
        half = torch.randint(most + 1, (len(nodes) // 2,))
        powers = torch.cat([half, -half, half.new_zeros(len(nodes) % 2)])
        powers = powers[torch.randperm(len(nodes))] if torch.rand(()) < 0.5 else powers
        for node, power in zip(nodes, powers.tolist(), strict=True):
            node.set_tensor(node.tensor.detach() * 2.0**power)
            factors.append(2.0**power)
    return factors


def with_gradients(output, model):
    output.backward(torch.linspace(1, 2, output.numel()).view(output.shape).to(output))
    return [output, *[node.grad for nodes in cores_of(model) for node in nodes]]


def assert_right_where_it_fits(actual, expected, tolerance):
    """Compare an output and its gradients. Returns how many of them the dtype could hold."""
    limits, n_compared = torch.finfo(actual[0].dtype), 0
    for own, wanted in zip(actual, expected, strict=True):
        size = 0.0 if wanted is None else float(wanted.detach().abs().max())
        if limits.tiny / limits.eps < size < limits.max / 4:
            assert_near(own.to(wanted.dtype) / size, wanted / size, tolerance)
            n_compared += 1
        elif not n_compared:
            break
    return n_compared


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("most", [20, 100])
def test_every_model_agrees_with_float64_at_any_scale(name, path, most):
    torch.manual_seed(most)
    case = EVERY[name]
    model, x = generic(case), case.input(3)
    scale_cores(model, most)
    exact = copy.deepcopy(model.float()).double()
    expected = with_gradients(case.reference(exact, x.double()), exact)
    assert_right_where_it_fits(with_gradients(model(x), model), expected, 2e-3)


@pytest.mark.parametrize("name", [*NARROW, "MPSLayer", "Tree", "PEPS", "BornMachine", "ConvMPS"])
@pytest.mark.parametrize(
    ("dtype", "most", "tolerance"), [(torch.float64, 900, 1e-9), (torch.float16, 8, 0.05)]
)
def test_other_dtypes_give_what_the_unscaled_model_gives(name, dtype, most, tolerance, path):
    case = EVERY[name]
    plain, x = generic(case), case.input(3, dtype=dtype)
    model = copy.deepcopy(plain)
    factors = [1, *scale_cores(model, most)]
    expected = with_gradients(case.reference(plain, x.double()), plain)
    expected = [it / factor for it, factor in zip(expected, factors, strict=True)]
    actual = with_gradients(model.to(dtype)(x), model)
    assert actual[0].dtype == dtype
    assert dtype == torch.float16 or assert_right_where_it_fits(actual, expected, tolerance) > 1
    assert_near(actual[0], expected[0], tolerance)


def drifting_sum(step, dtype, n=60, ring=False):
    """Return the cores of two chains side by side. One grows by ``step`` and then shrinks again."""
    cores = torch.zeros(n, 2, 2, 2, dtype=dtype)
    cores[:, 1, :, 1] = 1
    cores[: n // 2, 0, :, 0], cores[n // 2 :, 0, :, 0] = step, 1 / step
    cores[0, 1] *= 3
    return list(cores) if ring else [cores[0].sum(0), *cores[1:-1], cores[-1].sum(2)]


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (2.0**8, torch.float32),
        (2.0**-100, torch.float32),
        (2.0**8, torch.complex64),
        (2.0**50, torch.float64),
    ],
)
def test_terms_that_drift_apart_and_meet_again_both_count(step, dtype, ring, path):
    model = MPS(tensors=drifting_sum(step, dtype, ring=ring))
    x = torch.full((2, 60, 2), 0.5, dtype=dtype.to_real(), requires_grad=True)
    output = model(x)
    assert_near(output, torch.full((2,), 4.0), 1e-5)
    assert_near(torch.autograd.grad(output.real.sum(), x)[0], torch.full_like(x, 4), 1e-5)
    assert_near(model.norm(log_scale=True), torch.tensor(math.log(4 * 2**30)), 1e-5)


def test_the_portable_loop_notices_a_lost_term(monkeypatch):
    monkeypatch.setattr(bridge, "suits", lambda tensors, **_: False)
    monkeypatch.setattr(cost, "TREE_LIMIT_ON_CPU", 0)
    model = MPS(tensors=drifting_sum(2.0**8, torch.float32))
    assert_near(model(torch.full((2, 60, 2), 0.5)), torch.full((2,), 4.0), 1e-5)


def test_transforms_and_compiled_models_are_right_too():
    torch.compiler.reset()
    model = MPS(tensors=drifting_sum(2.0**100, torch.float32, n=30))
    x = torch.full((2, 30, 2), 0.5, requires_grad=True)
    model.trace(x)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for output in (torch.func.vmap(model)(x[:, None])[:, 0], compiled(x)):
        assert_near(output, torch.full((2,), 4.0), 1e-5)
        assert_near(torch.autograd.grad(output.sum(), x)[0], torch.full_like(x, 4), 1e-5)
    assert_near(torch.func.jvp(model, (x,), (x,))[1], torch.full((2,), 120.0), 1e-5)


def test_exporting_and_compiled_transforms_leave_a_model_usable():
    torch.compiler.reset()
    model, x = MPSLayer(8, 2, 3, 2, std=0.1), torch.rand(3, 7, 2)
    expected, mapped = model(x), torch.func.vmap(model)
    assert_near(torch.export.export(model, (x,)).module()(x), expected, 1e-5)
    for function in (mapped, torch.compile(mapped, backend="eager")):
        assert_near(function(x[:, None])[:, 0], expected, 1e-5)


def test_a_traced_graph_raises_where_it_would_be_wrong():
    model = MPS(tensors=drifting_sum(1.0, torch.float32))
    x = torch.full((2, 60, 2), 0.5)
    graph = make_fx(model)(x)
    assert_near(graph(x), torch.full((2,), 4.0), 1e-5)
    with torch.no_grad():
        model.weights_0.copy_(MPS(tensors=drifting_sum(2.0**8, torch.float32)).weights_0)
    with pytest.raises(RuntimeError, match="left the range"):
        graph(x)


@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1e3, 1e30])
def test_queries_of_a_state_hold_at_any_scale(scale, path):
    plain = MPS(21, 2, [1, 2, 4, 3] * 5, init_method="randn", dtype=torch.float64)
    model = MPS(tensors=[(core * scale).float() for core in plain.tensors])
    expected = plain.norm(log_scale=True) + 21 * math.log(scale)
    assert_near(model.norm(log_scale=True), expected, 1e-5)
    assert_near(model.reduced_density(range(2, 21)), plain.reduced_density(range(2, 21)), 1e-3)


@pytest.mark.parametrize("power", [5, 60])
def test_a_truncated_grid_holds_at_any_scale(power):
    model, x = PEPS(6, 6, 2, 2), torch.rand(2, 36, 2) + 0.5
    scales = torch.tensor([2.0**power] * 18 + [2.0**-power] * 18)[:, None]
    results = []
    for given_x in (x, x * scales):
        model.zero_grad()
        results.append(with_gradients(model(given_x, max_bond=2), model))
    assert assert_right_where_it_fits(*results, 1e-2) == 37


def test_a_tiny_result_has_its_gradient():
    cores = [torch.full((1, 1, 1), size) for size in (1e-30, 1e25, 1e-25, 1.0, 1.0)]
    x = torch.ones(1, 5, 1, requires_grad=True)
    MPS(tensors=cores)(x).backward()
    assert_near(x.grad, torch.full_like(x, 1e-30), 1e-5)


def test_ordinary_models_run_once(path, digits, trained):
    unit = MPSLayer(65, out_dim=10, bond_dim=8, embedding=tn.embeddings.Unit(5))
    pruned = tn.prune(trained, digits.train, keep=0.2).model
    calls = [(model, digits.train.x[:64]) for model in (unit, trained, pruned)]
    calls += [(BornMachine(784, 2, bond), torch.zeros(2, 784)) for bond in (1, 4)]
    calls += [(case.build(), case.input(5)) for case in CASES.values()]
    with mock.patch.object(checked, "_promoted", side_effect=AssertionError):
        for model, x in calls:
            assert model(x).isfinite().all()
