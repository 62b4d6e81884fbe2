"""What a network and its nodes tell the code that is built on them."""

import pytest
import torch
from torch.nn.utils import parametrizations, prune

import tnlib as tn


def test_a_network_has_the_dtype_of_its_nodes_unless_a_subclass_sets_its_own():
    model = tn.models.MPS(3, 2, 2).double()
    assert (model.dtype, model.device) == (torch.float64, torch.device("cpu"))

    model.device, model.dtype = "mine", None
    assert (model.dtype, model.device) == (None, "mine")
    assert model(torch.rand(4, 3, 2, dtype=torch.float64)).shape == (4,)


@pytest.mark.parametrize("packed", [True, False])
def test_a_node_knows_its_slice_of_its_parameter(packed):
    for node in tn.models.MPS(4, 2, 3, packed=packed).mats_env:
        whole, place = node.parameter_slice()
        assert torch.equal(whole.flatten()[place], node.require_tensor().flatten())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: prune.l1_unstructured(model, "weights_0", 0.3),
        lambda model: parametrizations.weight_norm(model, "weights_0", None),
    ],
)
def test_masked_and_parametrized_packed_weights_load_a_state_dict(wrap):
    saved, blank, wider = (wrap(tn.models.MPS(4, 2, n, init_method="randn")) for n in (3, 3, 4))
    x = torch.rand(5, 4, 2)

    blank.load_state_dict(saved.state_dict())

    torch.testing.assert_close(blank(x), saved(x))
    with pytest.raises(RuntimeError, match="other shapes"):
        wider.load_state_dict(saved.state_dict())


def test_every_public_name_of_the_graph_has_a_docstring():
    things = {name: getattr(tn.graph, name) for name in tn.graph.__all__}
    for kind in [thing for thing in things.values() if isinstance(thing, type)]:
        for name, member in vars(kind).items():
            if name[0] != "_" and (callable(member) or isinstance(member, property)):
                things[f"{kind.__name__}.{name}"] = member
    assert [name for name, thing in things.items() if not thing.__doc__] == []


def test_a_node_that_cannot_become_a_parameter_keeps_its_tensor():
    node = tn.Node(tensor=torch.arange(3))
    with pytest.raises(RuntimeError, match="floating point"):
        node.parameterize()
    assert not node.is_parameter()
    assert node.tensor.tolist() == [0, 1, 2]
