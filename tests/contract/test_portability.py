"""Devices that this machine lacks, as far as they can be imitated."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.contract.cases import CASES
from tests.helpers import assert_near
from tnlib.kernels import layer_norm
from tnlib.linalg import splitting

MISSING_ON_APPLE = ("frexp", "linalg_eig", "logspace", "take", "heaviside", "svd", "qr", "legendre")
WAITS_FOR_THE_DEVICE = ("_local_scalar_dense", "nonzero", "is_nonzero")


class LikeApple(TorchDispatchMode):
    """Rejects what Apple's back end lacks, and anything that would stall an accelerator."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in WAITS_FOR_THE_DEVICE
        assert not any(name.endswith(missing) for missing in MISSING_ON_APPLE), name
        result = function(*args, **(kwargs or {}))
        assert all(getattr(leaf, "dtype", None) != torch.float64 for leaf in tree_leaves(result))
        return result


@pytest.mark.parametrize("name", CASES)
def test_the_portable_path_needs_nothing_that_apple_lacks(name, monkeypatch):
    """Under a dispatch mode, no compiled kernel runs and nothing looks at values."""
    model, x = CASES[name].build().eval(), CASES[name].input(3)
    expected = model(x)
    monkeypatch.setattr(layer_norm, "_widest", lambda device: torch.float32)
    with LikeApple():
        output = model(x)
        output.sum().backward()
    assert_near(output, expected, 1e-3)


@pytest.mark.parametrize("name", ["MPSLayer", "Tree", "ConvMPS", "taylor_network"])
def test_a_graph_that_was_traced_on_real_tensors_holds_no_stale_result(name):
    model, (example, x) = CASES[name].build().eval(), [CASES[name].input(3) for _ in range(2)]
    assert_near(make_fx(model)(example)(x), model(x), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_created_on_the_wrong_device(name):
    model, x = CASES[name].build(), CASES[name].input(3)
    output = model.to("meta")(x.to("meta"))
    output.sum().backward()
    assert output.is_meta


def test_factorizations_leave_apples_device():
    class OnApple(torch.Tensor):
        device = torch.device("mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    seen = []
    splitting._factorize(
        lambda matrix: seen.append(type(matrix)) or [], torch.eye(3).as_subclass(OnApple)
    )
    assert seen == [torch.Tensor]
