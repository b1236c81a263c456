"""A `Tracker` as a Lightning callback. Requires the `lightning` extra."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.hooks import RemovableHandle

from growable.errors import Refused
from growable.nn.transaction import ParameterTransaction
from growable.resizing.loading import resize_to_checkpoint
from growable.tracking.tracker import Tracker


class TrackerCallback(Callback):
    """Runs a `growable.Tracker` during `Trainer.fit`, and takes a snapshot after each validation.

    Args:
        name: The run's name. Its policy is `policies/NAME.yaml`.
        inputs: Sample inputs on which edits are calibrated and verified. They are moved to the module's device.
            The default is the first eight calls of the module's `forward`.
        monitor: The logged metric to store as the validation loss. No snapshot follows a validation that lacks it.
        home: The directory that contains `policies/`, `checkpoints/` and `runs/`. Defaults to `$GROWABLE_HOME`,
            or the working directory.
        model: The module to track. The default is the `LightningModule`.
        forward: A function to call in place of the model, such as `model.encode`; see `growable.resize`.
        resume: Whether to restore the run's latest snapshot. By default it is restored unless `fit` has a `ckpt_path`.

    Attributes:
        tracker: The open `Tracker` during training, otherwise None.
    """

    def __init__(
        self,
        name: str,
        inputs: Any = None,
        monitor: str = "val_loss",
        home: str | Path | None = None,
        *,
        model: nn.Module | None = None,
        forward: Callable[..., Any] | None = None,
        resume: bool | None = None,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.monitor = monitor
        self.home = home
        self.tracker: Tracker | None = None
        self._model = model
        self._forward = forward
        self._resume = resume
        self._load_hook_handle: RemovableHandle | None = None
        self._last_global_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Let the module load a `ckpt_path` whose widths differ from its own.

        Args:
            trainer: The Lightning trainer.
            pl_module: The module that will load the checkpoint.
            stage: "fit", "validate", "test" or "predict".

        Raises:
            Refused: `stage` is "fit" and the trainer has more than one process.
        """
        if stage == "fit" and trainer.world_size > 1:
            raise Refused(
                f"TrackerCallback supports one process; got world_size={trainer.world_size}. Set `devices=1`."
            )
        self._load_hook_handle = pl_module.register_load_state_dict_pre_hook(_resize_to_checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open the Tracker, which may restore the run's latest snapshot.

        Args:
            trainer: The trainer whose optimizers and schedulers are tracked.
            pl_module: The module to track.

        Raises:
            GrowableError: The Tracker cannot be opened; see `growable.Tracker`.
        """
        self._remove_load_hook()
        self._last_global_step = trainer.global_step
        self.tracker = Tracker(
            self.name,
            pl_module,
            optimizer=trainer.optimizers,
            scheduler=[config.scheduler for config in trainer.lr_scheduler_configs],
            model=self._model,
            home=self.home,
            inputs=trainer.strategy.batch_to_device(self.inputs),
            forward=self._forward,
            resume=trainer.ckpt_path is None if self._resume is None else self._resume,
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Call `Tracker.step` if the optimizer stepped, and not while gradients are being accumulated.

        Args:
            trainer: The Lightning trainer.
            pl_module: Unused.
            outputs: The loss, or a mapping with the key "loss". Lightning has divided it by `accumulate_grad_batches`.
            batch: Unused.
            batch_idx: Unused.
        """
        if self.tracker and trainer.global_step != self._last_global_step:
            self._last_global_step = trainer.global_step
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            self.tracker.step(None if loss is None else loss * trainer.accumulate_grad_batches)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take a snapshot with the metric `monitor` as its validation loss.

        Args:
            trainer: The trainer whose `callback_metrics` contain the metric.
            pl_module: Unused.

        Raises:
            GrowableError: The snapshot cannot be written.
        """
        if self.tracker and self.monitor in trainer.callback_metrics:
            self.tracker.snapshot(loss=trainer.callback_metrics[self.monitor], reason="validation")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save a final snapshot and close the Tracker.

        Args:
            trainer: Unused.
            pl_module: Unused.

        Raises:
            GrowableError: The snapshot cannot be written.
        """
        self._close_tracker(save=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Close the Tracker.

        Args:
            trainer: Unused.
            pl_module: Unused.
            exception: A final snapshot is saved only for `KeyboardInterrupt` and `SystemExit`.

        Raises:
            GrowableError: The snapshot cannot be written.
        """
        self._close_tracker(save=isinstance(exception, KeyboardInterrupt | SystemExit))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Remove the hook that `setup` registered.

        Args:
            trainer: Unused.
            pl_module: Unused.
            stage: Unused.
        """
        self._remove_load_hook()

    def _close_tracker(self, save: bool) -> None:
        self._remove_load_hook()
        tracker = self.tracker
        self.tracker = None
        if tracker:
            tracker.close(save)

    def _remove_load_hook(self) -> None:
        if self._load_hook_handle:
            self._load_hook_handle.remove()
            self._load_hook_handle = None


def _resize_to_checkpoint(module: nn.Module, state_dict: Mapping[str, Any], *_: Any) -> None:
    """Resize `module` to the shapes in `state_dict`, so that `ckpt_path=` loads a checkpoint saved after an edit."""
    with ParameterTransaction([module]) as transaction:
        resize_to_checkpoint(transaction, module, state_dict)
