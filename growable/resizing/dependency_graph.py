"""Finds the consumers of a model's recurrent nodes, by running it with one node's output replaced by NaN.

NaN propagates through dropout, masks, rectifiers and pooling in any precision, and is stopped at the first weight that
reads it. Initial states are traced backwards, by the gradient of that node's initial state.
"""

import inspect
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from growable.nn.module import RecurrentLayers
from growable.nn.module_sizes import RecurrentModule
from growable.resizing.index_mapping import (
    IndexLayout,
    NodeGroup,
    RecurrentCall,
    get_node_groups,
    index_modules_by_first_weight,
    infer_index_layout,
)
from growable.resizing.runner import (
    ModelCall,
    ModelCheckError,
    ModelRunner,
    collect_float_tensors,
    describe_module,
    get_tensor_attributes,
    map_float_tensors,
)

# For each function that reads features by a weight: the axis of the features, and the weight's axis for them.
CONSUMER_FUNCTION_AXES: dict[Any, tuple[int, int]] = {F.linear: (-1, 1), F.conv1d: (-2, 1), F.conv2d: (-3, 1)}
CONSUMER_FUNCTION_AXES |= dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), (-1, 0))
LAYER_NORM_TYPES = (nn.LayerNorm, nn.RMSNorm)
PER_NODE_MODULE_TYPES = (*LAYER_NORM_TYPES, _NormBase, nn.GroupNorm, nn.PReLU)
CONSUMER_MODULE_TYPES = (nn.Linear, nn.Conv1d, nn.RNNBase, nn.RNNCellBase)
METADATA_FUNCTION_NAMES = ("__get__", "__hash__", "is_floating_point")  # these do not read a parameter's values
INITIALIZER_NAME_PATTERN = re.compile(r"init|reset_param")  # methods that refer to a module without calling it
NanMasks = dict[NodeGroup, Tensor]


class TensorReference(NamedTuple):
    """The tensor at `tensor_index` in the attribute `name` of `module`, or if that is None, in a call's arguments."""

    module: nn.Module | None
    name: str
    tensor_index: int


@dataclass
class DependencyGraph:
    consumers: dict[Tensor, IndexLayout] = field(default_factory=dict)  # weights, in the order of their first use
    per_node_modules: dict[nn.Module, IndexLayout] = field(default_factory=dict)  # such as a LayerNorm
    # The tensors from which initial states are computed.
    initial_states: dict[Tensor | TensorReference, IndexLayout] = field(default_factory=dict)
    # The output tensors that consist of nodes, such as a returned state, by index.
    outputs: dict[int, IndexLayout] = field(default_factory=dict)
    biases: dict[Tensor, Tensor | None] = field(default_factory=dict)  # by the weight of each linear consumer
    # The groups that must keep the same nodes.
    coupled_groups: dict[NodeGroup, frozenset[NodeGroup]] = field(default_factory=dict)
    normalized_groups: set[NodeGroup] = field(default_factory=set)  # across their nodes, so that the width matters
    timestep_counts: Counter[RecurrentModule] = field(default_factory=Counter)  # that each module reads in a batch
    used_parameters: set[Tensor] = field(default_factory=set)
    covering_batch_count: int = 1  # this many leading batches use every parameter that any batch uses
    supports_training_mode: bool = True  # whether the model also runs on the inputs in training mode

    def couple_groups(self, groups: list[NodeGroup]) -> None:
        joined = frozenset(groups).union(*(self.coupled_groups.get(group, ()) for group in groups))
        self.coupled_groups |= dict.fromkeys(joined, joined)

    def get_coupled_groups(self, group: NodeGroup) -> frozenset[NodeGroup]:
        return self.coupled_groups.get(group, frozenset([group]))


class LSTMOutputProxy(nn.Module):
    """Represents the output of a `growable.LSTM` as a recurrent module with one node group."""

    def __init__(self, lstm: RecurrentLayers) -> None:
        super().__init__()
        self.lstm = lstm
        self.hidden_size = lstm.output_size


