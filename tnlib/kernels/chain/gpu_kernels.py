"""The Triton programs of the chain kernel. ``gpu.py`` prepares their arguments.

Only the states, and their gradients, must pass the sites in order. ``forward`` and ``backward`` carry
them for a block of samples through one segment, and save them as ``(site, sample, width)``. From
those, ``gradients`` serves all sites at once. No two programs add to one number, so runs repeat exactly.

A row of ``sites`` is a core's offset, its first feature column, its shape as it is stored, and whether
that is mirrored. A row of ``segments`` is its first site, its last, whether it is mirrored, its first
column of the ends, and its width. Masks make every bond fit ``BOND``. Products ask for IEEE precision,
so neither TF32 nor autocast reaches them.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))
_SCANNED = tl.constexpr(512)


@triton.jit
def _row(table, number):
    """Return the first five entries of a row. Both tables have six columns."""
    at = table + 6 * number
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def _slice(site, i, BOND: tl.constexpr):
    """Return the positions and the mask of a core's matrix for feature ``i``, as it is stored."""
    offset, _, n_rows, phys, n_columns = site
    rows, columns = tl.arange(0, BOND)[:, None], tl.arange(0, BOND)[None, :]
    at = offset + i * n_columns + (rows * phys * n_columns + columns)
    return at, (rows < n_rows) & (columns < tl.where(i < phys, n_columns, 0))


@triton.jit
def _feature(x, live, site, i):
    """``x`` points to each sample's row. A boundary vector has column -1, and the feature 1."""
    _, column, _, phys, _ = site
    is_given = tl.where((column >= 0) & (i < phys), live, False)
    return tl.load(x + column + i, mask=is_given, other=1.0)


@triton.jit
def _add_term(total, state, weights, x, live, site, i, TRANSPOSED: tl.constexpr):
    at, inside = _slice(site, i, state.shape[1])
    core, feature = tl.load(weights + at, mask=inside, other=0.0), _feature(x, live, site, i)
    if state.shape[0] == 1:
        total += core * feature
    else:
        core = tl.trans(core) if TRANSPOSED else core
        total = tl.dot(state * feature, core, total, input_precision="ieee")
    return total


@triton.jit
def _through(state, weights, x, live, site, TRANSPOSED: tl.constexpr, PHYS: tl.constexpr):
    """Multiply states by a site's matrices. ``PHYS`` is every site's number of features, or 0.

    A lone sample forms its matrix first, which need not wait for the state.
    """
    BLOCK: tl.constexpr = state.shape[0]
    BOND: tl.constexpr = state.shape[1]
    total = tl.zeros([BOND if BLOCK == 1 else BLOCK, BOND], tl.float32)
    if PHYS:
        for i in tl.static_range(PHYS):
            total = _add_term(total, state, weights, x, live, site, i, TRANSPOSED)
    else:
        for i in range(site[3]):
            total = _add_term(total, state, weights, x, live, site, i, TRANSPOSED)
    if BLOCK > 1:
        new = total
    elif TRANSPOSED:
        new = tl.sum(total * state, 1)[None, :]
    else:
        new = tl.sum(total * tl.sum(state, 0)[:, None], 0)[None, :]
    return new


@triton.jit
def _scanned(least, smallest, largest, values, counts):
    """Add values to running magnitudes. NaN counts as infinite, and a zero only where ``counts``."""
    size = tl.where(values == values, tl.abs(values), _INF)
    positive = tl.where(size > 0, size, _INF)
    least = tl.minimum(least, tl.where(counts, size, positive))
    return least, tl.minimum(smallest, positive), tl.maximum(largest, size)


@triton.jit
def _report(found, least, smallest, largest):
    tl.atomic_min(found, tl.min(least), sem="relaxed")
    tl.atomic_min(found + 1, tl.min(smallest), sem="relaxed")
    tl.atomic_max(found + 2, tl.max(largest), sem="relaxed")


@triton.jit
def _measure(found, values, count):
    """Report on this program's share of some numbers."""
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    step = (tl.num_programs(0) * tl.num_programs(1)).to(tl.int64) * _SCANNED
    least, largest = tl.full([_SCANNED], _INF, tl.float32), tl.zeros([_SCANNED], tl.float32)
    smallest = least
    for start in range(program.to(tl.int64) * _SCANNED, count, step):
        at = start + tl.arange(0, _SCANNED)
        own = tl.load(values + at, mask=at < count, other=0.0)
        least, smallest, largest = _scanned(least, smallest, largest, own, False)
    _report(found, smallest, smallest, largest)


@triton.jit
def _samples(batch, BLOCK: tl.constexpr):
    samples = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    return samples, samples < batch


