"""`growable try`: trains each draft and the current design for the same time, from one snapshot."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from growable.checkpoint.retention import TRIAL_TAG_PREFIX, UNDO_REASON_PREFIX
from growable.errors import Refused
from growable.formatting import format_loss
from growable.migrations.search_state import migrate_search_state
from growable.policy.parser import PolicyDocument
from growable.policy.planner import plan_policy_edits
from growable.policy.writer import adopt_draft
from growable.runtime.actions import restore_snapshot
from growable.runtime.messages import SearchResult, TrialResult, TryRequest
from growable.runtime.protocols import ChangeCause
from growable.serialization import decode_value, read_json, write_json
from growable.training.backend import TrainerBackend, TrainingController, move_to_device
from growable.training.evaluation import compute_sequence_losses
from growable.training.growth_planner import cancel_growth_trial
from growable.training.recovery import DIVERGENCE_CHECK_INTERVAL, set_undo_snapshot
from growable.training.state import TrainingState
from growable.training.step_runner import StepRunner

STATE_FILE_NAME = "race.json"
STATE_FORMAT = 2
UNCHANGED_TRIAL_NAME = "unchanged"
MIN_WINNING_MARGIN = 0.3  # in loss resolutions; about the effect of another seed
MAX_ROUNDS = 2


@dataclass
class SearchTrial:
    name: str
    policy: str
    seconds: float = 0.0
    steps: int = 0
    snapshot: str | None = None
    parameters: int = 0
    curve: list[float | None] = field(default_factory=list)  # the loss after each half round; None if it diverged
    sequence_losses: list[float] = field(default_factory=list)  # of the last evaluation

    @property
    def loss(self) -> float:
        return math.inf if self.curve[-1] is None else self.curve[-1]

    @property
    def last_improvement(self) -> float:
        """The decrease in loss over the last half round."""
        return 0.0 if self.curve[-2] is None else self.curve[-2] - self.loss


@dataclass
class SearchState:
    """Stored in `STATE_FILE_NAME`, so that an interrupted search can be resumed."""

    request: TryRequest
    base_snapshot: str  # that every trial starts from
    head_snapshot: str  # the run's latest at the start; if that changes, the search is discarded
    trials: list[SearchTrial]
    round_count: int = 1


@dataclass
class _ActiveTrial:
    trial: SearchTrial
    state: TrainingState
    document: PolicyDocument
    edits: list[str]


class ArchitectureSearch:
    def __init__(
        self,
        controller: TrainingController,
        backend: TrainerBackend,
        step_runner: StepRunner,
        search_state: SearchState,
    ) -> None:
        self._controller = controller
        self._backend = backend
        self._step_runner = step_runner
        self._search_state = search_state
        self._active_trial: _ActiveTrial | None = None
        self.trial: SearchTrial | None = None  # the latest to have run
        trial_snapshots = [trial.snapshot for trial in search_state.trials if trial.snapshot]
        controller.snapshots.pin_snapshots([search_state.base_snapshot, *trial_snapshots])

    @staticmethod
    def resume(
        controller: TrainingController, backend: TrainerBackend, step_runner: StepRunner
    ) -> ArchitectureSearch | None:
        """Return the interrupted search, unless there is none or the run has changed since."""
        stored = read_json(controller.run.directory / STATE_FILE_NAME)
        if not stored or stored["format"] > STATE_FORMAT:
            return None
        search_state = decode_value(SearchState, migrate_search_state(stored))
        head = controller.snapshots.entry
        if head is None or head.id != search_state.head_snapshot:
            return None
        return ArchitectureSearch(controller, backend, step_runner, search_state)

    @staticmethod
    def start(
        controller: TrainingController, backend: TrainerBackend, step_runner: StepRunner, request: TryRequest
    ) -> ArchitectureSearch:
        base, state, document = None, controller.state, controller.document
        if request.origin != "latest":
            base, state, document = controller.snapshots.load_snapshot(request.origin)
            if state.validation_id != controller.state.validation_id:
                raise Refused(f"Snapshot {base.id} has other validation data, so its losses cannot be compared.")
        trials = [SearchTrial(UNCHANGED_TRIAL_NAME, document.text)]
        for path, text in request.drafts:
            draft = backend.parse_policy(text, Path(path))
            plan_policy_edits(state.architecture, None, draft)  # refuses an invalid draft before any training
            stem = Path(path).stem
            duplicate_count = sum(trial.name.rstrip("+") == stem for trial in trials)
            trials.append(SearchTrial(stem + "+" * duplicate_count, adopt_draft(draft, controller.document)))
        if base:
            controller.snapshots.pin_snapshots([base.id])
        head = controller.snapshots.queue_snapshot(UNDO_REASON_PREFIX + "trials")
        controller.writer.flush()
        search_state = SearchState(request, (base or head).id, head.id, trials)
        search = ArchitectureSearch(controller, backend, step_runner, search_state)
        names = ", ".join(trial.name for trial in trials)
        controller.events.log_event("race", f"start trials of {names}, for {request.seconds:g}s each")
        search._write_search_state()
        return search

    @property
    def request(self) -> TryRequest:
        return self._search_state.request

    @property
    def fraction_complete(self) -> float:
        trials = self._search_state.trials
        total_seconds = len(trials) * self._search_state.round_count * self.request.seconds
        return min(1.0, sum(trial.seconds for trial in trials) / total_seconds)

    def advance(self) -> SearchResult | None:
        """Run one training step. Return the result once the search is decided."""
        if self._active_trial is None:
            curve_length = 2 * self._search_state.round_count
            self.trial = next((trial for trial in self._search_state.trials if len(trial.curve) < curve_length), None)
            if self.trial is None:
                return self._finish_round()
            self._active_trial = self._start_trial(self.trial)
        active, trial = self._active_trial, self._active_trial.trial
        start_seconds = active.state.progress.timing.seconds
        self._step_runner.run_step(active.state, active.document.policy)
        self._controller.count_step(on_trial=True)
        trial.seconds += active.state.progress.timing.seconds - start_seconds
        trial.steps += 1
        if active.state.step % DIVERGENCE_CHECK_INTERVAL == 0:
            self._step_runner.sync_metrics(active.state)
        if change := active.state.model_selection.on_trial_step(active.state):
            active.state = change.state
            self._step_runner.reset()
        if trial.seconds >= (len(trial.curve) + 1) * self.request.seconds / 2:
            _evaluate_trial(trial, active.state)
            if len(trial.curve) % 2 == 0:
                self.save_active_trial(trial.curve[-1])
        return None

    def _start_trial(self, trial: SearchTrial) -> _ActiveTrial:
        snapshots = self._controller.snapshots
        _, state, stored_document = snapshots.load_snapshot(trial.snapshot or self._search_state.base_snapshot)
        document = self._backend.parse_policy(trial.policy)
        state = self._backend.prepare_data(move_to_device(state, document), stored_document).state
        cancel_growth_trial(state.progress)
        set_undo_snapshot(state.progress, None)
        state.network.next_node_id = snapshots.next_node_id
        edits = []
        if trial.snapshot is None:
            change = self._backend.prepare_policy_change_from(state, stored_document, document)
            state = change.state
            edits = [edit.description for edit in change.edits]
        trial.parameters = state.parameters
        self._step_runner.reset()
        return _ActiveTrial(trial, state, document, edits)

    def save_active_trial(self, loss: float | None = None) -> None:
        """Write the running trial's state to the history, as a branch."""
        if (active := self._active_trial) is None:
            return
        self._active_trial = None
        trial = active.trial
        self._step_runner.sync_metrics(active.state)
        entry = self._controller.snapshots.save_trial(
            f"trial {trial.name}",
            active.state,
            active.document,
            validation_loss=loss,
            edits=active.edits,
            parent=trial.snapshot or self._search_state.base_snapshot,
            tag=f"{TRIAL_TAG_PREFIX}{int(self._search_state.head_snapshot)}-{trial.name}",
        )
        trial.snapshot = entry.id
        self._write_search_state()
        self._controller.events.log_event(
            "trial", f"trial {trial.name}: {format_loss(entry.validation_loss)} after {trial.seconds:.0f}s"
        )

    def _write_search_state(self) -> None:
        path = self._controller.run.directory / STATE_FILE_NAME
        write_json(path, {"format": STATE_FORMAT, **asdict(self._search_state)})

    def _finish_round(self) -> SearchResult | None:
        controller, search_state = self._controller, self._search_state
        resolution = controller.state.task.spec.loss_resolution
        winner, contender = select_winner(search_state.trials, resolution)
        if contender and search_state.round_count < MAX_ROUNDS:
            search_state.round_count += 1
            controller.events.log_event(
                "race", f"{contender.name} is larger and improving faster, so all trials get another round"
            )
            return None
        undo_snapshot, policy_backup = search_state.head_snapshot, None
        if winner.snapshot and math.isfinite(winner.loss):
            target = controller.snapshots.load_snapshot(winner.snapshot)
            controller.snapshots.unpin_snapshots()
            description = f"keep {winner.name}, {target.state.architecture}"
            result = restore_snapshot(controller, ChangeCause.TRY, target, description)
            undo_snapshot = result.snapshot or undo_snapshot
            policy_backup = result.kept_aside
        results = [
            TrialResult(
                trial.name,
                trial.curve[-1],
                estimate_trial_noise(trial, search_state.trials[0], resolution),
                trial.parameters,
                trial.seconds,
                trial.steps,
                trial.snapshot,
            )
            for trial in search_state.trials
        ]
        self.cancel()
        return SearchResult(winner.name, results, search_state.round_count, undo_snapshot, policy_backup)

    def cancel(self) -> None:
        self._controller.snapshots.unpin_snapshots()
        self._step_runner.reset()
        (self._controller.run.directory / STATE_FILE_NAME).unlink(missing_ok=True)