class _TracingMode(TorchFunctionMode):
    """The first pass caches each consumer's result. Later passes reuse it, so that NaN stops at the consumer."""

    def __init__(self, model: nn.Module, graph: DependencyGraph, nan_masks: dict[Any, NanMasks]) -> None:
        super().__init__()
        self.graph = graph
        self.nan_masks = nan_masks
        self.modules = index_modules_by_first_weight(model)
        self.parameters = set(model.parameters())
        self.marked_group: NodeGroup | None = None
        self.initial_states: list[tuple[RecurrentModule, Tensor]] = []
        self._results: dict[tuple[Tensor, int], Any] = {}
        self._call_counts: Counter[Tensor] = Counter()

    def clear_cache(self) -> None:
        self.initial_states = []
        self._results = {}
        self._call_counts = Counter()

    def begin_group(self, group: NodeGroup) -> None:
        self.marked_group = group
        self._call_counts = Counter()

    def record_nan_mask(self, location: Any, values: Tensor, axis: int | None = None) -> None:
        if self.marked_group is not None:
            mask = values.isnan().cpu()
            mask = mask if axis is None else mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1)
            previous_mask = self.nan_masks[location].get(self.marked_group, mask)
            self.nan_masks[location][self.marked_group] = (
                mask | previous_mask if previous_mask.shape == mask.shape else mask
            )

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.marked_group is None and getattr(function, "__name__", "") not in METADATA_FUNCTION_NAMES:
            self.graph.used_parameters.update(self.parameters.intersection(collect_float_tensors([args, kwargs], 3)))
        if call := RecurrentCall.from_function_call(function, args, self.modules):
            return self._trace_recurrent_call(call)
        if function in CONSUMER_FUNCTION_AXES and len(args) > 1 and isinstance(args[1], nn.Parameter):
            inputs, weight, *rest = args
            input_axis, weight_axis = CONSUMER_FUNCTION_AXES[function]
            self.record_nan_mask((weight, weight_axis), inputs, input_axis)
            if function is F.linear:
                self.graph.biases[weight] = rest[0] if rest else kwargs.get("bias")
            return self._get_cached_result(
                weight, lambda: function(inputs.detach().nan_to_num(), weight, *rest, **kwargs)
            )
        result = function(*args, **kwargs)
        if self.marked_group is None or not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        return self._limit_nan_spread(result, args, getattr(function, "__name__", ""), self.marked_group)

    def _get_cached_result(self, weight: Tensor, compute: Callable[[], Any]) -> Any:
        self._call_counts[weight] += 1
        key = weight, self._call_counts[weight]
        if key not in self._results:
            self._results[key] = compute()
        return map_float_tensors(self._results[key], Tensor.clone)

    def _trace_recurrent_call(self, call: RecurrentCall) -> Any:
        groups = get_node_groups(call.module)
        state = call.state
        for group in call.groups_by_layer[0]:
            self.record_nan_mask((group.parameters[0], 1), call.inputs, -1)
        if self.marked_group is None:
            self.initial_states += [(call.module, part) for part in state if part.requires_grad]
            self.graph.timestep_counts[call.module] += len(call.inputs)
        else:
            receiving_groups = [
                group for group in groups if any(part[group.state_index, :, 0].isnan().any() for part in state)
            ]
            self.graph.couple_groups(
                [self.marked_group, *(group for group in receiving_groups if group.width == self.marked_group.width)]
            )
        call.inputs = call.inputs.nan_to_num()
        call.state = [part.nan_to_num() for part in state]
        outputs, final_state = self._get_cached_result(groups[0].parameters[0], torch.no_grad()(call.run_all_layers))
        if self.marked_group in groups:
            for part in final_state:
                part[self.marked_group.state_index, :, 0] = math.nan
            if self.marked_group in call.groups_by_layer[-1]:
                outputs[:, call.groups_by_layer[-1].index(self.marked_group) * self.marked_group.width] = math.nan
        return call.format_result(outputs, final_state)

    def _limit_nan_spread(self, result: Tensor, args: Any, function_name: str, group: NodeGroup) -> Tensor:
        """Undo the spread of NaN by an operation across nodes. If it keeps the shape, assume it keeps the indices."""
        if int(result.isnan().sum()) * group.width <= result.numel() and "norm" not in function_name:
            return result
        source = next((tensor for tensor in collect_float_tensors(list(args), 2) if tensor.isnan().any()), None)
        if source is None:
            return result
        if "norm" in function_name and function_name != "batch_norm":
            self.graph.normalized_groups.add(group)
        return source.clone() if source.shape == result.shape else result.nan_to_num(1.0)


