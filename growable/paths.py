"""The paths of a home directory and of each run in it."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from growable.errors import Refused
from growable.formatting import format_suggestion
from growable.serialization import expand_user, read_json, write_json

POLICY_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class RunPaths:
    home: Path
    name: str

    @property
    def directory(self) -> Path:
        return self.home / "runs" / self.name

    @property
    def checkpoint_directory(self) -> Path:
        return self.home / "checkpoints" / self.name

    @property
    def reserved_directories(self) -> list[Path]:
        return Home(self.home).non_data_paths

    @property
    def policy_path(self) -> Path:
        custom_path = read_json(self.directory / "policy-path.json")
        return self.home / (custom_path or f"policies/{self.name}.yaml")

    def format_command(self, subcommand: str, *arguments: str, at_home: bool = False) -> str:
        """Return a shell command for this run. It has `--home` if this process's shell needs it, unless `at_home`."""
        options = [] if at_home or self.home == Home.from_path().path else ["--home", str(self.home)]
        if self.name.startswith("-"):
            options.append("--")
        return shlex.join(["growable", subcommand, *options, self.name, *arguments])

    def set_policy_path(self, path: Path) -> None:
        """Use `path`, which may be outside `policies/`, as this run's policy file."""
        if path.resolve() != self.policy_path.resolve():
            write_json(self.directory / "policy-path.json", str(get_display_path(path.resolve(), self.home)))


def get_display_path(path: Path, base: Path | None = None) -> Path:
    """Return `path` relative to `base` (by default the working directory) if it is inside `base`."""
    base = base or Path.cwd()
    return path.relative_to(base) if path.is_relative_to(base) else path


@dataclass(frozen=True)
class Home:
    path: Path

    @staticmethod
    def from_path(path: str | Path | None = None) -> Home:
        return Home(expand_user(path or os.environ.get("GROWABLE_HOME") or ".").resolve())

    @property
    def non_data_paths(self) -> list[Path]:
        """The paths that a directory or glob in `data` skips: the runs' state and their policies."""
        return [self.path / "runs", self.path / "checkpoints", *self.path.glob("policies/*.yaml")]

    def get_run(self, name: str) -> RunPaths:
        if not re.fullmatch(r"[^./\\\0][^/\\\0]{0,199}", name):
            raise Refused(f'"{name}" cannot name a run. A name has no slash and does not start with a dot.')
        return RunPaths(self.path, name)

    def _list_names(self) -> tuple[list[str], list[str]]:
        """Return the names of the runs that have a checkpoint directory, and the names of the policies."""
        started = sorted(path.name for path in self.path.glob("checkpoints/[!.]*") if path.is_dir())
        return started, sorted(path.stem for path in self.path.glob("policies/[!.]*.yaml"))

    def list_runs(self) -> list[RunPaths]:
        """Return the runs that have started. A policy without checkpoints may be a draft or an example."""
        return [RunPaths(self.path, name) for name in self._list_names()[0]]

    def list_all_runs(self) -> list[RunPaths]:
        """Return the runs that have snapshots, and those that have only a policy."""
        started, policy_names = self._list_names()
        return [RunPaths(self.path, name) for name in dict.fromkeys(started + policy_names)]

    def find_snapshot(self, reference: str) -> tuple[RunPaths, str]:
        """Resolve NAME or NAME@SNAPSHOT to a run and a snapshot name. A run's name may itself contain "@"."""
        run_name, _, snapshot_name = reference.rpartition("@")
        if run_name and reference not in self._list_names()[0]:
            return self.find_run(run_name), snapshot_name
        return self.find_run(reference), "latest"

    def find_run(self, name: str | None = None) -> RunPaths:
        """Return the run `name`, which must have a policy or checkpoints. Without `name`, return the only run."""
        started, policy_names = self._list_names()
        if name is None:
            names = started or policy_names
            if not names:
                raise Refused(f"{self.path} has no runs. Start one with `growable run TEXT_FILE`.")
            if len(names) > 1:
                raise Refused(f"{self.path} has several runs. Name one of: {', '.join(names)}.")
            name = names[0]
        run = self.get_run(name)
        if name not in started and not run.policy_path.exists():
            raise Refused(f'{self.path} has no run named "{name}".{format_suggestion(name, started + policy_names)}')
        return run
