"""For `--warm`: the launcher and its children are forked with their imports done, which is most of a seed's CPU.

They remain separate processes with their usual parents, groups and logs. Only the `exec` is left out.
"""

import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from importlib import import_module

from treadle.core.processes import treadle_command

_MODULES = (
    *("cli.rl", "cli.serve", "cli.orchestrator", "cli.trainer", "cli.inference", "launch.launcher"),
    *("serve.server", "inference.engine", "trainer.server"),
)


def fork_treadle_commands():
    for name in _MODULES:
        import_module(f"treadle.{name}")
    subprocess.Popen = _ForkingPopen


class _ForkingPopen(subprocess.Popen):
    def __init__(self, command, **options):
        if list(command[:3]) == treadle_command():
            options["preexec_fn"] = partial(_run_treadle, command[3:], options["env"])
        super().__init__(command, **options)


def _run_treadle(arguments, env):
    """It never returns. Closing the descriptors is what tells `Popen` that the command has started."""
    status = 1
    try:
        gc.freeze()  # Or an inherited object, once collected, would close a descriptor that has been reused.
        gc.enable()
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        os.environ.update(env)
        sys.argv[1:] = arguments
        runpy.run_module("treadle", run_name="__main__")
    except SystemExit as exit_:
        status = exit_.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
