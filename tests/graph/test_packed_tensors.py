"""In a packed network, node.tensor behaves like a parameter, or raises."""

import copy
import io

import pytest
import torch
from torch import nn

import tnlib as tn
from tests.helpers import assert_near

X = torch.linspace(0, 1, 24).view(3, 4, 2)


def write_data(node):
    node.tensor.data = torch.ones(node.shape)


def step_by_hand(node):
    with torch.no_grad():
        node.tensor -= 0.1 * node.tensor.grad


def scale_grad(node):
    node.tensor.grad *= 3


def freeze(node):
    node.tensor.requires_grad = False


@pytest.mark.parametrize(
    "action",
    [
        write_data,
        step_by_hand,
        scale_grad,
        freeze,
        lambda node: node.tensor.requires_grad_(False),
        lambda node: node.tensor.data.mul_(2),
        lambda node: nn.init.constant_(node.tensor, 0.5),
        lambda node: node.tensor.register_hook(lambda grad: grad * 0),
        lambda node: nn.utils.clip_grad_norm_([node.tensor], 1e-3),
    ],
)
def test_a_packed_core_acts_like_one_that_is_a_parameter(action):
    cores, results = tn.models.MPS(4, 2, 3, init_method="randn").tensors, []
    for packed in (True, False):
        model = tn.models.MPS(tensors=cores, packed=packed)
        model(X).sum().backward()
        action(model.mats_env[1])
        if not model.mats_env[1].tensor.requires_grad:
            model.zero_grad()
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        results.append(torch.cat([core.flatten() for core in model.tensors]))
    assert_near(*results, 1e-5)


def test_what_cannot_work_raises_and_changes_nothing():
    model = tn.models.MPS(4, 2, 3, init_method="randn")
    tensor, output = model.mats_env[1].tensor, model(X)
    with pytest.raises(RuntimeError, match="unpack"):
        tensor.data = torch.ones(2)
    with pytest.raises(RuntimeError, match="unpack"):
        output.sum().backward(inputs=[tensor])
    with pytest.raises(RuntimeError, match="packed"), torch.no_grad():
        tensor.transpose_(0, 2)
    assert torch.equal(model(X), output)


@pytest.mark.parametrize("replace", [tn.models.MPS.canonicalize, tn.models.MPS.double])
def test_a_tensor_from_before_a_replacement_can_only_be_read(replace):
    model = tn.models.MPS(4, 2, 3, init_method="randn")
    kept = model.mats_env[1].tensor
    values = kept.clone()
    replace(model)
    for use in (kept.zero_, lambda: kept.data, lambda: kept.grad, kept.requires_grad_):
        with pytest.raises(RuntimeError, match="replaced"), torch.no_grad():
            use()
    assert torch.equal(kept, values)


def test_copies_of_a_packed_core_are_ordinary():
    tensor, file = tn.models.MPS(4, 2, 3).mats_env[1].tensor, io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for other in (torch.load(file), copy.deepcopy(tensor), tensor * 1):
        assert type(other) is torch.Tensor
        assert torch.equal(other, tensor)
    parameter = nn.Parameter(tensor)
    parameter.sum().backward()
    assert parameter.grad.all()
