"""A run's snapshots on disk: listing, checking, writing and deleting. docs/store.md gives the format.

Only reading and writing arrays needs zarr, so it is imported lazily and listing stays fast.
"""

import contextlib
import hashlib
import json
import math
import shutil
import zlib
from collections.abc import Callable, Collection, Generator, Mapping
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import zarr
lazy from numpy.typing import NDArray

from growable.checkpoint.metadata import SnapshotMetadata, edit_annotations, read_annotations
from growable.errors import CorruptSnapshotError, GrowableError, Refused
from growable.formatting import format_suggestion
from growable.migrations.snapshots import migrate_arrays, migrate_record
from growable.paths import get_display_path
from growable.serialization import sync_path, write_atomically

FORMAT = 4
CHUNK_SIZE = 1 << 20
MAX_LISTED_EDITS = 50  # per snapshot
Arrays = dict[str, "NDArray[Any]"]
Record = dict[str, Any]


class SnapshotPrunedError(Refused):
    """The snapshot was pruned while it was being read."""


def _encode_group(attributes: Mapping[str, Any], version: int = FORMAT) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": {"growable_format": version, **attributes}}
    return json.dumps(document, separators=(",", ":")).encode()


def _encode_with_checksum(record: Mapping[str, Any], version: int = FORMAT) -> bytes:
    return _encode_group({**record, "sha256": hashlib.sha256(_encode_group(record, version)).hexdigest()}, version)


def _replace_non_finite(record: Record) -> Record:
    """Replace infinity and NaN, which JSON lacks, with the strings that zarr writes and pydantic reads."""
    return json.loads(json.dumps(record), parse_constant=str)


def _get_array_name(path: str) -> str:
    """Return the zarr array that holds the tensor `path`: its group, or for node data, one array per field."""
    parts = path.split("/")
    return f"{parts[0].removesuffix('s')}_{parts[-1]}" if parts[0] in ("nodes", "best_nodes") else parts[0]


