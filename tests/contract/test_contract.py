"""The promises that every public module keeps, on every device of this machine."""

import copy
import inspect
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn

import tnlib as tn
from tests.contract.cases import CASES, MODELS
from tests.helpers import assert_near, assert_unchanged, count, snapshot
from tnlib.pruning.bonds import find_bonds


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def like(device):
    return {"device": device, "dtype": torch.float32 if device == "mps" else torch.float64}


@pytest.fixture
def tolerance(like):
    return 1e-8 if like["dtype"] == torch.float64 else 1e-3


@pytest.fixture
def model(case, like):
    """A model whose weights are generic, as after training."""
    built = case.build()
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return built.to(**like).eval()


def gradients(output, model, x):
    wanted = [*model.parameters(), *[x] * x.requires_grad]
    probe = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    grads = torch.autograd.grad(output, wanted, probe, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def networks(model):
    return [module for module in model.modules() if isinstance(module, tn.TensorNetwork)]


def test_every_public_model_has_a_case():
    public = {name for name, kind in vars(tn.models).items() if inspect.isclass(kind)}
    assert public - {"MPSData", "Convolutional"} <= CASES.keys()


def test_running_changes_nothing_and_keeps_nothing(model, case, like):
    x = case.input(3, **like)
    parameters, before, given = list(model.parameters()), snapshot(model), x.clone()
    model(x)
    for network in networks(model):
        assert all(node.tensor is None for node in network.data_nodes.values())
        network.reset()
    if isinstance(model, tn.TensorNetwork):
        model.trace(x[:1])
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_unchanged(model, before)
    assert torch.equal(x, given)


def test_two_threads_may_call_at_once(model, case, like, tolerance):
    batches = [case.input(size, **like) for size in (2, 3, 4, 5)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, batches))
    for x, result in zip(batches, results, strict=True):
        assert_near(result, model(x), tolerance)


def test_values_and_gradients_match_a_dense_reference(model, case, like, tolerance):
    x = case.input(5, **like).requires_grad_(not case.integers)
    output = model(x)
    exact, exact_x = copy.deepcopy(model).cpu().double(), x.detach().cpu().double()
    expected = case.reference(exact, exact_x.requires_grad_(x.requires_grad))
    assert_near(output, expected, tolerance)
    assert_near(gradients(output, model, x), gradients(expected, exact, exact_x), tolerance)


def test_the_plan_matches_contracting_step_by_step(model, case, like, tolerance, monkeypatch):
    def eagerly(network, method, data=None, *args, **options):
        if data is not None:
            network.add_data(data)
        return getattr(network, method)(*args, **options).tensor

    x = case.input(5, **like).requires_grad_(not case.integers)
    planned = model(x)
    monkeypatch.setattr(tn.TensorNetwork, "_replay", eagerly)
    eager = model(x)
    assert_near(planned, eager, tolerance)
    assert_near(gradients(planned, model, x), gradients(eager, model, x), tolerance)


def test_a_batch_equals_its_samples(model, case, like, tolerance):
    x = case.input(3, **like)
    output = model(x)
    assert_near(torch.cat([model(row[None]) for row in x]), output, tolerance)
    assert model(x[:0]).shape == (0, *output.shape[1:])
    x[1] = torch.nan
    spoilt = model(x)
    is_density = isinstance(model, tn.models.BornMachine | tn.models.HiddenMarkov)
    assert spoilt[1].isnan().any() != is_density  # For those, NaN is a missing value.
    assert_near(spoilt[::2], output[::2], tolerance)


def test_copies_and_files_give_the_same_outputs(model, case, like, tolerance, tmp_path):
    x = case.input(3, **like)
    output = model(x)
    output.sum().backward()
    fresh = case.build().to(**like).eval()
    fresh.load_state_dict(model.state_dict())
    tn.save(model, tmp_path / "model.safetensors")
    into = None if type(model).__module__.startswith("tnlib.") else case.build().to(**like)
    loaded = tn.load(tmp_path / "model.safetensors", like["device"], into=into)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh, loaded):
        assert_near(other(x), output, tolerance)
        assert count(other) == count(model)
    assert_near(model.float().cpu()(x.float().cpu()), output, 1e-3)


def test_torch_func_and_double_backward_work(model, case, like, tolerance):
    x, parameters = case.input(3, **like), dict(model.named_parameters())
    doubled = {name: 1.1 * value.detach() for name, value in parameters.items()}
    other = copy.deepcopy(model)
    other.load_state_dict(doubled, strict=False)

    def loss(values):
        return func.functional_call(model, values, x).square().sum()

    assert_near(func.functional_call(model, doubled, x), other(x), tolerance)
    assert_near(func.vmap(model)(x[:, None])[:, 0], model(x), tolerance)
    first = torch.autograd.grad(
        model(x).square().sum(), list(parameters.values()), create_graph=True
    )
    second = torch.autograd.grad(
        sum(map(torch.sum, first)), list(parameters.values()), materialize_grads=True
    )
    values = {name: value.detach() for name, value in parameters.items()}
    ones = {name: torch.ones_like(value) for name, value in values.items()}
    for actual, expected in zip(
        func.jvp(func.grad(loss), (values,), (ones,)), (first, second), strict=True
    ):
        flat = [
            torch.cat([t.flatten() for t in tensors]) for tensors in (actual.values(), expected)
        ]
        assert_near(*flat, 10 * tolerance)


