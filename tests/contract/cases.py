"""Every public model, expansion and reconciliation, each with a naive reference."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

import tnlib as tn
from tests.helpers import einsum_of
from tnlib import embeddings, models, rpn


@dataclass(frozen=True)
class Case:
    build: Callable
    shape: tuple
    reference: Callable
    integers: bool = False

    def input(self, batch, **like):
        x = torch.rand(batch, *self.shape, dtype=torch.float64) * 0.9 + 0.05
        return (x.round() if self.integers else x).to(**{"dtype": torch.float32, **like})


def network(model, x):
    vectors = model.embed(x)
    return einsum_of(model, vectors if isinstance(vectors, list) else vectors.unbind(1))


def sliding(model, x):
    patches = nn.functional.unfold(
        x, model.kernel_size, model.dilation, model.padding, model.stride
    )
    patches = patches.unflatten(1, (x.shape[1], *model.kernel_size)).permute(0, 4, 2, 3, 1)
    rows = [
        row.flip(2) if i % 2 and model.mode == "snake" else row
        for i, row in enumerate(patches.unbind(2))
    ]
    outputs = einsum_of(model, torch.cat(rows, 2).flatten(0, 1).unbind(1))
    return outputs.unflatten(0, patches.shape[:2]).movedim(1, -1).reshape(model(x).shape)


def born(model, x):
    def amplitudes(states):
        return einsum_of(model, nn.functional.one_hot(states.long(), 2).double().unbind(1))

    every = torch.cartesian_prod(*[torch.arange(2)] * model.n_features)
    return (amplitudes(x).square() / amplitudes(every).square().sum()).log()


def markov(model, x):
    """The forward algorithm, for real values."""
    emissions = torch.distributions.StudentT(8.0, model.centres, model.log_widths.exp())
    emissions.df = emissions.df.to(x)
    first, *others = emissions.log_prob(x[:, :, None, None]).exp().unbind(1)
    state = model.first.softmax(1) * first
    for matrix, vector in zip(model.transitions.softmax(3), others, strict=True):
        state = torch.einsum("bml,mlr->bmr", state, matrix) * vector
    return state.sum(2).mean(1).log()


def mpo_linear(model, x):
    padded = nn.functional.pad(x, (0, torch.Size(model.in_shape).numel() - model.in_features))
    outputs = einsum_of(model, [padded.view(-1, *model.in_shape)])
    return outputs.flatten(1)[:, : model.out_features] + model.bias


def linear(model, x):
    return x @ model.weight.T + model.bias


def convolution(model, x):
    weight = torch.einsum("ihwr,ro->oihw", model.first.tensor, model.second.tensor)
    return nn.functional.conv2d(x, weight, model.bias, padding=model.padding)


def dense_head(head, x):
    x = head.preprocess(x[..., head.kept_inputs])
    weight = sum(head.to_dense(channel) for channel in range(head.channels)) / head.channels
    bias = 0 if head.bias is None else head.bias
    columns, rows = head.attribute_interdependence, head.instance_interdependence
    mixed = x if columns is None else x @ columns.matrix(x.mT)
    positions = getattr(columns, "n_positions", 1)
    features = head.expansion(mixed.unflatten(-1, (positions, -1))).flatten(-2)
    features = features if rows is None else rows.matrix(x).mT @ features
    y = (features.unflatten(-1, (positions, -1)) @ weight.T + bias).mT.flatten(-2)
    return head.postprocess(y + head.remainder(x.flatten(0, -2)).view(y.shape))


def dense_rpn(model, x):
    x = x.flatten(1) if model.input_shape else x
    for layer in model.layers:
        if isinstance(layer, rpn.Expansion):
            x = layer(x)
            continue
        if layer.fusion == "concat":
            x = torch.cat([dense_head(head, x) for head in layer.heads], -1)
            continue
        weights = getattr(layer, "head_weights", [1])
        x = sum(
            weight * dense_head(head, x) for weight, head in zip(weights, layer.heads, strict=True)
        )
    return x[:, -1] if model.readout == "last" else x.mean(1) if model.readout else x


class HandWired(tn.TensorNetwork):
    """A chain as TensorKrowch's users write one, with stacks."""

    def __init__(self, n=6):
        super().__init__()
        names = ("input", "left", "right")
        self.cores = [
            tn.randn((2, 3, 3), True, axes_names=names, name="core", network=self, std=0.6)
            for _ in range(n)
        ]
        self.start = tn.ones((3,), axes_names=("right",), name="start", network=self)
        self.out = tn.randn((3, 4), True, axes_names=("left", "output"), name="out", network=self)
        for a, b in zip([self.start, *self.cores], [*self.cores, self.out], strict=True):
            a["right"] ^ b["left"]

    def set_data_nodes(self):
        super().set_data_nodes([core["input"] for core in self.cores], 1)

    def embed(self, x):
        return x

    def contract(self):
        cores, data = tn.stack(self.cores), tn.stack(list(self.data_nodes.values()))
        cores["input"] ^ data["feature"]
        result = self.start
        for matrix in tn.unbind(cores @ data):
            result = result @ matrix
        return result @ self.out


