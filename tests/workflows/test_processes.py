"""Two processes under torchrun, on loopback."""

import subprocess
import sys

import torch

import tnlib as tn
from tests.helpers import ROOT, assert_near, assert_unchanged


def train_and_prune(folder):
    torch.manual_seed(0)
    x = torch.rand(93, 12, dtype=torch.float64)  # Odd batches, and a last one of three.
    data = (x, (x[:, 0] + x[:, 7] > 1).long())
    model = tn.models.MPSLayer(
        13, None, 2, 4, embedding=tn.embeddings.Poly(2), std=0.05, dtype=x.dtype
    )
    options = {"batch_size": 9, "validation": 0.1, "progress": False}
    history = tn.fit(model, data, epochs=2, checkpoint=f"{folder}/run.safetensors", **options)
    tn.fit(
        model, (x[:3], data[1][:3]), epochs=1, batch_size=1, progress=False
    )  # One rank gets no rows.
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 10, shuffle=True)
    tn.fit(model, loader, epochs=1, progress=False)
    small = tn.prune_and_retrain(model, data, keep=0.5, epochs=1, **options).model
    return {
        "state": small.state_dict(),
        "figures": torch.tensor(history.loss + history.val_loss + history.accuracy),
    }, small


def test_two_ranks_end_identical_and_match_one_process(tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    address = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*launcher, *address, "-m", __name__, tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    first, second = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    alone, model = train_and_prune(tmp_path / "alone")
    x = torch.rand(20, 12, dtype=torch.float64)
    expected = model(x)
    model.load_state_dict(first["state"])
    assert_unchanged(model, second["state"])
    assert_near(model(x), expected, 1e-5)
    assert_near(first["figures"], alone["figures"], 1e-6)
    assert tn.load(tmp_path / "run.safetensors").n_features == 13


if __name__ == "__main__":
    results, _ = train_and_prune(sys.argv[1])
    torch.save(results, f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