def _evaluate_trial(trial: SearchTrial, state: TrainingState) -> None:
    batches = state.task.create_batches(state.task.validation, None, 512, 64)
    loss_sums, timestep_counts = compute_sequence_losses(state.task, state.build_model(), batches)
    trial.sequence_losses = np.nan_to_num(loss_sums / timestep_counts.mean()).round(5).tolist()
    loss = state.compute_validation_loss()
    trial.curve.append(loss if math.isfinite(loss) else None)


def estimate_trial_noise(first: SearchTrial, second: SearchTrial, loss_resolution: float) -> float:
    """Return two standard errors of the difference between two trials' losses, paired by sequence."""
    is_paired = len(first.sequence_losses) == len(second.sequence_losses)
    differences = np.subtract(first.sequence_losses, second.sequence_losses) if is_paired else np.zeros(1)
    return max(MIN_WINNING_MARGIN * loss_resolution, 2 * float(differences.std()) / math.sqrt(len(differences)))


def select_winner(trials: list[SearchTrial], loss_resolution: float) -> tuple[SearchTrial, SearchTrial | None]:
    """Return the winner so far, and any larger draft that would overtake it in another round at its current rate."""
    unchanged, *drafts = trials
    better_drafts = [
        draft
        for draft in drafts
        if draft.loss < unchanged.loss - estimate_trial_noise(draft, unchanged, loss_resolution)
    ]
    winner = min(better_drafts, key=lambda trial: trial.loss, default=unchanged)
    for draft in drafts:
        projected_lead = (winner.loss - winner.last_improvement) - (draft.loss - draft.last_improvement)
        noise = estimate_trial_noise(draft, winner, loss_resolution)
        if draft.parameters > winner.parameters and projected_lead > noise:
            return winner, draft
    return winner, None
