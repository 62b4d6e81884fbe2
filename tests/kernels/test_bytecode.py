"""The bytecode interpreter against the same steps in torch, in double precision."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import tnlib as tn
from tests.helpers import assert_near
from tnlib import runtime
from tnlib.compiler import cost, ops
from tnlib.compiler.builder import Builder
from tnlib.compiler.ir import BATCH, Term, batch_axes, with_batch
from tnlib.kernels import bridge


def interpreted(executable, inputs):
    """Run a plan's region from bytecode, whether or not that is faster."""
    with (
        mock.patch.object(cost, "interpreter_wins", return_value=True),
        mock.patch.object(bridge, "run", wraps=bridge.run) as run,
    ):
        output = runtime.run(executable, inputs, 10**8)
    assert run.called
    return output


def einsum(builder, values, inputs, output):
    return builder.einsum(list(map(Term, values, inputs)), output)


def check_plan(executable, inputs, reference, dtype=torch.float64):
    """Compare the interpreter's value, and its gradients for the inputs that want one."""
    wanted = [i for i, tensor in enumerate(inputs) if tensor.requires_grad]
    narrow = [t.detach().to(dtype).requires_grad_(t.requires_grad) for t in inputs]
    expected, output = reference(*inputs), interpreted(executable, narrow)
    tolerance, probe = 1e-9 if dtype == torch.float64 else 1e-3, torch.randn_like(expected)
    assert_near(output, expected, tolerance)
    with torch.no_grad():
        assert torch.equal(interpreted(executable, narrow), output)
    grads = [
        torch.autograd.grad(y, [xs[i] for i in wanted], probe.to(y.dtype), materialize_grads=True)
        for y, xs in ((output, narrow), (expected, inputs))
    ]
    assert_near(*[torch.cat([g.flatten() for g in own]) for own in grads], tolerance)


