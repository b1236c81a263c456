"""The `ModelAdapter` for torch's own recurrent modules."""

import re
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from growable.errors import Refused
from growable.model.architecture import INPUT, READOUT, Architecture, Layer, get_bias_key, get_connection_key
from growable.model.forward import TensorDict
from growable.model.state import AVERAGE, ModelState, create_node_records
from growable.nn.module_sizes import RecurrentModule, get_cell_type
from growable.nn.outcome import Outcome
from growable.nn.state_dict import PARAMETER_KINDS
from growable.nn.transaction import ParameterTransaction
from growable.resizing.activations import (
    GATE_DERIVATIVE_COUNT,
    INPUT_SAMPLE_COUNT,
    capture_activations,
    estimate_group_importance,
    split_large_batches,
)
from growable.resizing.api import (
    PENDING_NODE_MAPPINGS,
    count_nodes_to_cull,
    edit_transaction,
    replace_nodes,
    resize_with_runner,
)
from growable.resizing.dependency_graph import TensorReference, trace_dependencies
from growable.resizing.index_mapping import NodeGroup, find_recurrent_modules, get_node_groups, get_unsupported_reason
from growable.resizing.parameter_remap import AxisRole, remap_referenced_tensor
from growable.runtime.messages import CullRequest
from growable.surgery.edits import Edit, compute_edited_architecture
from growable.surgery.importance import compute_activation_statistics, get_young_node_mask, select_nodes_to_prune
from growable.surgery.operations import check_node_ids
from growable.surgery.remap import NEW_NODE, NodeMapping, remap_node_metadata
from growable.tasks.external.state import TrackerState
from growable.tracking.hooks import SampleInputs


