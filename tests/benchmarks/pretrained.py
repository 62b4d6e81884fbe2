"""Compresses pretrained networks, and prints the tables of docs/compression.md."""

import argparse
import copy
import math
import resource
import time
import warnings
from pathlib import Path

import torch
import transformers
from torch import nn

import tnlib as tn
from tests.benchmarks.timing import medians, table
from tests.helpers import count

QUIET = {"progress": False}
LENGTH, N_WINDOWS = 256, 64  # Moments come from 16,384 tokens, and so does each perplexity.


def block_layers(model):
    kinds = nn.Linear, transformers.pytorch_utils.Conv1D
    modules = model.named_modules()
    return {
        name: it for name, it in modules if isinstance(it, kinds) and any(map(str.isdigit, name))
    }


def matrix_of(layer):
    return layer.weight.detach().T if isinstance(layer, nn.Linear) else layer.weight.detach()


def size_at(model, share):
    """Return the size of the whole when its blocks keep a share of their weights."""
    n_weights = sum(layer.weight.numel() for layer in block_layers(model).values())
    return count(model) - math.ceil((1 - share) * n_weights)


def replaced(model, make):
    result = copy.deepcopy(model)
    for name, layer in block_layers(model).items():
        result.set_submodule(name, make(name, layer))
    return result


def linear(matrix, bias=None):
    layer = nn.Linear(*matrix.shape, bias=False, device="meta")
    layer.weight, layer.bias = nn.Parameter(matrix.T.float().contiguous()), bias
    return layer


@torch.no_grad()
def whitened_svd(model, batches):
    """The baseline: each layer keeps the same share, by an SVD that its inputs' moments whiten."""
    layers, moments, bases = block_layers(model), {}, {}

    def add(name, y):  # The best basis is that of the outputs, without their bias.
        rows = y[batch["attention_mask"] > 0] - (
            0 if layers[name].bias is None else layers[name].bias
        )
        moments[name] = moments.get(name, 0) + rows.T @ rows

    hooks = [
        it.register_forward_hook(lambda _, __, y, name=name: add(name, y))
        for name, it in layers.items()
    ]
    for batch in batches:
        model.base_model(batch["input_ids"], attention_mask=batch["attention_mask"])
    for name, hook in zip(layers, hooks, strict=True):
        hook.remove()
        bases[name] = torch.linalg.eigh(moments.pop(name).double()).eigenvectors.float()

    def at(share):
        def make(name, layer):
            matrix = matrix_of(layer)
            basis = bases[name][:, -round(share * matrix.numel() / sum(matrix.shape)) :]
            return nn.Sequential(linear(matrix @ basis), linear(basis.T, layer.bias))

        return replaced(model, make)

    return at


def int8(model):
    """Round each output's weights to 255 levels. It runs in floating point, so only size is gained."""

    def make(_, layer):
        step = matrix_of(layer).abs().amax(0) / 127
        return linear((matrix_of(layer) / step).round() * step, layer.bias)

    return replaced(model, make)


def megabytes(model, share):
    """Return the size of the blocks' weights, if they keep a share of their bytes."""
    return f"{4e-6 * share * sum(it.weight.numel() for it in block_layers(model).values()):.0f}"


def language_model(name, root, shares):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(file):
        ids = torch.tensor(tokenizer((root / "text" / file).read_text("utf-8")).input_ids)
        windows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
        spread = windows[:: len(windows) // N_WINDOWS][:N_WINDOWS]
        return [{"input_ids": it, "attention_mask": torch.ones_like(it)} for it in spread.split(4)]

    def perplexity(it):
        return f"{math.exp(tn.evaluate(it, batches('test.txt')).loss):.1f}"

    train, rows = batches("valid.txt"), []
    for share in shares:
        started = time.perf_counter()
        small = tn.tensorize(model, train, max_params=size_at(model, share), **QUIET)
        cost = f"{time.perf_counter() - started:.0f} s"
        if not rows:  # Later peaks include the evaluations.
            cost += f", {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9:.1f} GB"
        rows.append((perplexity(small), cost))
        del small
    yield "100%", megabytes(model, 1), perplexity(model), "", ""
    baseline = whitened_svd(model, train)
    for share, (ours, cost) in zip(shares, rows, strict=True):
        yield f"{share:.0%}", megabytes(model, share), ours, perplexity(baseline(share)), cost
    yield "100%, in int8", megabytes(model, 0.25), perplexity(int8(model)), "", ""


def sentences(tokenizer, path):
    """Return batches of sentences of like length, in random order."""
    pairs = [line.split("\t") for line in path.read_text("utf-8").splitlines()]
    pairs.sort(key=lambda pair: len(tokenizer(pair[0]).input_ids))
    batches = []
    for start in (torch.randperm(-(-len(pairs) // 32)) * 32).tolist():
        texts, labels = zip(*pairs[start : start + 32], strict=True)
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        batches.append({**tokens, "labels": torch.tensor(list(map(int, labels)))})
    return batches


def distilbert(root):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, test = [sentences(tokenizer, root / "sst2" / it) for it in ("train.tsv", "dev.tsv")]
    unlabelled = [{key: it for key, it in batch.items() if key != "labels"} for batch in train]

    def accuracy(it):
        return f"{tn.evaluate(it, test).accuracy:.1%}"

    def speed_up(small):
        jobs = [
            torch.no_grad()(lambda it=it: [it(**x) for x in unlabelled[:4]])
            for it in (model, small)
        ]
        dense, ours = medians(*jobs, seconds=0, rounds=7)
        return f"{dense / ours:.1f}x"

    yield "100%", megabytes(model, 1), accuracy(model), "", ""
    baseline = whitened_svd(model, train[:24])
    for share in (0.2, 0.1):
        target = {"max_params": size_at(model, share), "layers": list(block_layers(model))}
        small = tn.tensorize(model, unlabelled, **target, **QUIET)
        figures = accuracy(small), accuracy(baseline(share)), speed_up(small)
        yield f"{share:.0%}", megabytes(model, share), *figures
    history = tn.fit(small, unlabelled, teacher=model, epochs=2, **QUIET)
    yield (
        f"10%, distilled for {sum(history.seconds):.0f} s",
        megabytes(model, 0.1),
        accuracy(small),
        "",
        "",
    )
    yield "100%, in int8", megabytes(model, 0.25), accuracy(int8(model)), "", ""


def cnn(root):
    data, model = tn.datasets.load("fashion-mnist", root), tn.baselines.cnn()

    def row(name, it):
        return name, f"{count(it):,}", f"{tn.evaluate(it, data.test).accuracy:.2%}"

    tn.fit(model, data.train, **QUIET)
    yield row("dense, 10 epochs", model)
    yield row("`tensorize`", small := tn.tensorize(model, data.train, keep=0.25, **QUIET))
    tn.fit(small, data.train, epochs=5, **QUIET)
    yield row("and 5 more epochs", small)


OF_TEXT = ["weights kept", "MB", "perplexity", "whitened SVD", "time, peak memory"]
PARTS = {
    "distilgpt2": (
        lambda root: language_model("distilbert/distilgpt2", root, (0.8, 0.6, 0.4)),
        OF_TEXT,
    ),
    "smollm2": (
        lambda root: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", root, (0.6,)),
        OF_TEXT,
    ),
    "distilbert": (distilbert, ["weights kept", "MB", "accuracy", "whitened SVD", "speed-up"]),
    "cnn": (cnn, ["model", "parameters", "test accuracy"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.pretrained", description=__doc__
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--root", type=Path, default="data", help="where data sets are kept")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows, columns = PARTS[args.part]
    table(args.part, columns, rows(args.root))