class RandomProgram:
    """Applies random steps to one value, and draws their other operands as new inputs."""

    def __init__(self, seed):
        self.random, self.builder = random.Random(seed), Builder()
        self.batch = [BATCH] * (seed % 4 > 0)
        self.value = self.builder.add_input((*self.batch, *self.sizes(2)))
        moves = [self.product] * 4 + [
            self.sum,
            self.number,
            self.trace,
            self.function,
            self.view,
            self.copy,
        ]
        for move in [self.product, *self.random.choices(moves, k=4), self.product, self.number]:
            move()

    def sizes(self, count):
        return self.random.choices([1, 2, 3, 5, 7, 16, 19], k=count)

    @property
    def static(self):
        return list(self.builder.shapes[self.value][len(self.batch) :])

    def emit(self, op, *reads):
        self.value = self.builder.one(op, self.value, *reads)

    def product(self):
        size_of = dict(enumerate([*self.static, *self.sizes(self.random.randint(1, 2))], 1))
        own = list(range(1, len(self.static) + 1))
        shared = self.random.sample(own, self.random.randint(max(0, len(own) - 2), len(own)))
        other = shared + list(size_of)[len(own) :]
        kept = [k for k in size_of if k not in shared] + shared[: len(own) < 3 and len(shared) % 2]
        for labels in (other, kept):
            self.random.shuffle(labels)
        lead, batch = self.batch * self.random.randint(0, 1), [0] * len(self.batch)
        operand = self.builder.add_input((*lead, *[size_of[k] for k in other]))
        inputs = [(*batch, *own), (*batch[: len(lead)], *other)]
        self.value = einsum(self.builder, [self.value, operand], inputs, (*batch, *kept))

    def sum(self):
        other = self.builder.add_input(self.builder.shapes[self.value])
        self.emit(ops.Arithmetic(self.random.choice("+-*")), other)

    def number(self):
        symbol = self.random.choice("+-*/")
        self.emit(ops.WithNumber(symbol, 1.5, symbol != "/" and self.random.random() < 0.5))

    def function(self):
        self.emit(ops.Arithmetic("*"), self.value)
        self.emit(ops.WithNumber("-", -2.0, True))
        self.emit(ops.LogAbs())

    def trace(self):
        n_kept, size = len(self.batch) + len(self.static) - 1, self.static[-1]
        square = self.builder.add_input((size, 3, 3))
        traced = einsum(self.builder, [square], [(0, 1, 1)], (0,))
        labels = tuple(range(n_kept + 1))
        self.value = einsum(self.builder, [self.value, traced], [labels, labels[-1:]], labels)

    def view(self):
        lead = len(self.batch)
        order = self.random.sample(range(lead, lead + len(self.static)), len(self.static))
        self.value = self.builder.permute(self.value, [*range(lead), *order])
        self.value = self.builder.reshape(self.value, lead, self.static[::-1])
        self.emit(ops.Slice(lead, self.static[0] // 3, (self.static[0] + 1) // 2))

    def copy(self):
        lead, rank = len(self.batch), len(self.batch) + len(self.static)
        smaller = self.builder.add_input((*self.batch, *[(n + 1) // 2 for n in self.static]))
        self.emit(ops.Stack(), smaller, self.value)
        self.value = einsum(
            self.builder, [self.value], [tuple(range(rank + 1))], tuple(range(1, rank + 1))
        )
        self.emit(ops.Concatenate(lead), self.value)


def check_random_program(seed, batch, dtype):
    """Return False if the program has grown too large for the interpreter."""
    drawn = RandomProgram(seed)
    executable = runtime.Executable(drawn.builder.finish(drawn.value))
    plan = executable.plan
    if plan.region is None:
        return False
    torch.manual_seed(seed)
    inputs = []
    for number, value in enumerate(plan.program.inputs):
        shape = with_batch(plan.program.shapes[value], batch)
        needs = number == 1 or drawn.random.random() < 0.7
        inputs.append(torch.randn(shape, dtype=torch.float64, requires_grad=needs))
    assert batch_axes(plan.program.shapes[plan.program.output]) == (0,) * len(drawn.batch)
    check_plan(executable, inputs, lambda *tensors: runtime.run(executable, tensors), dtype)
    return True


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 2, 5, 16, 17, 41]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_random_programs_match_their_steps_in_torch(seed, batch, dtype):
    assume(check_random_program(seed, batch, dtype))


@pytest.mark.parametrize("batch", [1, 2, 19])
@pytest.mark.parametrize("weight_axes", [(2, 3), (3, 2)])
def test_sums_that_are_longer_than_one_block(batch, weight_axes):
    builder = Builder()
    x, y, w = [builder.add_input(shape) for shape in [(BATCH, 20, 300), (BATCH, 300), (300, 300)]]
    rows = einsum(builder, [x, w], [(0, 1, 2), weight_axes], (0, 1, 3))
    rows = builder.one(ops.WithNumber("+", 1.0), rows)
    plan = runtime.Executable(
        builder.finish(einsum(builder, [rows, y], [(0, 1, 2), (0, 2)], (0, 1)))
    )
    order = [label - 2 for label in weight_axes]
    shapes = [(batch, 20, 300), (batch, 300), (300, 300)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    check_plan(plan, inputs, lambda x, y, w: ((x @ w.permute(order) + 1) * y[:, None]).sum(2))


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_long_product_leaves_the_range_of_floats_and_comes_back(scale):
    model = tn.models.MPS(60, 2, 3, init_method="canonical")
    cores = [
        core.detach() * (scale if i < 30 else 1 / scale) for i, core in enumerate(model.tensors)
    ]
    scaled = tn.models.MPS(tensors=cores)
    assert_near(scaled.inner(scaled), model.inner(model), 1e-4)
    assert_near(scaled.norm(log_scale=True) + 1, model.norm(log_scale=True) + 1, 1e-4)


def test_gradients_are_the_same_on_any_number_of_threads():
    model = tn.models.Tree([8, 4, 2, 1], [[6, 6, 6]] * 4).double()
    x = torch.rand(999, 16, 6).double()
    threads, grads = torch.get_num_threads(), []
    for forward, backward in [(1, 1), (2, 2), (1, 2), (2, 1)]:
        torch.set_num_threads(forward)
        output = model(x).square().sum()
        torch.set_num_threads(backward)
        grads += torch.autograd.grad(output, list(model.parameters()))
    torch.set_num_threads(threads)
    for grad in grads[1:]:
        assert_near(grad, grads[0])


def test_weights_of_another_size_never_reach_the_compiled_loop():
    model = tn.models.Tree([2, 1], [[2, 2, 3], [3, 3, 4]])
    x, weights = torch.rand(5, 4, 2), dict(model.named_parameters())
    model(x)
    with pytest.raises(RuntimeError, match="split"):
        torch.func.functional_call(model, {name: w[:-1] for name, w in weights.items()}, (x,))


@pytest.mark.parametrize("batch", [1, 19])
def test_a_deep_tree_is_rescaled_layer_by_layer(batch):
    model = tn.models.Tree([64, 32, 16, 8, 4, 2, 1], [[2, 2, 2]] * 7, dtype=torch.float64)
    x = torch.rand(batch, 128, 2, dtype=torch.float64, requires_grad=True)
    x.data[..., 0] = 1.5
    below, wanted = x, [x, model.weights_0]
    for layer in model.layers:
        cores = torch.stack([node.tensor for node in layer])
        below = torch.einsum("bni,bnj,nijk->bnk", below[:, ::2], below[:, 1::2], cores)
    expected = below[:, 0]
    grads = torch.autograd.grad(expected.sum(), wanted)
    for output in (model(x), torch.func.vmap(model)(x[None])[0]):
        assert_near(output, expected)
        for grad, reference in zip(torch.autograd.grad(output.sum(), wanted), grads, strict=True):
            assert_near(grad, reference)
