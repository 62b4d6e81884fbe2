"""Orders contractions that sum a label over three or more operands.

opt_einsum's searches do badly there. The greedy one multiplies factors that share only such a
label, which doubles their size each time, and the exhaustive one misjudges when it is summed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from tnlib.compiler import cost
from tnlib.compiler.ir import Labels

Merges = Sequence[tuple[int, int]]
_Operands = dict[int, frozenset[int]]  # The labels of each group, by one of its operands.


def has_hyperedge(inputs: Sequence[Labels], output: Labels) -> bool:
    n_uses = Counter(label for labels in inputs for label in labels)
    return any(count > 2 and label not in output for label, count in n_uses.items())


def eliminate(inputs: Sequence[Labels], output: Labels, sizes: dict[int, int]) -> Merges:
    """Variable elimination: again and again, join the operands of the label that is cheapest to sum."""
    live, users = dict(enumerate(map(frozenset, inputs))), defaultdict(set)
    for operand, labels in live.items():
        for label in labels:
            users[label].add(operand)
    logs = {label: math.log(size or 1) for label, size in sizes.items()}

    def width(label: int) -> float:
        return sum(map(logs.__getitem__, _union(live[it] for it in users[label])))

    widths, merges = {it: width(it) for it in users if it not in output}, list[tuple[int, int]]()
    while widths and len(live) > cost.MOST_SEARCHED_OPERANDS:
        members = frozenset(users[min(widths, key=widths.__getitem__)])
        bucket = {operand: live.pop(operand) for operand in sorted(members)}
        labels, first = _union(bucket.values()), min(members)
        live[first] = frozenset(it for it in labels if it in output or not users[it] <= members)
        merges += _joined(bucket, live[first], sizes)
        for label in labels:
            users[label] = users[label] - members | {first}
        widths.update({label: width(label) for label in live[first] if label in widths})
        for label in labels - live[first]:
            del widths[label]
    return [*merges, *_joined(live, frozenset(output), sizes)]


def _union(sets: Iterable[frozenset[int]]) -> frozenset[int]:
    return frozenset[int]().union(*sets)


def _joined(operands: _Operands, kept: frozenset[int], sizes: dict[int, int]) -> Merges:
    """Return the cheapest way to join a few operands. Of more, like and small ones go first."""
    operands, merges = dict(operands), []
    if len(operands) > cost.MOST_SEARCHED_OPERANDS:
        firsts: dict[frozenset[int], int] = {}
        merges = [(firsts.setdefault(labels, it), it) for it, labels in operands.items()]
        operands = {it: labels for labels, it in firsts.items()}
    while len(operands) > cost.MOST_SEARCHED_OPERANDS:
        i, j, *_ = sorted(operands, key=lambda it: math.prod(sizes[k] for k in operands[it]))
        operands[i] |= operands.pop(j)
        merges.append((i, j))
    return [*merges, *_cheapest(operands, kept, sizes)]


def _cheapest(operands: _Operands, kept: frozenset[int], sizes: dict[int, int]) -> Merges:
    """Try all orders, by dynamic programming over the subsets of the operands."""
    if len(operands) < 3:
        return list(combinations(operands, 2))
    labels, best = {}, dict[frozenset[int], tuple[int, Merges]]()
    for count in range(1, len(operands) + 1):
        for first, *others in combinations(operands, count):
            group = frozenset([first, *others])
            needed = kept.union(*[operands[it] for it in operands.keys() - group])
            labels[group] = _union(operands[it] for it in group) & needed
            result, options = tuple([sizes[label] for label in labels[group]]), []
            for part in (it for n in range(1, count) for it in combinations(others, n)):
                a, b = group.difference(part), frozenset(part)
                step = cost.of_pair(tuple([sizes[it] for it in labels[a] | labels[b]]), result)
                merges = [*best[a][1], *best[b][1], (first, part[0])]
                options.append((best[a][0] + best[b][0] + step, merges))
            best[group] = min(options, default=(0, []))
    return best[frozenset(operands)][1]
