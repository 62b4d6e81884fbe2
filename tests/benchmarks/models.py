"""The other models, the graph and the decompositions, beside TensorKrowch."""

import functools

import tensorkrowch as tk
import torch

import tnlib as tn
from tests.benchmarks.timing import fastest, inference, medians, ms, ratio, table, training_step

EYE = {"init_method": "randn_eye", "std": 1e-6}
CHAIN_FLAGS = [{}, {"inline_mats": True}, {"inline_input": True, "inline_mats": True}]
TREE = ([128, 64, 32, 16, 8, 4, 2, 1], [[2, 2, 8], *[[8, 8, 8]] * 6, [8, 8, 10]])
TREE_FLAGS = GRID_FLAGS = [{}, {"inline": True}]
IMAGES = (2, 28, 28)
MODELS = {  # The class and a remark: arguments, keywords, a sample's shape, the peer's flags to try.
    "MPS": ((600, 2, 12), EYE, (600, 2), CHAIN_FLAGS),
    "MPSLayer, ring": ((401, 3, 10, 10, None, "pbc"), EYE, (400, 3), CHAIN_FLAGS),
    "UMPS": ((400, 2, 8), EYE, (400, 2), CHAIN_FLAGS),
    "UMPSLayer": ((401, 2, 10, 8), EYE, (400, 2), CHAIN_FLAGS),
    "ConvMPS": ((2, 8, 4, 4), EYE, IMAGES, CHAIN_FLAGS),
    "ConvMPS, overlapping": ((3, 11, 5, 3), EYE, (3, 23, 23), CHAIN_FLAGS),
    "ConvMPSLayer": ((7, 10, 10, 14), EYE, (7, 14, 14), CHAIN_FLAGS),
    "ConvUMPS": ((2, 6, 4, 4), EYE, IMAGES, CHAIN_FLAGS),
    "ConvUMPSLayer": ((2, 4, 6, 4, 4), EYE, IMAGES, CHAIN_FLAGS),
    "MPO": ((6, 4, 3, 16, "pbc"), {}, (6, 4), CHAIN_FLAGS),
    "MPO, open, bond 45": ((5, 7, 5, 45), {}, (5, 7), CHAIN_FLAGS[1:]),  # The default needs 25 GB.
    "UMPO": ((6, 4, 3, 16), {}, (6, 4), CHAIN_FLAGS),
    "Tree": (TREE, {}, (256, 2), TREE_FLAGS),
    "Tree, bond 27": (
        ([32, 16, 8, 4, 2, 1], [[3, 3, 27], *[[27] * 3] * 5]),
        {},
        (64, 3),
        TREE_FLAGS,
    ),
    "Tree, ternary": (
        ([81, 27, 9, 3, 1], [[2, 2, 2, 5], *[[5] * 4] * 4]),
        {},
        (243, 2),
        TREE_FLAGS,
    ),
    "UTree": ((TREE[0], [4, 4, 4]), {}, (256, 4), TREE_FLAGS),
    "ConvTree": (([8, 4, 2, 1], [[2, 2, 6], *[[6, 6, 6]] * 3], 4, 4), {}, IMAGES, TREE_FLAGS),
    "ConvUTree": (([8, 4, 2, 1], [3, 3, 3], 4, 4), {}, (3, 28, 28), TREE_FLAGS),
    "PEPS": ((7, 7, 2, [2, 2]), {}, (49, 2), GRID_FLAGS),
    "PEPS, truncated to 4": ((6, 6, 2, [3, 3]), {}, (36, 2), GRID_FLAGS),
    "UPEPS": ((4, 4, 2, [2, 2]), {}, (16, 2), GRID_FLAGS),
    "ConvPEPS": ((2, [2, 2], 4, 4), {}, IMAGES, GRID_FLAGS),
    "ConvUPEPS": ((2, [2, 2], 3, 25), {}, IMAGES, GRID_FLAGS),
}


def sample(batch, shape):
    x = torch.rand(batch, *shape)
    x.select(1 if len(shape) == 3 else 2, 0).fill_(1)
    return x


