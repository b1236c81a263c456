"""Records the inputs of a user's weights on the sample batches, and estimates the importance of each node."""

from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from growable.model.state import create_generator
from growable.nn.module import RecurrentLayers
from growable.nn.module_sizes import RecurrentModule, get_cell_type
from growable.resizing.dependency_graph import DependencyGraph
from growable.resizing.index_mapping import NodeGroup, RecurrentCall, index_modules_by_first_weight
from growable.resizing.runner import MAX_BATCHES, ModelCall, ModelCheckError, ModelRunner, collect_float_tensors
from growable.surgery.importance import ImportanceEstimator, compute_gate_terms

INPUT_SAMPLE_COUNT = 49_152  # of each weight's input
TIMESTEPS_PER_SPLIT_BATCH = 1536  # in each batch that `split_large_batches` creates
GATE_DERIVATIVE_COUNT = 512  # sequences times random projections; gives a relative error of about 1/16
TIMESTEPS_PER_DERIVATIVE = 256  # longer sequences get proportionally fewer derivatives


@dataclass
class ActivationSamples:
    """(samples, features) tensors in fp32 on the CPU. Two captures of the same inputs select the same samples."""

    inputs: dict[Tensor, Tensor]  # by the weight that reads them
    outputs: dict[NodeGroup, Tensor]


@dataclass
class _GradientTap:
    """One path by which a group's outputs act. The gradient of `tensor[:, columns]` is that of `values`."""

    group: NodeGroup
    tensor: Tensor
    columns: slice
    values: Tensor
    sequence_indices: Tensor  # of each of the values; -1 for one that is ignored


class ActivationRecorder(TorchFunctionMode):
    """Runs the recurrent modules one layer at a time, to record the activations between layers."""

    def __init__(
        self,
        runner: ModelRunner,
        graph: DependencyGraph,
        modules: Collection[RecurrentModule],
        records_gradients: bool = False,
    ) -> None:
        super().__init__()
        self.graph = graph
        self.modules = modules
        self.records_gradients = records_gradients
        self._modules_by_weight = index_modules_by_first_weight(runner.model)
        self.inputs = defaultdict[Tensor, list[Tensor]](list)
        self.outputs = defaultdict[NodeGroup, list[Tensor]](list)
        self.gradient_taps: list[_GradientTap] = []
        self.sample_fraction = 1.0  # of the samples that are kept

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call := RecurrentCall.from_function_call(function, args, self._modules_by_weight):
            return self._run_recurrent_call(call)
        if function is F.linear and args[1] in self.graph.consumers:
            self._record_samples(self.inputs[args[1]], args[0].reshape(-1, args[0].shape[-1]))
        return function(*args, **(kwargs or {}))

    def _record_samples(self, samples: list[Tensor], values: Tensor) -> None:
        if self.sample_fraction < 1 and len(values) * self.sample_fraction > 64:
            values = values[torch.rand(len(values), generator=create_generator(len(samples))) < self.sample_fraction]
        samples.append(values.float() if torch.is_grad_enabled() else values.to("cpu", torch.float32, copy=True))

    def _run_recurrent_call(self, call: RecurrentCall) -> Any:
        layer_inputs = call.inputs
        final_states = []
        width = call.module.hidden_size
        for groups in call.groups_by_layer:
            weights = [parameter for group in groups for parameter in group.parameters]
            inputs = layer_inputs
            if is_tapped := self.records_gradients and call.module in self.modules:
                # Extra zero inputs, read by a copy of the recurrent weights, receive the recurrent gradient.
                tap_inputs = layer_inputs.new_zeros(len(layer_inputs), len(groups) * width, requires_grad=True)
                weights = [parameter for group in groups for parameter in _append_recurrent_tap(group)]
                inputs = torch.cat([layer_inputs, tap_inputs], 1)
            outputs, final_state = call.run_layer(groups, inputs, weights)
            for direction, group in enumerate(groups):
                columns = slice(direction * width, (direction + 1) * width)
                previous_indices = call.get_previous_indices(group).to(layer_inputs.device)
                values = outputs[:, columns]
                self._record_samples(self.outputs[group], values)
                if is_tapped:
                    sequence_indices = call.sequence_indices.to(layer_inputs.device)
                    self.gradient_taps += [
                        _GradientTap(group, outputs, columns, values, sequence_indices),
                        _GradientTap(
                            group,
                            tap_inputs,
                            columns,
                            values[previous_indices],
                            torch.where(previous_indices < 0, -1, sequence_indices),
                        ),
                    ]
                elif self.modules and not self.records_gradients:
                    initial_hidden = call.state[0][group.state_index][call.sequence_indices]
                    self._record_samples(self.inputs[group.parameters[0]], layer_inputs)
                    self._record_samples(
                        self.inputs[group.parameters[1]],
                        torch.where(previous_indices[:, None] < 0, initial_hidden, values[previous_indices]),
                    )
            if is_tapped:  # (sequences, directions * width), as the outputs are
                final_hidden = final_state[0].transpose(0, 1).flatten(1).clone()
                final_state[0] = final_hidden.unflatten(1, (len(groups), width)).transpose(0, 1).contiguous()
                for direction, group in enumerate(groups):
                    columns = slice(direction * width, (direction + 1) * width)
                    self.gradient_taps.append(
                        _GradientTap(
                            group,
                            final_hidden,
                            columns,
                            final_hidden[:, columns],
                            torch.arange(len(final_hidden), device=layer_inputs.device),
                        )
                    )
            layer_inputs = outputs
            final_states.append(final_state)
        return call.format_result(layer_inputs, [torch.cat(parts) for parts in zip(*final_states)])