def _layer(**options):
    return lambda: models.MPSLayer(
        11, out_dim=4, bond_dim=3, embedding=embeddings.Poly(2), **options
    )


def _table_layer():
    kinds = [embeddings.QuantileSpline(4), embeddings.Categories(2), embeddings.Unit(2)]
    kinds[0].fit(torch.linspace(0, 1, 9))
    kinds[1].fit(torch.arange(2))
    return models.MPSLayer(13, out_dim=3, bond_dim=3, embedding=kinds * 4)


def _ensemble():
    return models.Ensemble([_layer()(), _layer(out_position=4)()])


def averaged(ensemble, x):
    return sum(network(member, x) for member in ensemble.members) / len(ensemble.members)


def _head(expansion=rpn.TaylorExpansion, reconciliation=rpn.LowRankReconciliation, **options):
    return Case(
        lambda: rpn.RPNHead(5, 4, expansion(), reconciliation(), **options), (5,), dense_head
    )


def _normalized_taylor():
    return rpn.TaylorExpansion(2, postprocess="layer_norm")


def _fused_layer():
    heads = [
        rpn.RPNHead(5, 4, rpn.ChebyshevExpansion(), remainder=rpn.LinearRemainder(True), channels=2)
        for _ in "ab"
    ]
    last = rpn.RPNHead(
        4,
        4,
        remainder=rpn.IdentityRemainder(activation="tanh"),
        preprocess=["batch_norm", nn.PReLU()],
    )
    return rpn.RPN([rpn.RPNLayer(heads, "learned"), last])


def _pruned(build, shape, reference, keep):
    """A model that has lost inputs. Every third is constant in the data that it was pruned by."""

    @cache
    def once():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model, x = build(), torch.rand(64, *shape)
            x[:, ::3] = 0.5
            return tn.prune(model, x, keep=keep).model

    return Case(lambda: copy.deepcopy(once()), shape, reference)


def _wide_layer():
    return models.MPSLayer(19, out_dim=4, bond_dim=4, embedding=embeddings.Poly(3), std=0.1)


def _wide_tree():
    shapes = [[5, 5, 4], [4, 4, 4], [4, 4, 4], [4, 4, 3]]
    return models.Tree([8, 4, 2, 1], shapes, embedding=embeddings.Poly(4))


def _subclasses(base, *abstract):
    kinds = [
        kind for kind in vars(rpn).values() if inspect.isclass(kind) and issubclass(kind, base)
    ]
    return [kind for kind in kinds if kind not in (base, *abstract)]


