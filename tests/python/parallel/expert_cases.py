"""Seeded inputs for dispatch and combine, and their results in a single process."""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16]


@dataclass
class Case:
    experts: int
    options: dict
    xs: list
    ids: list
    masks: list
    weights: list

    def active_ids(self, rank):
        """With a column for each shared expert."""
        ids, mask = self.ids[rank], self.masks[rank]
        if mask is not None:
            ids = np.where(mask if mask.ndim == 2 else mask[:, None], ids, -1)
        shared = self.experts + np.arange(self.options.get("shared_experts", 0))
        return np.hstack([ids, np.where((ids >= 0).any(1, keepdims=True), shared, -1)])


def make_case(seed, size, *, experts=None, k=None, tokens=None, hidden=None, plain=False):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    shared = 0 if plain else rng.randint(0, min(2, size - 1))
    shared_ranks = shared * rng.randint(1, (size - 1) // shared) if shared else 0
    replicas = 1 if plain else rng.randint(1, min(3, size - shared_ranks))
    options = {"replicas": replicas, "shared_experts": shared, "shared_expert_ranks": shared_ranks}
    experts, k = experts or rng.choice([1, 3, 8, 33]), k or rng.randint(1, 8)
    hidden = hidden or rng.choice([1, 7, 129, 1000, 40_000])
    dtype, one_expert = rng.choice(DTYPES), not plain and rng.random() < 0.2
    case = Case(experts, options, [], [], [], [])
    for _ in range(size):
        count = tokens or rng.choice([0, 1, 5, min(300, 200_000 // hidden)])
        wide = generator.standard_normal((count, hidden * 2), np.float32).astype(dtype)
        case.xs.append(wide[:, ::2] if rng.random() < 0.3 else wide[:, :hidden].copy())
        lowest = experts - 1 if one_expert else 0 if plain else -1
        ids = generator.integers(lowest, experts, (count, k))
        case.ids.append(ids.astype(rng.choice([np.int32, np.int64])))
        shape = None if plain else rng.choice([None, (count,), (count, k)])
        case.masks.append(shape and generator.random(shape) < 0.7)
        case.weights.append(generator.random((count, k)).astype(rng.choice(DTYPES)))
    return case


def run_expert(expert, rows):
    return (rows.astype(np.float32) * np.float32(1 + expert / 7) + expert).astype(rows.dtype)


def run_experts(batch):
    pieces = np.split(batch.rows, np.cumsum(batch.counts)[:-1])
    outputs = [run_expert(*pair) for pair in zip(batch.local_experts, pieces, strict=False)]
    return np.concatenate(outputs) if outputs else batch.rows


def expected_result(x, ids, weights, on_wire=lambda rows: rows):
    shared = np.ones((len(x), ids.shape[1] - weights.shape[1]), np.float32)
    weights = np.hstack([weights.astype(np.float32), shared])
    total = np.zeros(x.shape, np.float32)
    for column in range(ids.shape[1]):
        for expert in set(ids[:, column].tolist()) - {-1}:
            chosen = ids[:, column] == expert
            outputs = on_wire(run_expert(expert, on_wire(x[chosen])))
            total[chosen] += weights[chosen, column, None] * outputs.astype(np.float32)
    return total.astype(x.dtype)
