"""Delivers a fault at its moment, and proves that it landed. Only descendants of the run's launcher are signalled."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.chaos.scenarios import PATIENCE, STEPS
from tests.support.waiting import has_ended, wait_until
from treadle.launch.plan import PLAN_FILE, read_plan
from treadle.monitor.activity import read_activity

_POLL_SECONDS = 0.004
_LATEST_STEP = STEPS - 3
"""A run could end without ever missing a process that froze later."""
_MOMENT_SECONDS = {"start-up": 2, "step": 0.3}
_BRIEF_MOMENT_SECONDS = 0.03
_PLAN_NAMES = {"worker": "train/letters", "env server": "train/letters", "engine": "inference", "replica": "inference"}


class Missed(Exception):
    """The run went past the fault's moment, so this attempt shows nothing."""


@contextmanager
def small_disk(folder):
    """The caller is in a private mount namespace."""
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "chaos", folder], check=True, timeout=60)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True, timeout=60)


def fill_disk(scenario, run, launcher, filler):
    """It leaves less room than a checkpoint takes. That it landed shows in the run's own error."""
    assert filler.parent.is_mount()
    next(_moments(scenario, run, launcher))
    room = 0 if scenario.share < 0.5 else int((scenario.share - 0.5) * 400_000)
    with filler.open("wb") as file:
        while (excess := shutil.disk_usage(filler.parent).free - room) > 0:
            with suppress(OSError):  # The run took some of the room meanwhile.
                os.posix_fallocate(file.fileno(), filler.stat().st_size, excess)


def signal_victim(scenario, run, launcher, deadline):
    victim = wait_until(lambda: _find_victim(scenario, run, launcher), timeout=PATIENCE)
    for _ in _moments(scenario, run, launcher):
        # Held first, so that a victim which is writing is known to be still at it when the signal comes.
        victim.suspend()
        time.sleep(_POLL_SECONDS)
        wait_until(lambda: victim.status() == psutil.STATUS_STOPPED)
        if _is_under_way(scenario.moment, run):
            break
        victim.resume()
    if scenario.fault == "kill":
        victim.kill()
    elif scenario.fault == "terminate":
        victim.terminate()
        victim.resume()
    elif scenario.fault == "pause" or scenario.victim == "launcher":  # Nothing watches a launcher: its user thaws it.
        time.sleep(1 + scenario.share * deadline / 4 if scenario.fault == "pause" else 2 * deadline)
        assert victim.status() == psutil.STATUS_STOPPED
        victim.resume()
    if scenario.fault in ("kill", "terminate"):
        wait_until(lambda: has_ended(victim), timeout=PATIENCE)


def _find_victim(scenario, run, launcher):
    assert launcher.poll() is None, "the run ended before its fault"
    if not (run.launch / PLAN_FILE).exists():
        return None
    found = psutil.Process(launcher.pid)
    if scenario.victim == "launcher":
        return found
    name = _PLAN_NAMES.get(scenario.victim, scenario.victim)
    log = run.path / next(each.log for each in read_plan(run.launch / PLAN_FILE).processes if each.name == name)
    found = _child_writing(found, log)
    return _child_writing(found, log) if found and scenario.victim == "worker" else found


def _child_writing(parent, log):
    """A child that is still in its parent's group is being started, and may yet turn out to be a reaper."""
    with suppress(psutil.NoSuchProcess, OSError):
        children = [child for child in parent.children() if os.getpgid(child.pid) != os.getpgid(parent.pid)]
        return next((child for child in children if log.samefile(f"/proc/{child.pid}/fd/1")), None)


def _moments(scenario, run, launcher):
    """Yields whenever the scenario's moment is under way, each time nearer to its start."""
    delay = scenario.share * _MOMENT_SECONDS.get(scenario.moment, _BRIEF_MOMENT_SECONDS)
    first_step = 0 if scenario.moment == "start-up" else scenario.after_step
    end = time.monotonic() + PATIENCE
    while launcher.poll() is None and (step := _steps_done(run)) <= _LATEST_STEP:
        assert time.monotonic() < end, "the run hangs before its fault"
        if step >= first_step and _is_under_way(scenario.moment, run):
            time.sleep(delay)
            delay /= 8
            if _is_under_way(scenario.moment, run):
                yield
        time.sleep(_POLL_SECONDS if step else 20 * _POLL_SECONDS)
    assert launcher.poll() in (None, 0), "the run failed before its fault"
    raise Missed


def _steps_done(run):
    return run.metrics.read_bytes().count(b'"time/step"') if run.metrics.exists() else 0


def _is_under_way(moment, run):
    match moment:
        case "start-up":
            return (run.launch / PLAN_FILE).exists() and not _steps_done(run)
        case "step":
            return read_activity(run) in ("environments", "engine", "trainer")
        case "checkpoint":
            return (run.checkpoints / ".partial").exists()
        case "export":
            return any(run.weights.glob(".step_*"))
        case "eval":
            return read_activity(run) == "eval"
        case "weight sync":
            return any((run.path / ".sync").glob(".step_*"))
