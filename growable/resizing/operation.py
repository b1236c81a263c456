"""One edit of a torch recurrent module: a dry run, the edit itself, and its verification on the whole model."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from growable.model.architecture import Layer
from growable.model.state import create_generator
from growable.nn.module_sizes import (
    RecurrentModule,
    WidthAttribute,
    filter_width_attributes_by_name,
    find_width_attributes,
)
from growable.nn.transaction import ParameterTransaction
from growable.resizing.activations import ActivationRecorder, estimate_group_importance, get_prediction_tensors
from growable.resizing.consumer_fitting import ConsumerFitter
from growable.resizing.dependency_graph import DependencyGraph, check_unreached_consumers
from growable.resizing.distillation import Distiller
from growable.resizing.index_mapping import NodeGroup, NodeMappings, get_node_groups
from growable.resizing.output_checker import (
    OutputChecker,
)
from growable.resizing.parameter_remap import find_affected_tensors, remap_model
from growable.resizing.runner import ModelCall, ModelCheckError, ModelRunner
from growable.surgery.importance import select_nodes_to_prune
from growable.surgery.operations import compute_pruning_schedule, get_kept_indices, select_nodes_to_copy
from growable.surgery.remap import NEW_NODE, NodeMapping, extend_indices

MAX_NORM_WIDENING_CHANGE = 0.2  # the largest output change accepted from widening through a norm
CoupledGroups = frozenset[NodeGroup]


class ResizeOperation:
    """Edits `module` and the modules that share nodes with it, such as a decoder that starts from its state."""

    def __init__(
        self, transaction: ParameterTransaction, runner: ModelRunner, graph: DependencyGraph, module: RecurrentModule
    ) -> None:
        self.transaction = transaction
        self.runner = runner
        self.graph = graph
        self.old_width = module.hidden_size
        self.modules = [module]
        for current in self.modules:
            partners = {other.module for group in get_node_groups(current) for other in graph.get_coupled_groups(group)}
            self.modules += [
                candidate
                for candidate in graph.timestep_counts
                if candidate in partners and candidate not in self.modules
            ]
        self.groups = [group for current in self.modules for group in get_node_groups(current)]
        self.coupled_groups = list(dict.fromkeys(map(graph.get_coupled_groups, self.groups)))
        self.mappings = self._map_all_groups(torch.arange(self.old_width))  # from the original to the current nodes
        self.width_attributes: list[WidthAttribute] = []
        self.is_exact = True

    @cached_property
    def _generator(self) -> torch.Generator:
        """Seeded on first use, so that measuring usefulness does not advance the caller's random state."""
        return create_generator(int(torch.randint(2**31, ())))

    @cached_property
    def checker(self) -> OutputChecker:
        return OutputChecker(self.runner, self.graph)

    def estimate_importance(self) -> dict[NodeGroup, Tensor]:
        importance = estimate_group_importance(self.runner, self.graph, self.modules)
        return {group: importance[group].expand(group.width).clone() for group in self.groups}

    def widen_modules(self, width: int, seconds: float | None) -> float:
        """Return the output change, as the other edits do. An inexact widening distils if `seconds` is positive."""
        checker = self.checker
        self.width_attributes, zero_outputs, self.is_exact = self._dry_run_widening(width)
        distil = (
            self._prepare_distillation(self.estimate_importance(), seconds) if seconds and not self.is_exact else None
        )
        self.mappings = self._apply_widening(width, zero_outputs)
        change = self._verify_edit(checker.tolerance if self.is_exact else MAX_NORM_WIDENING_CHANGE)
        return checker.keep_if_better(self.transaction, self.mappings, change, distil) if distil else change

    def shrink_modules(self, width: int, seconds: float | None) -> float:
        self._dry_run_permutation()
        self.width_attributes = self._dry_run_widening(2 * self.old_width)[0]
        widths = compute_pruning_schedule(self.old_width, width)

        def select_sources(_: CoupledGroups, importance: Tensor, outputs: Tensor, stage: int) -> Tensor:
            return get_kept_indices(
                select_nodes_to_prune(importance, outputs, len(importance) - widths[stage]), len(importance)
            )

        return self._remove_nodes(select_sources, len(widths), seconds)

    def cull_nodes(
        self, select_removed: Callable[[CoupledGroups, Tensor, Tensor], Tensor], seconds: float | None
    ) -> float:
        """`select_removed` maps coupled groups, their importance and their outputs to the indices to replace."""
        self._dry_run_permutation()

        def select_sources(coupled: CoupledGroups, importance: Tensor, outputs: Tensor, _stage: int) -> Tensor:
            return torch.arange(self.old_width).index_fill(0, select_removed(coupled, importance, outputs), NEW_NODE)

        return self._remove_nodes(select_sources, 1, seconds)

    def _remove_nodes(
        self,
        select_sources: Callable[[CoupledGroups, Tensor, Tensor, int], Tensor],
        stage_count: int,
        seconds: float | None,
    ) -> float:
        self.is_exact = False
        fitter = ConsumerFitter(self.transaction, self.runner, self.graph, self.mappings)
        initial_importance = self.estimate_importance()
        distil = self._prepare_distillation(initial_importance, seconds) if seconds != 0 else None
        for stage in range(stage_count):
            importance = self.estimate_importance() if stage else initial_importance
            mappings: dict[NodeGroup, NodeMapping] = {}
            for coupled in self.coupled_groups:
                outputs = torch.cat(
                    [
                        fitter.original_samples.outputs[group][:, self.mappings[group].source_indices]
                        for group in coupled
                    ]
                )
                source_indices = select_sources(
                    coupled, torch.stack([importance[group] for group in coupled]).sum(0), outputs, stage
                )
                mappings |= {group: NodeMapping(group.width, source_indices) for group in coupled}
            self._apply_mappings(mappings)
            self.mappings = {group: self.mappings[group].compose_with(mappings[group]) for group in self.groups}
            fitter.fit_consumers(self.mappings, corrects_upstream=False)
        refit = partial(fitter.fit_consumers, self.mappings, corrects_upstream=True)
        change = self.checker.keep_if_better(self.transaction, self.mappings, self._verify_edit(math.inf), refit)
        return self.checker.keep_if_better(self.transaction, self.mappings, change, distil) if distil else change

    def _prepare_distillation(self, importance: dict[NodeGroup, Tensor], seconds: float | None) -> Callable[[], None]:
        """Record the original model's behaviour, and return the function that distils from it after the edit."""

        def run_batch(batch: ModelCall) -> tuple[list[Tensor], dict[NodeGroup, Tensor]]:
            with ActivationRecorder(self.runner, self.graph, ()) as recorder:
                output = self.runner(batch)
            return get_prediction_tensors(self.graph, output), {
                group: torch.cat(recorder.outputs[group]) for group in self.groups
            }

        def distil() -> None:
            edited = [
                tensor for tensor in find_affected_tensors(self.graph, self.mappings) if isinstance(tensor, Tensor)
            ]
            edited += [bias for tensor in edited if (bias := self.graph.biases.get(tensor)) is not None]
            distiller.distil_parameters(
                self.transaction, list(dict.fromkeys(edited)), self.mappings, importance, seconds
            )

        distiller = Distiller(self.runner, run_batch)
        return distil

    def _map_all_groups(self, source_indices: Tensor) -> dict[NodeGroup, NodeMapping]:
        return {group: NodeMapping(self.old_width, source_indices) for group in self.groups}

    def _apply_mappings(self, mappings: NodeMappings, zero_outputs: bool = False) -> None:
        remap_model(self.transaction, self.runner, self.graph, mappings, self._generator, zero_outputs)
        for owner, name, multiple in self.width_attributes:
            self.transaction.set_attribute(
                self.runner.model.get_submodule(owner), name, multiple * self.modules[0].hidden_size
            )

    def _apply_widening(self, width: int, zero_outputs: bool, shuffled: bool = False) -> dict[NodeGroup, NodeMapping]:
        mappings = self._map_all_groups(extend_indices(self.old_width, width))
        for coupled in (
            [] if zero_outputs else self.coupled_groups
        ):  # nodes with large recurrent weights are copied first
            squared_norms = torch.stack(
                [group.parameters[1].detach().float().square().sum(0).cpu() for group in coupled]
            ).sum(0)
            mappings |= dict.fromkeys(
                coupled,
                NodeMapping(self.old_width, select_nodes_to_copy(Layer("", self.old_width), width, squared_norms)),
            )
        if shuffled:
            mappings = {
                group: mappings[group].compose_with(order) for group, order in self._create_permutations(width).items()
            }
        is_normalised = zero_outputs and self.graph.normalized_groups.intersection(self.groups)
        fitter = ConsumerFitter(self.transaction, self.runner, self.graph, self.mappings) if is_normalised else None
        self._apply_mappings(mappings, zero_outputs)
        if fitter:
            fitter.compensate_norm_shift(mappings)
        return mappings

    def _dry_run_widening(self, width: int) -> tuple[list[WidthAttribute], bool, bool]:
        """Return the width attributes to update, whether new nodes need zero outputs, and whether that is exact.

        Copies of old nodes learn sooner, but only zero outputs suit code that sums over nodes, as attention does. The
        dry run also permutes the nodes, to detect code that takes a fixed slice.
        """
        checker = self.checker
        attempts = []
        failure = None
        for attributes in self._iterate_attribute_sets():
            self.width_attributes = attributes
            for zero_outputs in (False, True):
                with self.transaction.dry_run():
                    try:
                        mappings = self._apply_widening(width, zero_outputs, shuffled=True)
                        change = checker.compute_change(mappings, self.graph.covering_batch_count)
                    except ModelCheckError as error:
                        failure = failure or error
                        break
                if change <= checker.tolerance:
                    return self.width_attributes, zero_outputs, True
                attempts.append((change, self.width_attributes, zero_outputs))
        if not attempts:
            raise ModelCheckError(f"with another width, {failure}")
        change, self.width_attributes, zero_outputs = min(attempts, key=lambda attempt: attempt[0])
        if change <= MAX_NORM_WIDENING_CHANGE and self.graph.normalized_groups.intersection(self.groups):
            return self.width_attributes, zero_outputs, False
        savepoint = self.transaction.savepoint
        self._apply_widening(width, zero_outputs, shuffled=True)
        raise self._build_mismatch_error(change, "adding and permuting nodes", savepoint)

    def _iterate_attribute_sets(self) -> Iterator[list[WidthAttribute]]:
        model = self.runner.model
        candidates = list(
            dict.fromkeys(attribute for module in self.modules for attribute in find_width_attributes(model, module))
        )
        likely = filter_width_attributes_by_name(model, self.modules, candidates)
        choices = [
            likely,
            [],
            *([*likely, attribute] for attribute in candidates[:8] if attribute not in likely),
            *([attribute] for attribute in candidates[:8]),
            candidates,
        ]
        yield from map(list, dict.fromkeys(map(tuple, choices)))

    def _dry_run_permutation(self) -> None:
        """Check that permuting the nodes preserves the output, which holds only if every consumer was found."""
        checker = self.checker
        savepoint = self.transaction.savepoint
        mappings = self._create_permutations(self.old_width)
        self._apply_mappings(mappings)
        if (change := checker.compute_change(mappings, self.graph.covering_batch_count)) > checker.tolerance:
            raise self._build_mismatch_error(change, "putting the nodes in another order", savepoint)
        self.transaction.roll_back(savepoint)

    def _create_permutations(self, width: int) -> dict[NodeGroup, NodeMapping]:
        """Return permutations without fixed points, a different one for each set of coupled groups."""
        orders = [torch.arange(width).roll(1 + index % max(1, width - 1)) for index in range(len(self.coupled_groups))]
        return {
            group: NodeMapping(width, order) for coupled, order in zip(self.coupled_groups, orders) for group in coupled
        }

    def _build_mismatch_error(self, change: float, action: str, savepoint: int) -> ModelCheckError:
        location = self.checker.find_first_mismatch(lambda: self.transaction.roll_back(savepoint))
        effect = (
            "changes the output's shape" if math.isinf(change) else f"changes the output by {change:.2g} of its norm"
        )
        return ModelCheckError(
            f"{action} {effect}. It starts in {location}, which uses the nodes in a way that growable cannot follow"
        )

    def _verify_edit(self, max_change: float) -> float:
        self.checker.check_training_mode()
        if (change := self.checker.compute_change(self.mappings)) > max_change or math.isinf(change):
            raise self._build_mismatch_error(change, "the edit", 0)
        return change

    def check_unreached_consumers(self) -> None:
        widths = {self.old_width * group.direction_count for group in self.groups} | {self.old_width}
        check_unreached_consumers(self.runner.model, self.graph, widths)
