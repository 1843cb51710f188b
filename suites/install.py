"""Installs the last commit into clean environments, from a wheel and from a git URL, and uses it there.

    python suites/install.py

Models run in an empty folder, with nothing on the PATH but the environment itself: no C compiler, linker or CUDA
toolkit. pip needs a package index for the dependencies.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: object, **options: object) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)


def check(requirement: object, folder: Path) -> None:
    venv.create(folder / "environment", with_pip=True)
    programs = folder / "environment" / "bin"
    run(programs / "python", "-I", "-m", "pip", "install", "-q", "--only-binary", ":all:", requirement)
    (work := folder / "work").mkdir()
    isolated = {"cwd": work, "env": {"PATH": str(programs), "HOME": str(folder)}}
    for script in "examples/demo.py", "examples/save_and_load.py", "tests/without_extras.py":
        run("python", ROOT / script, **isolated)
    run("tilewright", "run", "model.tw", **isolated)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, url = Path(name), f"git+{ROOT.as_uri()}"
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir", folder, url)
        for kind, requirement in ("wheel", *folder.glob("*.whl")), ("git", url):
            print(f"From {requirement}", flush=True)
            check(requirement, folder / kind)


if __name__ == "__main__":
    main()
