"""`trtpool serve` in a folder of its own, and the small steps that tests of it share."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from numpy.testing import assert_allclose

from tests import models
from tests.pool.hooks import Act, job
from trtpool import PoolClient, UnavailableError

TRTPOOL = [sys.executable, "-m", "trtpool"]
PATIENCE = 60

_tags = itertools.count(1)


def environment(**more):
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), **more}


def run(*command, cwd=None, **env):
    return subprocess.run(
        command, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=2 * PATIENCE
    )


def until(condition, seconds=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def segments(pid):
    """How many segments of clients' memory a process has mapped or open."""
    mapped = Path(f"/proc/{pid}/maps").read_text().count("memfd:trtpool")
    return mapped + sum(
        "memfd:trtpool" in os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()
    )


def assert_right(future, x):
    assert_allclose(future.result(PATIENCE)["y"], x * 2 + 1, atol=1e-5)


def hooked(folder):
    return models.entry(folder, "affine", after="tests.pool.hooks:obey")


class Served:
    """Serves the model "m", which obeys `hooks.Act`, unless the settings name others."""

    def __init__(self, folder, prefix=(), **settings):
        self.folder, self._prefix = folder, prefix
        self.address = f"ipc://{folder}/pool.sock"
        self.config = {"listen": self.address, "devices": "cpu", "models": {"m": hooked(folder)}}
        self.configure(**settings)
        self.client = PoolClient(self.address)

    def configure(self, **settings):
        self.config |= settings
        (self.folder / "pool.yaml").write_text(yaml.safe_dump(self.config))

    def launch(self):
        with (self.folder / "out").open("w") as out, (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*self._prefix, *TRTPOOL, "serve", "--config", "pool.yaml"],
                cwd=self.folder,
                env=environment(),
                stdout=out,
                stderr=log,
                start_new_session=True,
            )
        return self

    def start(self):
        self.launch()
        until(lambda: "is ready" in (self.folder / "out").read_text() or self.process.poll() is not None, 200)
        assert self.process.poll() is None, self.log
        return self

    def close(self):
        self.client.close(wait=False)
        self.process.kill()
        self.process.wait()
        print(self.log)  # Shown if the test failed.

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def tcp(self):
        return next(where for where in self.client.status()["listen"] if where.startswith("tcp"))

    def answers(self):
        try:
            return self.client.status()
        except UnavailableError:
            return None

    def stats(self, model="m"):
        return self.client.status()["models"][model]

    def workers(self, key="pid"):
        return [worker[key] for worker in self.client.status()["workers"]]

    def children(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def heal(self, restarts=0):
        """Wait until every worker is ready, after at least so many restarts."""
        until(
            lambda: self.client.status()["restarts"] >= restarts and set(self.workers("state")) == {"ready"}
        )

    def hold(self, client=None, rows=1, **options):
        return Held(self.folder, client or self.client, rows, options)

    def notes(self):
        """The tags of the NOTE jobs that have run since the last call, in order."""
        file = self.folder / "notes"
        file.touch()
        tags = [int(line) for line in file.read_text().split()]
        file.unlink()
        return tags


class Held:
    """A job that is running, and goes on running until it is released."""

    def __init__(self, folder, client, rows, options):
        self._folder, self._tag = folder, next(_tags)
        self.x = job(Act.HOLD, self._tag, rows)
        self.future = client.submit(self.x, model="m", **options)
        self.pid = holder(folder, self._tag)

    def release(self):
        (self._folder / f"release-{self._tag}").touch()

    def finish(self):
        self.release()
        assert_right(self.future, self.x)


def holder(folder, tag):
    """The process id of the worker that runs the HOLD or HANG job with this tag."""
    return int(until(lambda: list(folder.glob(f"held-{tag}-by-*")))[0].name.split("-")[-1])
