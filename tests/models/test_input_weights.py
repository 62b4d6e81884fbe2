"""A model that divides its inputs gives the same outputs wherever its cores go."""

import copy
import io

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, snapshot
from tnlib.embeddings import Unit, unit
from tnlib.models import MPS, PEPS, UMPS, BornMachine, MPSLayer, Tree


def layer(**options):
    return MPSLayer(7, out_dim=2, bond_dim=3, embedding=Unit(2), **options)


def through_a_file(cores):
    torch.save(cores, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "route",
    [
        list,
        lambda cores: [core.detach().clone() for core in cores],
        lambda cores: [(2 * core.double() / 2).cpu().float() for core in cores],
        lambda cores: [torch.nn.Parameter(core.data) for core in cores],
        copy.deepcopy,
        through_a_file,
    ],
)
def test_cores_carry_their_weights(route):
    model, other, x = layer(std=0.1), layer(init_method="randn"), torch.rand(4, 6)
    built = MPSLayer(tensors=route(model.tensors), embedding=Unit(2))
    other.initialize(tensors=route(model.closed_cores()))
    assert_near(built(x), model(x), 1e-5)
    assert_near(other(x), model(x), 1e-5)
    assert "input_weights=[0.778" in repr(built)


def test_other_cores_take_inputs_as_they_are():
    model, plain, x = layer(), layer(init_method="randn"), torch.rand(4, 6)
    given = MPSLayer(tensors=plain.tensors, input_weights=model.input_weights)
    assert_near(given(unit(x)), MPSLayer(tensors=plain.tensors)(model.embed(x)), 1e-5)
    given.input_weights *= 2
    with pytest.raises(ValueError, match="different input_weights"):
        MPSLayer(tensors=[*given.tensors[:3], *model.tensors[3:]])
    with pytest.raises(tn.ShapeError, match="input_weights"):
        MPSLayer(tensors=plain.tensors, input_weights=torch.ones(3))
    model.initialize(tensors=plain.tensors)
    assert_near(model(x), plain(x), 1e-5)


def test_a_shared_core_carries_them_and_a_born_machine_needs_none():
    model, x = UMPS(5, 2, 3, embedding=Unit(2)), torch.rand(4, 5)
    assert_near(UMPS(5, tensor=model.tensors[0], embedding=Unit(2))(x), model(x), 1e-5)
    assert BornMachine(tensors=MPS(5, 2, 3, embedding=Unit(2)).tensors).input_weights is None


def test_sums_add_outputs_however_the_terms_divide(tmp_path):
    a, b, c, x = layer(std=0.1), layer(std=0.1), layer(init_method="randn"), torch.rand(4, 6)
    assert (a + b).phys_dim == a.phys_dim
    for terms in ((a, b), (a, c), (c, a), (a, c, b)):
        total, expected = sum(terms[1:], terms[0]), sum(term(x) for term in terms)
        tn.save(total, tmp_path / "sum")
        rebuilt = MPSLayer(tensors=total.tensors, embedding=Unit(2))
        for model in (total, tn.load(tmp_path / "sum"), rebuilt):
            assert_near(model(x), expected, 1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: MPSLayer(5, 2, 2, 3, **options),
        lambda **options: MPSLayer(5, 2, 2, 3, packed=False, **options),
        lambda **options: Tree([2, 1], [[2, 2, 3], [3, 3, 2]], **options),
        lambda **options: PEPS(2, 2, 2, 2, **options),
    ],
)
def test_state_dicts_bring_or_remove_them_and_lists_are_divided(build):
    x, divides, plain = torch.rand(64, 4), build(embedding=Unit(2)), build()
    expected, states = [divides(x), plain(unit(x))], [snapshot(divides), snapshot(plain)]
    divides.load_state_dict({}, strict=False)
    assert_unchanged(divides, states[0])
    plain.load_state_dict(states[0])
    divides.load_state_dict(states[1])
    assert_near(plain(unit(x)), expected[0], 1e-5)
    assert_near(plain(list(unit(x).unbind(1))), expected[0], 1e-5)
    assert_near(divides(x), expected[1], 1e-5)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.Sequential])
def test_loading_only_the_parameters_leaves_them(packed, wrap):
    model = wrap(layer(packed=packed))
    before = snapshot(model)
    model.load_state_dict({k: p.detach() for k, p in model.named_parameters()}, strict=False)
    assert_unchanged(model, before)


def test_a_whole_state_removes_them_from_an_inner_unpacked_model(tmp_path):
    plain, x = torch.nn.Sequential(layer(packed=False, init_method="randn")), torch.rand(4, 6)
    first, second = [torch.nn.Sequential(layer(packed=False)) for _ in range(2)]
    tn.save(plain, tmp_path / "plain")
    first.load_state_dict(plain.state_dict(), strict=False)
    for model in (first, tn.load(tmp_path / "plain", into=second)):
        assert_near(model(x), plain(x), 1e-5)


def test_a_state_dict_that_does_not_fit_leaves_them():
    model = layer()
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="expected"):
        model.load_state_dict(MPSLayer(9, 2, 2, 3).state_dict())
    assert_unchanged(model, before)
