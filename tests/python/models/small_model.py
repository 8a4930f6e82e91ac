"""A small model, and a check that it trains as it would in one process."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss
from torch.testing import assert_close

WIDTH = 10
BATCH = 12
STEPS = 3


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_block():
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH))


def make_model(seed=0, blocks=2):
    torch.manual_seed(seed)
    return nn.Sequential(*(make_block() for _ in range(blocks)))


def make_batch(step):
    return seeded(2 * step, BATCH, WIDTH), seeded(2 * step + 1, BATCH, WIDTH)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_state(model, oracle):
    for actual, expected in zip(model.parameters(), oracle.parameters(), strict=True):
        assert_close(whole(actual.grad), expected.grad)
        assert_close(whole(actual), expected)


def assert_trains_like_one_process(model, part=0, parts=1, loss_scale=1.0):
    """`model` sees one part of each batch, and the oracle all of it."""
    oracle = make_model()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, oracle)]
    for step in range(STEPS):
        inputs, targets = make_batch(step)
        mse_loss(model(inputs.chunk(parts)[part]), targets.chunk(parts)[part]).backward()
        (mse_loss(oracle(inputs), targets) * loss_scale).backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_same_state(model, oracle)
        for optimizer in optimizers:
            optimizer.zero_grad()
