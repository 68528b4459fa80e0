"""Sets up .venv in this checkout, and runs an example, the tests or all checks in it. It needs only Python."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
TORCH = "torch==2.16.0"  # The release that the project is developed on.
# The latest release that MLIR's wheels are built for.
PYTHON = (ROOT / ".python-version").read_text(encoding="utf-8-sig").strip()

LINT = [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]]
PYTEST = ["-m", "pytest", "-q", "--numprocesses=auto"]
TEST = [["-c", "import lit.main; lit.main.main()", "-sv", "test"], [*PYTEST, "-m", "not slow"]]
# For each task: what to install, and the arguments of each run of Python.
TASKS = {
    "example": (".", [["examples/quickstart.py"]]),
    "install": (".[dev]", []),
    "test": (".[dev]", TEST),
    "slow": (".[dev]", [[*PYTEST, "-m", "slow"]]),
    "check": (".[dev]", LINT + TEST),
}


def set_up(requirement: str) -> Path:
    """The environment's interpreter. Nothing is installed again until the requirements change."""
    python = ENVIRONMENT / "bin" / "python"
    wanted = f"{ROOT} {PYTHON} {TORCH} {requirement}".encode()
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + wanted).hexdigest()
    stamp = ENVIRONMENT / f"installed-{digest[:16]}"
    if not stamp.exists():
        print(f"Setting up {ENVIRONMENT}", flush=True)
        is_stale = not (ENVIRONMENT / "lib" / f"python{PYTHON}").exists()
        venv.create(ENVIRONMENT, clear=is_stale, with_pip=True, symlinks=True)
        install = [str(python), "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"]
        if subprocess.run([*install, TORCH, "--editable", requirement], cwd=ROOT).returncode:
            sys.exit("pip could not install aicomp: see its message above")
        stamp.touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--here", action="store_true", help="use this interpreter's packages, and install nothing")
    options = parser.parse_args()
    if not options.here and not sys.version.startswith(f"{PYTHON}."):
        if not (interpreter := shutil.which(f"python{PYTHON}")):
            sys.exit(
                f"aicomp needs Python {PYTHON}: this is {sys.version.split()[0]}, and no python{PYTHON} is on the path"
            )
        os.execv(interpreter, [interpreter, *sys.argv])
    requirement, runs = TASKS[options.task]
    python = sys.executable if options.here else set_up(requirement)
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    # Bytecode is written for what is imported. Compiling all that is installed would take minutes.
    environment, failed = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}, []
    for arguments in runs:
        print("$ python", *arguments, flush=True)
        if subprocess.run([str(python), *arguments], cwd=ROOT, env=environment).returncode:
            failed.append(" ".join(arguments))
    if failed:
        sys.exit("Failed: " + "; ".join(failed))


if __name__ == "__main__":
    main()
