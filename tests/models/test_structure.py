"""What each model is, and is not."""

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near
from tnlib import models
from tnlib.embeddings import Basis, basis, discretize


@pytest.mark.parametrize("name", [name for name in models.__all__ if name.startswith("Conv")])
def test_a_sliding_model_is_its_network_and_one_more_class(name):
    kind = getattr(models, name)
    if kind is not models.Convolutional:
        assert kind.__bases__ == (models.Convolutional, getattr(models, name.removeprefix("Conv")))
    assert kind.__mro__.index(tn.TensorNetwork) <= 8


def test_a_linear_layer_is_an_open_row_of_cores():
    layer, x = models.MPOLinear(27, 27, rank=4, n_cores=3), torch.rand(5, 27)
    assert not any(hasattr(layer, name) for name in ("boundary", "n_inputs", "embedding"))
    assert layer.bond_dim == [edge.size() for edge in layer.prunable_bonds()] == [4, 4]
    weight, report = layer.weight.detach(), layer.canonicalize(rank=2)
    assert report.bond_dim == [2, 2]
    error = (layer.weight - weight).norm() / weight.norm()
    assert report.relative_error == pytest.approx(error.item(), rel=1e-4)
    assert_near(layer(x), x @ layer.weight.T + layer.bias, 1e-5)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (Basis(3), 1.5),
        (lambda x: basis(x.long(), 3), -1.0),
        (lambda x: discretize(x, 2), -0.5),
        (models.BornMachine(2, 2, 2).embed, 2.0),
    ],
)
def test_values_are_checked_wherever_they_can_be_read(function, bad, monkeypatch):
    x = torch.tensor([[[0.0, 1.0]], [[bad, 0.0]]])
    assert_near(torch.vmap(function)(x[:1])[0].float(), function(x[0]).float())
    with pytest.raises(ValueError, match="got"):
        torch.vmap(function)(x)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with pytest.raises(ValueError, match="got"):
        function(x[1])


def test_a_born_machine_compiles_whole():
    machine, x = models.BornMachine(5, 2, 3), torch.rand(4, 5).round()
    expected = machine(x)
    assert_near(torch.compile(machine, fullgraph=True, backend="eager")(x), expected, 1e-5)
