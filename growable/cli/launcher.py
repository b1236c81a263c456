"""Runs a trainer in this process, for `run` and `try`."""

import signal
import threading
from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager

from growable import tasks
from growable.cli.display import ProgressDisplay
from growable.cli.process import configure_process, release_memory
from growable.cli.targets import SourceSnapshot
from growable.paths import RunPaths
from growable.policy.parser import read_policy_text
from growable.runtime.messages import ErrorReply, SearchResult, TryRequest
from growable.runtime.status import Alerts, RunStatus, read_published_status, write_status
from growable.tasks import parse_policy
lazy from growable.report.refresher import ReportRefresher
lazy from growable.runtime.controller import RunController
lazy from growable.training.backend import TrainerBackend
lazy from growable.training.distributed import DistributedStepExecutor, join_process_group, serve_steps
lazy from growable.training.trainer import Trainer, TrainerHooks


@contextmanager
def _stop_on_signals() -> Generator[threading.Event]:
    """Yield an event that SIGINT, SIGTERM or SIGHUP sets. SIGHUP stays ignored under `nohup`."""
    stop_event = threading.Event()
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, lambda *_: stop_event.set()) for number in signals}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def run_trainer(
    run: RunPaths,
    display: ProgressDisplay,
    seconds: float | None,
    steps: int | None,
    search_request: TryRequest | None = None,
    world_size: int = 1,
    source: SourceSnapshot | None = None,
) -> SearchResult | ErrorReply | None:
    """Train until stopped, and return the result of `search_request`, if any. The caller must own `run`."""
    write_status(run, RunStatus(notices=Alerts(read_published_status(run).notices.last_rejection)))
    if not run.checkpoint_directory.exists():
        parse_policy(read_policy_text(run.policy_path), run.policy_path)  # report a typo before importing torch
    with _stop_on_signals() as stop_event, closing(display), ExitStack() as exit_stack:
        configure_process()
        backend = TrainerBackend(run, tasks, source.load if source else None)
        executor = DistributedStepExecutor(join_process_group()) if world_size > 1 else None
        with closing(RunController(run, backend, display.print_message)) as controller:
            # Closed after the controller, so that the report includes the final snapshot.
            refresher = exit_stack.enter_context(
                closing(ReportRefresher(run, controller.events.suppress_noncritical_errors))
            )
            trainer = Trainer(
                controller,
                backend,
                TrainerHooks(
                    display.show_status, display.print_sample, refresher.mark_stale, release_memory, stop_event
                ),
                executor,
            )
            trainer.train(seconds, steps, search_request)
            if executor:
                executor.stop_workers()
                message = (
                    f"{world_size} ranks were compared {executor.comparison_count} times, "
                    f"and differed {executor.mismatch_count} times"
                )
                controller.events.log_event(
                    "ranks", message, comparisons=executor.comparison_count, mismatches=executor.mismatch_count
                )
    return trainer.search_result


def run_worker_rank() -> None:
    """Compute gradients for rank 0, as one of torchrun's other ranks."""
    with _stop_on_signals():  # rank 0 gets the signal too, and tells the workers when to stop
        configure_process()
        serve_steps(join_process_group(), tasks)
