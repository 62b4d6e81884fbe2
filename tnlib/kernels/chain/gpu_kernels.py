"""The Triton programs of the chain kernel. ``gpu.py`` prepares their arguments.

One program carries a block of samples through one segment. A row of ``sites`` is a core's offset, its
first feature column, ``n_in``, ``phys``, ``n_out``, and the row at which its incoming state is
saved. A row of ``segments`` is its first site, its last, whether it is mirrored, and its first column
of the ends. Masks make every bond fit ``BOND``. Products ask for IEEE precision, so neither TF32
nor autocast reaches them.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _site(sites, s):
    row = sites + 6 * s
    return (
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(row + 4),
        tl.load(row + 5),
    )


@triton.jit
def _slice(offset, i, n_in, phys, n_out, mirrored, BOND: tl.constexpr):
    """Return the positions and the mask of a core's ``(in, out)`` matrix for feature ``i``."""
    ins, outs = tl.arange(0, BOND)[:, None], tl.arange(0, BOND)[None, :]
    at = tl.where(mirrored != 0, (outs * phys + i) * n_in + ins, (ins * phys + i) * n_out + outs)
    return offset + at, (ins < n_in) & (outs < n_out)


@triton.jit
def _feature(x, samples, live, n_columns, column, i):
    """A boundary vector has column -1, and the feature 1. The interpreter needs vectors in masks."""
    return tl.load(
        x + samples * n_columns + column + i, mask=live & (column + 0 * samples >= 0), other=1.0
    )


@triton.jit
def forward(
    weights, x, ends, exponents, saved, found, sites, segments, batch, n_columns, n_ends, n_segments,
    KEEP: tl.constexpr, BLOCK: tl.constexpr, BOND: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(1)
    samples = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, lanes = samples < batch, tl.arange(0, BOND)[None, :]
    s = tl.load(segments + 4 * segment)
    last = tl.load(segments + 4 * segment + 1)
    mirrored = tl.load(segments + 4 * segment + 2)
    state = tl.where(live[:, None] & (lanes == 0), 1.0, 0.0)
    total = tl.zeros([BLOCK], tl.int32)
    # Each sample's magnitudes. The zeros of a boundary vector are no results.
    least = tl.full([BLOCK], float("inf"), tl.float32)
    smallest = tl.full([BLOCK], float("inf"), tl.float32)
    largest = tl.zeros([BLOCK], tl.float32)
    while s < last:
        offset, column, n_in, phys, n_out, row = _site(sites, s)
        if KEEP:
            tl.store(
                saved + (row + lanes) * batch + samples[:, None],
                state,
                mask=live[:, None] & (lanes < n_in),
            )
        new = tl.zeros([BLOCK, BOND], tl.float32)
        i = phys * 0
        while i < phys:
            at, inside = _slice(offset, i, n_in, phys, n_out, mirrored, BOND)
            scaled = state * _feature(x, samples, live, n_columns, column, i)[:, None]
            new += tl.dot(
                scaled, tl.load(weights + at, mask=inside, other=0.0), input_precision="ieee"
            )
            i += 1
        size = tl.abs(new)
        counts = (lanes < n_out) & ((size > 0) | (column + 0 * lanes >= 0))
        least = tl.minimum(least, tl.min(tl.where(counts, size, float("inf")), 1))
        smallest = tl.minimum(smallest, tl.min(tl.where(size > 0, size, float("inf")), 1))
        top = tl.max(size, 1)
        largest = tl.maximum(largest, top)
        # Scale each sample's largest entry into [1, 2), by the bits of its exponent.
        field = (top.to(tl.int32, bitcast=True) >> 23) & 255
        field = tl.minimum(tl.where(field == 0, 127, field), 253)
        scale = ((254 - field) << 23).to(tl.float32, bitcast=True)
        state, total = new * scale[:, None], total + field - 127
        if KEEP:
            tl.store(saved + (row + n_in) * batch + samples, scale, mask=live)
        s += 1
    at = samples[:, None] * n_ends + tl.load(segments + 4 * segment + 3) + lanes
    tl.store(ends + at, state, mask=live[:, None] & (lanes < tl.load(sites + 6 * last - 2)))
    tl.store(exponents + samples * n_segments + segment, total.to(tl.float32), mask=live)
    tl.store(found + samples * n_segments + segment, least, mask=live)
    tl.store(found + (batch + samples) * n_segments + segment, smallest, mask=live)
    tl.store(found + (2 * batch + samples) * n_segments + segment, largest, mask=live)


@triton.jit
def backward(
    weights, x, grad_ends, saved, grad_weights, grad_x, sites, segments, batch, n_columns, n_ends,
    FOR_WEIGHTS: tl.constexpr, FOR_X: tl.constexpr, BLOCK: tl.constexpr, BOND: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(1)
    samples = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, lanes = samples < batch, tl.arange(0, BOND)[None, :]
    first = tl.load(segments + 4 * segment)
    s = tl.load(segments + 4 * segment + 1)
    mirrored = tl.load(segments + 4 * segment + 2)
    ends = grad_ends + samples[:, None] * n_ends + tl.load(segments + 4 * segment + 3) + lanes
    grad = tl.load(ends, mask=live[:, None] & (lanes < tl.load(sites + 6 * s - 2)), other=0.0)
    while s > first:
        s -= 1
        offset, column, n_in, phys, n_out, row = _site(sites, s)
        grad *= tl.load(saved + (row + n_in) * batch + samples, mask=live, other=0.0)[:, None]
        state = tl.load(
            saved + (row + lanes) * batch + samples[:, None],
            mask=live[:, None] & (lanes < n_in),
            other=0.0,
        )
        new = tl.zeros([BLOCK, BOND], tl.float32)
        i = phys * 0
        while i < phys:
            at, inside = _slice(offset, i, n_in, phys, n_out, mirrored, BOND)
            feature = _feature(x, samples, live, n_columns, column, i)[:, None]
            back = tl.dot(
                grad,
                tl.trans(tl.load(weights + at, mask=inside, other=0.0)),
                input_precision="ieee",
            )
            new += back * feature
            if FOR_X:
                tl.store(
                    grad_x + samples * n_columns + column + i,
                    tl.sum(back * state, 1),
                    mask=live & (column + 0 * samples >= 0),
                )
            if FOR_WEIGHTS:
                core = tl.dot(tl.trans(state * feature), grad, input_precision="ieee")
                tl.atomic_add(grad_weights + at, core, mask=inside, sem="relaxed")
            i += 1
        grad = new
