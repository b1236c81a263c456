"""Rewrites a policy's text without losing its comments, and adapts a draft policy to a run."""

import io
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from growable.model.architecture import READOUT, Architecture, Layer
from growable.policy.parser import PolicyDocument, load_yaml_tree

ARCHITECTURE_KEYS = ("layers", READOUT)


def replace_sections(text: str, path: Path, **sections: Any) -> str:
    """Return `text` with the top-level `sections` replaced. A value of None removes the section."""
    tree = load_yaml_tree(text, path)
    for name, value in sections.items():
        tree.ca.items.pop(name, None)  # the comment described the old value
        tree[name] = value
        if value is None:
            del tree[name]
    return _dump_yaml(tree)


def _dump_yaml(tree: Any) -> str:
    output = io.StringIO()
    yaml = YAML()
    yaml.width = 4096
    yaml.dump(tree, output)
    return output.getvalue()


def merge_policies(base_text: str, user_text: str, new_text: str, path: Path) -> str:
    """Three-way merge: apply the changes from `base_text` to `new_text` to `user_text`, which wins any conflict."""
    base, user, new = (load_yaml_tree(text, path) for text in (base_text, user_text, new_text))
    user_changed_names = _list_layer_names(user) != _list_layer_names(base)
    if user_changed_names or _list_layer_names(new) != _list_layer_names(base):
        # Layer order is part of the architecture, so different layer lists are never mixed: one side wins entirely.
        user_changed_architecture = any(user.get(key) != base.get(key) for key in ARCHITECTURE_KEYS)
        winner = user if user_changed_names or user_changed_architecture else new
        for key in ARCHITECTURE_KEYS:
            value = winner.get(key)
            for tree in (base, new, user):
                _set_or_remove(tree, key, value)
    _merge_mappings(base, user, new)
    return _dump_yaml(user)


def _list_layer_names(tree: Any) -> list[Any]:
    return list(tree.get("layers") or ())


def _set_or_remove(mapping: Any, key: Any, value: Any) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _merge_mappings(base: Any, user: Any, new: Any) -> None:
    """Update `user` in place."""
    for key in dict.fromkeys([*base, *new]):
        base_value, user_value, new_value = (mapping.get(key) for mapping in (base, user, new))
        if base_value == new_value:
            continue
        if user_value == base_value:
            _set_or_remove(user, key, new_value)
        elif all(isinstance(value, dict) for value in (user_value, base_value or {}, new_value or {})):
            _merge_mappings(base_value or {}, user_value, new_value or {})


def write_pinned_layers(text: str, path: Path, architecture: Architecture) -> str:
    """Return `text` with the layers of `architecture`, omitting every setting that has its default value."""
    empty = replace(architecture, layers=(), readout=replace(architecture.readout, reads=()))
    default_wired = empty.replace_layers(architecture.get_unresolved_layers())
    layers = CommentedMap()
    for layer in architecture.layers:
        defaults = asdict(Layer(layer.name, 0, reads=default_wired.layers_by_name[layer.name].reads))
        settings = {key: value for key, value in asdict(layer).items() if value != defaults[key]}
        if "reads" in settings:
            settings["reads"] = list(settings["reads"])
        layers[layer.name] = CommentedMap(settings)
        layers[layer.name].fa.set_flow_style()
    readout = {} if default_wired.readout == architecture.readout else {READOUT: list(architecture.readout.reads)}
    return replace_sections(text, path, layers=layers, **readout)


def adopt_draft(draft: PolicyDocument, active: PolicyDocument) -> str:
    """Return the text of `draft` with its data paths written as in `active`. Both must name the same data."""
    if not _has_same_data(draft, active):
        raise draft.create_error(["data"], "a draft must have the run's own `data`, or its losses cannot be compared.")
    if draft.policy.data == active.policy.data:
        return draft.text
    return replace_sections(draft.text, draft.path, data=active.tree["data"])


def relocate_draft(draft: PolicyDocument, active: PolicyDocument) -> PolicyDocument:
    """Give `draft` the data settings of `active` if their paths differ only because it is in another directory."""
    if draft.path.parent == active.path.parent or not _has_same_data(draft, active):
        return draft
    return replace(draft, policy=draft.policy.model_copy(update={"data": active.policy.data}))


def _has_same_data(first: PolicyDocument, second: PolicyDocument) -> bool:
    return first.policy.data == second.policy.data or _resolve_data_settings(first) == _resolve_data_settings(second)


def _resolve_data_settings(document: PolicyDocument) -> object:
    data = document.policy.data
    directory = document.path.parent
    paths = [path if path == "auto" else (directory / path).resolve() for path in (*data.train, data.validation)]
    return paths, data.model_dump(exclude={"train", "validation"})
