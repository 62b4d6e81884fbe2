"""Each built-in model runs on the kernels that it was written for, and ``explain()`` says so."""

import re
from unittest import mock

import pytest
import torch

import tnlib as tn
from tests.contract.cases import MODELS
from tnlib.kernels import bridge

EPILOGUE, CHAIN, BYTECODE, LAYER_NORM = "_WithEpilogue", "_Segments", "RegionCall", "LayerNormCall"
EXPECTED = {
    **dict.fromkeys(["MPSLayer", "MPSLayer-unit", "ConvMPS", "ConvMPSLayer"], (EPILOGUE,)),
    **dict.fromkeys(
        ["MPSLayer-pruned", "MPSLayer-table", "MPSLayer-colour", "Ensemble"], (EPILOGUE,)
    ),
    "Tree-pruned": (BYTECODE,),
    **dict.fromkeys(
        ["MPSLayer-ring", "MPSLayer-unpacked", "MPS", "BornMachine"], (CHAIN, BYTECODE)
    ),
    **dict.fromkeys(["UMPS", "UMPSLayer", "ConvUMPS", "ConvUMPSLayer"], (CHAIN, BYTECODE)),
    **dict.fromkeys(["MPO", "UMPO", "Tree", "UTree", "ConvTree", "ConvUTree"], (BYTECODE,)),
    **dict.fromkeys(["PEPS", "UPEPS", "MPOLinear", "ConvUPEPS", "RPNLayer"], (BYTECODE,)),
    **dict.fromkeys(["mlp", "kan", "kan-pruned", "kernel_machine"], ()),  # One product each.
    "ConvPEPS": (CHAIN, BYTECODE),  # Four sites are a ring.
    **dict.fromkeys(["LowRankLinear", "LowRankConv2d"], ()),
    "LowRankLinear-gauge": (BYTECODE,),
    "hand-wired": (CHAIN,),
    **dict.fromkeys(["cnn", "gcn", "gat", "rnn", "transformer"], ()),
    "HiddenMarkov": (),  # It has two batch axes.
    "taylor_network": (BYTECODE, LAYER_NORM),
}
IN_THE_TABLE = {
    EPILOGUE: r"ChainProduct +numba .*epilogue",
    CHAIN: r"ChainProduct +numba (?!.*epilogue)",
    BYTECODE: r"  bytecode",
    LAYER_NORM: r"LayerNorm +numba",
}


def compiled_calls(model, x):
    with mock.patch.object(bridge, "run", wraps=bridge.run) as run:
        model(x)
    return {type(call.args[0]).__name__ for call in run.call_args_list} & IN_THE_TABLE.keys()


def explained(model, batch):
    text = model.explain(batch_size=batch)
    return {name for name, pattern in IN_THE_TABLE.items() if re.search(pattern, text)}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_on_its_kernels_and_says_so(name):
    model, x = MODELS[name].build(), MODELS[name].input(16)
    assert compiled_calls(model, x) == explained(model, 16) == set(EXPECTED[name])


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (lambda: tn.models.MPSLayer(785, 3, 10, 10), (64, 784, 3), {EPILOGUE}),
        (tn.rpn.taylor_network, (64, 784), {BYTECODE, LAYER_NORM}),
        (lambda: tn.models.MPOLinear(4096, 4096, rank=64), (4, 4096), set()),
        (lambda: tn.models.MPS(20, 2, 4, "pbc", dtype=torch.complex64), (4, 20, 2), {CHAIN}),
    ],
)
def test_the_choice_follows_size_and_dtype(build, shape, expected):
    model = build()
    assert compiled_calls(model, torch.rand(shape)) == explained(model, shape[0]) == expected
