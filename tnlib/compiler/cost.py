"""Every estimate of time, and every threshold that chooses between two ways to one result.

Times are in flops of one thread, unless they are called cycles. The figures come from a CPU with
AVX2. A wrong one costs time, and never changes a result by more than rounding.
"""

from collections.abc import Iterable, Sequence

from tnlib.compiler.ir import BATCH, Shape, Step, numel
from tnlib.compiler.layouts import ChainLayout

FLOPS_PER_ELEMENT = 30  # Writing one element takes about as long as this much arithmetic.
FLOPS_PER_CALL = 500_000  # And so does one call of torch.
FLOPS_PER_CYCLE = 25
CALLS_PER_STEP = 3  # With its views. Starting the interpreter takes as long as two steps.

# The passes.
MOST_FACTORS = 8  # A product of more has its exponent split off, and then counts as one.
MOST_IDLE_BONDS = 6  # Of size 1, on one value. A tensor can have 16 axes on some devices.
MOST_SEARCHED_OPERANDS = 8  # Around a hyperedge. Trying all orders takes 3**operands steps.
MOST_REGROUPED_PIECES = 2 * 10**7
FEWEST_CHAIN_SITES = 4  # Fewer are as fast in pairwise steps.
MOST_PASSTHROUGHS = 8  # More pieces are cheaper through one split of the weights.
FEWEST_BATCHED_STEPS = 4
MOST_BATCHED_ELEMENTS = 100_000  # Beyond this, a step's own work outweighs the cost of its call.
MOST_BROADCAST_SUM = 16  # Up to this length, broadcasting beats many matrix-vector products.
FEWEST_FUSED_STEPS = 2
# Bytecode is written from the address of every element of one sample. That pays for a few million
# elements, or for more if they are spread over many small steps.
MOST_CELLS, MOST_CELLS_PER_STEP = 1 << 22, 1 << 14

# The kernels. Waking a thread for less than this costs more than it saves.
MULTIPLY_ADDS_PER_THREAD, CYCLES_PER_THREAD = 400_000, 60_000
# The portable chain's tree does bond times the arithmetic of its loop, and keeps a matrix for each
# site and sample, but launches log(sites) kernels. It wins while batch * bond**2 stays below these,
# times the number of cores that it merges.
TREE_LIMIT_ON_CPU, TREE_LIMIT = 4_000, 250_000
SHORTEST_FOR_FUSED_ATTENTION = 32
MOST_RING_STATES = 2**24
EXPANSIONS_PER_THREAD = 15_000
MOST_KEPT_ELEMENTS = 2**21  # Without compiled code, a plan measures up to this many at once.
WIDEST_FOR_TRITON = 64  # Wider cores fit neither the registers, nor every GPU's shared memory.
CYCLES_PER_TILE, CYCLES_PER_PACKING = 20, 100
CACHED_CELLS, CYCLES_PER_UNCACHED_CELL = 1 << 17, 1.5


def in_torch(steps: Iterable[Step], batch: int = BATCH) -> int:
    """Return how long some steps take, one call after another."""
    return sum(
        step.op.flops(step, batch)
        + FLOPS_PER_ELEMENT * step.op.traffic(step, batch)
        + FLOPS_PER_CALL * step.op.n_calls
        for step in steps
    )


def of_pair(all_sizes: Shape, result: Shape) -> int:
    """Return how long a product of two operands takes, from the sizes of all their labels."""
    return 2 * numel(all_sizes) + FLOPS_PER_ELEMENT * numel(result)


def work_in_torch(steps: Sequence[Step], batch: int) -> int:
    """Like ``in_torch`` without the calls. Scratch counts too, and moving data counts twice."""
    scratch = sum(numel(shape, batch) for step in steps for shape in step.op.scratch(step))
    work = in_torch(steps, batch) - FLOPS_PER_CALL * len(steps) + FLOPS_PER_ELEMENT * scratch
    return 2 * work - sum(step.op.flops(step, batch) for step in steps)


