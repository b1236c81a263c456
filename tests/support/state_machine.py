"""A Hypothesis state machine over commands, edits, data changes, stops and kills, on real trainer processes.

It checks the run against a simple model: acknowledged changes persist; policy, status and network
agree; an id identifies one node; nothing protected is pruned; validation text is never trained on.
"""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from ruamel.yaml import YAML

from growable import tasks
from growable.checkpoint.store import CheckpointStore, SnapshotPrunedError
from growable.cli.main import main
from growable.errors import Refused
from growable.paths import RunPaths
from growable.policy.planner import diff_settings
from growable.runtime.client import post_request, read_reply, send_request
from growable.runtime.controller import RunController
from growable.runtime.event_log import EventLog
from growable.runtime.locks import acquire_owner_lock
from growable.runtime.messages import (
    ApplyRequest,
    CullRequest,
    RollbackRequest,
    SnapshotRequest,
    StopRequest,
    TryRequest,
)
from growable.serialization import write_atomically
from growable.tasks import parse_policy
from growable.training.backend import TrainerBackend
from growable.training.task import PreviousData
from tests.support.home import Home, wait_until

PROCESSES = multiprocessing.get_context("forkserver")  # real processes that share the cost of the imports
PROCESSES.set_forkserver_preload(
    ["tests.support.state_machine", "growable.cli.launcher", "growable.report.html", "zarr"]
)
COUNTS = Counter()

LAYER_OPTIONS = [
    {},
    {},
    {},
    {"every": 3},
    {"wiring": "local", "fan_in": 5},
    {"cell": "tanh"},
    {"cell": "gru"},
    {"super": True},
]
layer = st.builds(lambda width, kind: {"width": width, **kind}, st.integers(4, 20), st.sampled_from(LAYER_OPTIONS))
architectures = st.dictionaries(st.sampled_from("abcd"), layer, min_size=1, max_size=3)
snapshot_settings = st.builds(
    lambda last, every: {"every": every, "keep": {"last": last, "hourly": 0, "daily": 0}},
    st.sampled_from([0, 2, 1000]),
    st.sampled_from(["5m", "40 steps"]),
)
policy_changes = st.one_of(
    st.fixed_dictionaries({"layers": architectures}),
    st.fixed_dictionaries({"layers": architectures, "snapshots": snapshot_settings}),
    st.fixed_dictionaries({"snapshots": snapshot_settings}),
    st.just({"layers": "auto"}),
    st.fixed_dictionaries({"phrases": st.sampled_from(["auto", True, False])}),
    st.fixed_dictionaries({"cull": st.sampled_from([None, {"every": "30 steps", "fraction": 0.2}])}),
    st.sampled_from(["muon", "adamw"]).map(lambda name: {"training": {**TRAINING, "optimizer": name}}),
    st.sampled_from("xy").map(lambda name: {"data": {"train": f"../{name}.txt"}}),
)
TRAINING = {"batch": 64, "window": 16, "device": "cpu"}
selectors = st.integers(0, 99)


def generate_words(number, char_count=6000):
    """Each `number` seeds its own vocabulary, so that no two texts share a passage."""
    generator = random.Random(number)
    vocabulary = [
        "".join(generator.choices("abcdefghij" + chr(945 + number % 20), k=generator.randint(2, 6))) for _ in range(60)
    ]
    return " ".join(generator.choices(vocabulary, k=char_count))[:char_count] + "\n"


def _run_trainer(home):
    sys.stdout = sys.stderr = (Path(home) / "trainer.log").open("a", buffering=1)
    os._exit(main(["run", "bard", "--for", "300s", "--home", home]))


@dataclass(frozen=True)
class ExpectedRun:
    policy: dict
    culled: frozenset = field(default_factory=frozenset)  # the ids of the nodes that the user has culled


class RunStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Home(Path(tempfile.mkdtemp(prefix="growable-machine-")).resolve())
        self.run = RunPaths(self.home.path, "bard")
        self.store = CheckpointStore(self.home.checkpoints)
        self.trainer = None
        self.models_by_snapshot = {}  # the expected run at each snapshot that was reported to the user
        self.nodes = {}
        self.read_snapshots = set()
        self.used_node_ids = set()
        self.retained_ids = set()
        self.total_steps = 0
        self.text_count = 2

    def teardown(self):
        if self.trainer:
            self.trainer.kill()
            self.trainer.join()
        shutil.rmtree(self.home.path)

    @initialize(layers=architectures, rules=snapshot_settings)
    def create_run(self, layers, rules):
        for number, name in enumerate("xy"):
            self.home.write(f"{name}.txt", generate_words(number))
        self.model = ExpectedRun(
            {"data": {"train": "../x.txt"}, "layers": layers, "training": TRAINING, "snapshots": rules}
        )
        self.write_policy(self.model.policy)
        self.start_trainer()

    # Helpers for the rules

    def write_policy(self, policy, path=None):
        text = "".join(f"{key}: {json.dumps(value)}\n" for key, value in policy.items() if value is not None)
        write_atomically(path or self.run.policy_path, text)

    def get_edited_policy(self, changes):
        policy = self.model.policy | ({"readout": None} if "layers" in changes else {}) | changes
        return {key: value for key, value in policy.items() if value is not None}

    def start_trainer(self):
        self.trainer = PROCESSES.Process(target=_run_trainer, args=(str(self.home.path),))
        self.trainer.start()
        wait_until(lambda: self.is_alive() and self.home("status", "bard").get("pid") == self.trainer.pid)

    def is_alive(self):
        assert self.trainer.is_alive(), (self.home.path / "trainer.log").read_text()
        return True

    def wait_for_exit(self, status=0):
        self.trainer.join(60)
        assert self.trainer.exitcode == status, (self.home.path / "trainer.log").read_text()
        self.trainer = None

    def read_node_ids(self, name="latest"):
        return self.store.open_snapshot(name, self.read_nodes, print)[1].keys()

    def read_nodes(self, name):
        arrays = self.store.read_snapshot(name, lambda array: array in ("node_id", "node_born", "node_parent"))[1]
        layers = [path.removesuffix("id") for path in arrays if path.endswith("/id")]
        columns = [zip(*(arrays[layer + part].tolist() for part in ("id", "born", "parent"))) for layer in layers]
        return {node: attributes for column in columns for node, *attributes in column}

    def record_acknowledged(self, undo, model):
        if undo is not None:
            self.models_by_snapshot[undo] = self.model
        self.model = model

    def check_new_ids(self, undo):
        """New nodes have ids that no node of any branch had."""
        if undo is not None and "cull" not in self.model.policy:
            assert not (self.read_node_ids() - self.read_node_ids(undo)) & self.used_node_ids

    def select_snapshot(self, selector):
        name = (
            sorted(self.models_by_snapshot)[selector % len(self.models_by_snapshot)]
            if self.models_by_snapshot
            else self.take_tagged_snapshot()
        )
        snapshot_model = self.models_by_snapshot[name]
        return name, replace(
            snapshot_model, policy=snapshot_model.policy | {"snapshots": self.model.policy["snapshots"]}
        )

    def post_requests(self, *requests):
        """Post `requests` while the trainer is suspended, so that it receives them all at once."""
        os.kill(self.trainer.pid, signal.SIGSTOP)
        paths = [post_request(self.run, request) for request in requests]
        os.kill(self.trainer.pid, signal.SIGCONT)
        return paths

    # Rules

    @rule(stop_method=st.sampled_from(["command", "signal"]))
    def start_or_stop(self, stop_method):
        if self.trainer is None:
            return self.start_trainer()
        if stop_method == "command":
            self.home("stop")
        else:
            self.trainer.terminate()
        self.wait_for_exit()

    @rule(steps=st.sampled_from([20, 200]))
    def train(self, steps):
        if self.trainer is None:
            self.home("run", "--steps", steps)
        else:
            self.home.wait_for_steps(steps)

    @rule(changes=policy_changes)
    def edit(self, changes):
        self.write_policy(policy := self.get_edited_policy(changes))
        planned = self.home("plan")["edits"] if self.trainer is None else None
        result = self.home("apply")
        assert planned in (None, result["edits"])
        self.check_new_ids(result["snapshot"])
        self.record_acknowledged(result["snapshot"], replace(self.model, policy=policy))

    @rule(line=st.sampled_from(["x: !!bool maybe", "readout: nothing", "{", "autopilot: {max_layers: 0}"]))
    def apply_invalid_edit(self, line):
        write_atomically(self.run.policy_path, f"{self.run.policy_path.read_text()}{line}\n")
        assert "bard.yaml:" in self.home("apply", status=2)["error"]
        self.write_policy(self.model.policy)
        assert self.home("apply")["edits"] == []

    @rule(selector=selectors)
    def cull(self, selector):
        node = (ids := sorted(self.read_node_ids()))[selector % len(ids)]
        try:
            result = send_request(self.run, CullRequest(ids=(node,)), lambda: None)
        except Refused:  # the cull rule or the autopilot has already removed it
            assert "cull" in self.model.policy or self.model.policy["layers"] == "auto"
            return
        undo = result.snapshot if result else self.home("cull", "--node", node)["snapshot"]
        self.check_new_ids(undo)
        self.record_acknowledged(undo, replace(self.model, culled=self.model.culled | {node}))

    @rule()
    def take_snapshot(self):
        self.take_tagged_snapshot()

    def take_tagged_snapshot(self):
        name = self.home("snapshot", "--tag", f"t{len(self.models_by_snapshot)}")["id"]
        self.models_by_snapshot[name] = self.model
        return name

    @rule(selector=selectors)
    def tag_and_forget(self, selector):
        name = self.select_snapshot(selector)[0]
        assert self.home("tag", name, "moving")["id"] == name
        deleted_id = self.home("snapshot", "--tag", "temporary")["id"]
        self.take_tagged_snapshot()
        if self.model.policy["layers"] != "auto":  # otherwise a growth trial may have pinned it
            assert self.home("forget", "temporary")["forgotten"] == [deleted_id]
            assert deleted_id not in self.list_snapshot_ids()
        self.retained_ids.discard(deleted_id)
        assert [entry["id"] for entry in self.home("log") if "moving" in entry["tags"]] == [name]

    @rule(selector=selectors)
    def fork(self, selector):
        name, snapshot_model = self.select_snapshot(selector)
        self.home("fork", "bard", "twin", "--at", name)
        assert self.home("run", "twin", "--steps", 1)["layers"]
        assert len(self.home("compare", "twin", f"bard@{name}")) == 2
        assert YAML(typ="safe").load(self.home.path / "policies/twin.yaml")["layers"] == snapshot_model.policy["layers"]
        (self.home.path / "policies/twin.yaml").unlink()
        for directory in ("checkpoints", "runs"):
            shutil.rmtree(self.home.path / directory / "twin")

    @rule(selector=selectors)
    def rollback(self, selector):
        name, snapshot_model = self.select_snapshot(selector)
        reply = self.home("rollback", name)
        if reply["latest"] in self.list_snapshot_ids():
            assert self.read_node_ids(name) == self.read_node_ids(reply["latest"])
        else:  # only a running trainer can have pruned it already
            assert self.trainer
        self.record_acknowledged(reply["snapshot"], snapshot_model)

    @rule(selector=selectors, next_request=st.sampled_from([SnapshotRequest(), StopRequest(), ApplyRequest()]))
    def queue_request_after_rollback(self, selector, next_request):
        name, snapshot_model = self.select_snapshot(selector)
        if self.trainer is None:
            self.start_trainer()
        requests = [RollbackRequest(name), next_request]
        replies = [
            wait_until(lambda p=path, r=request: read_reply(p, r))
            for path, request in zip(self.post_requests(*requests), requests)
        ]
        self.record_acknowledged(replies[0].snapshot, snapshot_model)
        if isinstance(next_request, StopRequest):
            self.wait_for_exit()
            assert self.read_node_ids() == self.read_node_ids(name)
            assert self.home("status")["step"] == replies[0].step

    @rule()
    def pin(self):
        undo = self.home("pin")["snapshot"]
        layers = self.read_policy_file()["layers"]
        assert {name: layer["width"] for name, layer in layers.items()} == self.home.get_widths()
        self.record_acknowledged(undo, replace(self.model, policy=self.read_policy_file()))

    @rule(layers=architectures, edit_during_search=st.booleans())
    def search_architectures(self, layers, edit_during_search):
        draft = {key: value for key, value in self.get_edited_policy({"layers": layers}).items() if key != "snapshots"}
        self.write_policy(draft, path := self.home.path / "policies/draft.yml")
        if self.trainer is None or not edit_during_search:
            result = self.home("try", path, "--for", "0.1s")
            user_changes = {}
        else:
            [request_path] = self.post_requests(request := TryRequest(((str(path), path.read_text()),), 0.1))
            wait_until(lambda: not request_path.exists())
            self.write_policy(
                self.get_edited_policy(
                    user_changes := {"autopilot": {"max_layers": 1 + len(self.models_by_snapshot) % 6}}
                )
            )
            result = vars(wait_until(lambda: read_reply(request_path, request)))
        winning_policy = (
            draft | {"snapshots": self.model.policy["snapshots"]} if result["winner"] == "draft" else self.model.policy
        )
        self.record_acknowledged(result["snapshot"], replace(self.model, policy=winning_policy))
        if user_changes:
            assert self.read_policy_file() == self.get_edited_policy(user_changes), (
                "an edit that was saved during the search is lost"
            )
            self.record_acknowledged(
                self.home("apply")["snapshot"], replace(self.model, policy=self.get_edited_policy(user_changes))
            )

    @rule(appending=st.booleans(), char_count=st.sampled_from([200, 5000]))
    def change_text(self, appending, char_count):
        path = self.run.policy_path.parent / self.model.policy["data"]["train"]
        self.text_count += 1
        write_atomically(
            path,
            path.read_text() + generate_words(self.text_count, char_count)
            if appending
            else generate_words(self.text_count, 3000 + char_count),
        )
        if self.trainer and char_count > 200:
            event_count = len(self.home.read_events("data"))
            wait_until(lambda: self.is_alive() and len(self.home.read_events("data")) > event_count)
            self.take_tagged_snapshot()
            validation_text = self.home.load_state().task.validation
            assert validation_text[100:164] in path.read_text(), "validation did not follow the text"

    @rule(selector=selectors, delay=st.sampled_from(range(0, 200, 5)), changes=st.none() | policy_changes)
    def kill(self, selector, delay, changes):
        """Kill the trainer during an edit or a rollback. It must persist if acknowledged, and be atomic otherwise."""
        name, after = self.select_snapshot(selector)
        if self.trainer is None:
            self.start_trainer()
        request = RollbackRequest(name)
        if changes:
            request = ApplyRequest()
            after = replace(self.model, policy=self.get_edited_policy(changes))
            self.write_policy(after.policy)
        [path] = self.post_requests(request)
        time.sleep(delay / 1000)
        self.trainer.kill()
        self.wait_for_exit(-signal.SIGKILL)
        COUNTS["kills"] += 1
        reply = read_reply(path, request)
        latest = self.store.find_candidates("latest")[0]
        with acquire_owner_lock(self.run):  # recovers, but does not apply the policy file
            controller = RunController(self.run, TrainerBackend(self.run, tasks), lambda message: None)
            controller.close()
        is_before, is_after = (
            self.has_same_settings(controller.document.text, model.policy) for model in (self.model, after)
        )
        assert controller.snapshots.entry.id == latest.id
        assert is_before or is_after
        assert is_after or not reply, "an acknowledged request was undone"
        assert [line["widths"] for line in self.read_journal() if "widths" in line][-1] == latest.widths
        if changes:  # it is still in the file
            self.record_acknowledged(reply and reply.snapshot, after if is_after else self.model)
            self.record_acknowledged(self.home("apply")["snapshot"], after)
        elif reply or not is_before:
            self.record_acknowledged(reply and reply.snapshot, after)
        else:  # either could have happened
            self.model = replace(self.model, policy=self.read_policy_file(), culled=self.model.culled & after.culled)

    @rule(
        arguments=st.sampled_from(
            [["nodes"], ["report"], ["sample", "--length", 9], ["diff", "best", "latest"], ["plan"]]
        )
    )
    def run_read_only_command(self, arguments):
        self.home(*arguments)

    # Invariants, and their helpers

    def read_policy_file(self):
        return YAML(typ="safe").load(self.run.policy_path)

    def has_same_settings(self, text, policy):
        """Compare settings, not text: a save that only changes a comment gets no snapshot."""
        first, second = (parse_policy(each, self.run.policy_path).policy for each in (text, json.dumps(policy)))
        layer_lists = [[str(layer) for layer in each.declared_layers or ()] for each in (first, second)]
        return layer_lists[0] == layer_lists[1] and not list(diff_settings(first, second))

    def list_snapshot_ids(self):
        return {entry.id for entry in self.store.list_entries()}

    def read_journal(self):
        return EventLog(self.run.directory / "journal.jsonl").read_tail()

    @invariant()
    def policy_status_and_network_agree(self):
        COUNTS["rules"] += 1
        status = self.home("status")
        assert status["running"] == bool(self.trainer)
        assert not self.trainer or self.is_alive()
        assert self.read_policy_file() == self.model.policy
        assert not status["last_rejection"]
        assert not status["failure"]
        entry, record = self.store.open_snapshot("latest", self.store.read_record, print)
        assert self.has_same_settings(record["policy"], self.model.policy)
        if self.model.policy["layers"] != "auto":
            widths = {name: layer["width"] for name, layer in self.model.policy["layers"].items()}
            assert list(entry.widths.items()) == list(widths.items()) == list(self.home.get_widths().items())
        assert entry.total_steps >= self.total_steps
        assert not self.model.culled & self.read_node_ids()
        self.total_steps = entry.total_steps
        # Training can really diverge after a drastic edit. The checks above show that the recovery lost no change.
        error_events = [line for line in self.read_journal() if line["event"] in ("error", "damage")]
        assert not error_events, error_events

    @invariant()
    def nothing_protected_is_pruned(self):
        existing_ids = self.list_snapshot_ids()
        keeps_all = self.model.policy["snapshots"]["keep"]["last"] == 1000
        assert self.models_by_snapshot.keys() <= existing_ids
        assert not keeps_all or self.retained_ids <= existing_ids
        self.retained_ids = {entry.id for entry in self.store.list_entries()[-200:] if keeps_all and not entry.branch}

    @invariant()
    def node_ids_are_unique_and_snapshots_are_intact(self):
        for name in sorted(self.list_snapshot_ids() - self.read_snapshots)[-20:]:
            with contextlib.suppress(SnapshotPrunedError):
                self.store.verify_snapshot(name)
                for node, attributes in self.read_nodes(name).items():
                    assert self.nodes.setdefault(node, attributes) == attributes
            self.read_snapshots.add(name)
        self.used_node_ids = set(self.nodes)

    @invariant()
    def validation_text_is_not_trained_on(self):
        _, state, policy = self.home.load_snapshot()
        document = parse_policy(policy, self.run.policy_path)
        corpus = state.task.load_dataset(
            document, self.run, self.home.path, PreviousData(state.task, document.policy)
        ).corpus
        training = corpus.tokens.read_text(0, len(corpus.tokens))
        for validation_text in (state.task.validation, corpus.validation):
            assert not any(validation_text[i : i + 128] in training for i in range(0, len(validation_text) - 128, 16))


def run_state_machine(examples, steps, number):
    """Return the counts of executed rules and of kills."""
    COUNTS.clear()
    options = {
        "deadline": None,
        "database": None,
        "suppress_health_check": list(HealthCheck),
        "phases": [Phase.generate],
    }
    run_state_machine_as_test(
        seed(number)(RunStateMachine), settings=settings(max_examples=examples, stateful_step_count=steps, **options)
    )
    return COUNTS
