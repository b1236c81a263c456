"""The changes that a user requests: policy reloads, culls, rollbacks and pins. Each one calls `commit_change`."""

import time
from dataclasses import replace
from typing import Any

from growable.checkpoint.metadata import edit_annotations
from growable.errors import Refused
from growable.policy.parser import decode_policy, read_policy_bytes
from growable.policy.writer import replace_sections, write_pinned_layers
from growable.runtime.checkpoint_manager import LoadedSnapshot
from growable.runtime.controller import RunController, get_retention_rules
from growable.runtime.messages import CullRequest, EditResult, PinResult, RollbackResult
from growable.runtime.protocols import ChangeCause, OwnerPolicy, StateChange, StoredState
from growable.surgery.edits import Edit

type AnyController = RunController[Any, Any]


def reload_policy(controller: AnyController, content: bytes | None) -> EditResult | None:
    """Apply `content`, the policy file's bytes. If it is rejected, keep the active policy and return None."""
    policy_file = controller.policy_file
    policy_path = controller.run.policy_path
    policy_file.mark_processed(content)
    try:
        if content is None:
            content = read_policy_bytes(policy_path)  # raises the reason why the file is unreadable
        document = controller.backend.parse_policy(decode_policy(content, policy_path))
        policy_file.last_result = controller.commit_change(
            ChangeCause.EDIT, lambda: controller.backend.prepare_policy_change(controller.document, document), document
        )
        controller.events.clear_rejection()
    except Exception as error:
        policy_file.last_result = None
        controller.events.reject_policy(str(controller.events.log_error(error)))
    return policy_file.last_result


def reload_if_changed(controller: AnyController) -> None:
    """Apply the changes that were made to the policy file while it was not watched."""
    content = controller.policy_file.read_content()
    if content != controller.document.text.encode():
        reload_policy(controller, content)
    else:
        controller.policy_file.mark_processed(content)
        controller.events.clear_rejection()


def apply_policy(controller: AnyController) -> EditResult:
    """Return the result of applying the policy file. The result is reused until the file is saved again."""
    policy_file = controller.policy_file
    result = policy_file.last_result
    has_result = result or (policy_file.reverted_snapshot and controller.events.alerts.last_rejection)
    if policy_file.was_saved_again() or not has_result:
        result = reload_policy(controller, policy_file.read_content())
    if result is None:
        raise create_rejection_error(controller)
    return result


def create_rejection_error(controller: AnyController) -> Refused:
    return Refused(f"{controller.events.alerts.last_rejection}\nThe previous policy stays in force.")


def revert_edit(controller: AnyController, undo_id: str, message: str, keep_policy_file: bool) -> None:
    """Reject an edit that was already applied, by restoring the snapshot `undo_id`.

    With `keep_policy_file`, the file still declares the edit, so the next start tries it again.
    """
    content = controller.policy_file.read_content()
    is_file_applied = content == controller.document.text.encode()
    target = controller.snapshots.load_snapshot(undo_id)
    restore_snapshot(controller, ChangeCause.ROLLBACK, target, f"revert the edit, to snapshot {undo_id}")
    if keep_policy_file and is_file_applied and content:
        controller.policy_file.write(content.decode())
    controller.policy_file.reverted_snapshot = undo_id
    controller.events.reject_policy(message)


def was_reverted(controller: AnyController, result: EditResult) -> bool:
    return result.snapshot is not None and result.snapshot == controller.policy_file.reverted_snapshot


def apply_cull(controller: AnyController, request: CullRequest) -> EditResult:
    return controller.commit_change(
        ChangeCause.CULL, lambda: controller.backend.prepare_cull(controller.document, request, False)
    )


def roll_back(controller: AnyController, snapshot_name: str) -> RollbackResult:
    target = controller.snapshots.load_snapshot(snapshot_name)
    entry = target.entry
    # Recorded first, because writing the rollback's own snapshots could prune the target.
    with edit_annotations(controller.store.directory) as annotations:
        annotations.restored_at[entry.id] = time.time()
    description = f"roll back to snapshot {entry.id}, step {entry.step}"
    result = restore_snapshot(controller, ChangeCause.ROLLBACK, target, description)
    latest = controller.snapshots.entry
    assert result.snapshot and latest
    return RollbackResult(entry.id, entry.step, result.snapshot, latest.id, result.kept_aside)


def restore_snapshot[S: StoredState, P: OwnerPolicy](
    controller: RunController[S, P], cause: ChangeCause, target: LoadedSnapshot[S, P], description: str
) -> EditResult:
    """Restore the state and policy of `target`, except for the `snapshots` section, which keeps its current value."""
    document = target.document
    file_document = controller.parse_policy_file()
    file_retains_more = controller.merge_retention_rules() == get_retention_rules(file_document.policy)
    current_document = file_document if file_retains_more else controller.document
    if document.policy.snapshots != current_document.policy.snapshots:
        section = current_document.tree.get("snapshots")
        text = replace_sections(document.text, controller.run.policy_path, snapshots=section)
        document = controller.backend.parse_policy(text)

    def prepare_change() -> StateChange[S]:
        change = controller.backend.prepare_restore(target.state, document)
        restore_edit = Edit("try" if cause is ChangeCause.TRY else "rollback", description)
        return replace(change, edits=[restore_edit, *change.edits])

    return controller.commit_change(cause, prepare_change, document, target.entry)


def pin_architecture(controller: AnyController) -> PinResult:
    """Write the current architecture to the policy's `layers` section."""
    reload_if_changed(controller)
    architecture = controller.state.architecture
    policy_path = controller.run.policy_path
    document = controller.backend.parse_policy(write_pinned_layers(controller.document.text, policy_path, architecture))

    def prepare_change() -> StateChange[Any]:
        state = controller.backend.prepare_policy_change(controller.document, document).state
        return StateChange(state, [Edit("pin", f"pin {architecture}")])

    result = controller.commit_change(ChangeCause.PIN, prepare_change, document)
    assert result.snapshot
    return PinResult(str(policy_path), str(architecture), result.snapshot, result.kept_aside)
