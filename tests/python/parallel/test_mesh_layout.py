"""The arithmetic of a mesh, against Megatron-LM's documented groups and its own generator."""

import ast
import itertools
import math
import random
import re
import typing
from pathlib import Path

import pytest

from closeranks._native import RankLayout
from clusters import missing

MEGATRON = Path(__file__).parents[3] / "build/megatron/megatron/core/parallel_state.py"
DENSE = ("tp", "cp", "dp", "pp")
EXPERT = ("etp", "ep", "edp", "pp")

PAIRS = [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11], [12, 13], [14, 15]]
TWO_APART = [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]]
FOUR_APART = [[0, 4], [1, 5], [2, 6], [3, 7], [8, 12], [9, 13], [10, 14], [11, 15]]
FOURS = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]
THREE_WAYS = {"tp": 2, "cp": 2, "pp": 2}
KNOWN = [
    (16, {"tp": 2, "pp": 4}, "tp", PAIRS),
    (16, {"tp": 2, "pp": 4}, "dp", TWO_APART),
    (16, {"tp": 2, "pp": 4}, "pp", [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]]),
    (24, {"tp": 2, "pp": 4}, "dp", [[r, r + 2, r + 4] for r in (0, 1, 6, 7, 12, 13, 18, 19)]),
    (8, {"tp": 2, "pp": 2, "order": "tp-pp-dp"}, "dp", FOUR_APART[:4]),
    (16, THREE_WAYS, "tp", PAIRS),
    (16, THREE_WAYS, "cp", TWO_APART),
    (16, THREE_WAYS, "dp", FOUR_APART),
    (16, THREE_WAYS, "dp-cp", [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 12, 14], [9, 11, 13, 15]]),
    (16, THREE_WAYS, "pp", [[r, r + 8] for r in range(8)]),
    (16, THREE_WAYS | {"etp": 2, "ep": 2}, "etp", PAIRS),
    (16, THREE_WAYS | {"etp": 2, "ep": 2}, "ep", TWO_APART),
    (16, THREE_WAYS | {"etp": 2, "ep": 2}, "etp-ep", FOURS),
    (16, THREE_WAYS | {"etp": 2, "ep": 2}, "edp", FOUR_APART),
    (16, THREE_WAYS | {"etp": 1, "ep": 4}, "etp", [[r] for r in range(16)]),
    (16, THREE_WAYS | {"etp": 1, "ep": 4}, "ep", FOURS),
    (16, THREE_WAYS | {"etp": 1, "ep": 4}, "edp", FOUR_APART),
]


@pytest.mark.parametrize(("size", "choices", "axes", "groups"), KNOWN)
def test_known_groups(size, choices, axes, groups):
    layout = RankLayout(choices, size)
    assert layout.groups(layout.partition_along(axes)) == groups


@pytest.fixture
def rank_generator():
    """Megatron's class, run from its installed source. Importing the package takes far more."""
    if not MEGATRON.exists():
        missing("megatron-core is not installed: make build/megatron/.ready")
    module = ast.parse(MEGATRON.read_text())
    wanted = ("RankGenerator", "generate_masked_orthogonal_rank_groups")
    module.body = [node for node in module.body if getattr(node, "name", None) in wanted]
    names = dict(vars(typing))
    exec(compile(module, str(MEGATRON), "exec"), names)
    return names["RankGenerator"]


def random_choices(generator):
    """Deals the same prime factors to the axes of each grid."""
    primes = generator.choices([2, 2, 2, 3, 3, 5], k=generator.randint(0, 5))
    pp = primes.pop() if primes and generator.random() < 0.6 else 1
    extents = dict.fromkeys(DENSE + EXPERT, 1) | {"pp": pp}
    for grid, prime in itertools.product((DENSE, EXPERT), primes):
        extents[generator.choice(grid[:3])] *= prime
    order = ["tp", "cp", "ep", "dp", "pp"]
    if generator.random() < 0.75:
        generator.shuffle(order)
    if generator.random() < 0.3:
        order = [n for n in order if max(extents[n], extents.get("e" + n, 1)) > 1] or ["dp"]
    return math.prod(primes) * pp, extents, "-".join(order)


def test_random_layouts_equal_megatrons(rank_generator):
    generator = random.Random(5)
    compared, refused = set(), 0
    while len(compared) < 200:
        size, extents, order = random_choices(generator)
        tp, cp, dp, pp, etp, ep, edp = extents.values()
        dense = rank_generator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order=order)
        expert = rank_generator(tp=etp, ep=ep, dp=edp, pp=pp, cp=1, order=order)
        choices = {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp, "order": order}
        same_pipelines = dense.get_ranks("pp") == expert.get_ranks("pp")
        if not (same_pipelines and (order.endswith("pp") or pp == 1 or dp == edp)):
            with pytest.raises(ValueError, match="pp"):
                RankLayout(choices, size)
            refused += 1
            continue

        layout = RankLayout(choices, size)
        partitions = {}
        for grid, oracle in ((DENSE, dense), (EXPERT, expert)):
            for count in range(1, 5):
                for names in itertools.combinations(grid, count):
                    axes = "-".join(generator.sample(names, count))
                    expected = oracle.get_ranks(axes.replace("etp", "tp").replace("edp", "dp"))
                    partition = layout.partition_along(axes)
                    assert layout.groups(partition) == expected, (size, choices, axes)
                    assert partitions.setdefault(str(expected), partition) == partition
        compared.add((size, *choices.values()))
    assert refused > 10


@pytest.mark.parametrize(
    ("size", "choices", "message"),
    [
        (6, {"tp": 2, "pp": 2}, "dp = ranks / (tp * cp * pp) = 6 / (2 * 1 * 2) = 6 / 4, which"),
        (8, {"ep": 3}, "edp = ranks / (etp * ep * pp) = 8 / (1 * 3 * 1) = 8 / 3, which"),
        (4, {"tp": 2, "ep": 4}, "4 / 8, which is not a whole number; etp is tp unless"),
        (4, {"tp": 2**20, "cp": 2**20, "pp": 2**20}, f"= 4 / {2**60},"),
        (4, {"tp": 0}, "tp must be from 1 to"),
        (4, {"etp": -2}, "etp must be from 1 to"),
        (4, {"order": "tp-xp-dp"}, "has 'xp', which is none of"),
        (4, {"order": "tp-dp-"}, "has '', which is none of"),
        (4, {"order": "dp-tp-dp"}, "has 'dp' twice"),
        (4, {"tp": 2, "order": "tp-pp"}, "dp is 2, but the order 'tp-pp' has no dp"),
        (4, {"etp": 2, "order": "dp"}, "etp is 2, but the order 'dp' has no tp"),
        (8, {"pp": 2, "ep": 2, "order": "ep-pp-dp"}, "dp is 4 and edp is 2"),
        (4, {"pp": 2, "ep": 2, "cp": 2, "order": "cp-pp-ep"}, "2 ranks apart for dense layers"),
    ],
)
def test_bad_shapes_are_explained(size, choices, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        RankLayout(choices, size)
