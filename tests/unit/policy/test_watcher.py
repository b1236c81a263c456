import os
import sys
import time
from contextlib import closing

import pytest

from growable.policy import watcher
from growable.policy.watcher import PolicyWatcher
from tests.support.home import wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports that a writer has closed a file")
def test_a_file_that_is_still_open_for_writing_is_not_stable(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "DEBOUNCE_SECONDS", 0.05)
    path = tmp_path / "p.yaml"
    path.write_text("width: 128\n")
    with closing(PolicyWatcher(path)) as policy_watcher, path.open("w") as file:
        print("width: 2", file=file, flush=True)
        for _ in range(10):
            time.sleep(0.1)
            assert not policy_watcher.read_debounced()[0]
        file.close()
        os.utime(path)
        wait_until(lambda: policy_watcher.read_debounced() == (True, b"width: 2\n"), 10)
