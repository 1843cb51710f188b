"""suites/install.py does the same in an environment that really lacks them."""

import os
import subprocess
import sys
from pathlib import Path


def test_a_plain_install_works_and_names_each_extra_that_it_lacks(tmp_path):
    missing = "cuda", "jax", "jaxlib", "onnxruntime", "rocm", "torch", "wgpu", "ziglang"
    command = [sys.executable, Path(__file__).with_name("without_extras.py"), *missing]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert "give the install command" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
