"""Edits as values: each has a description, and applies itself to an architecture. It does not import torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from growable.model.architecture import INPUT, READOUT, Architecture, Layer


@dataclass(frozen=True)
class Edit:
    """The base class represents a change that does not affect the architecture, such as a cull."""

    kind: str
    description: str
    layer: str | None = None
    exact: bool = True  # whether the edit is guaranteed to preserve the model's function

    def apply_to(self, architecture: Architecture) -> Architecture:
        return architecture

    def to_summary(self) -> Edit:
        """Return only the fields that replies and the journal contain."""
        return Edit(self.kind, self.description, self.layer, self.exact)


@dataclass(frozen=True, kw_only=True)
class ChangeSetting(Edit):
    key: str  # dotted, as in "training.seed"


@dataclass(frozen=True, kw_only=True)
class RenameLayer(Edit):
    old_name: str

    def apply_to(self, architecture: Architecture) -> Architecture:
        return architecture.rename_layers({self.old_name: str(self.layer)})


@dataclass(frozen=True)
class RemoveLayer(Edit):
    def apply_to(self, architecture: Architecture) -> Architecture:
        return _replace_layers(
            architecture, [layer for layer in architecture.layers_by_name.values() if layer.name != self.layer]
        )


@dataclass(frozen=True, kw_only=True)
class ReorderLayers(Edit):
    order: tuple[str, ...]

    def apply_to(self, architecture: Architecture) -> Architecture:
        return _replace_layers(architecture, [architecture.layers_by_name[name] for name in (*self.order, READOUT)])


@dataclass(frozen=True, kw_only=True)
class InsertLayer(Edit):
    new_layer: Layer
    index: int
    consumers: frozenset[str]

    def apply_to(self, architecture: Architecture) -> Architecture:
        layers = [
            replace(layer, reads=(*layer.reads, self.new_layer.name)) if layer.name in self.consumers else layer
            for layer in architecture.layers_by_name.values()
        ]
        layers.insert(self.index, self.new_layer)
        return _replace_layers(architecture, layers)


@dataclass(frozen=True, kw_only=True)
class AlterLayer(Edit):
    settings: Mapping[str, Any] = field(hash=False)

    def apply_to(self, architecture: Architecture) -> Architecture:
        layers = [
            replace(layer, **self.settings) if layer.name == self.layer else layer
            for layer in architecture.layers_by_name.values()
        ]
        return _replace_layers(architecture, layers)


def _replace_layers(architecture: Architecture, layers: Sequence[Layer]) -> Architecture:
    """`layers` ends with the readout. Sort each layer's sources in layer order, and drop those that were removed."""
    order = [INPUT, *(layer.name for layer in layers)]
    *recurrent_layers, readout = (
        replace(consumer, reads=tuple(source for source in order if source in consumer.reads)) for consumer in layers
    )
    return replace(architecture, layers=tuple(recurrent_layers), readout=readout)


def compute_edited_architecture(architecture: Architecture, edits: Sequence[Edit]) -> Architecture:
    for edit in edits:
        architecture = edit.apply_to(architecture)
    return architecture


def collect_renames(edits: Sequence[Edit]) -> dict[str, str]:
    return {edit.old_name: str(edit.layer) for edit in edits if isinstance(edit, RenameLayer)}


def find_renames(old: Architecture, design: Sequence[Layer]) -> dict[str, str]:
    """Match removed names with added names, so that a renamed layer keeps its weights.

    Matched layers have the same type and the same position among the layers that keep their names, and matches preserve
    order. The result maximizes the number of matches, and then the number of equal widths.
    """
    kept_names = {layer.name for layer in design} & {layer.name for layer in old.layers}

    def list_unmatched(layers: Sequence[Layer]) -> list[tuple[Layer, int]]:
        positions = [sum(other.name in kept_names for other in layers[:i]) for i in range(len(layers))]
        return [(layer, position) for layer, position in zip(layers, positions) if layer.name not in kept_names]

    removed = list_unmatched(old.layers)
    added = list_unmatched(design)

    @cache
    def match_layers(i: int, j: int) -> tuple[tuple[Layer, Layer], ...]:
        if i == len(removed) or j == len(added):
            return ()
        (old_layer, old_position) = removed[i]
        (new_layer, new_position) = added[j]
        candidates = [match_layers(i, j + 1), match_layers(i + 1, j)]
        if old_position == new_position and old_layer.type_label == new_layer.type_label:
            candidates.insert(0, ((old_layer, new_layer), *match_layers(i + 1, j + 1)))
        return max(
            candidates,
            key=lambda matches: (len(matches), sum(source.width == target.width for source, target in matches)),
        )

    return {old_layer.name: new_layer.name for old_layer, new_layer in match_layers(0, 0)}


