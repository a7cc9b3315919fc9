"""Run a command in the project's locked environment, creating it if necessary. Needs only Python 3.

    python dev.py jaxcnn train digits
    python dev.py pytest

It installs uv into .venv-uv/ and passes its arguments to `uv run --locked`, which creates .venv/
with the Python version in .python-version, and downloads that version if it is not installed.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def find_uv() -> str:
    venv_directory = ROOT / ".venv-uv"
    bin_directory = venv_directory / ("Scripts" if os.name == "nt" else "bin")
    if not shutil.which("uv", path=bin_directory):
        venv.create(venv_directory, with_pip=True)
        subprocess.run([bin_directory / "python", "-m", "pip", "install", "--quiet", "uv"], check=True)
    return str(bin_directory / "uv")


if __name__ == "__main__":
    # TensorFlow needs an older NumPy than the default environment has.
    needs_tensorflow = not {"peers", "tensorflow"}.isdisjoint(
        argument.split("=")[-1] for argument in sys.argv
    )
    groups = ["--no-group", "latest"] if needs_tensorflow else []
    command = [find_uv(), "run", "--locked", "--project", str(ROOT), *groups, *sys.argv[1:]]
    with subprocess.Popen(command) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:  # the child process received it too, and may be saving its run
                continue
    sys.exit(process.returncode)