def trace_dependencies(runner: ModelRunner) -> DependencyGraph:
    """Trace the first batch, and each that uses further parameters. Those move to the front of `runner.batches`."""
    graph = DependencyGraph()
    nan_masks = defaultdict[Any, NanMasks](dict)
    timestep_counts = _trace_both_modes(runner, runner.batches[0], graph, nan_masks)
    for batch_index in range(1, len(runner.batches)):
        if _uses_new_parameters(runner, runner.batches[batch_index], graph):
            batch = runner.batches.pop(batch_index)
            runner.batches.insert(graph.covering_batch_count, batch)
            graph.covering_batch_count += 1
            timestep_counts |= _trace_both_modes(runner, batch, graph, nan_masks)
    graph.timestep_counts = timestep_counts
    for location, masks in nan_masks.items():
        is_vector = isinstance(location, nn.Module) or type(location) is tuple
        if (layout := infer_index_layout(masks, graph.couple_groups, 0 if is_vector else None)) is None:
            continue
        if isinstance(location, nn.Module):
            graph.per_node_modules[location] = layout
        elif isinstance(location, Tensor | TensorReference):
            graph.initial_states[location] = layout
        elif isinstance(location, int):
            graph.outputs[location] = layout
        else:
            graph.consumers[location[0]] = IndexLayout(location[1], layout.slices)
    if not graph.outputs:  # an argument counts as a state only if it is zero or the model also returns a state
        data_arguments = {
            TensorReference(None, "", index)
            for index, tensor in enumerate(collect_float_tensors(runner.batches[0]))
            if tensor.any()
        }
        graph.initial_states = {
            location: layout for location, layout in graph.initial_states.items() if location not in data_arguments
        }
    return graph


def _uses_new_parameters(runner: ModelRunner, batch: ModelCall, graph: DependencyGraph) -> bool:
    if graph.used_parameters.issuperset(parameter for parameter in runner.model.parameters() if parameter.dim() > 1):
        return False
    batch_graph = DependencyGraph()
    with torch.no_grad(), _TracingMode(runner.model, batch_graph, {}):
        runner(batch)
    return not batch_graph.used_parameters <= graph.used_parameters


def _trace_both_modes(
    runner: ModelRunner, batch: ModelCall, graph: DependencyGraph, nan_masks: dict[Any, NanMasks]
) -> Counter[RecurrentModule]:
    """Also trace training mode, since some consumers run only then. Return the timesteps that each module reads."""
    graph.timestep_counts = Counter()
    _trace_batch(runner, batch, graph, nan_masks, training=False)
    timestep_counts = graph.timestep_counts.copy()
    try:
        _trace_batch(runner, batch, graph, nan_masks, training=True)
    except ModelCheckError:
        graph.supports_training_mode = False
    return timestep_counts


def _trace_batch(
    runner: ModelRunner, batch: ModelCall, graph: DependencyGraph, nan_masks: dict[Any, NanMasks], training: bool
) -> None:
    model = runner.model
    mode = _TracingMode(runner.model, graph, nan_masks)
    proxy_groups = [
        NodeGroup(cast(RecurrentModule, LSTMOutputProxy(submodule)), 0)
        for submodule in model.modules()
        if isinstance(submodule, RecurrentLayers) and not training
    ]

    def record_input_mask(axis: int, module: nn.Module, args: Any) -> None:
        mode.record_nan_mask(module, args[0], axis)

    def mark_lstm_output(module: nn.Module, _: Any, result: Any) -> None:
        if mode.marked_group in proxy_groups and mode.marked_group.module.lstm is module:
            outputs, *final_state = collect_float_tensors(result)
            for part in (outputs, *(state_part[-1] for state_part in final_state)):
                part[..., 0] = math.nan

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PER_NODE_MODULE_TYPES) and getattr(module, "num_parameters", 0) != 1:
                axis = -1 if isinstance(module, LAYER_NORM_TYPES) else 1
                hooks.enter_context(module.register_forward_pre_hook(partial(record_input_mask, axis)))
            elif isinstance(module, RecurrentLayers):
                hooks.enter_context(module.register_forward_hook(mark_lstm_output))
        _find_initial_states(runner, batch, mode, training)
        for group in [
            group for module in list(graph.timestep_counts) for group in get_node_groups(module)
        ] + proxy_groups:
            mode.begin_group(group)
            with torch.no_grad(), _disable_distribution_validation(), mode:
                output = runner(batch, training)
            if not training and graph.covering_batch_count == 1:
                for output_index, tensor in enumerate(collect_float_tensors(output)):
                    mode.record_nan_mask(output_index, tensor)


