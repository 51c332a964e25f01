"""Triton decides at import whether it interprets or compiles, so each way gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("checks", ["check_results.py", "check_compilation.py"])
def test_triton(checks):
    interpret = checks == "check_results.py" and not torch.cuda.is_available()
    pytest.importorskip("triton", minversion="3.7" if interpret else None)  # Older interpreters fail on current numpy.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent / "kernels" / checks]
    result = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": str(int(interpret))}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_tests_of_a_gpu_load_without_the_servers_packages():
    """scripts/gpu.sh is for a machine that has only the library's requirements, pytest and hypothesis."""
    absent = dict.fromkeys(["anthropic", "fastapi", "llguidance", "openai", "sse_starlette", "uvicorn"])
    code = f"import sys, pytest; sys.modules.update({absent}); sys.exit(pytest.main())"
    command = [sys.executable, "-c", code, "--collect-only", Path(__file__).parent / "test_cuda.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
