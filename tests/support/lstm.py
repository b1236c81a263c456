"""A `growable.LSTM` with a head, an optimizer and a scheduler."""

import torch
from torch import nn

import growable

OPTIMIZERS = [
    "SGD",
    "Adam",
    "AdamW",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ASGD",
    "Adafactor",
]


def create_training_objects(name="AdamW"):
    lstm = growable.LSTM(3, 8, 2)
    head = nn.Linear(8, 2)
    groups = [{"params": list(lstm.parameters())}, {"params": list(head.parameters()), "lr": 0.02}]
    optimizer = getattr(torch.optim, name)(groups, lr=0.01, **({"momentum": 0.9} if name == "SGD" else {}))
    return lstm, head, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [12], 0.5)


def train_lstm(lstm, head, optimizer, scheduler, steps=5):
    inputs = torch.randn(12, 16, 3, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (head(lstm(inputs)[0]) - inputs[..., :2]).square().mean()
        loss.backward()
        lstm.measure([head])
        optimizer.step()
        scheduler.step()
    return loss.item()


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
