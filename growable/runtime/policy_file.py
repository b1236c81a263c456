"""Reads and rewrites a run's policy file. A rewrite never loses what the user wrote in it."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from growable.errors import Refused
from growable.migrations.run_files import migrate_staged_rewrite
from growable.paths import RunPaths
from growable.policy.parser import decode_policy, read_policy_bytes
from growable.policy.writer import merge_policies
from growable.runtime.messages import EditResult
from growable.serialization import read_json, write_atomically, write_json


class PolicyFile:
    def __init__(self, run: RunPaths) -> None:
        self.path = run.policy_path
        self.last_result: EditResult | None = None  # of the last reload; None if it was rejected
        self.reverted_snapshot: str | None = None  # the undo snapshot of the last edit that was reverted
        self._run_directory = run.directory
        self._staged_path = run.directory / "next-policy.json"
        self._processed_version: tuple[bytes | None, int] = (None, 0)  # (content, modification time)

    def read_content(self) -> bytes | None:
        """Return None if the file is missing or unreadable."""
        return self._read_version()[0]

    def _read_version(self) -> tuple[bytes | None, int]:
        try:
            return read_policy_bytes(self.path), self.path.stat().st_mtime_ns
        except Refused, OSError:
            return None, 0

    def mark_processed(self, content: bytes | None) -> None:
        self._processed_version = content, self._read_version()[1]

    def has_changed(self, content: bytes | None) -> bool:
        return content != self._processed_version[0]

    def was_saved_again(self) -> bool:
        return self._read_version() != self._processed_version

    def write(self, text: str) -> None:
        write_atomically(self.path, text)
        self.mark_processed(text.encode())

    @contextmanager
    def stage_rewrite(self, snapshot_id: str, old_text: str, merging: bool) -> Generator[None]:
        """Wrap the write of the snapshot `snapshot_id`, whose policy must then replace the file's.

        That write is the commit point. If the process dies after it, `recover_rewrite` completes the rewrite from
        the record that is staged here.
        """
        content_hex = (self.read_content() or b"").hex()
        staged = {"snapshot": snapshot_id, "replaces": content_hex, "was": old_text, "merging": merging}
        write_json(self._staged_path, staged)
        try:
            yield
        except BaseException:
            self._staged_path.unlink(missing_ok=True)
            raise

    def recover_rewrite(self, snapshot_id: str, text: str) -> None:
        """Complete an interrupted rewrite. The run resumes from `snapshot_id`, whose policy is `text`."""
        if (staged := read_json(self._staged_path)) is None:
            return
        staged = migrate_staged_rewrite(staged)
        is_committed = int(snapshot_id) >= int(staged["snapshot"])
        if is_committed and staged["replaces"] == (self.read_content() or b"").hex():
            self.finish_rewrite(snapshot_id, staged["was"], text, staged["merging"])
        self._staged_path.unlink(missing_ok=True)

    def finish_rewrite(self, snapshot_id: str, old_text: str, new_text: str, merging: bool) -> Path | None:
        """Replace the policy `old_text` with `new_text`. Return the path of a backup, if one was needed.

        If the file has unapplied edits, they are merged into `new_text` when `merging` (and applied by the next
        reload). Otherwise, or if the merge fails, the file is backed up.
        """
        content = self.read_content()
        self.mark_processed(content)  # if the write fails, the old policy must not be reloaded as a new one
        output_text = new_text
        backup_path = None
        if content is not None and content not in (old_text.encode(), new_text.encode()):
            merged_text = self._merge_unapplied_edits(content, old_text, new_text) if merging else None
            if merged_text is None:
                backup_path = self._run_directory / f"policy-before-{snapshot_id}.yaml"
                write_atomically(backup_path, content)
            else:
                output_text = merged_text
        if output_text.encode() != content:
            write_atomically(self.path, output_text)
        self.mark_processed(new_text.encode())
        self._staged_path.unlink(missing_ok=True)
        return backup_path

    def _merge_unapplied_edits(self, content: bytes, old_text: str, new_text: str) -> str | None:
        with suppress(Refused, TypeError):
            user_text = decode_policy(content, self.path)
            return user_text if new_text == old_text else merge_policies(old_text, user_text, new_text, self.path)
        return None
