import sys
import tempfile
from pathlib import Path

import pytest

# It has no isolation. It stands in for an engine's command line, and runs what is meant for the container here.
STAND_IN_ENGINE = """#!/bin/sh
echo "$@" >> "$0.log"
verb=$1; shift
[ "$verb" = exec ] || exit 0
if [ -e "$0.gone" ]; then echo "Error: no such container" >&2; exit 125; fi
while case $1 in treadle-*) false;; esac; do shift; done
shift
[ "$3" = "${3#echo }" ] || { script=$3 group_file="$0.${4##*/}"; shift 4; set -- sh -c "$script" "$group_file" "$@"; }
[ "$3" = "${3#read }" ] || set -- sh -c "$3" "$0.${4##*/}"
exec setsid --wait env -i PATH="$PATH" TREADLE_EXPORTS="$TREADLE_EXPORTS" "$@"
"""


@pytest.fixture
def stand_in_engine(tmp_path):
    """The settings of a docker runtime on that engine."""
    if sys.platform != "linux":
        pytest.skip("the stand-in engine needs setsid")
    engine = tmp_path / "podman"
    engine.write_text(STAND_IN_ENGINE)
    engine.chmod(0o755)
    return {"type": "docker", "engine": str(engine), "image": "some-image", "workdir": str(tmp_path / "work")}


@pytest.fixture
def scratch(monkeypatch):
    """Where runtimes make their folders. Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)
