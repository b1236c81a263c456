"""Training loops for the models of `tests.support.models`."""

import copy
import gc
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support.models import MODELS, generate_waves


@contextmanager
def search_only_new_objects():
    """Hide older objects from each edit's search for optimizers, whose cost is linear in the size of the heap."""
    without_unfreezing = SimpleNamespace(**vars(gc) | {"get_freeze_count": lambda: 0, "unfreeze": lambda: None})
    gc.freeze()
    try:
        with mock.patch("growable.nn.owners.gc", without_unfreezing):
            yield
    finally:
        gc.unfreeze()


def compute_output(model, *args):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(*args)


def compute_relative_change(before, after):
    return float((after - before).norm() / before.norm())


def train_model(model, optimizers, steps=1, inputs=None):
    for _ in range(steps):
        model.zero_grad()
        batch = generate_waves() if inputs is None else inputs
        predicted = model.train()(batch).reshape(len(batch), -1)
        loss = (predicted - batch.flatten(1)[:, -1:]).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    return loss  # with its graph, as a user's loop has it


def create_trained_model(name, steps=3):
    model = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, optimizer, train_model(model, [optimizer], steps)
