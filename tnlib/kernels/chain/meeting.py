"""The Numba loops that join the two arms of a layer.

A row of ``ends`` holds the first arm's ``(output, bond)`` matrix, then the second arm's vector.
"""

from tnlib.kernels.cache import cached_jit
from tnlib.kernels.matrices import Array, two_powers


@cached_jit(_nrt=False)
def forward(ends: Array, exponents: Array, outputs: Array) -> None:
    """Fill ``outputs``."""
    n_outputs = outputs.shape[1]
    bond = ends.shape[1] // (n_outputs + 1)
    for sample in range(len(ends)):
        first, second = two_powers(exponents[sample, 0] + exponents[sample, 1], ends)
        vector = ends[sample, n_outputs * bond :]
        for output in range(n_outputs):
            row, total = ends[sample, output * bond :], ends.dtype.type(0)
            for i in range(bond):
                total += row[i] * vector[i]
            outputs[sample, output] = total * first * second


@cached_jit(_nrt=False)
def backward(ends: Array, exponents: Array, grad: Array, grad_ends: Array) -> None:
    """Add to ``grad_ends``."""
    n_outputs = grad.shape[1]
    bond = ends.shape[1] // (n_outputs + 1)
    for sample in range(len(ends)):
        first, second = two_powers(exponents[sample, 0] + exponents[sample, 1], ends)
        vector = ends[sample, n_outputs * bond :]
        grad_vector = grad_ends[sample, n_outputs * bond :]
        for output in range(n_outputs):
            row, grad_row = ends[sample, output * bond :], grad_ends[sample, output * bond :]
            scaled = ends.dtype.type(grad[sample, output] * first * second)
            for i in range(bond):
                grad_row[i] += scaled * vector[i]
                grad_vector[i] += scaled * row[i]