def _compute_fingerprint(path: Path) -> list[int]:
    content = path.read_bytes()
    return [len(content), zlib.crc32(content)]


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entry_cache: dict[str, SnapshotMetadata] | None = None

    def list_entries(self) -> list[SnapshotMetadata]:
        """Return the metadata of all snapshots, oldest first."""
        return read_annotations(self.directory).annotate_entries(self._list_stored_entries())

    def _list_stored_entries(self) -> list[SnapshotMetadata]:
        """The directory listing is authoritative. The index is only a cache of each snapshot's metadata."""
        if self._entry_cache is None:
            self._entry_cache = {}
            with contextlib.suppress(CorruptSnapshotError, KeyError, TypeError):
                index = self._read_attributes(self.directory)[2]
                if index["index_crc32"] == zlib.crc32(json.dumps(index["index"]).encode()):
                    self._entry_cache = {entry["id"]: SnapshotMetadata(**entry) for entry in index["index"]}
        names = [path.name for path in self.directory.iterdir()] if self.directory.is_dir() else []
        self._entry_cache = {
            name: self._entry_cache.get(name) or self._read_entry(name)
            for name in sorted(filter(str.isdigit, names), key=int)
        }
        return list(self._entry_cache.values())

    def _read_entry(self, name: str) -> SnapshotMetadata:
        try:
            return SnapshotMetadata(**self.read_record(name)["entry"])
        except CorruptSnapshotError, SnapshotPrunedError:
            return SnapshotMetadata(name)

    def get_next_number(self) -> int:
        reserved_number = read_annotations(self.directory).next_number
        return max([reserved_number, *(int(entry.id) + 1 for entry in self._list_stored_entries())])

    def get_next_node_id(self) -> int:
        """Return an id above that of every node in any snapshot."""
        entries = self.list_entries()
        indexed_ids = [entry.next_node for entry in entries if entry.next_node is not None]
        return max(indexed_ids or [self._read_entry(entry.id).next_node or 0 for entry in entries], default=0)

    def find_candidates(self, name: str) -> list[SnapshotMetadata]:
        """Return the snapshot that `name` resolves to, followed by its fallbacks if `name` is `latest` or `best`."""
        entries = self.list_entries()
        if not entries:
            raise Refused(f"{get_display_path(self.directory)} has no snapshots yet. Train first, with `growable run`.")
        main_branch = [entry for entry in reversed(entries) if not entry.branch]
        if name == "latest":
            return main_branch
        if name == "best":
            series = next((entry.series for entry in main_branch if entry.series), "")
            # Ties go to the oldest, whose policy produced the loss; a later one may have a harmful setting.
            evaluated = [entry for entry in entries if entry.series == series and entry.validation_loss is not None]
            return sorted(evaluated, key=lambda entry: entry.validation_loss or 0) or main_branch
        matches = [entry for entry in entries if name in entry.tags or entry.id == name.zfill(len(entry.id))]
        if not matches:
            valid_names = ["latest", "best", *(tag for entry in entries for tag in entry.tags)]
            hint = format_suggestion(name, valid_names) or " `growable log` lists them."
            raise Refused(f'{get_display_path(self.directory)} has no snapshot "{name}".{hint}')
        return matches[-1:]

    def open_snapshot[T](
        self, name: str, read: Callable[[str], T], warn: Callable[[str], None]
    ) -> tuple[SnapshotMetadata, T]:
        """Resolve `name` and call `read` with the id. For `latest` and `best`, skip corrupt snapshots and `warn`."""
        candidates = self.find_candidates(name)
        for entry in candidates:
            try:
                return entry, read(entry.id)
            except SnapshotPrunedError:
                return self.open_snapshot(name, read, warn)
            except CorruptSnapshotError as error:
                if name not in ("latest", "best"):
                    raise
                warn(f"{error} Falling back to the next intact snapshot; nothing is deleted.")
        raise GrowableError(f"Every snapshot in {get_display_path(self.directory)} is damaged. Nothing was deleted.")

    def _read_attributes(self, directory: Path) -> tuple[bytes, int, Record]:
        try:
            content = (directory / "zarr.json").read_bytes()
            attributes = json.loads(content)["attributes"]
            version = attributes.pop("growable_format")
            is_newer = version > FORMAT
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            raise self._create_read_error(directory, "zarr.json cannot be read") from None
        if is_newer:
            raise Refused(
                f"{get_display_path(directory)} has format version {version}, from a newer growable. This one reads "
                f"versions up to {FORMAT}. Upgrade growable to open it."
            )
        return content, version, attributes

    def _create_read_error(self, directory: Path, cause: str) -> GrowableError:
        if directory != self.directory and not directory.exists():
            return SnapshotPrunedError(f"Snapshot {directory.name} has just been pruned.")
        return CorruptSnapshotError(f"Snapshot {directory.name} is damaged: in {get_display_path(directory)}, {cause}.")

    def read_record(self, name: str) -> Record:
        """Return a snapshot without its arrays, migrated to the current format."""
        content, version, record = self._read_attributes(self.directory / name)
        record.pop("sha256", None)
        if _encode_with_checksum(record, version) != content:
            raise self._create_read_error(self.directory / name, "zarr.json does not match its checksum")
        return migrate_record(record, version)

    def verify_snapshot(self, name: str, array_filter: Callable[[str], bool] = bool) -> Record:
        """Check the record and the arrays whose names pass `array_filter` against their checksums."""
        record = self.read_record(name)
        directory = self.directory / name
        for file, fingerprint in record["files"].items():
            if array_filter(file.split("/")[0]):
                try:
                    if _compute_fingerprint(directory / file) != fingerprint:
                        raise self._create_read_error(directory, f"{file} does not match its checksum")
                except OSError as error:
                    raise self._create_read_error(directory, f"{file} cannot be read ({error.strerror})") from None
        return record

    def read_snapshot(self, name: str, array_filter: Callable[[str], bool] = bool) -> tuple[Record, Arrays]:
        """Return the record, and the tensors in the arrays whose names pass `array_filter`."""
        record = self.verify_snapshot(name, array_filter)
        directory = self.directory / name
        layout = {path: location for path, location in record["layout"].items() if array_filter(location[0])}
        try:
            flat_arrays: dict[str, Any] = {
                array: zarr.open_array(directory / array, mode="r", zarr_format=3)[:]
                for array in {location[0] for location in layout.values()}
            }
            directory.stat()  # chunks of a pruned snapshot would have been read as zeros
        except (OSError, ValueError) as error:
            raise self._create_read_error(directory, str(error)) from None
        arrays = {
            path: flat_arrays[array][start : start + math.prod(shape)].reshape(shape)
            for path, (array, start, shape) in layout.items()
        }
        return record, migrate_arrays(record, arrays)

    def write_snapshot(self, entry: SnapshotMetadata, record: Record, tensors: Arrays) -> None:
        groups: dict[str, list[NDArray[Any]]] = {}
        layout = {}  # tensor path -> [array name, offset, shape]
        for path, tensor in tensors.items():
            parts = groups.setdefault(_get_array_name(path), [])
            layout[path] = [_get_array_name(path), sum(map(len, parts)), list(tensor.shape)]
            parts.append(tensor.reshape(-1))
        with self._stage_snapshot(entry.id) as staging_directory:
            for name, parts in groups.items():
                data = np.concatenate(parts)
                # Chunks are of equal size, so that the last one is not mostly padding.
                chunk_count = math.ceil(len(data) / CHUNK_SIZE) or 1
                zarr.create_array(
                    staging_directory / name,
                    data=data,
                    chunks=(math.ceil(len(data) / chunk_count) or 1,),
                    compressors=[{"name": "crc32c"}],
                    config={"write_empty_chunks": chunk_count == 1},  # a new embedding table is large, and all zeros
                )
            files = [path for path in sorted(staging_directory.rglob("*")) if path.is_file()]
            fingerprints = {str(path.relative_to(staging_directory)): _compute_fingerprint(path) for path in files}
            entry.bytes = sum(size for size, _ in fingerprints.values())
            record = {"entry": vars(entry), **record, "layout": layout, "files": fingerprints}
            (staging_directory / "zarr.json").write_bytes(_encode_with_checksum(_replace_non_finite(record)))

    def copy_snapshot(self, source: CheckpointStore, name: str, entry: SnapshotMetadata, record: Record) -> None:
        """Write `entry` with the arrays of the snapshot `name` in `source`, and with `record`."""
        with self._stage_snapshot(entry.id) as staging_directory:
            shutil.copytree(
                source.directory / name, staging_directory, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
            (staging_directory / "zarr.json").write_bytes(
                _encode_with_checksum(_replace_non_finite({**record, "entry": vars(entry)}))
            )
        self.verify_snapshot(entry.id)
        self.clean_up()

    @contextlib.contextmanager
    def _stage_snapshot(self, name: str) -> Generator[Path]:
        """Yield a staging directory, then sync and rename it, so that a snapshot is either complete or absent."""
        staging_directory = self.directory / f".writing-{name}"
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            staging_directory.mkdir(parents=True)
            yield staging_directory
            for path in (*sorted(staging_directory.rglob("*")), staging_directory):
                sync_path(path)
            staging_directory.rename(self.directory / name)
            try:
                sync_path(self.directory)
            except OSError:  # the rename may not be durable, so the snapshot must not be visible
                (self.directory / name).rename(staging_directory)
                raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def delete_snapshots(self, snapshot_ids: Collection[str], include_corrupt: bool = False) -> None:
        """Children inherit a deleted snapshot's parent, edits and evaluation. Corrupt ones are kept by default."""
        entries = self._list_stored_entries()
        with edit_annotations(self.directory) as annotations:
            for entry in entries:
                if entry.id in snapshot_ids and (include_corrupt or self._is_intact(entry.id)):
                    (self.directory / entry.id).rename(self.directory / f".pruning-{entry.id}")
                    annotations.restored_at.pop(entry.id, None)
                    effect = annotations.effects.pop(entry.id, None)
                    for child in (child for child in entries if child.parent == entry.id):
                        if effect and not child.edits:
                            annotations.effects[child.id] = effect
                        child.parent = entry.parent
                        child.edits = (entry.edits + child.edits)[-MAX_LISTED_EDITS:]
        self.clean_up()

    def _is_intact(self, name: str) -> bool:
        try:
            return bool(self.verify_snapshot(name))
        except CorruptSnapshotError:
            return False

    def clean_up(self) -> None:
        """Remove partly written and partly deleted snapshots, and rewrite the index. For the run's owner only."""
        for pattern in (".writing-*", ".pruning-*"):
            for path in self.directory.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)
        for path in self.directory.glob(".zarr.json.*.tmp"):
            path.unlink()
        index = [vars(entry) for entry in self._list_stored_entries()]
        checksum = zlib.crc32(json.dumps(index).encode())
        write_atomically(self.directory / "zarr.json", _encode_group({"index": index, "index_crc32": checksum}))
