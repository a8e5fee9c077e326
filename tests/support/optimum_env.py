"""An environment for optimum-onnx, which needs transformers 4, and other users of ONNX Runtime.

`python -m tests.support.optimum_env` makes it. It sees the packages of the environment that made
it after its own, and so shares torch, ONNX Runtime and this package.
"""

import subprocess
import sysconfig
import venv
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".venv-optimum"
PYTHON = FOLDER / "bin" / "python"
REQUIREMENTS = [
    "optimum-onnx==0.1.0",
    "sentence-transformers>=5,<6",
    "chromadb",
    "fastembed",
    "gliner",
]


def run_python(*arguments):
    """Run the environment's Python, and return what it printed."""
    assert PYTHON.exists(), f"{FOLDER} is missing: run `python -m tests.support.optimum_env`"
    result = subprocess.run([PYTHON, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def create():
    venv.create(FOLDER, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": FOLDER}))
    shared = sysconfig.get_path("purelib")
    (own / "shared.pth").write_text(f"import site; site.addsitedir({shared!r})\n")
    subprocess.run(
        [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *REQUIREMENTS], check=True
    )


if __name__ == "__main__":
    create()
