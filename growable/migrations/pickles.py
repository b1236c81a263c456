"""Lets `torch.load` open whole modules that users saved with `torch.save(model)` under release 0.5.0 or earlier.

Such a file stores class paths and attribute names, and both have changed since. growable itself never unpickles.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Old path -> current path, both below `growable`.
MOVED_CLASSES = {
    "library.lstm.LSTM": "nn.lstm.LSTM",
    "library.runs.CharacterModel": "nn.pretrained.CharacterModel",
    "library.runs.Embedding": "nn.pretrained.NGramEmbedding",
    "library.tracking.relay.Relay": "tracking.hooks.StateConversionHook",
    "library.tracking.samples._Ear": "tracking.hooks.InputCaptureHook",
    "network.architecture.Architecture": "model.architecture.Architecture",
    "network.architecture.Axes": "model.architecture.ParameterSpec",
    "network.architecture.Layer": "model.architecture.Layer",
    "network.architecture.Lookup": "model.architecture.EmbeddingSpec",
    "network.network.Network": "model.state.ModelState",
    "network.stack.Carry": "model.forward.RecurrentState",
    "tasks.text.holdout.Holdout": "tasks.text.split.Holdout",
    "tasks.text.phrases.Phrases": "tasks.text.ngrams.NGramTable",
    "tasks.text.texts.Model": "tasks.text.model.TextModel",
}
REMOVED_MODULES = frozenset(
    f"growable.{path}"
    for path in ("library", "library.tracking", "network", *(path.rpartition(".")[0] for path in MOVED_CLASSES))
)
RENAMED_MODULE_ATTRIBUTES = {
    "_ends": "_task_architecture",
    "_facts": "_metadata",
    "_origin": "_text_model",
    "_phrases": "_ngrams",
}
RENAMED_FIELDS = {
    "ages": "update_counts",
    "carry": "recurrent_state",
    "clock": "timestep_offset",
    "counted": "ngram_source",
    "factors": "preconditioners",
    "known": "item_hashes",
    "next_id": "next_node_id",
    "phrases": "ngrams",
    "read": "seen_hashes",
    "roles": "tensor_groups",
    "slots": "slot_count",
    "tables": "sparse_indices",
    "width": "embedding_size",
}


def rename_module_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled `state` of one of growable's `nn.Module` classes, with the current attribute names."""
    return {RENAMED_MODULE_ATTRIBUTES.get(name, name): value for name, value in state.items()}


def restore_pickled_fields(instance: Any, state: dict[str, Any]) -> None:
    """`__setstate__` for a dataclass. Maps old field names to current ones, and drops cached properties."""
    fields = instance.__dataclass_fields__
    for stored_name, value in state.items():
        if (name := stored_name if stored_name in fields else RENAMED_FIELDS.get(stored_name)) in fields:
            vars(instance)[name] = value


class MovedModuleFinder(MetaPathFinder, Loader):
    """Provides each of `REMOVED_MODULES`, with only its `MOVED_CLASSES` in it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in REMOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        for old_path, new_path in MOVED_CLASSES.items():
            old_module, _, old_name = f"growable.{old_path}".rpartition(".")
            if old_module == module.__name__:
                new_module, _, new_name = f"growable.{new_path}".rpartition(".")
                setattr(module, old_name, getattr(importlib.import_module(new_module), new_name))


def register_moved_modules() -> None:
    """The finder goes first, so that files left by an older installation are never imported in its place."""
    sys.meta_path.insert(0, MovedModuleFinder())