def _disable_distribution_validation() -> ExitStack:
    """Distributions would reject NaN arguments."""
    exit_stack = ExitStack()
    distribution_class = torch.distributions.Distribution
    exit_stack.callback(distribution_class.set_default_validate_args, distribution_class._validate_args)
    distribution_class.set_default_validate_args(False)
    return exit_stack


def _find_initial_states(runner: ModelRunner, batch: ModelCall, mode: _TracingMode, training: bool) -> None:
    model = runner.model
    references = {item: TensorReference(None, "", index) for index, item in enumerate(collect_float_tensors(batch))}
    for module in model.modules():
        for name, value in get_tensor_attributes(module).items():
            references |= {
                item: TensorReference(module, name, index) for index, item in enumerate(collect_float_tensors(value))
            }
    leaves: dict[Tensor | TensorReference, Tensor] = {
        weight: weight for weight in model.parameters() if weight.is_floating_point()
    }
    frozen = [weight for weight in leaves.values() if not weight.requires_grad]

    def create_leaf(tensor: Tensor) -> Tensor:
        if tensor not in references or tensor.dim() < 1:
            return tensor.detach().clone()
        leaves[references[tensor]] = tensor.detach().requires_grad_()
        return leaves[references[tensor]].clone()

    statistics = [item for module in model.modules() if isinstance(module, _NormBase) for item in module.buffers()]
    references = {tensor: reference for tensor, reference in references.items() if tensor not in set(statistics)}
    try:
        with torch.enable_grad():
            for parameter in frozen:
                parameter.requires_grad_()
            try:
                with mode:
                    runner(batch, training, create_leaf)
            except ModelCheckError:  # possibly only because tensors require gradients, as in a call of `numpy()`
                with torch.no_grad(), mode:
                    mode.clear_cache()
                    runner(batch, training)
            for group in (group for module in dict(mode.initial_states) for group in get_node_groups(module)):
                first_node_states = [
                    part[group.state_index, :, 0] for module, part in mode.initial_states if module is group.module
                ]
                total = torch.stack(
                    [(item * torch.linspace(1, 2, len(item)).to(item)).sum() for item in first_node_states]
                ).sum()
                gradients = torch.autograd.grad(total, list(leaves.values()), retain_graph=True, allow_unused=True)
                for location, gradient in zip(leaves, gradients):
                    if gradient is not None:
                        mode.nan_masks[location][group] = gradient.to_dense().cpu() != 0
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def check_unreached_consumers(model: nn.Module, graph: DependencyGraph, widths: Collection[int]) -> None:
    """Refuse the edit if an unused module has an input size in `widths` and may read the nodes in another call."""
    for path, module in model.named_modules():
        weight = next(module.parameters(recurse=False), None) if isinstance(module, CONSUMER_MODULE_TYPES) else None
        if (
            weight is None
            or weight in graph.used_parameters
            or nn.parameter.is_lazy(weight)
            or weight.shape[1] not in widths
        ):
            continue
        if graph.outputs or _is_named_in_code(model, path, graph):
            raise ModelCheckError(
                f"{describe_module(model, module)} has the size to read these nodes, and is not used on these inputs. "
                "Give `inputs` that reach it, or `forward=`, a function that calls it too and returns all results"
            )
        message = (
            f"{describe_module(model, module)} is not used on these inputs or by the model's code, and stays as it is."
        )
        warnings.warn(message, stacklevel=5)


def _is_named_in_code(model: nn.Module, path: str, graph: DependencyGraph) -> bool:
    """Return whether a used module's code names `path`. Items of a module list or dict go by the container's name."""
    names = set[str]()
    owner = model
    for name in path.split("."):
        names.update(_iterate_referenced_names(owner))
        owner = owner.get_submodule(name)
        if isinstance(owner, nn.ModuleDict | nn.ModuleList) or graph.used_parameters.isdisjoint(owner.parameters()):
            return name in names
    return False


def _iterate_referenced_names(module: nn.Module) -> Iterator[str]:
    class_namespaces = [vars(base) for base in type(module).__mro__ if not base.__module__.startswith("torch.")]
    members = (
        member
        for namespace in (*class_namespaces, vars(module))
        for name, member in namespace.items()
        if not INITIALIZER_NAME_PATTERN.search(name)
    )
    codes = [
        member.__code__
        for member in map(inspect.unwrap, filter(inspect.isfunction, members))
        if inspect.isfunction(member)
    ]
    for code in codes:
        codes += [member for member in code.co_consts if isinstance(member, CodeType)]
        yield from code.co_names