def test_autocast_works(model, case, device):
    model, x = model.float(), case.input(3, device=device)
    with torch.autocast(device, torch.bfloat16):
        output = model(x)
    output.sum().backward()
    assert_near(output, model(x), 0.05)


def test_compiling_works(model, case, like, tolerance):
    torch.compiler.reset()
    x = case.input(3, **like).requires_grad_(not case.integers)
    expected = model(x)
    output = torch.compile(model, backend="aot_eager" if case in MODELS.values() else "eager")(x)
    assert_near(output, expected, tolerance)
    assert_near(gradients(output, model, x), gradients(expected, model, x), tolerance)


def test_a_pruned_state_dict_loads_into_the_original_architecture(model, case, like, tolerance):
    x = case.input(16, **like)
    if not find_bonds(model):
        with pytest.raises(ValueError, match="no bonds"):
            tn.prune(model, rank=1)
        return
    small, fresh = tn.prune(model, rank=1).model, case.build().to(**like).eval()
    fresh.load_state_dict(small.state_dict())
    assert count(fresh) == count(small) < count(model)
    assert_near(fresh(x), small(x), tolerance)
    assert all(parameter.is_contiguous() for parameter in fresh.parameters())


def test_defaults_train_even_after_inference_mode(case, device):
    model, x = case.build().to(device), case.input(8, device=device)
    optimizer, before = torch.optim.Adam(model.parameters(), 1e-3), snapshot(model)
    with torch.inference_mode():
        output = model.eval()(x)
    assert output.isfinite().all()
    assert output.any()
    target, losses = torch.randn(output.shape, device=device), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append((model(x) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all((value != before[name]).any() for name, value in model.named_parameters())


def test_wrong_input_is_refused_with_its_cause(case):
    model = case.build()
    wrong = (case.shape[0] + 1, *case.shape[1:], *[3] * getattr(model, "takes_sequences", False))
    wrong = (*case.shape, 7) if isinstance(model, tn.rpn.RPN | tn.rpn.RPNHead) else wrong
    with pytest.raises(tn.ShapeError, match=r"expected .* got \(2, "):
        model(torch.zeros(2, *wrong))
    with pytest.raises(TypeError, match="ndarray"):
        model(case.input(2).numpy())
    with pytest.raises(TypeError, match="renormalise"):
        model(case.input(2), renormalise=True)
    if not case.integers:
        with pytest.raises(TypeError, match=r"float32.*float64"):
            model(case.input(2, dtype=torch.float64))


def test_jacobians_and_second_derivatives_are_right(model, case, like, tolerance):
    x, (name, weight) = case.input(2, **like), next(iter(model.named_parameters()))
    directions = torch.randn(2, *weight.shape, **like)

    def along(step):
        moved = weight.detach() + torch.tensordot(step, directions, 1)
        return func.functional_call(model, {name: moved}, x).flatten()[:3]

    step = torch.zeros(2, **like, requires_grad=True)
    assert_near(
        func.jacrev(along)(step), torch.autograd.functional.jacobian(along, step), tolerance
    )
    assert like["dtype"] != torch.float64 or torch.autograd.gradgradcheck(
        along, step, fast_mode=True
    )


@pytest.mark.parametrize("name", [name for name in MODELS if not MODELS[name].integers])
def test_a_layer_trains_after_a_small_cnn(name):
    shape = MODELS[name].shape
    front = [
        nn.Conv2d(1, 4, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(144, math.prod(shape)),
        nn.Sigmoid(),
    ]
    model = nn.Sequential(*front, nn.Unflatten(1, shape), MODELS[name].build())
    x = torch.rand(8, 1, 8, 8)
    before = snapshot(model)
    data = (x, torch.rand(model(x).shape))
    history = tn.fit(model, data, epochs=20, progress=False)
    assert history.loss[-1] < history.loss[0] < math.inf
    assert not torch.equal(model[0].weight, before["0.weight"])


@pytest.mark.parametrize("name", ["MPSLayer", "MPOLinear", "ConvTree", "DualLPHMReconciliation"])
def test_config_builds_a_model_that_takes_the_state_dict(name):
    model, x = CASES[name].build().eval(), CASES[name].input(3)
    other = type(model)(**model.config()).eval()
    other.load_state_dict(model.state_dict())
    assert_near(other(x), model(x), 1e-6)
