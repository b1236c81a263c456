"""The schema of a Tracker's policy, and the planning of its edits. This module does not import torch."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from growable import limits
from growable.formatting import format_suggestion
from growable.model.architecture import READOUT, Architecture
from growable.policy.parser import Document, parse_document
from growable.policy.planner import check_history_size_limit, check_memory, diff_settings, plan_layers
from growable.policy.schema import (
    CullSettings,
    LayerSettings,
    PolicySection,
    SnapshotSettings,
    StringList,
    TrainingSettings,
    check_layer_name,
)
from growable.policy.writer import write_pinned_layers
from growable.surgery.edits import Edit, compute_edited_architecture, diff_architectures

INITIAL_POLICY = "# Edit and save this file, and the live network follows it.\nsnapshots: {every: 5m}\n"
WIDTH_ONLY_HINT = "For torch's recurrent modules, a policy sets only the `width` of each module."
ModulePath = Annotated[str, BeforeValidator(str), Field(max_length=256)]


class TrackerPolicy(PolicySection):
    """The policy sections that apply to a training loop of your own."""

    layers: Annotated[dict[ModulePath, LayerSettings], Field(min_length=1, max_length=limits.MAX_LAYERS)]
    readout: StringList | None = None
    cull: CullSettings | None = None
    snapshots: SnapshotSettings = SnapshotSettings()


def parse_tracker_policy(text: str, path: Path) -> Document[TrackerPolicy]:
    return parse_document(TrackerPolicy, text, path)


def is_width_only(architecture: Architecture) -> bool:
    """Return whether the layers are torch's own modules, whose inputs and connections are unknown."""
    return not architecture.inputs


def pin_tracker_layers(text: str, path: Path, architecture: Architecture) -> str:
    """Return the policy `text` with its layers replaced by those of `architecture`."""
    if is_width_only(architecture):  # the default cell is omitted from the file
        layers = tuple(replace(layer, cell="lstm") for layer in architecture.layers)
        architecture = replace(architecture, layers=layers)
    return write_pinned_layers(text, path, architecture)


def plan_layer_edits(architecture: Architecture, document: Document[TrackerPolicy]) -> list[Edit]:
    """Return the edits that turn `architecture` into the layers that `document` declares."""
    if is_width_only(architecture):
        return diff_architectures(architecture, _apply_policy_widths(architecture, document))
    for name in document.policy.layers:
        try:
            check_layer_name(name)
        except ValueError as error:
            raise document.create_error(["layers", name], f"layers.{name} {error}.") from None
    layers = [settings.to_layer(name) for name, settings in document.policy.layers.items()]
    return plan_layers(architecture, layers, document.policy.readout or (), document)


def plan_tracker_edits(
    architecture: Architecture, before: Document[TrackerPolicy], after: Document[TrackerPolicy]
) -> list[Edit]:
    """Return the layer edits and setting changes for the policy `after`, once its resource limits are checked."""
    edits = plan_layer_edits(architecture, after)
    target = compute_edited_architecture(architecture, edits)
    check_memory(target, TrainingSettings(batch=1, window=1), after)
    check_history_size_limit(target, before.policy.snapshots, after.policy.snapshots, after)
    return edits + list(diff_settings(before.policy, after.policy))


def _apply_policy_widths(architecture: Architecture, document: Document[TrackerPolicy]) -> Architecture:
    """Return `architecture` with the widths in `document`. Any other difference is refused."""
    declared_layers = document.policy.layers
    for name, settings in declared_layers.items():
        if name not in architecture.widths:
            message = f'The model has no recurrent module "{name}".{format_suggestion(name, architecture.widths)}'
            raise document.create_error(["layers", name], f"{message} {WIDTH_ONLY_HINT}")
        for key in settings.model_fields_set - {"width"}:
            if getattr(settings, key) != getattr(architecture.layers_by_name[name], key):
                message = f"layers.{name}.{key} cannot be changed."
                raise document.create_error(["layers", name, key], f"{message} {WIDTH_ONLY_HINT}")
    if missing := [name for name in architecture.widths if name not in declared_layers]:
        raise document.create_error(
            ["layers"], f'layers omits "{missing[0]}", which cannot be removed. {WIDTH_ONLY_HINT}'
        )
    if document.policy.readout:
        raise document.create_error([READOUT], f"readout cannot be set. {WIDTH_ONLY_HINT}")
    layers = tuple(replace(layer, width=declared_layers[layer.name].width) for layer in architecture.layers)
    return replace(architecture, layers=layers)
