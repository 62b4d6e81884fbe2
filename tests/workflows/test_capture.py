"""The logic of CUDA graphs in ``fit``, with a graph that records and repeats the CPU's operations."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tnlib as tn
from tests.contract.cases import CASES
from tests.helpers import assert_near
from tnlib.training.cuda_graph import can_capture
from tnlib.training.step import Stepper

STEPS = 12  # One is ordinary, three warm up, and one is both replayed and ordinary.


def off_by_one(function, *args, **kwargs):
    return function(*args, **kwargs).add_(1)


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.steps = cuda, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            is_wrong = function.__name__ == self.cuda.wrong
            step = (
                partial(off_by_one, function) if is_wrong else function,
                args,
                kwargs or {},
                result,
            )
            self.steps.append(tree_map_only(torch.Tensor, torch.Tensor.detach, step))
        return result

    @torch.no_grad()
    def replay(self):
        self.cuda.n_replays += 1
        for function, args, kwargs, result in self.steps:
            fresh = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(result), fresh, strict=True):
                if old is not None:
                    old.copy_(new)


@pytest.fixture
def cuda(monkeypatch):
    """Makes ``fit`` take the CPU for a second GPU. Its attributes count replays and cause faults."""
    cuda = SimpleNamespace(n_replays=0, wrong=None, error=None, current=0, streams=[])

    @contextmanager
    def device(_):
        cuda.current = 1
        yield
        cuda.current = 0

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        cuda.streams.append(stream.index)
        with graph:
            yield
        if cuda.error:
            raise cuda.error

    stand_ins = {"CUDAGraph": partial(Graph, cuda), "graph": capture, "device": device}
    stand_ins |= {"Stream": lambda: Mock(index=cuda.current), "stream": nullcontext}
    stand_ins |= {"default_generators": [Mock()], "current_device": lambda: 0}
    for name in ("current_stream", "synchronize", "get_sync_debug_mode", "set_sync_debug_mode"):
        stand_ins[name] = Mock()
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("tnlib.training.step.device_of", lambda model: torch.device("cuda", 1))
    return cuda


def network():
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.Sigmoid()
    return nn.Sequential(*layers, tn.models.LowRankLinear(8, 3, rank=2))


def trained(model, epochs=1, **options):
    torch.manual_seed(1)
    x = torch.rand(8 * STEPS + 3, 6)  # The last batch has another shape.
    data, sgd = (x, (x[:, 0] * 3).long()), partial(torch.optim.SGD, lr=0.1)
    tn.fit(model, data, epochs=epochs, batch_size=8, optimizer=sgd, progress=False, **options)
    return torch.cat([it.flatten().double() for it in model.state_dict().values()])


def assert_trains_as_usual(model, **options):
    expected = trained(copy.deepcopy(model), cuda_graph=False, **options)
    assert_near(trained(model, **options), expected, 1e-5)


def test_the_proof_of_a_graph_leaves_no_trace_in_dropout_or_batch_norm(cuda):
    model = network()
    assert_trains_as_usual(model, epochs=2)
    assert cuda.n_replays == 2 * STEPS - 4
    assert model[1].num_batches_tracked == 2 * (STEPS + 1)
    assert cuda.streams == [1]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"error": RuntimeError("not permitted")}, "raised RuntimeError: not permitted"),
        ({"wrong": "bernoulli_.float"}, "differ"),
        ({"wrong": "sigmoid_backward.default"}, "differ"),
        ({"wrong": "add_.Tensor"}, "differ"),  # Only batch norm's counter shows it.
    ],
)
def test_a_bad_graph_is_dropped_with_one_warning(cuda, fault, reason):
    vars(cuda).update(fault)
    with pytest.warns(RuntimeWarning, match=f"{reason}.*cuda_graph=False") as caught:
        assert_trains_as_usual(network(), epochs=2, callbacks=[lambda model, history: None])
    assert len(caught) == len(cuda.streams) == 1


@pytest.mark.parametrize("step", [2, 4, 7])
def test_a_step_that_leaves_the_range_is_taken_again(cuda, monkeypatch, step):
    def gradients(stepper, share):
        results = usual(stepper, share)
        if cuda.current and not cuda.n_replays:  # It is warming up, or being captured.
            stepper.parameters[0].grad += poison
            return results[0] + poison, *results[1:]
        return results

    def call(stepper, share):
        poison.fill_(torch.nan if stepper.n_steps == step else 0)
        return take(stepper, share)

    poison, usual, take = torch.zeros(()), Stepper._gradients, Stepper.__call__
    monkeypatch.setattr(Stepper, "_gradients", gradients)
    monkeypatch.setattr(Stepper, "__call__", call)
    model = network()
    model[2].p = 0.0
    assert_trains_as_usual(model)
    assert cuda.n_replays == STEPS - 4


def test_a_graph_makes_room_for_an_ordinary_step(cuda, monkeypatch):
    def gradients(stepper, share):
        if len(share.x) != 8 and stepper.captured and stepper.captured.graph:
            raise torch.OutOfMemoryError
        return usual(stepper, share)

    usual = Stepper._gradients
    monkeypatch.setattr(Stepper, "_gradients", gradients)
    with pytest.warns(RuntimeWarning, match="no room"):
        assert_trains_as_usual(network())


def test_a_graph_follows_what_a_callback_changes(cuda):
    def change(model, history):
        model[2].p = 0.1

    assert_trains_as_usual(network(), epochs=2, callbacks=[change])
    assert cuda.n_replays == 2 * (STEPS - 4)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_parameters_hook_runs_in_every_step(cuda, register):
    model, calls = network(), []
    getattr(model[0].weight, register)(calls.append)
    trained(model)
    assert len(calls) == STEPS + 1


def test_only_models_without_a_users_code_are_captured():
    assert can_capture(nn.TransformerEncoderLayer(4, 2, 4, activation="gelu"))
    assert not can_capture(nn.TransformerEncoderLayer(4, 2, 4, activation=lambda x: x))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not can_capture(network())
    others = [
        name for name in CASES if "pruned" not in name and not can_capture(CASES[name].build())
    ]
    assert others == ["hand-wired"]


@pytest.mark.parametrize(
    ("text", "n_shown", "n_replays"),
    [("mind this", 1, STEPS - 4), ("called a synchronizing CUDA operation", 0, 0)],
)
def test_warming_up_passes_warnings_on_and_notices_waits(
    cuda, monkeypatch, text, n_shown, n_replays
):
    def forward(self, x):
        if cuda.current and not cuda.streams:
            warnings.warn(text, stacklevel=1)
        return x.sigmoid()

    monkeypatch.setattr(nn.Sigmoid, "forward", forward)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained(network())
    assert [str(it.message) for it in caught] == [text] * n_shown
    assert cuda.n_replays == n_replays
