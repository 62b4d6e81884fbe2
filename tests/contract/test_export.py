"""Every model goes through torch.export and ONNX with a free batch size."""

import os

import pytest
import torch

from tests.contract.cases import MODELS
from tests.helpers import assert_near

FREE = ({0: torch.export.Dim("b")},)


def generic(case):
    model = case.build().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


# One of each family, since a conversion takes seconds. TNLIB_EXPORT_ALL=1 tries every case.
FAMILIES = ["MPSLayer-pruned", "UMPS", "BornMachine", "MPOLinear", "LowRankLinear-gauge"]
FAMILIES += ["LowRankConv2d", "ConvTree", "UPEPS", "kan-pruned"]


@pytest.mark.parametrize("name", MODELS if "TNLIB_EXPORT_ALL" in os.environ else FAMILIES)
def test_an_exported_model_agrees_at_any_batch_size(name):
    onnxruntime, case = pytest.importorskip("onnxruntime"), MODELS[name]
    model = generic(case)
    program = torch.export.export(model, (case.input(3),), dynamic_shapes=FREE)
    graph = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session, module = onnxruntime.InferenceSession(graph), program.module()
    for x in map(case.input, (1, 2, 70)):
        (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        assert_near(torch.from_numpy(found), model(x), 1e-4)
        assert_near(module(x), model(x), 1e-4)
