"""Every model learns from its default start."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, snapshot
from tnlib.embeddings import Basis, Poly, Unit, unit
from tnlib.models import PEPS, UMPS, BornMachine, MPSLayer, Tree, UMPSLayer, UTree

LAYERS = [32, 16, 8, 4, 2, 1]


def shifted(count, n):
    """The class is a small shift of all values."""
    y = torch.randint(2, (count,))
    return (0.5 + (torch.randn(count, n) + (2 * y[:, None] - 1) * 2.5 / n**0.5) / 5).clamp(0, 1), y


def correlated(count, n):
    """The class is whether neighbours are alike or opposed. No single value shows it."""
    y, z = torch.randint(2, (count,)), torch.randn(count, n + 1)
    return (0.5 + (z[:, 1:] + (2 * y[:, None] - 1) * z[:, :-1]) / 8).clamp(0, 1), y


def embedded(count, n):
    x, y = shifted(count, n)
    return unit(x), y


@pytest.mark.parametrize(
    ("build", "task"),
    [
        (lambda: UMPSLayer(65, None, 2, 6, embedding=Poly(2)), correlated),
        (lambda: UMPS(64, 2, 4, embedding=Unit(2)), correlated),
        (
            lambda: Tree(LAYERS, [[3, 3, 4], *[[4, 4, 4]] * 4, [4, 4, 2]], embedding=Poly(2)),
            shifted,
        ),
        (lambda: Tree(LAYERS, [[2, 2, 4], *[[4, 4, 4]] * 4, [4, 4, 2]]), embedded),
        (lambda: UTree(LAYERS, [3, 3, 3], embedding=Basis(3)), shifted),
        (lambda: UTree(LAYERS, [2, 2, 2]), embedded),
        (lambda: PEPS(2, 24, 2, 2), embedded),
    ],
)
def test_the_default_start_learns(build, task):
    model = build()
    (x, y), (unseen, labels) = task(1000, model.n_inputs), task(300, model.n_inputs)
    is_scalar = model(x[:1]).ndim == 1
    tn.fit(model, (x, y.float() if is_scalar else y), epochs=3, progress=False)
    outputs = model(unseen)
    assert ((outputs > 0.5 if is_scalar else outputs.argmax(1)) == labels).float().mean() > 0.9


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: UMPSLayer(9, None, 2, 4, **options),
        lambda **options: UTree([4, 2, 1], [2, 2, 2], **options),
    ],
)
def test_a_centred_start_is_saved_and_can_be_built_without_memory(build, tmp_path):
    model, x = build(embedding=Unit(2)), torch.rand(4, 8)
    tn.save(model, tmp_path / "model")
    assert_near(tn.load(tmp_path / "model")(x), model(x))
    assert build(embedding=Unit(2), device="meta").weights_0.is_meta


@pytest.mark.parametrize("bond", [1, 2, 8])
@pytest.mark.parametrize("embedding", [Poly(2), Unit(2), Basis(3)])
def test_a_long_uniform_layer_adapts_to_sparse_images(embedding, bond):
    model = UMPSLayer(785, None, 3, bond, embedding=embedding)
    x, other = torch.rand(16, 784) * (torch.rand(16, 784) < 0.2), model.copy()
    model.adapt_to(x), other.adapt_to(x)
    assert (model(x) - 1).abs().max() < 3
    assert_near(other(x), model(x))
    before = snapshot(model)
    model.adapt_to(1 - x)
    assert_unchanged(model, before)


def _step(model, x):
    model(x).sum().backward()
    for parameter in model.parameters():
        parameter.data -= 1e-3 * parameter.grad


def _change_one_sign(model, x):
    values = model.weights_0.detach().numpy()
    values[values.argmax()] *= -1


ADAPTABLE = {
    "MPSLayer": lambda: (MPSLayer(5, 2, 2, 3), unit(torch.rand(32, 4))),
    "Tree": lambda: (
        Tree([2, 1], [[2, 2, 3], [3, 3, 2]], embedding=Unit(2)),
        torch.rand(32, 4) / 2,
    ),
    "BornMachine": lambda: (BornMachine(4, 2, 4), torch.rand(32, 4).round()),
}


@pytest.mark.parametrize("name", ADAPTABLE)
@pytest.mark.parametrize(
    "use",
    [
        _step,
        _change_one_sign,
        lambda model, x: model.load_state_dict(model.state_dict()),
        lambda model, x: model.canonicalize(rank=2),
        lambda model, x: model.requires_grad_(False),
        lambda model, x: prune.identity(model, "weights_0"),
        lambda model, x: setattr(model, "input_weights", torch.ones(2)),
        lambda model, x: model.adapt_to(x),
    ],
)
def test_a_used_model_is_never_started_again(name, use):
    model, x = ADAPTABLE[name]()
    use(model, x)
    before = snapshot(model)
    model.adapt_to(x[:16])
    assert_unchanged(model, before)


@pytest.mark.parametrize("name", ADAPTABLE)
@pytest.mark.parametrize(
    "route",
    [
        lambda model, x: model.bfloat16().float(),
        lambda model, x: copy.deepcopy(model.double()),
        lambda model, x: pickle.loads(pickle.dumps(model)),
        lambda model, x: model(x).sum().backward() or model,
        lambda model, x: model.unpack() or model,
        lambda model, x: (model.load_state_dict({}, strict=False), model)[1],
    ],
)
def test_a_model_that_was_only_cast_copied_or_called_is_new(name, route):
    model, x = ADAPTABLE[name]()
    model = route(model, x)
    parameters, before = list(model.parameters()), model(x.to(model.dtype))
    model.adapt_to(x.to(model.dtype))
    assert not torch.allclose(model(x.to(model.dtype)), before)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_fit_adapts_a_model_behind_layers_that_do_not_learn():
    x, y = shifted(64, 4)
    fixed = [torch.nn.Flatten(), Unit(2)]
    for front in (fixed, [torch.nn.BatchNorm1d(4), *fixed]):
        layer = MPSLayer(5, 2, 2, 3)
        tn.fit(
            torch.nn.Sequential(*front, layer, torch.nn.Tanh()), (x, y), epochs=1, progress=False
        )
        assert (layer.input_weights is not None) == (front is fixed)
