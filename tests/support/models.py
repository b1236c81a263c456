"""Models in the styles that users write. The module to edit is always named "rnn"."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WIDTH = 12
FEATURES = 3


def generate_waves(batch_size=16, timestep_count=14):
    time = torch.arange(float(timestep_count))[None, :, None] * torch.tensor([0.2, 0.7, 1.3])
    return torch.sin(time + 7 * torch.rand(batch_size, 1, FEATURES))


class Model(nn.Module):
    """`read` implements the forward pass, and `parts` become attributes."""

    def __init__(self, forward_function, rnn=None, **parts):
        super().__init__()
        self.forward_function = forward_function
        self.rnn = rnn or create_lstm()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.forward_function(self, *args, **kwargs)


def create_lstm(layer_count=2, inputs=FEATURES, kind=nn.LSTM, **options):
    return kind(inputs, WIDTH, layer_count, batch_first=True, **options)


def create_head(width_multiple=1, extra_features=0, **options):
    return nn.Linear(width_multiple * WIDTH + extra_features, 2, **options)


def forward_packed(model, inputs):
    lengths = torch.arange(len(inputs)) * 5 % (inputs.shape[1] - 1) + 2
    outputs, (h, _) = model.rnn(pack_padded_sequence(inputs, lengths, True, False))
    return model.head(
        torch.cat([pad_packed_sequence(outputs, True)[0].sum(1) / lengths[:, None].to(inputs), h[-2], h[-1]], 1)
    )


def forward_stepwise(model, inputs):
    state = None
    outputs = []
    for step in inputs.split(1, 1):
        output, state = model.rnn(step, state)
        outputs.append(model.head(output))
    return torch.cat(outputs, 1)


def forward_cells(model, inputs):
    h = c = inputs.new_zeros(len(inputs), model.rnn.hidden_size)
    upper_h = inputs.new_zeros(len(inputs), model.upper.hidden_size)
    for step in inputs.unbind(1):
        h, c = model.rnn(step, (h, c))
        upper_h = model.upper(h, upper_h)
    return model.head(upper_h)


def forward_attention(model, inputs):
    outputs = model.rnn(inputs)[0]
    return model.head((model.score(outputs).softmax(1) * outputs).sum(1))


def forward_dot_attention(model, inputs):
    outputs = model.rnn(inputs)[0]
    return model.head(torch.bmm(torch.bmm(outputs[:, -1:], outputs.mT).softmax(-1), outputs))


def forward_learned_state(model, inputs):
    return model.head(
        model.rnn(inputs, (model.h0.expand(-1, len(inputs), -1).contiguous(), model.c0.repeat(4, len(inputs), 1)))[0]
    )


def forward_halves(model, inputs):
    outputs = model.rnn(inputs)[0]
    return model.head(torch.cat([outputs[:, -1, : model.n], outputs[:, 0, model.n :]], 1))


def forward_stateful(model, inputs):
    outputs, state = model.rnn(inputs, model.state)
    model.state = tuple(part.detach() for part in state)
    return model.head(outputs)


def forward_with_training_head(model, inputs):
    outputs = model.rnn(inputs)[0]
    return model.head(outputs) + (model.extra(outputs) if model.training else 0)


class Subclass(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs)[0].flip(1)


def forward_last_step(model, inputs):
    return model.head(model.rnn(inputs)[0][:, -1])


def forward_every_step(model, inputs):
    return model.head(model.rnn(inputs)[0])


MODELS = {
    "every step": lambda: Model(forward_every_step, head=create_head()),
    "gru without biases": lambda: Model(
        forward_last_step, create_lstm(kind=nn.GRU, bias=False), head=create_head(bias=False)
    ),
    "plain rnn": lambda: Model(forward_last_step, create_lstm(kind=nn.RNN), head=create_head()),
    "mean and max": lambda: Model(
        lambda model, x: model.head(torch.cat([(y := model.rnn(x)[0]).mean(1), x[:, 0], y.amax(1)], 1)),
        head=create_head(2, FEATURES),
    ),
    "all of h_n": lambda: Model(
        lambda model, x: model.head(model.rnn(x)[1].transpose(0, 1).flatten(1)),
        create_lstm(kind=nn.GRU, bidirectional=True),
        head=create_head(4),
    ),
    "c_n": lambda: Model(lambda model, x: model.head(model.rnn(x)[1][1][0]), create_lstm(1), head=create_head()),
    "flattened": lambda: Model(lambda model, x: model.head(model.rnn(x)[0][:, -3:].mT.flatten(1)), head=create_head(3)),
    "directions added": lambda: Model(
        lambda model, x: model.head(sum(model.rnn(x)[0].chunk(2, -1))),
        create_lstm(bidirectional=True),
        head=create_head(),
    ),
    "halves": lambda: Model(forward_halves, create_lstm(1, bidirectional=True), head=create_head(2), n=WIDTH),
    "packed": lambda: Model(forward_packed, create_lstm(bidirectional=True, dropout=0.2), head=create_head(4)),
    "stepwise": lambda: Model(forward_stepwise, create_lstm(kind=nn.GRU), head=create_head()),
    "cells": lambda: Model(
        forward_cells, nn.LSTMCell(FEATURES, WIDTH), upper=nn.GRUCell(WIDTH, WIDTH), head=create_head()
    ),
    "mlp": lambda: Model(
        forward_last_step,
        head=nn.Sequential(
            nn.Dropout(), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), create_head()
        ),
    ),
    "layer norm": lambda: Model(
        forward_every_step, head=nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(), create_head())
    ),
    "another rnn": lambda: Model(
        lambda model, x: model.head(model.upper(torch.cat([x, model.rnn(x)[0]], -1))[0]),
        upper=create_lstm(1, FEATURES + WIDTH, nn.GRU, bidirectional=True),
        head=create_head(2),
    ),
    "decoder": lambda: Model(
        lambda model, x: model.head(model.decoder(x, model.rnn(x)[1])[0]), decoder=create_lstm(), head=create_head()
    ),
    "learned start": lambda: Model(
        forward_learned_state,
        create_lstm(bidirectional=True),
        head=create_head(2),
        h0=nn.Parameter(torch.randn(4, 1, WIDTH)),
        c0=nn.Parameter(torch.randn(WIDTH)),
    ),
    "projected start": lambda: Model(
        lambda model, x: model.head(
            model.rnn(x, model.start(x[:, 0]).tanh().view(len(x), 2, -1).transpose(0, 1).contiguous())[0]
        ),
        create_lstm(kind=nn.GRU),
        start=nn.Linear(FEATURES, 2 * WIDTH),
        head=create_head(),
    ),
    "own hidden_size": lambda: Model(
        lambda model, x: model.head(model.rnn(x, x.new_zeros(2, len(x), model.hidden_size))[0]),
        create_lstm(kind=nn.GRU),
        head=create_head(),
        hidden_size=WIDTH,
    ),
    "stateful": lambda: Model(forward_stateful, head=create_head(), state=tuple(torch.randn(2, 2, 16, WIDTH))),
    "attention": lambda: Model(forward_attention, score=nn.Linear(WIDTH, 1), head=create_head()),
    "dot attention": lambda: Model(forward_dot_attention, head=create_head()),
    "convolution": lambda: Model(lambda model, x: model.head(model.rnn(x)[0].mT), head=nn.Conv1d(WIDTH, 2, 3)),
    "bare weight": lambda: Model(
        lambda model, x: F.normalize(model.rnn(x)[0], dim=-1) @ model.w, w=nn.Parameter(torch.randn(WIDTH, 2))
    ),
    "only in training": lambda: Model(forward_with_training_head, head=create_head(), extra=create_head()),
    "subclass": lambda: Model(
        lambda model, x: model.head(model.rnn(x)), create_lstm(kind=Subclass), head=create_head()
    ),
}