class TorchRNNAdapter:
    """A policy layer is a whole module. A sublayer is one direction of one of its layers, and has its own nodes.

    torch's modules have no node ids, so the adapter stores them.
    """

    def __init__(self, optimizers: list[Optimizer], samples: SampleInputs) -> None:
        self.saved_modules: dict[str, nn.Module] = {"model": samples.model}
        self._optimizers = optimizers
        self._samples = samples
        self._may_receive_state = True
        self._module_paths = {module: path for path, module in find_recurrent_modules(samples.model).items()}
        self._modules_by_layer = {_to_layer_name(path): module for module, path in self._module_paths.items()}
        self._sublayer_names = {
            sublayer: _format_sublayer_name(name, sublayer)
            for name, module in self._modules_by_layer.items()
            for sublayer in get_node_groups(module)
        }
        self._metadata = ModelState(Architecture.create_empty(0), {})  # nodes, step and next id; no weights
        for module in self._module_paths:
            PENDING_NODE_MAPPINGS[module] = []

    @property
    def architecture(self) -> Architecture:
        layers = [
            Layer(name, module.hidden_size, get_cell_type(module)) for name, module in self._modules_by_layer.items()
        ]
        return Architecture.create_empty(0).replace_layers(layers)

    @property
    def fingerprint(self) -> object:
        return [module.hidden_size for module in self._module_paths]

    @property
    def stateful_modules(self) -> list[nn.Module]:
        return [
            module for module in self._module_paths if self._may_receive_state and not get_unsupported_reason(module)
        ]

    def _sync_nodes(self, step: int) -> dict[str, TensorDict]:
        """Apply the index mappings of all edits since the last call, and return each sublayer's nodes.

        A sublayer whose width changed without a recorded mapping gets new ids for all of its nodes.
        """
        metadata = self._metadata
        metadata.step = step
        for module in self._module_paths:
            for mappings in PENDING_NODE_MAPPINGS[module]:
                for sublayer, mapping in zip(get_node_groups(module), mappings):
                    name = self._sublayer_names[sublayer]
                    if name in metadata.nodes and len(metadata.nodes[name]["id"]) == mapping.old_width:
                        metadata.nodes[name] = remap_node_metadata(
                            metadata.nodes[name], mapping.source_indices, metadata
                        )
            PENDING_NODE_MAPPINGS[module].clear()
        for sublayer, name in self._sublayer_names.items():
            if name not in metadata.nodes or len(metadata.nodes[name]["id"]) != sublayer.width:
                metadata.nodes[name] = create_node_records(sublayer.width, metadata.next_node_id, step)
                metadata.next_node_id += sublayer.width
        return {name: metadata.nodes[name] for name in self._sublayer_names.values()}

    def export_network(self, step: int) -> ModelState:
        """Omits each module's first input weights, because their producer can be any module."""
        layers = []
        weights = TensorDict()
        for sublayer, name in self._sublayer_names.items():
            producers = tuple(self._sublayer_names[producer] for producer in sublayer.input_groups)
            layers.append(Layer(name, sublayer.width, get_cell_type(sublayer.module), reads=producers))
            if not get_unsupported_reason(sublayer.module):
                input_weight, recurrent_weight, *biases = (parameter.detach() for parameter in sublayer.parameters)
                for producer, weight in zip(producers, input_weight.split(sublayer.width, 1)):
                    weights[get_connection_key(name, producer)] = weight
                weights[get_connection_key(name, name)] = recurrent_weight
                weights[get_bias_key(name)] = sum(biases, recurrent_weight.new_zeros(len(recurrent_weight)))
        architecture = replace(self._metadata.architecture, layers=tuple(layers))
        nodes = self._sync_nodes(step)
        return replace(self._metadata, architecture=architecture, tensor_groups={AVERAGE: weights}, nodes=nodes)

    @contextmanager
    def restore_around(self, state: TrackerState) -> Generator[None]:
        if state.architecture == self.architecture:
            yield
        else:
            with self._reset_stored_states():
                yield
        for module in self._module_paths:
            PENDING_NODE_MAPPINGS[module].clear()
        self._metadata.nodes = {name: dict(nodes) for name, nodes in state.network.nodes.items()}
        self.reserve_node_ids(state.network.next_node_id)

    @contextmanager
    def _reset_stored_states(self) -> Generator[None]:
        """Reset the recurrent states in the model's attributes to the widths that the block loads.

        The model is traced first, because it cannot run while a stored state has the wrong width.
        """
        old_widths = {sublayer: sublayer.width for sublayer in self._sublayer_names}
        initial_states = {}
        with suppress(Refused), edit_transaction("measure the model", self._samples.model, None):
            runner = self._samples.create_runner()
            initial_states = trace_dependencies(runner).initial_states
        yield
        mappings = {
            sublayer: NodeMapping(old_width, torch.full((sublayer.width,), NEW_NODE))
            for sublayer, old_width in old_widths.items()
            if sublayer.width != old_width
        }
        with ParameterTransaction([self._samples.model]) as transaction:
            for location, layout in initial_states.items():
                if (
                    isinstance(location, TensorReference)
                    and layout.groups & mappings.keys()
                    and _is_unsaved_attribute(location)
                ):
                    remap_referenced_tensor(transaction, runner, location, AxisRole.STATE, layout, mappings)

    def reserve_node_ids(self, next_node_id: int) -> None:
        self._metadata.next_node_id = max(self._metadata.next_node_id, next_node_id)

    def measure_nodes(self) -> None:
        if self._samples.is_empty:
            return
        with edit_transaction("measure the model", self._samples.model, None):
            runner = self._samples.create_runner()
            split_large_batches(runner)
            graph = trace_dependencies(runner)
            stores_state = any(isinstance(location, TensorReference) for location in graph.initial_states)
            self._may_receive_state = bool(graph.outputs) or stores_state
            if not graph.timestep_counts:
                return
            usefulness = estimate_group_importance(runner, graph, graph.timestep_counts, GATE_DERIVATIVE_COUNT // 4)
            outputs = capture_activations(runner, graph, (), INPUT_SAMPLE_COUNT // 8).outputs
        nodes = self._sync_nodes(self._metadata.step)
        for sublayer, activations in outputs.items():
            name = self._sublayer_names[sublayer]
            scores = {
                "usefulness": usefulness[sublayer].expand(sublayer.width).clone(),
                "measured": torch.ones(sublayer.width),
            }
            self._metadata.nodes[name] = nodes[name] | scores | compute_activation_statistics(activations)

    def apply_edits(self, edits: list[Edit], step: int) -> Outcome:
        self._sync_nodes(step)
        widths = compute_edited_architecture(self.architecture, edits).widths
        samples = self._samples
        outcomes = []
        for edit in edits:
            name = str(edit.layer)
            path = self._module_paths[self._modules_by_layer[name]]
            outcomes.append(
                resize_with_runner(samples.create_runner, samples.model, path, widths[name], self._optimizers)
            )
        return _merge_outcomes(outcomes)

    def cull_nodes(self, request: CullRequest, step: int) -> Outcome:
        model_state = self.export_network(step)
        check_node_ids(model_state, request.ids)
        ids = torch.tensor(request.ids, dtype=torch.long)
        masks = {
            sublayer: torch.isin(model_state.nodes[name]["id"], ids) for sublayer, name in self._sublayer_names.items()
        }
        culled_modules = set[RecurrentModule]()

        def select_nodes(coupled_sublayers: frozenset[NodeGroup], usefulness: Tensor, activations: Tensor) -> Tensor:
            culled_modules.update(sublayer.module for sublayer in coupled_sublayers)
            if request.ids:
                return torch.stack([masks[sublayer] for sublayer in coupled_sublayers]).any(0).nonzero()[:, 0]
            protected = get_young_node_mask(model_state, self._sublayer_names[next(iter(coupled_sublayers))])
            return select_nodes_to_prune(
                usefulness, activations, count_nodes_to_cull(len(usefulness), request.fraction), protected
            )

        outcomes = []
        for module, path in self._module_paths.items():
            is_selected = not request.ids or any(masks[sublayer].any() for sublayer in get_node_groups(module))
            if is_selected and module not in culled_modules:
                runner = self._samples.create_runner()
                outcomes.append(replace_nodes(runner, path, select_nodes, self._optimizers))
        return _merge_outcomes(outcomes)

    def release_idle_hooks(self) -> None:
        self._samples.stop_capture_if_full()

    def close(self) -> None:
        self._samples.stop_capture()


def _merge_outcomes(outcomes: list[Outcome]) -> Outcome:
    """The result's `carry` converts the state of the first edited module."""
    edits = [edit for result in outcomes for edit in result.edits]
    return replace(outcomes[0], edits=edits, change=sum(result.change for result in outcomes))


def _to_layer_name(module_path: str) -> str:
    name = re.sub(r"^\W|[^\w.-]", "_", module_path) or "model"
    return f"model.{name}" if name in (INPUT, READOUT) else name


def _format_sublayer_name(layer_name: str, sublayer: NodeGroup) -> str:
    """Return a name such as `rnn.l1_reverse`, or `layer_name` for a module with one sublayer."""
    if len(get_node_groups(sublayer.module)) == 1:
        return layer_name
    return f"{layer_name}.{sublayer.parameter_names[0].removeprefix(PARAMETER_KINDS[0] + '_')}"


def _is_unsaved_attribute(location: TensorReference) -> bool:
    """Return whether `location` is a module attribute that the module's state dict omits."""
    return location.module is not None and location.name not in location.module.state_dict()
