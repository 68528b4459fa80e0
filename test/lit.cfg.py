"""Configuration for lit, which gives this file its `config`."""

import os
import shlex
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
root = Path(__file__).resolve().parent.parent

config.name = "aicomp"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(root / "test")
config.test_exec_root = str(root / "build" / "lit")

# The tests run the sources of this checkout, and find FileCheck beside the interpreter.
config.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root / "python"), os.environ.get("PYTHONPATH")]))
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
config.substitutions.append((r"(?<![\w/-])aicomp-opt\b(?!:)", f"{shlex.quote(sys.executable)} -m aicomp.tools.opt"))
# The checkout's path may have spaces.
config.substitutions += [(rf"{name}\b", f'"{name}"') for name in ("%s", "%t")]
