"""Two processes under torchrun, on loopback."""

import subprocess
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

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
    loader = DataLoader(TensorDataset(*data), 10, shuffle=True)
    tn.fit(model, loader, epochs=1, progress=False)
    weights, metrics = x[:, 1] + 0.1, {"top": lambda output, y: output.max() + y.sum()}
    weighted = tn.fit(model, data, epochs=1, sample_weight=weights, metrics=metrics, **options)
    small = tn.prune_and_retrain(model, data, keep=0.5, epochs=1, **options).model
    return {
        "state": small.state_dict(),
        "figures": torch.tensor(
            [*history.curves.values(), *[it * 2 for it in weighted.curves.values()]]
        ),
    }, small


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def train_with_batch_norm(rank, size):
    """Return weights, statistics and figures, for each way to give the same batches."""
    torch.manual_seed(0)
    x, y = torch.rand(17, 2, 3, dtype=torch.float64), torch.arange(17) % 3 // 2
    own = [part[rank::size] for part in (x, y)]
    ways = {
        "tensors": ((x, y), 8),
        "fewer rows than processes": ((x[:3], y[:3]), 1),
        "the same stream": (Stream(x, y), 6),
        "a stream that shards itself": (DataLoader(Stream(*own), 8 // size), None),
        "sharded tensors": (own, 17),
        "a distributed sampler": (
            DataLoader(
                TensorDataset(x, y),
                4 // size,
                sampler=DistributedSampler(range(16), size, rank, shuffle=False),
            ),
            None,
        ),
    }
    results = {}
    for name, (data, batch_size) in ways.items():
        for loss in (None, nn.CrossEntropyLoss(torch.tensor([1.0, 5], dtype=x.dtype))):
            model = nn.Sequential(
                nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(6, 2)
            )
            history = tn.fit(
                model.double(),
                data,
                epochs=2,
                batch_size=batch_size,
                loss=loss,
                optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
                validation=DataLoader(Stream(own[0] / 2, own[1]), 4),
                seed=0,
                progress=False,
            )
            figures = torch.tensor(history.loss + history.accuracy + history.val_loss)
            tensors = [*model.state_dict().values(), figures]
            results[name, loss is None] = torch.cat([it.double().flatten() for it in tensors])
    return results


class Shuffled(list):
    def __iter__(self):
        return iter(np.random.permutation(len(self)).tolist())


def rows_trained_on(rank):
    np.random.seed(rank)
    rows, x = [], torch.arange(20.0)[:, None]
    data = DataLoader(TensorDataset(x, x), 4, sampler=Shuffled(range(20)))
    tn.fit(nn.Linear(1, 1), data, epochs=1, augment=lambda x: rows.append(x) or x, progress=False)
    return torch.cat(rows).flatten().tolist()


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
    for way, expected in train_with_batch_norm(0, 1).items():
        for results in (first, second):
            torch.testing.assert_close(results["batch norm"][way], expected, msg=str(way))
    assert sorted(first["rows"] + second["rows"]) == list(range(20))
    assert first["accuracy"] == second["accuracy"] == []


if __name__ == "__main__":
    results, _ = train_and_prune(sys.argv[1])
    rank = torch.distributed.get_rank()
    results |= {"batch norm": train_with_batch_norm(rank, 2), "rows": rows_trained_on(rank)}
    counts = torch.rand(4, 1), torch.arange(4) // (2 - rank)  # Only 0 and 1 in the first shard.
    results["accuracy"] = tn.fit(nn.Linear(1, 1), counts, epochs=1, progress=False).accuracy
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
