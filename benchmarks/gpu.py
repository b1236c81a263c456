"""The real trainer on a GPU beside a plain training loop on cuDNN's nn.LSTM, and the pause for an edit."""

import argparse
import json
import sys
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks import common

WIDTHS = (128, 256, 512, 1024, 2048)
BATCH_SHAPES = ((128, 64), (1024, 64))  # sequences and window; `auto` settles on the second
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
EMBEDDING_SIZE = 128  # cuDNN's persistent kernel requires a multiple of 128
WARMUP_STEP_COUNT = 10
PAUSE_WIDTHS = (2048, 2208)  # 17.6M and 20.4M parameters


def time_cudnn(token_ids: torch.Tensor, width: int, shape: tuple[int, int], dtype: torch.dtype) -> float:
    """Return the characters per second of an eager loop with autocast, clipping and fused AdamW."""
    batch_size, window = shape
    symbol_count = int(token_ids.max()) + 1
    embedding = nn.Embedding(symbol_count, EMBEDDING_SIZE)
    lstm = nn.LSTM(EMBEDDING_SIZE, width)
    readout = nn.Linear(width, symbol_count)
    parameters = list(nn.ModuleList([embedding, lstm, readout]).cuda().parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True)
    indices = (torch.arange(window + 1)[:, None] + torch.arange(batch_size) * (len(token_ids) // batch_size)).cuda()
    state = None

    def run_steps(step_count: int) -> float:
        nonlocal state
        start_time = time.perf_counter()
        for _ in range(step_count):
            block = token_ids[indices.add_(window) % len(token_ids)]
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                outputs, state = lstm(embedding(block[:-1]), state)
                loss = cross_entropy(readout(outputs).flatten(0, 1), block[1:].flatten())
            state = [part.detach() for part in state]
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start_time) / step_count

    run_steps(WARMUP_STEP_COUNT)
    return batch_size * window / run_steps(max(10, round(0.5 / run_steps(WARMUP_STEP_COUNT))))


def time_trainer(data: dict[str, str], width: int, shape: tuple[int, int], seconds: float) -> float:
    """Return the characters per second that `growable run` reports for its last steps."""
    training = {"device": "cuda", "batch": shape[0], "window": shape[1]}
    home = common.create_home("run", data=data, layers=common.declare_layers(width), training=training)
    return common.run_command(home, "run", "run", "--for", seconds)["chars_per_second"]


def measure_throughput(args: argparse.Namespace) -> None:
    data = common.split_text(args, "python")
    code_points = torch.frombuffer(bytearray(common.read_text(args, "python").encode("utf-32-le")), dtype=torch.int32)
    token_ids = code_points.cuda().unique(return_inverse=True)[1]
    rows = []
    for shape in BATCH_SHAPES:
        for width in WIDTHS:
            cudnn_speed, dtype = max((time_cudnn(token_ids, width, shape, x), str(x)) for x in DTYPES)
            torch.cuda.empty_cache()
            speed = time_trainer(data, width, shape, args.seconds)
            rows.append([*shape, width, round(speed), round(cudnn_speed), dtype, speed / cudnn_speed])
    common.print_table(["batch", "window", "width", "growable", "cuDNN", "its dtype", "ratio"], rows)


def measure_pause(args: argparse.Namespace) -> None:
    policy = {"data": common.split_text(args, "python"), "training": {"device": "cuda"}}
    home = common.create_home("run", layers=common.declare_layers(PAUSE_WIDTHS[0]), **policy)
    common.run_command(home, "run", "run", "--detach", "--for", 120)
    time.sleep(args.seconds)
    (home / "policies/run.yaml").write_text(json.dumps({**policy, "layers": common.declare_layers(PAUSE_WIDTHS[1])}))
    pause_seconds = common.run_command(home, "apply")["pause_seconds"]
    common.print_table(["parameters", "pause"], [[common.run_command(home, "stop")["parameters"], pause_seconds]])


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA device.")
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    common.run_parts(__doc__, measure_throughput, measure_pause, seconds=4.0)