def interpreter_wins(cycles: float, work: float, n_steps: int, n_inputs: int) -> bool:
    """Return whether the interpreter beats torch, which takes ``work`` beside its calls."""
    n_calls_saved = CALLS_PER_STEP * (n_steps - 2) - n_inputs / 8
    return FLOPS_PER_CYCLE * cycles < FLOPS_PER_CALL * n_calls_saved + work


def onednn_pays(m: int, k: int, n: int) -> bool:
    """Return whether ``(m, k) @ (k, n)`` is large enough to outweigh oneDNN's packing and its call."""
    return m * k * n >= 8_000_000 and min(m, k, n) >= 32


def gauge_pays(n_inputs: int, rank: int) -> bool:
    """Return whether skipping an identity block of a factor saves what reordering the inputs takes."""
    return 2 * rank**2 >= FLOPS_PER_ELEMENT * (n_inputs + rank)


def cores_to_merge(phys: int, n_sites: int, batch: int) -> int:
    """Return how many cores the tree merges: while they take no more room than the samples' matrices."""
    return next((it for it in (4, 2) if it <= n_sites and phys**it <= min(2 * batch, 128)), 1)


def fits_triton(layout: ChainLayout) -> bool:
    """Return whether the chain is open, and small enough for the kernel's registers, grid and tables."""
    counts = [
        len(layout.segments),
        layout.most_phys,
        *[max(it.shape, default=1) for it in layout.passthroughs],
    ]
    is_small = max(counts) < 2**16 and max(sum(layout.sizes), layout.n_columns) < 2**31
    return layout.most_rows == 1 and layout.widest <= WIDEST_FOR_TRITON and is_small


def carrying_on_gpu(bond: int, phys: int, n_vectors: int) -> tuple[int, int, int, int]:
    """Return a program's samples and warps, how many sites it loads ahead, and its unrolled features."""
    is_alone = n_vectors * bond**2 <= 2**21
    warps = bond**2 // 256 if is_alone else bond // 8
    return 1 if is_alone else 16, min(warps, 16), 1, phys * (phys <= 4)


def parts_on_gpu(n_programs: int, batch: int) -> int:
    """Return into how many parts to cut a batch, so that a sum over it keeps a GPU busy."""
    return max(1, min(2048 // n_programs, batch // 128))


def shares_by_segment(work: Sequence[int], batch: int, n_vectors: int, threads: int) -> bool:
    """Return whether threads should take whole segments of a chain before they cut the batch.

    Threads that share a segment each need a copy of its gradient, which matters unless it is small.
    """
    is_even = threads % len(work) == 0 and (max(work) <= 1.25 * min(work) or n_vectors == 1)
    return is_even and (n_vectors < threads or sum(work) > 16 * batch)


def scalar_cycles(m: int, n: int, k: int) -> int:
    """Return how long the interpreter takes for ``(m, k) @ (k, n)``, one number at a time."""
    return CYCLES_PER_TILE + m * k * (8 + 2 * n)


def lanes_cycles(m: int, n: int, k: int, n_tiles: int) -> int:
    """The same where every entry is a vector. One multiply-add of vectors counts as one cycle."""
    return m * n * (k + 2) + n_tiles * (2 * k + CYCLES_PER_TILE)


def column_cycles(m: int, k: int, n_tiles: int) -> int:
    """The same for numbers times one column of vectors."""
    return max(m, 4) * k + n_tiles * CYCLES_PER_TILE + 2 * m


def packing_cycles(k: int, width: int, is_consecutive: bool) -> int:
    """Return what it adds to pack ``width`` columns of numbers into that column."""
    return CYCLES_PER_PACKING + k * (2 if is_consecutive else 4 + 2 * width)


def unpacking_cycles(m: int, width: int) -> int:
    """Return what it adds to scatter the result to columns that are not consecutive."""
    return m * (6 + 2 * width)