def _model_row(name):
    arguments, keywords, shape, flags = MODELS[name]
    given = {"max_bond": 4} if "truncated" in name else {}
    ours, theirs = [
        functools.partial(getattr(it.models, name.split(",")[0]), *arguments, **keywords)
        for it in (tn, tk)
    ]
    model, cells = ours(), [medians(ours, theirs, seconds=0)]
    for run, batch in [(training_step, 64), (inference, 1), (inference, 1000)]:
        x = sample(batch, shape)

        def peer(options, run=run, x=x):
            other = theirs()
            if "PEPS" in name:  # Its own start gives zeros, and its SVDs NaN gradients.
                for parameter in other.parameters():
                    parameter.data.normal_(0, 0.4)
            other.trace(x[:1], **options)
            for parameter in other.parameters() if "PEPS" in name else ():
                parameter.register_hook(torch.nan_to_num)
            return run(other, x, **options)

        candidates = {
            i: functools.partial(peer, options | given) for i, options in enumerate(flags)
        }
        cells.append(medians(run(model, x, **given), fastest(candidates)[1], seconds=0.2))
    return name, *[f"{ms(a)} ({ratio(a, b)[2]})" for a, b in cells]


def speed(device):
    header = ["model", "building", "step at batch 64", "inference at 1", "inference at 1,000"]
    exact = [name for name in MODELS if name.endswith("PEPS")]
    others = [name for name in MODELS if name not in exact]
    title = "Other models: ms, and the ratio to TensorKrowch at its best flags"
    table(title, header, map(_model_row, others))
    table("Exact grids against TensorKrowch's truncated ones", header, map(_model_row, exact))


def hand_wired(library, n):
    class Chain(library.TensorNetwork):
        def __init__(self):
            super().__init__()
            eye = torch.eye(10)[:, None] * torch.tensor([1.0, 0, 0])[:, None]
            names = ("left", "input", "right")
            self.cores = [
                library.ParamNode(
                    axes_names=names, name=f"core_({i})", network=self, tensor=eye.clone()
                )
                for i in range(n)
            ]
            self.start = library.ones((10,), axes_names=("right",), name="start", network=self)
            for a, b in zip([self.start, *self.cores], self.cores, strict=False):
                a["right"] ^ b["left"]

        def set_data_nodes(self):
            super().set_data_nodes([core["input"] for core in self.cores], 1)

        def contract(self):
            cores, data = library.stack(self.cores), library.stack(list(self.data_nodes.values()))
            cores["input"] ^ data["feature"]
            result = functools.reduce(lambda a, b: a @ b, library.unbind(cores @ data), self.start)
            return result.permute(["batch", "right"])

    return Chain()


def _by_hand(library, n):
    return training_step(hand_wired(library, n), sample(64, (n, 3)))


def _ladder(library, n):
    """Two rails with rungs between them: no shape that the planner knows."""

    class Ladder(library.TensorNetwork):
        def __init__(self):
            super().__init__()
            options = {
                "axes_names": ("left", "input", "rung", "right"),
                "network": self,
                "std": 0.3,
            }
            self.cores = [
                library.randn((4, 3, 4, 4), name=f"core_({i})", param_node=True, **options)
                for i in range(2 * n)
            ]
            for a, b in zip(self.cores[::2], self.cores[1::2], strict=True):
                a["rung"] ^ b["rung"]
            for a, b in zip(self.cores, self.cores[2:], strict=False):
                a["right"] ^ b["left"]

        def set_data_nodes(self):
            super().set_data_nodes([core["input"] for core in self.cores], 1)

        def contract(self):
            sites = [a @ b for a, b in zip(self.data_nodes.values(), self.cores, strict=True)]
            return functools.reduce(lambda a, b: a @ b, sites)

    return training_step(Ladder(), sample(64, (2 * n, 3)))


