"""The baseline for text: a fused nn.LSTM with AdamW, clipping, carried state, and a cosine schedule that fits its time.

It prints its loss on the validation text, read as one stream, and its speed.
"""

import argparse
import itertools
import json
import math
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from growable.training.device import select_dtype

OPTIONS = {"seconds": 60.0, "width": 256, "layers": 1, "batch": 64, "window": 32, "lr": 8e-3, "dropout": 0.0, "seed": 0}
EMBEDDING_SIZE, WARMUP_STEPS = 64, 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2, metavar="FILE", help="for training, and for validation")
    parser.add_argument("--autocast", action="store_true", help="bf16, if the CPU supports it")
    for name, default in OPTIONS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    if args.autocast and select_dtype("auto", torch.device("cpu")) != torch.bfloat16:
        print("--autocast is ignored: this CPU has no bf16 instructions, so the baseline uses fp32.", file=sys.stderr)
        args.autocast = False
    torch.manual_seed(args.seed)

    texts = [file.read_text(encoding="utf-8") for file in args.files]
    points = torch.frombuffer(bytearray("".join(texts).encode("utf-32-le")), dtype=torch.int32)
    symbols, ids = points.unique(return_inverse=True)
    training, validation = ids.split(list(map(len, texts)))
    lstm = nn.LSTM(EMBEDDING_SIZE, args.width, args.layers, dropout=args.dropout * (args.layers > 1))
    embedding, head = (
        nn.Embedding(len(symbols), EMBEDDING_SIZE),
        nn.Sequential(nn.Dropout(args.dropout), nn.Linear(args.width, len(symbols))),
    )
    model = nn.ModuleList([embedding, lstm, head])

    def compute_loss(block, state):
        outputs, state = lstm(embedding(block[:-1]), state)
        return cross_entropy(head(outputs).float().flatten(0, 1), block[1:].flatten()), [x.detach() for x in state]

    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    indices = torch.arange(args.window + 1)[:, None] + torch.arange(args.batch) * (len(training) // args.batch)
    state, start_time = None, time.perf_counter()
    for step in itertools.count():
        if (seconds := time.perf_counter() - start_time) >= args.seconds:
            break
        cosine_factor = math.cos(math.pi / 2 * seconds / args.seconds) ** 2
        optimizer.param_groups[0]["lr"] = args.lr * cosine_factor * min(1, (step + 1) / WARMUP_STEPS)
        with torch.autocast("cpu", torch.bfloat16, args.autocast):
            loss, state = compute_loss(training[(indices + step * args.window) % len(training)], state)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.eval().requires_grad_(False)
    state, nats = None, 0.0
    for start in range(0, len(validation) - 1, 4096):
        loss, state = compute_loss(block := validation[start : start + 4097, None], state)
        nats += float(loss) * (len(block) - 1)
    speed = step * args.batch * args.window / seconds
    print(json.dumps({"nats_per_char": nats / (len(validation) - 1), "chars_per_second": speed}))


if __name__ == "__main__":
    main()
