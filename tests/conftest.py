import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import tnlib as tn

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that wait for a busy core slow everything down.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

DEVICES = list(dict.fromkeys(["cpu", tn.best_device().type]))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def digits():
    return tn.datasets.load("digits")


@pytest.fixture(scope="session")
def _trained(digits):
    torch.manual_seed(0)
    model = tn.models.MPSLayer(65, out_dim=10, bond_dim=8, embedding=tn.embeddings.Poly(2))
    tn.fit(model, digits.train, epochs=8, progress=False)
    return model


@pytest.fixture
def trained(_trained):
    """An MPSLayer that has learnt the digits."""
    return _trained.copy()