def _operations(library):
    """Return one function for each row."""
    torch.manual_seed(7)

    def nodes(size):
        a, b = [library.randn((size, 3, size), axes_names=("left", "input", "right")) for _ in "ab"]
        a["right"] ^ b["left"]
        return a, b

    def state():
        return library.models.MPS(tensors=[core.clone() for core in cores])

    def with_states():
        states.add_data(library.decompositions.vec_to_mps(images, 1, rank=8))
        return operator(mps=states)

    def unit(x):
        return library.embeddings.unit(x, 2)

    pixels = torch.rand(128, 784)
    cores = [core.detach() for core in tn.models.MPS(300, 3, 20, init_method="canonical").tensors]
    model, vector, images = state(), torch.randn([4] * 9), torch.rand(64, 4, 7, 4, 7)
    operator = library.models.MPO(4, [4, 7, 4, 7], 3, 8, "pbc")
    states = library.models.MPSData(4, [4, 7, 4, 7], 8)
    network = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    samples, tree = torch.rand(60, 20), functools.partial(library.models.Tree, *TREE)
    rows = {"make and connect two nodes": lambda: nodes(6)}
    sides = (["left", "input"], ["right"])
    for name, function in {
        "a @ b": lambda a, b: a @ b,
        "einsum": lambda a, b: library.einsum("lir,rjs->silj", a, b),
        "permute and add": lambda a, b: a.permute([2, 1, 0]) + a,
        "stack and unbind": lambda a, b: library.unbind(library.stack([a, b])),
        "split by SVD": lambda a, b: a.split(*sides, rank=4),
        "split by QR": lambda a, b: a.split(*sides, mode="qr"),
    }.items():
        rows[f"{name}, making two small nodes first"] = lambda f=function: f(*nodes(6))
        rows[f"{name}, again on the same small nodes"] = functools.partial(function, *nodes(6))
        rows[f"{name}, again on the same large nodes"] = functools.partial(function, *nodes(150))
    for name, x in {"8 x 64": torch.rand(8, 64), "128 x 784": pixels}.items():
        for function in ("add_ones", "poly", "unit", "fourier", "discretize", "basis"):
            given = [(x * 3).long() if function == "basis" else x, *[3] * (function != "add_ones")]
            embed = getattr(library.embeddings, function)
            rows[f"embeddings.{function}, {name}"] = functools.partial(embed, *given)
    return rows | {
        "a step of a chain of 30 wired by hand": _by_hand(library, 30),
        "a step of a chain of 500 wired by hand": _by_hand(library, 500),
        "a step of a ladder of 2 x 12 wired by hand": _ladder(library, 12),
        "build and canonicalize 300 sites, bond 20": lambda: state().canonicalize(
            rank=10, renormalize=True
        ),
        "build and canonicalize a tree": lambda: tree().canonicalize(rank=4),
        "log norm of 300 sites": lambda: (
            model.norm(log_scale=True),
            library is tk and model.reset(),
        ),
        "entropy of 300 sites": lambda: model.entropy(150, renormalize=True),
        "vec_to_mps, 4^9 entries": lambda: library.decompositions.vec_to_mps(vector, rank=32),
        "mat_to_mpo, 4^8 entries": lambda: library.decompositions.mat_to_mpo(vector[0], rank=32),
        "vec_to_mps of 64 images, then an MPO": with_states,
        "tt_rss, 20 features": lambda: library.decompositions.tt_rss(
            network, unit, samples, rank=5, cum_percentage=0.999, verbose=False
        ),
    }


def operations(device):
    ours, theirs = _operations(tn), _operations(tk)
    rows = ([name, *ratio(*medians(ours[name], theirs[name]))] for name in ours)
    table("Operations", ["operation", "tnlib, ms", "TensorKrowch, ms", "ratio"], rows)


def linear(device):
    def rows():
        for size in (16, 256, 512, 1024, 2048, 4096):
            layers = (tn.models.MPOLinear(size, size, rank=8), torch.nn.Linear(size, size))
            x = torch.randn(64, size)
            times = [
                medians(*[run(layer, x) for layer in layers]) for run in (training_step, inference)
            ]
            yield size, *ratio(*times[0]), *ratio(*times[1])

    header = ["features", "step, ms", "nn.Linear", "ratio", "inference, ms", "nn.Linear", "ratio"]
    table("MPOLinear of rank 8 against nn.Linear, square, at batch 64", header, rows())
