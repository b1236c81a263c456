import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run in parallel, and start subprocesses
os.environ["GROWABLE_TRACEBACK"] = "1"

import shutil
import signal

import pytest

from tests.support.home import Home

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "a home é")
    yield home
    home.kill_all()


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("trained"))
    home.write_policy({"lower": 48, "upper": 40})
    home("run", "bard", "--steps", 300)
    return home


@pytest.fixture
def trained(_trained, home):
    """A private copy of a home whose run `bard` has trained a small network for 300 steps."""
    shutil.copytree(_trained.path, home.path, dirs_exist_ok=True)
    return home
