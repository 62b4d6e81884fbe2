"""MPSLayer beside a jitted ``jax.lax.scan``, with the batch last and Adam in the same program."""

import jax
import jax.numpy as jnp
import torch

import tnlib as tn
from tests.benchmarks.mps import SIZES, START
from tests.benchmarks.timing import medians, ratio, table, training_step


def _arm(cores, features):
    """Carry a vector through ``(site, d * bond, bond)`` cores. Nothing is rescaled."""

    def site(state, given):
        core, feature = given
        return core.T @ (feature[:, None] * state).reshape(len(core), -1), None

    start = jnp.zeros((cores.shape[2], features.shape[2])).at[0].set(1)
    return jax.lax.scan(site, start, (cores, features))[0]


def _loss(weights, halves, labels):
    left, right = map(_arm, weights[:2], halves)
    logits = jnp.einsum("lb,lor,rb->bo", left, weights[2], right)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def _adam(state, halves, labels):
    weights, means, squares, count = state
    grads, count = jax.grad(_loss)(weights, halves, labels), count + 1
    means = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, means, grads)
    squares = jax.tree.map(lambda square, grad: 0.999 * square + 0.001 * grad**2, squares, grads)
    rate = 1e-6 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    weights = jax.tree.map(lambda w, a, b: w - rate * a / (b**0.5 + 1e-8), weights, means, squares)
    return weights, means, squares, count


def _their_step(x, bond):
    batch, n, d = x.shape
    halves = [jnp.asarray(it.permute(1, 2, 0).numpy()) for it in x.chunk(2, 1)]
    cores = [torch.eye(d * bond, bond) + 1e-6 * torch.randn(n // 2, d * bond, bond) for _ in "ab"]
    weights = [jnp.asarray(it.numpy()) for it in (*cores, torch.randn(bond, 10, bond))]
    zeros = [[jnp.zeros_like(it) for it in weights] for _ in "ab"]
    state, labels = [(weights, *zeros, jnp.zeros(()))], jnp.arange(batch) % 10
    update = jax.jit(_adam, donate_argnums=0)
    return lambda: state.append(jax.block_until_ready(update(state.pop(), halves, labels)))


def speed(device):
    def rows():
        for n, d, bond, batch in SIZES:
            x = tn.embeddings.poly(torch.rand(batch, n), d - 1)
            ours = training_step(tn.models.MPSLayer(n + 1, d, 10, bond, **START), x)
            yield n, d, bond, batch, *ratio(*medians(ours, _their_step(x, bond), seconds=1))

    header = ["inputs", "d", "bond", "batch", "tnlib, ms", "JAX, ms", "ratio"]
    table(f"MPSLayer: the same step beside a scan in JAX {jax.__version__}", header, rows())