def _append_recurrent_tap(group: NodeGroup) -> list[Tensor]:
    weight_ih, weight_hh, *biases = (parameter.detach() for parameter in group.parameters)
    tap_weight = weight_hh.clone()
    direction = group.state_index % group.direction_count
    if get_cell_type(group.module) == "gru":  # the reset gate scales the candidate's part by about 1/2
        tap_weight[2 * group.width :] /= 2
    tap_weight = F.pad(tap_weight, (direction * group.width, (group.direction_count - 1 - direction) * group.width))
    return [torch.cat([weight_ih, tap_weight], 1), weight_hh, *biases]


class _RecurrentCallCounter(TorchFunctionMode):
    """Counts the sequences of the first recurrent call, and the timesteps that each recurrent module reads."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__()
        self._modules_by_weight = index_modules_by_first_weight(runner.model)
        self.sequence_count = 0
        self.timestep_counts = Counter[nn.Module]()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call := RecurrentCall.from_function_call(function, args, self._modules_by_weight):
            self._add_call(call.module, int(call.batch_sizes[0]), len(call.inputs))
        return function(*args, **(kwargs or {}))

    def count_layers_call(self, module: nn.Module, _: Any, result: Any) -> None:
        """A forward hook for a `growable.LSTM`, whose parameters never reach a fused operation directly."""
        outputs, (h, _c) = result
        values = outputs.data if isinstance(outputs, PackedSequence) else outputs
        self._add_call(module, h[0].shape[:-1].numel(), values.shape[:-1].numel())

    def _add_call(self, module: nn.Module, sequence_count: int, timestep_count: int) -> None:
        self.sequence_count = self.sequence_count or sequence_count
        self.timestep_counts[module] += timestep_count


@contextmanager
def _count_calls(runner: ModelRunner) -> Generator[_RecurrentCallCounter]:
    with ExitStack() as hooks, torch.no_grad(), _RecurrentCallCounter(runner) as counter:
        for module in runner.model.modules():
            if isinstance(module, RecurrentLayers):
                hooks.enter_context(module.register_forward_hook(counter.count_layers_call))
        yield counter


def split_large_batches(runner: ModelRunner) -> None:
    """Split large batches if the model accepts the parts. That saves memory, and distillation needs minibatches."""
    original_batches = runner.batches
    split_batches = []
    with _count_calls(runner) as counter:
        runner(original_batches[0])
    sequence_count = counter.sequence_count
    batch_size = max(8, TIMESTEPS_PER_SPLIT_BATCH * sequence_count // max(counter.timestep_counts.values(), default=1))
    if sequence_count < 2 * batch_size:
        return

    def slice_batch(tensor: Tensor, start: int) -> Tensor:
        return (
            tensor.split(batch_size, tensor.shape.index(sequence_count))[start // batch_size]
            if sequence_count in tensor.shape
            else tensor
        )

    for batch in original_batches:
        has_batch_axis = any(sequence_count in leaf.shape for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
        starts = range(0, sequence_count, batch_size) if has_batch_axis else [0]
        split_batches += [tree_map_only(Tensor, partial(slice_batch, start=start), batch) for start in starts]
    with suppress(ModelCheckError), _count_calls(runner) as counter:
        runner(split_batches[0])
        runner(split_batches[-1])
        runner.batches = (
            split_batches[:: -(-len(split_batches) // MAX_BATCHES)]
            if counter.sequence_count == batch_size
            else original_batches
        )


def select_batches(runner: ModelRunner, graph: DependencyGraph, timestep_count: int) -> list[ModelCall]:
    """Return evenly spaced batches with about `timestep_count` in total, plus those that cover all parameters."""
    batch_count = min(len(runner.batches), -(-timestep_count // max(graph.timestep_counts.values())))
    indices = {
        *range(graph.covering_batch_count),
        *(i * len(runner.batches) // batch_count for i in range(batch_count)),
    }
    return [runner.batches[index] for index in sorted(indices)]


def capture_activations(
    runner: ModelRunner,
    graph: DependencyGraph,
    modules: Collection[RecurrentModule],
    sample_count: int = INPUT_SAMPLE_COUNT,
) -> ActivationSamples:
    recorder = ActivationRecorder(runner, graph, modules)
    batches = select_batches(runner, graph, 2 * sample_count)
    recorder.sample_fraction = sample_count / (max(graph.timestep_counts.values()) * len(batches))
    for batch in batches:
        with torch.no_grad(), recorder:
            runner(batch)
    inputs = {weight: torch.cat(parts).nan_to_num_(0, 0, 0) for weight, parts in recorder.inputs.items()}
    return ActivationSamples(
        inputs, {group: torch.cat(parts).nan_to_num_(0, 0, 0) for group, parts in recorder.outputs.items()}
    )


def get_prediction_tensors(graph: DependencyGraph, output: Any) -> list[Tensor]:
    """Return the tensors of `output` other than returned states, or the first tensor if there are no others."""
    tensors = collect_float_tensors(output)
    return [tensor for index, tensor in enumerate(tensors) if index not in graph.outputs] or tensors[:1]


def estimate_group_importance(
    runner: ModelRunner,
    graph: DependencyGraph,
    modules: Collection[RecurrentModule],
    max_derivatives: int = GATE_DERIVATIVE_COUNT,
) -> dict[NodeGroup, Tensor]:
    """Return the `ImportanceEstimator` result for each node group of `modules`, from about `max_derivatives`."""
    timestep_count = max(graph.timestep_counts.values())
    estimator = ImportanceEstimator[NodeGroup]()
    derivative_count = 0
    for index in torch.randperm(len(runner.batches), generator=estimator.generator).tolist():
        recorder = ActivationRecorder(runner, graph, modules, records_gradients=True)
        with torch.enable_grad(), recorder:
            output = runner(runner.batches[index])
        outputs = [tensor for tensor in get_prediction_tensors(graph, output) if tensor.requires_grad]
        if not outputs or not recorder.gradient_taps:
            continue
        means = {group: torch.cat(parts).detach().mean(0) for group, parts in recorder.outputs.items()}
        sequence_count = 1 + max(int(tap.sequence_indices.max()) for tap in recorder.gradient_taps)
        compute_derivatives = partial(_compute_sequence_derivatives, recorder.gradient_taps, means, sequence_count)
        target_count = min(
            max_derivatives, 1 + max_derivatives * TIMESTEPS_PER_DERIVATIVE * sequence_count // timestep_count
        )
        for _ in range(min(16, 1 + (target_count - 1) // (sequence_count * len(runner.batches)))):
            estimator.add_projection(outputs, [tap.tensor for tap in recorder.gradient_taps], compute_derivatives)
            derivative_count += sequence_count
        if derivative_count >= target_count:
            break
    return defaultdict(lambda: torch.zeros(()), estimator.get_importance())


def _compute_sequence_derivatives(
    taps: Sequence[_GradientTap], means: dict[NodeGroup, Tensor], sequence_count: int, gradients: Sequence[Tensor]
) -> dict[NodeGroup, Tensor]:
    """Return (sequences, nodes) gate derivatives for each group, since each sequence is an independent sample."""
    sums = {tap.group: means[tap.group].new_zeros(sequence_count + 1, tap.group.width) for tap in taps}
    for tap, gradient in zip(taps, gradients):
        terms = compute_gate_terms(gradient[:, tap.columns], tap.values, means[tap.group])
        sums[tap.group].index_add_(0, tap.sequence_indices + 1, terms)
    return {group: total[1:] for group, total in sums.items()}
