"""`treadle init`: an installable environment with a passing test."""

import argparse
import keyword
import re
import sys
from importlib.resources import files
from pathlib import Path
from string import Template

from treadle.core.errors import UsageError
from treadle.envs.config import TASKSETS

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "taskset.py": "$module.py",
    "test_taskset.py": "test_$module.py",
}
"""Each template, and the file that it becomes."""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="treadle init", description="Scaffold an installable environment.")
    parser.add_argument("name", type=Path, help="the folder to make; its name becomes the taskset's id")
    folder = parser.parse_args(argv).name
    names = _names(folder.name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists; choose another name")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for template, target in _FILES.items():
            text = (files("treadle.cli") / "scaffold" / f"{template}.template").read_text()
            (folder / Template(target).substitute(names)).write_text(Template(text).substitute(names))
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}") from None
    print(f"Made {folder}. Its README.md says how to test, install and evaluate it.")


def _names(name: str) -> dict[str, str]:
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9]*([-_][a-zA-Z0-9]+)*", name):
        raise UsageError(f"{name!r} cannot name a package; start with a letter, and use letters, digits and hyphens")
    module = name.lower().replace("-", "_")
    class_name = "".join(word.capitalize() for word in module.split("_"))
    reserved = {*sys.stdlib_module_names, *keyword.kwlist, "treadle"}
    if name in TASKSETS.builtins or module in reserved or class_name in reserved:
        raise UsageError(f"{name} is already the name of a built-in taskset or part of Python; choose another")
    return {"name": name, "module": module, "class_name": class_name}