def is_denser(old: Layer, new: Layer) -> bool:
    """Return whether the wiring of `new` can hold every connection of `old`."""
    if new.wiring == "dense":
        return True
    if old.wiring == new.wiring:
        return new.fan_in >= old.fan_in
    return old.wiring == "local" and new.fan_in > old.fan_in


def diff_architectures(old: Architecture, new: Architecture, renames: Mapping[str, str] | None = None) -> list[Edit]:
    """Return the edits that convert the layers of `old` to those of `new`. Inputs and outputs are not compared."""
    edits: list[Edit] = [
        RenameLayer("rename", f"rename {old_name} to {new_name}", new_name, old_name=old_name)
        for old_name, new_name in (renames or {}).items()
    ]
    old = compute_edited_architecture(old, edits)
    edits += [
        RemoveLayer("remove", f"remove {old_layer}", old_layer.name, exact=False)
        for old_layer in old.layers
        if old_layer.name not in new.layers_by_name
    ]
    order = tuple(layer.name for layer in new.layers if layer.name in old.layers_by_name)
    if order != tuple(layer.name for layer in old.layers if layer.name in new.layers_by_name):
        edits.append(ReorderLayers("reorder", f"reorder to {' → '.join(order)}", order=order))
    for index, layer in enumerate(new.layers_by_name.values()):
        if layer.name in old.layers_by_name:
            edits += _diff_layer(old, new, old.layers_by_name[layer.name], layer)
        else:
            consumers = frozenset(name for name, consumer in new.layers_by_name.items() if layer.name in consumer.reads)
            description = f"insert {layer}, reading {', '.join(layer.reads)}"
            edits.append(
                InsertLayer("insert", description, layer.name, new_layer=layer, index=index, consumers=consumers)
            )
    return edits


def _diff_layer(old: Architecture, new: Architecture, old_layer: Layer, new_layer: Layer) -> Iterator[Edit]:
    name = new_layer.name

    def create_edit(kind: str, description: str, exact: bool, *settings: str) -> Edit:
        return AlterLayer(kind, description, name, exact, settings={key: getattr(new_layer, key) for key in settings})

    if new_layer.width != old_layer.width and name != READOUT:
        kind = "widen" if new_layer.width > old_layer.width else "shrink"
        yield create_edit(kind, f"{kind} {name} from {old_layer.width} to {new_layer.width}", kind == "widen", "width")
    if old_layer.cell != new_layer.cell:
        yield create_edit(
            "cell", f"replace the {old_layer.cell} nodes of {name} with {new_layer.cell} nodes", False, "cell"
        )
    if old_layer.every != new_layer.every:
        yield create_edit("period", f"tick {name} every {new_layer.every}, not every {old_layer.every}", False, "every")
    if old_layer.super != new_layer.super:
        yield create_edit(
            "super", f"make {name} {'a super' if new_layer.super else 'an ordinary'} layer", new_layer.super, "super"
        )
    if old_layer.wiring != new_layer.wiring or (old_layer.fan_in != new_layer.fan_in and new_layer.wiring != "dense"):
        wiring = [
            layer.wiring if layer.wiring == "dense" else f"{layer.wiring}/{layer.fan_in}"
            for layer in (old_layer, new_layer)
        ]
        yield create_edit(
            "rewire",
            f"rewire {name} from {wiring[0]} to {wiring[1]}",
            is_denser(old_layer, new_layer),
            "wiring",
            "fan_in",
        )
    # The connections of inserted and removed layers are part of those edits.
    common = {INPUT, *old.layers_by_name} & {INPUT, *new.layers_by_name}
    old_sources = set(old_layer.reads) & common
    new_sources = set(new_layer.reads) & common
    if old_sources != new_sources:
        yield create_edit("reads", f"let {name} read {', '.join(new_layer.reads)}", old_sources <= new_sources, "reads")