@triton.jit
def _forward_through_segment(
    weights, x, states, scales, found, sites, first, last, batch, n_columns, width,
    MIRRORED: tl.constexpr, KEEP: tl.constexpr, BLOCK: tl.constexpr, BOND: tl.constexpr,
    PHYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    samples, live = _samples(batch, BLOCK)
    lanes = tl.arange(0, BOND)[None, :]
    state, total = tl.where(live & (lanes == 0), 1.0, 0.0), tl.zeros([BLOCK, 1], tl.int32)
    least, largest = tl.full(state.shape, _INF, tl.float32), tl.zeros(state.shape, tl.float32)
    smallest = least
    for s in tl.range(first, last, num_stages=STAGES):
        site, row = _row(sites, s), s * batch.to(tl.int64) + samples
        if KEEP:
            tl.store(states + row * width + lanes, state, mask=live & (lanes < width))
        new = _through(state, weights, x + samples * n_columns, live, site, MIRRORED, PHYS)
        # The zeros of a boundary vector are no results.
        counts = live & (lanes < tl.where(site[1] < 0, 0, site[2] if MIRRORED else site[4]))
        least, smallest, largest = _scanned(least, smallest, largest, new, counts)
        # Scale each sample's largest entry into [1, 2), by the bits of its exponent.
        field = (tl.max(tl.abs(new), 1)[:, None].to(tl.int32, bitcast=True) >> 23) & 255
        field = tl.minimum(tl.where(field == 0, 127, field), 253)
        scale = ((254 - field) << 23).to(tl.float32, bitcast=True)
        state, total = new * scale, total + field - 127
        if KEEP:
            tl.store(scales + row, scale, mask=live)
    _report(found, least, smallest, largest)
    return state, total


@triton.jit(do_not_specialize=["batch", "n_columns", "n_ends", "n_weights"])
def forward(
    weights, x, ends, exponents, states, scales, found, sites, segments,
    batch, n_columns, n_ends, n_weights, width,
    KEEP: tl.constexpr, BLOCK: tl.constexpr, BOND: tl.constexpr, PHYS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """``found`` gets the magnitudes of the results, of the features and of the weights."""
    first, last, mirrored, column, n_out = _row(segments, tl.program_id(1))
    given = (weights, x, states, scales, found, sites, first, last, batch, n_columns, width)
    if mirrored != 0:
        state, total = _forward_through_segment(*given, True, KEEP, BLOCK, BOND, PHYS, STAGES)
    else:
        state, total = _forward_through_segment(*given, False, KEEP, BLOCK, BOND, PHYS, STAGES)
    samples, live = _samples(batch, BLOCK)
    lanes = tl.arange(0, BOND)[None, :]
    tl.store(ends + samples * n_ends + column + lanes, state, mask=live & (lanes < n_out))
    at = samples * tl.num_programs(1) + tl.program_id(1)
    tl.store(exponents + at, total.to(tl.float32), mask=live)
    _measure(found + 3, x, batch.to(tl.int64) * n_columns)
    _measure(found + 6, weights, n_weights)


@triton.jit
def _backward_through_segment(
    grad, weights, x, scales, grads, sites, first, last, batch, n_columns, width,
    TRANSPOSED: tl.constexpr, PHYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    samples, live = _samples(batch, grad.shape[0])
    lanes = tl.arange(0, grad.shape[1])[None, :]
    for passed in tl.range(0, last - first, num_stages=STAGES):
        s = last - 1 - passed
        site, row = _row(sites, s), s * batch.to(tl.int64) + samples
        grad *= tl.load(scales + row, mask=live, other=0.0)
        tl.store(grads + row * width + lanes, grad, mask=live & (lanes < width))
        grad = _through(grad, weights, x + samples * n_columns, live, site, TRANSPOSED, PHYS)


@triton.jit(do_not_specialize=["batch", "n_columns", "n_ends"])
def backward(
    weights, x, grad_ends, scales, grads, sites, segments, batch, n_columns, n_ends, width,
    BLOCK: tl.constexpr, BOND: tl.constexpr, PHYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """``grads`` gets the gradient of each site's result, before that was scaled."""
    first, last, mirrored, column, n_out = _row(segments, tl.program_id(1))
    samples, live = _samples(batch, BLOCK)
    lanes = tl.arange(0, BOND)[None, :]
    at = samples * n_ends + column + lanes
    grad = tl.load(grad_ends + at, mask=live & (lanes < n_out), other=0.0)
    given = (grad, weights, x, scales, grads, sites, first, last, batch, n_columns, width)
    if mirrored != 0:
        _backward_through_segment(*given, False, PHYS, STAGES)
    else:
        _backward_through_segment(*given, True, PHYS, STAGES)


@triton.jit(do_not_specialize=["batch", "n_columns", "n_weights"])
def gradients(
    weights, x, states, grads, grad_weights, grad_x, sites, batch, n_columns, n_weights, width,
    FOR_WEIGHTS: tl.constexpr, FOR_X: tl.constexpr, BLOCK: tl.constexpr, BOND: tl.constexpr,
):  # fmt: skip
    """A program has one site, one feature, and a part of the batch with its own ``grad_weights``."""
    s, i, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2).to(tl.int64)
    site, lanes = _row(sites, s), tl.arange(0, BOND)[None, :]
    _, column, n_first, phys, n_last = site
    if i < phys:
        # These meet the first and the last axis of the stored core.
        firsts, lasts = states, grads
        if tl.load(sites + 6 * s + 5) != 0:
            firsts, lasts = grads, states
        at, inside = _slice(site, i, BOND)
        core, total = tl.load(weights + at, mask=inside, other=0.0), tl.zeros(at.shape, tl.float32)
        for start in range(part * BLOCK, batch, tl.num_programs(2) * BLOCK):
            samples = start + tl.arange(0, BLOCK)[:, None]
            live, rows = samples < batch, (s * batch + samples) * width + lanes
            left = tl.load(firsts + rows, mask=live & (lanes < n_first), other=0.0)
            right = tl.load(lasts + rows, mask=live & (lanes < n_last), other=0.0)
            if FOR_X:
                found = tl.sum(tl.dot(left, core, input_precision="ieee") * right, 1)[:, None]
                own = grad_x + samples * n_columns + column + i
                tl.store(own, found, mask=tl.where(column >= 0, live, False))
            if FOR_WEIGHTS:
                left *= _feature(x + samples * n_columns, live, site, i)
                total = tl.dot(tl.trans(left), right, total, input_precision="ieee")
        if FOR_WEIGHTS:
            tl.store(grad_weights + part * n_weights + at, total, mask=inside)


@triton.jit
def _both_ends(ends, exponents, samples, live, site, BOND: tl.constexpr):
    """Return the ends of two segments, and two powers of two that make their product true."""
    _, _, n_left, _, n_right = site
    lanes = tl.arange(0, BOND)[None, :]
    at = ends + samples * (n_left + n_right) + lanes
    left = tl.load(at, mask=live & (lanes < n_left), other=0.0)
    right = tl.load(at + n_left, mask=live & (lanes < n_right), other=0.0)
    total = tl.load(exponents + 2 * samples, mask=live, other=0.0)
    total += tl.load(exponents + 2 * samples + 1, mask=live, other=0.0)
    whole = tl.minimum(tl.maximum(total, -252.0), 254.0).to(tl.int32)
    first = (((whole >> 1) + 127) << 23).to(tl.float32, bitcast=True)
    second = ((whole - (whole >> 1) + 127) << 23).to(tl.float32, bitcast=True)
    return left, right, first, second


@triton.jit(do_not_specialize=["batch"])
def join(
    weights, ends, exponents, outputs, found, sites, batch, BLOCK: tl.constexpr, BOND: tl.constexpr
):
    """The epilogue, whose output core is the only site. It adds two more rows to ``found``."""
    samples, live = _samples(batch, BLOCK)
    site = _row(sites, 0)
    left, right, first, second = _both_ends(ends, exponents, samples, live, site, BOND)
    least, largest = tl.full([BLOCK, 1], _INF, tl.float32), tl.zeros([BLOCK, 1], tl.float32)
    smallest, lowest, highest = least, least, largest
    for i in range(tl.program_id(1), site[3], tl.num_programs(1)):
        at, inside = _slice(site, i, BOND)
        core = tl.load(weights + at, mask=inside, other=0.0)
        product = tl.sum(tl.dot(left, core, input_precision="ieee") * right, 1)[:, None]
        output = product * first * second
        tl.store(outputs + samples * site[3] + i, output, mask=live)
        least, smallest, largest = _scanned(least, smallest, largest, product, live)
        lowest, _, highest = _scanned(lowest, lowest, highest, output, False)
    _report(found + 9, least, smallest, largest)
    _report(found + 12, lowest, lowest, highest)


@triton.jit(do_not_specialize=["batch"])
def join_backward(
    weights, ends, exponents, grad_outputs, grad_products, grad_ends, sites, batch,
    BLOCK: tl.constexpr, BOND: tl.constexpr,
):  # fmt: skip
    samples, live = _samples(batch, BLOCK)
    site = _row(sites, 0)
    _, _, n_left, n_outputs, n_right = site
    left, right, first, second = _both_ends(ends, exponents, samples, live, site, BOND)
    grad_left, grad_right = tl.zeros_like(left), tl.zeros_like(right)
    for i in range(n_outputs):
        at, inside = _slice(site, i, BOND)
        core = tl.load(weights + at, mask=inside, other=0.0)
        grad = (
            tl.load(grad_outputs + samples * n_outputs + i, mask=live, other=0.0) * first * second
        )
        tl.store(grad_products + samples * n_outputs + i, grad, mask=live)
        grad_left = tl.dot(right * grad, tl.trans(core), grad_left, input_precision="ieee")
        grad_right = tl.dot(left * grad, core, grad_right, input_precision="ieee")
    lanes = tl.arange(0, BOND)[None, :]
    at = grad_ends + samples * (n_left + n_right) + lanes
    tl.store(at, grad_left, mask=live & (lanes < n_left))
    tl.store(at + n_left, grad_right, mask=live & (lanes < n_right))
