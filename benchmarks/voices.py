"""Shrinks a real trained LSTM, Resemblyzer's voice encoder, beside magnitude pruning and Torch-Pruning."""

import argparse
import copy
import hashlib
import io
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import growable

CHECKPOINT_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"


class Encoder(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, width, 3, batch_first=True), nn.Linear(width, 256)

    def forward(self, frames: Tensor) -> Tensor:
        return F.normalize(self.linear(self.lstm(frames)[1][0][-1]).relu())


def load_pretrained(wheel: Path) -> Encoder:
    with zipfile.ZipFile(wheel) as archive:
        checkpoint = archive.read("resemblyzer/pretrained.pt")
    # The file predates torch's zip format and loads only by unpickling, so no other content is accepted.
    if hashlib.sha256(checkpoint).hexdigest() != CHECKPOINT_SHA256:
        raise SystemExit(f"{wheel}: pretrained.pt is not the checkpoint of Resemblyzer 0.1.4.")
    state = torch.load(io.BytesIO(checkpoint), "cpu", weights_only=False)["model_state"]
    model = Encoder()
    model.load_state_dict({key: value for key, value in state.items() if not key.startswith("similarity")})
    return model.eval()


@torch.no_grad()
def compute_equal_error_rate(model: Encoder, clips: Tensor, speakers: Tensor) -> float:
    embeddings, (a, b) = model(clips), torch.triu_indices(len(clips), len(clips), 1)
    same = (speakers[a] == speakers[b])[(embeddings[a] * embeddings[b]).sum(1).argsort()].double()
    missed, accepted = same.cumsum(0) / same.sum(), 1 - (1 - same).cumsum(0) / (1 - same).sum()
    return float(torch.maximum(missed, accepted).min())


@torch.no_grad()
def prune_by_magnitude(model: Encoder, width: int, _: list[Tensor]) -> Encoder:
    """Keeps the nodes whose incoming and outgoing weights are the largest."""
    small, old, input_indices = Encoder(width), model.state_dict(), torch.arange(40)
    state = {"linear.bias": old["linear.bias"]}
    for i in range(3):
        input_weight, recurrent_weight = old[f"lstm.weight_ih_l{i}"], old[f"lstm.weight_hh_l{i}"]
        outgoing_weight = old.get(f"lstm.weight_ih_l{i + 1}", old["linear.weight"])
        size = torch.cat([input_weight, recurrent_weight], 1).square().view(4, 256, -1).sum((0, 2)) + torch.cat(
            [recurrent_weight, outgoing_weight]
        ).square().sum(0)
        kept = size.topk(width).indices
        rows = (kept + 256 * torch.arange(4)[:, None]).flatten()
        state |= {
            f"lstm.weight_ih_l{i}": input_weight[rows][:, input_indices],
            f"lstm.weight_hh_l{i}": recurrent_weight[rows][:, kept],
        }
        state |= {key: old[key][rows] for key in (f"lstm.bias_ih_l{i}", f"lstm.bias_hh_l{i}")}
        input_indices = kept
    small.load_state_dict(state | {"linear.weight": old["linear.weight"][:, input_indices]})
    return small.eval()


class UnstackedEncoder(nn.Module):
    """The same encoder with one module a layer, since Torch-Pruning leaves a stacked LSTM as it is."""

    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.layers, self.linear = (
            nn.ModuleList(nn.LSTM(n, 256) for n in (40, 256, 256)),
            model.linear,
        )
        for i, layer in enumerate(self.layers):
            layer.load_state_dict({key: getattr(model.lstm, key.replace("l0", f"l{i}")) for key in layer.state_dict()})

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.transpose(0, 1)
        for layer in self.layers:
            frames = layer(frames)[0]
        return F.normalize(self.linear(frames[-1]).relu())


def prune_with_torch_pruning(model: Encoder, width: int, batches: list[Tensor]) -> nn.Module:
    import torch_pruning

    small, importance = UnstackedEncoder(model), torch_pruning.importance.GroupMagnitudeImportance()
    options = {"pruning_ratio": 1 - width / 256, "ignored_layers": [small.linear]}
    torch_pruning.pruner.BasePruner(small, batches[0], importance, **options).step()
    if (widths := [layer.hidden_size for layer in small.layers]) != [width] * 3:
        raise RuntimeError(f"the widths are {widths}")
    return small


def create_resizer(seconds: float | None) -> Callable[[Encoder, int, list[Tensor]], Encoder]:
    def shrink(model: Encoder, width: int, batches: list[Tensor]) -> Encoder:
        growable.resize(model, "lstm", width, inputs=batches, distil=seconds)
        return model

    return shrink


@torch.no_grad()
def measure_speed_ratio(small: Encoder, large: Encoder, clips: Tensor) -> float:
    best = [float("inf")] * 2
    for _ in range(5):
        for i, model in enumerate((small, large)):
            start_time = time.perf_counter()
            model(clips)
            best[i] = min(best[i], time.perf_counter() - start_time)
    return best[1] / best[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="from `pip download --no-deps resemblyzer==0.1.4`")
    parser.add_argument(
        "voices", type=Path, help="an .npz of `fit` and `test` mel frames, and each test clip's `speaker`"
    )
    parser.add_argument("--distil", type=float, default=25)
    args = parser.parse_args()
    data = {name: torch.from_numpy(array) for name, array in np.load(args.voices).items()}
    original, batches = load_pretrained(args.wheel), list(data["fit"].split(10))
    print(f"256 nodes: {compute_equal_error_rate(original, data['test'], data['speaker']):.1%}")
    methods = {
        "magnitude": prune_by_magnitude,
        "Torch-Pruning": prune_with_torch_pruning,
    }
    methods |= {f"growable, distil={x}": create_resizer(x) for x in (0, None, args.distil)}
    for width in (192, 128):
        for name, method in methods.items():
            torch.manual_seed(0)
            start_time = time.perf_counter()
            try:
                small = method(copy.deepcopy(original), width, batches)
                seconds, error = (
                    time.perf_counter() - start_time,
                    compute_equal_error_rate(small, data["test"], data["speaker"]),
                )
            except Exception as failure:
                print(f"{width} {name}: fails with {failure!r:.150}")
                continue
            speeds = [measure_speed_ratio(small, original, data["test"][:count]) for count in (1, 32)]
            print(f"{width} {name}: {error:.1%} in {seconds:.0f} s; speed on 1 and 32 clips {np.round(speeds, 2)}")


if __name__ == "__main__":
    main()
