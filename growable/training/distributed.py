"""Data-parallel training under torchrun. Rank 0 is the trainer; the other ranks only take part in its steps.

Before each step rank 0 broadcasts the batch and the hyperparameters, and the whole network if anything other than a
step has changed it. So every edit, cull and rollback reaches all ranks at the same step, whatever its cause.
"""

import json
import zlib
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from growable.errors import GrowableError
from growable.model.state import ModelState
from growable.training.device import has_device, select_device
from growable.training.hyperparameters import StepHyperparameters
from growable.training.task import Batch, Task, TaskRegistry
from growable.training.train_step import RankInfo, StepExecutor

CHECKSUM_INTERVAL = 200  # steps


def join_process_group() -> RankInfo:
    # The timeout covers rank 0's slowest operations, such as loading new data.
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_device("cuda") else "gloo", timeout=timedelta(hours=2))
    return RankInfo(dist.get_rank(), dist.get_world_size(), _all_reduce_tensors)


def _all_reduce_tensors(tensors: list[Tensor]) -> None:
    bucket = torch.cat([tensor.flatten() for tensor in tensors])
    with torch.cuda.device_of(bucket):
        dist.all_reduce(bucket)
    for tensor, chunk in zip(tensors, bucket.split([tensor.numel() for tensor in tensors])):
        tensor.copy_(chunk.view_as(tensor))


def _send_message(message: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> None:
    """Broadcast `message` as JSON and `tensors` as safetensors, from rank 0."""
    header = json.dumps(message).encode()
    body = safetensors.torch.save(tensors or {})
    dist.broadcast(torch.tensor([len(header), len(body)]), 0)
    dist.broadcast(torch.frombuffer(bytearray(header + body), dtype=torch.uint8), 0)


def _receive_message() -> tuple[dict[str, Any], dict[str, Tensor]]:
    dist.broadcast(sizes := torch.zeros(2, dtype=torch.long), 0)
    dist.broadcast(payload := torch.empty(int(sizes.sum()), dtype=torch.uint8), 0)
    header, body = (chunk.numpy().tobytes() for chunk in payload.split(sizes.tolist()))
    return json.loads(header), safetensors.torch.load(body)


def _are_replicas_identical(network: ModelState) -> bool:
    checksum = 0
    for _, tensor in sorted(network.get_flat_tensors().items()):
        checksum = zlib.crc32(np.ascontiguousarray(tensor.cpu().numpy()).data, checksum)
    extrema = torch.tensor([checksum, -checksum])
    dist.all_reduce(extrema, dist.ReduceOp.MAX)
    return bool(extrema.sum() == 0)


class DistributedStepExecutor(StepExecutor):
    """The executor of rank 0, which shares each step with the other ranks."""

    def __init__(self, ranks: RankInfo) -> None:
        super().__init__(ranks)
        self.comparison_count = 0
        self.mismatch_count = 0
        self._local_executor = StepExecutor()
        self._replicated: ModelState | None = None  # the network that the other ranks have a copy of

    def reset_buffers(self) -> None:
        super().reset_buffers()
        if self._replicated is not None:
            self._compare_replicas()
        self._replicated = None

    def run_step(self, task: Task, network: ModelState, batch: Batch, recipe: StepHyperparameters) -> Tensor:
        if batch.loss_mask.shape[1] < self.ranks.size:  # fewer sequences than ranks
            self.reset_buffers()
            return self._local_executor.run_step(task, network, batch, recipe)
        if self._replicated is not None and network.step % CHECKSUM_INTERVAL == 0:
            self._compare_replicas()
        message: dict[str, Any] = {"command": "step", "task": task.name, "recipe": asdict(recipe)}
        tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in batch._asdict().items()}
        if self._replicated is None:
            message |= {"network": network.get_metadata(), "device": str(network.device)}
            tensors |= {path: tensor.cpu().contiguous() for path, tensor in network.get_flat_tensors().items()}
        self._replicated = network
        _send_message(message, tensors)
        return self.run_rank_step(task, network, batch, recipe)

    def send_heartbeat(self) -> None:
        _send_message({"command": "heartbeat"})  # keeps the other ranks from timing out

    def _compare_replicas(self) -> None:
        """Compare checksums, since different processors can round differently. A mismatch triggers a new broadcast."""
        assert self._replicated is not None
        _send_message({"command": "compare"})
        self.comparison_count += 1
        if not _are_replicas_identical(self._replicated):
            self.mismatch_count += 1
            self._replicated = None

    def stop_workers(self) -> None:
        self.reset_buffers()
        _send_message({"command": "stop"})
        dist.destroy_process_group()


def serve_steps(ranks: RankInfo, tasks: TaskRegistry) -> None:
    """Run the main loop of a rank other than 0. It reads and writes no files."""
    executor = StepExecutor(ranks)
    network = None
    try:
        while (received := _receive_message())[0]["command"] != "stop":
            message, tensors = received
            if message["command"] == "step":
                batch = Batch(*map(tensors.pop, Batch._fields))
                if "network" in message:
                    network = ModelState.from_flat_tensors(message["network"], tensors).copy(
                        select_device(message["device"])
                    )
                    executor.reset_buffers()
                assert network is not None
                executor.run_rank_step(
                    tasks.get_task_class(message["task"]), network, batch, StepHyperparameters(**message["recipe"])
                )
            elif message["command"] == "compare" and network is not None:
                _are_replicas_identical(network)
    except RuntimeError as error:
        raise GrowableError(f"Rank {ranks.rank} lost the trainer: {error}") from None
    dist.destroy_process_group()
