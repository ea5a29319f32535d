"""Running Python in a child process whose CPU kernels are compiled for another processor."""

import os
import platform
import subprocess
import sys

import pytest

NARROWER = [("haswell", "+avx,+avx2,+fma,+f16c"), ("nehalem", "+sse4.2")]  # each one's name and features

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")


def run_for(processor, features, *arguments):
    """Run Python with these arguments, and return what it printed."""
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
