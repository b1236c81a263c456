"""Refuses an output path that would replace, or become, a file that a run reads or keeps."""

import contextlib
import glob
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from growable.checkpoint.store import CheckpointStore
from growable.data.files import find_files
from growable.errors import GrowableError, Refused
from growable.paths import POLICY_SUFFIXES, Home, RunPaths, get_display_path
from growable.serialization import expand_user
lazy from growable.policy.parser import load_yaml_tree, read_policy_text

OUTPUT_SUFFIXES = (".html", ".csv", ".tsv", ".onnx", ".safetensors")  # no run keeps its state in such a file
DATA_SETTINGS = {"validation": "validation data", "train": "training data"}  # `train` skips the validation files


def check_output_path(output: str | Path, home: Path, input_patterns: Sequence[str] = ()) -> Path:
    """Return `output` with `~` expanded, or raise `Refused`.

    The runs of `home` are protected, and those of any other home that contains `output`. `input_patterns` are
    the files, directories and globs that the command reads, relative to the working directory.
    """
    path = expand_user(output)
    resolved = path.resolve()
    if any(candidate.exists() and not candidate.is_file() for candidate in (path, resolved)):
        raise Refused(f"{get_display_path(path)} is not a regular file. Name a file for the output.")
    # Writing follows a symbolic link, and a glob finds the link itself, so both locations count.
    for target in dict.fromkeys([resolved, path.parent.resolve() / path.name]):
        if conflict := next(_find_conflicts(target, home, input_patterns), None):
            if resolved.exists():
                raise Refused(
                    f"{get_display_path(path)} is {conflict}, and the output would overwrite it. Choose another path."
                )
            raise Refused(f"{get_display_path(path)} would become {conflict}. Choose another path for the output.")
    return path


def _find_conflicts(target: Path, home: Path, input_patterns: Sequence[str]) -> Iterator[str]:
    """Yield a description of each role that `target` has, or would have once it is written."""
    enclosing_homes = [parent for parent in target.parents if any(parent.glob("checkpoints/*/zarr.json"))]
    for home_path in dict.fromkeys([home, *enclosing_homes]):
        for run in Home(home_path).list_all_runs():
            if role := _get_storage_role(target, run) or _get_data_role(target, run):
                location = "" if home_path == home else f" in {home_path}"
                yield f"{role} of the run {run.name}{location}"
        if target.is_relative_to((home_path / "checkpoints").resolve()):
            yield f"part of the snapshot store in {home_path}"
        if target.parent == (home_path / "policies").resolve() and target.suffix in POLICY_SUFFIXES:
            yield f"the policy of a run named {target.stem}"
    for pattern in input_patterns:
        if _matches_pattern(target, pattern, Path.cwd(), Home(home).non_data_paths):
            yield f"an input of this command ({pattern})"


def _get_storage_role(target: Path, run: RunPaths) -> str | None:
    if _is_same_file(target, run.policy_path):
        return "the policy"
    if _is_stored_in(target, run.checkpoint_directory):
        return "part of the snapshots"
    is_output = target.parent == run.directory.resolve() and target.suffix.lower() in OUTPUT_SUFFIXES
    return "a state file" if not is_output and _is_stored_in(target, run.directory) else None


def _get_data_role(target: Path, run: RunPaths) -> str | None:
    base = run.policy_path.parent
    excluded = run.reserved_directories
    modified_at = target.stat().st_mtime if target.exists() else math.inf
    for policy_text, last_read_at in _read_policies(run, include_earlier=target.exists()).items():
        for setting, pattern in _parse_data_patterns(policy_text, run):
            # An earlier policy's directory or glob has not read the files that were written since.
            if _is_same_file(target, base / expand_user(pattern)) or (
                modified_at <= last_read_at and _matches_pattern(target, pattern, base, excluded)
            ):
                origin = "" if last_read_at == math.inf else " in an earlier snapshot"
                return f"{DATA_SETTINGS[setting]} (data.{setting}: {pattern}{origin})"
    return None


def _read_policies(run: RunPaths, include_earlier: bool) -> dict[str, float]:
    """Map each policy text to the time of its last snapshot, or to infinity for the saved and the active policy.

    A rollback restores an earlier policy, and then needs its data. An unreadable policy or snapshot is skipped.
    """
    policies: dict[str, float] = {}
    with contextlib.suppress(Refused):
        policies[read_policy_text(run.policy_path)] = math.inf
    store = CheckpointStore(run.checkpoint_directory)
    has_latest = False
    with contextlib.suppress(GrowableError):
        for metadata in reversed(store.list_entries()):
            with contextlib.suppress(GrowableError):
                policy_text = store.read_record(metadata.id)["policy"]
                policies.setdefault(policy_text, metadata.time if has_latest else math.inf)
                has_latest = has_latest or not metadata.branch
            if has_latest and not include_earlier:
                break
    return policies


def _parse_data_patterns(policy_text: str, run: RunPaths) -> Iterator[tuple[str, str]]:
    """Yield (setting, pattern) pairs. The policy is not validated, so that an unrelated error hides no data file."""
    try:
        data = load_yaml_tree(policy_text, run.policy_path).get("data")
    except Refused:
        return
    for setting in DATA_SETTINGS if isinstance(data, dict) else ():
        value = data.get(setting)
        for pattern in value if isinstance(value, list) else [value]:
            if isinstance(pattern, str) and "\0" not in pattern and (setting, pattern) != ("validation", "auto"):
                yield setting, pattern


def _is_same_file(target: Path, other: Path) -> bool:
    """Compare by inode if both paths exist, which covers hard links and case-insensitive file systems."""
    try:
        return target.samefile(other)
    except OSError:
        return target == other.resolve()


def _is_stored_in(target: Path, directory: Path) -> bool:
    if any(_is_same_file(parent, directory) for parent in target.parents):
        return True
    has_hard_links = target.exists() and target.stat().st_nlink > 1
    return has_hard_links and any(_is_same_file(target, path) for path in directory.rglob("*"))


def _matches_pattern(target: Path, pattern: str, base: Path, excluded: Sequence[Path]) -> bool:
    """Return whether `find_files([pattern], base, excluded)` would list `target` once it exists."""
    if target.exists():
        with contextlib.suppress(Refused):
            return any(_is_same_file(target, path) for path in find_files([pattern], base, excluded))
        return False
    expanded = expand_user(pattern)
    if (literal := (base / expanded).resolve()).is_file() or target == literal:
        return target == literal
    if any(target.is_relative_to(path.resolve()) for path in excluded):
        return False
    root, parts = (literal, ("**",)) if literal.is_dir() else (base.resolve(), expanded.parts)
    # The leading parts are expanded on disk, which resolves links and `..`. The rest are matched by name.
    for index, part in enumerate(parts):
        remainder = glob.translate(str(Path(*parts[index:])), recursive=True)
        prefix = Path(*parts[:index])
        expansions = glob.glob(f"{prefix}/{'**/' * (part == '**')}", root_dir=root, recursive=True)  # noqa: PTH207
        for name in [str(prefix), *expansions]:
            directory = (root / name).resolve()
            if target.is_relative_to(directory) and re.match(remainder, str(target.relative_to(directory))):
                return True
    return False