TREE = ([4, 2, 1], [[2, 2, 3], [3, 3, 3], [3, 3, 4]])
IMAGE = (2, 3, 4)
EDGES = [[0, 1, 1, 3], [1, 2, 3, 0]]  # Of five nodes.
MODELS = {
    "MPSLayer": Case(_layer(), (10,), network),
    "MPSLayer-ring": Case(_layer(boundary="pbc"), (10,), network),
    "MPSLayer-unpacked": Case(_layer(packed=False, out_position=0), (10,), network),
    "MPSLayer-unit": Case(
        lambda: models.MPSLayer(9, None, 3, 3, embedding=embeddings.Unit(2)), (8,), network
    ),
    "MPSLayer-table": Case(_table_layer, (12,), network),
    "MPSLayer-colour": Case(
        lambda: models.MPSLayer(9, None, 3, 3, embedding=embeddings.Channels(3)), (3, 2, 4), network
    ),
    "MPS": Case(
        lambda: models.MPS(12, 2, 3, out_features=[1, 7], embedding=embeddings.AddOnes()),
        (10,),
        network,
    ),
    "UMPS": Case(lambda: models.UMPS(8, 3, 3, embedding=embeddings.Fourier(3)), (8,), network),
    "UMPSLayer": Case(lambda: models.UMPSLayer(9, 2, 4, 3), (8, 2), network),
    "MPO": Case(lambda: models.MPO(3, 2, [2, 3, 2], 3), (3, 2), network),
    "UMPO": Case(lambda: models.UMPO(3, 2, 2, 3), (3, 2), network),
    "MPOLinear": Case(lambda: models.MPOLinear(23, 7, rank=3), (23,), mpo_linear),
    "LowRankLinear": Case(lambda: models.LowRankLinear(9, 7, rank=3), (9,), linear),
    "LowRankLinear-gauge": Case(
        lambda: models.LowRankLinear(9, 7, rank=3, fixed_gauge=True), (9,), linear
    ),
    "LowRankConv2d": Case(
        lambda: models.LowRankConv2d(2, 5, 2, padding=1, rank=3), IMAGE, convolution
    ),
    "Tree": Case(lambda: models.Tree(*TREE, embedding=embeddings.Poly(1)), (8,), network),
    "UTree": Case(lambda: models.UTree([4, 2, 1], [3, 3, 3]), (8, 3), network),
    "PEPS": Case(lambda: models.PEPS(3, 3, 2, [2, 3], embedding=embeddings.Poly(1)), (9,), network),
    "UPEPS": Case(lambda: models.UPEPS(2, 3, 2, 2), (6, 2), network),
    "BornMachine": Case(lambda: models.BornMachine(8, 2, 3), (8,), born, integers=True),
    "HiddenMarkov": Case(lambda: models.HiddenMarkov([0] * 4, 3, 2), (4,), markov),
    "ConvMPS": Case(lambda: models.ConvMPS(2, 3, 2, padding=1, stride=2), IMAGE, sliding),
    "ConvUMPS": Case(lambda: models.ConvUMPS(2, 3, 2, dilation=2), IMAGE, sliding),
    "ConvMPSLayer": Case(
        lambda: models.ConvMPSLayer(2, 3, 3, 3, out_position=4, mode="snake"), IMAGE, sliding
    ),
    "ConvUMPSLayer": Case(lambda: models.ConvUMPSLayer(2, 3, 3, (2, 3)), IMAGE, sliding),
    "ConvTree": Case(lambda: models.ConvTree([2, 1], [[2, 2, 3], [3, 3, 4]], 2), IMAGE, sliding),
    "ConvUTree": Case(lambda: models.ConvUTree([2, 1], [2, 2, 2], 2), IMAGE, sliding),
    "ConvPEPS": Case(lambda: models.ConvPEPS(2, 2, 2), IMAGE, sliding),
    "ConvUPEPS": Case(lambda: models.ConvUPEPS(2, 2, 2), IMAGE, sliding),
    "Ensemble": Case(_ensemble, (10,), averaged),
    "hand-wired": Case(HandWired, (6, 2), network),
    "taylor_network": Case(lambda: rpn.taylor_network([40, 30, 10], r=3), (40,), dense_rpn),
    "RPNLayer": Case(_fused_layer, (5,), dense_rpn),
    "mlp": Case(lambda: rpn.mlp([5, 6, 3], "gelu"), (5,), dense_rpn),
    "kan": Case(lambda: rpn.kan([5, 6, 3]), (5,), dense_rpn),
    "cnn": Case(lambda: rpn.cnn(IMAGE, [3], [4], dropout=0), IMAGE, dense_rpn),
    "gcn": Case(lambda: rpn.gcn([3, 4, 2], EDGES, dropout=0), (5, 3), dense_rpn),
    "gat": Case(lambda: rpn.gat([3, 4, 2], EDGES, 2, dropout=0), (5, 3), dense_rpn),
    "rnn": Case(lambda: rpn.rnn([3, 4, 2]), (5, 3), dense_rpn),
    "transformer": Case(lambda: rpn.transformer([3, 4, 2], 2), (5, 3), dense_rpn),
    "MPSLayer-pruned": _pruned(_wide_layer, (18,), network, 0.35),
    "Tree-pruned": _pruned(_wide_tree, (16,), network, 0.2),
    "kan-pruned": _pruned(lambda: rpn.kan([6, 8, 3]), (6,), dense_rpn, 0.4),
    "kernel_machine": Case(lambda: rpn.kernel_machine(5, 3), (5,), dense_rpn),
}
COMPOSITIONS = {
    rpn.ExtendedExpansion: lambda: rpn.ExtendedExpansion(
        [rpn.TaylorExpansion(), rpn.HermiteExpansion()]
    ),
    rpn.NestedExpansion: lambda: rpn.NestedExpansion(
        [rpn.TrigonometricExpansion(), rpn.TaylorExpansion()]
    ),
    rpn.LinearExpansion: lambda: rpn.LinearExpansion(2.0, torch.randn(5, 3)),
    rpn.PatchExpansion: lambda: rpn.PatchExpansion((1, 5), step=2),
    rpn.PoolingCompression: lambda: rpn.PoolingCompression((1, 5)),
}
INTERDEPENDENCES = {  # Of five points.
    rpn.BilinearInterdependence: lambda: rpn.BilinearInterdependence(rpn.LPHMReconciliation()),
    rpn.ConstantInterdependence: lambda: rpn.ConstantInterdependence(torch.randn(5, 5)),
    rpn.GraphInterdependence: lambda: rpn.GraphInterdependence(EDGES, 2, accumulate=True),
    rpn.GridInterdependence: lambda: rpn.GridInterdependence((1, 5), mode="aggregation"),
    rpn.HybridInterdependence: lambda: rpn.HybridInterdependence(
        [rpn.KernelInterdependence("cosine"), rpn.ChainInterdependence(2, normalize=True)]
    ),
    rpn.KernelInterdependence: lambda: rpn.KernelInterdependence("gaussian"),
    rpn.PageRankInterdependence: lambda: rpn.PageRankInterdependence(EDGES, 0.9),
    rpn.ParameterizedInterdependence: lambda: rpn.ParameterizedInterdependence(
        rpn.LowRankReconciliation(), size=5
    ),
}


def _mixing(kind):
    """A head that mixes the positions of sequences, so that its samples stay apart."""
    build = INTERDEPENDENCES.get(kind, kind)
    return Case(
        lambda: rpn.RPNHead(4, 3, instance_interdependence=build(), bias=True), (5, 4), dense_head
    )


EXPANSIONS = {
    kind.__name__: COMPOSITIONS.get(kind, kind)
    for kind in _subclasses(rpn.Expansion, rpn.PolynomialExpansion, rpn.WaveletExpansion)
}
RECONCILIATIONS = {kind.__name__: kind for kind in _subclasses(rpn.Reconciliation)}
CASES = {
    **MODELS,
    **{name: _head(expansion=kind) for name, kind in EXPANSIONS.items()},
    **{name: _head(_normalized_taylor, kind, bias=True) for name, kind in RECONCILIATIONS.items()},
    **{kind.__name__: _mixing(kind) for kind in _subclasses(rpn.Interdependence)},
    "ConstantReconciliation": _head(reconciliation=rpn.ConstantReconciliation, bias=True),
}
