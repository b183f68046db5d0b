"""Compiling for other processors, and the cache. Each test starts fresh processes."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

COUNT_COMPILES = """
import distnn
from distnn_kernels.cpu.jit import compiler
compile, compiled = compiler._compile, []
compiler._compile = lambda *arguments: compiled.append(1) or compile(*arguments)
print((distnn.ones(3) * 2).tolist() == [2, 2, 2], len(compiled))
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")


def start(code, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate(timeout=600)[0]
    assert process.returncode == 0, text
    return text


def compiles(process):
    right, count = output(process).split()
    assert right == "True"
    return int(count)


def test_the_cache_is_shared_and_survives_damage(tmp_path):
    def run():
        return start(COUNT_COMPILES, DISTNN_CACHE_DIR=tmp_path, OMP_NUM_THREADS=1)

    total = sum(map(compiles, [run() for _ in range(3)]))
    entries = [path for path in tmp_path.iterdir() if not path.suffix]
    assert total == len(entries) > 2
    assert compiles(run()) == 0
    entries[0].write_bytes(entries[0].read_bytes()[:100])
    entries[1].write_bytes(entries[1].read_bytes()[:-900] + bytes(900))
    assert compiles(run()) == 2
    assert compiles(run()) == 0


def test_an_unwritable_cache_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(start(COUNT_COMPILES, DISTNN_CACHE_DIR=tmp_path / "file" / "cache", OMP_NUM_THREADS=1)) > 0


def test_a_forked_child_can_use_threaded_kernels():
    code = """
import os, distnn
distnn.set_num_threads(2)
a = distnn.ones(300, 300)
expected = (a @ a).sum().item()
if not os.fork():
    alone = (a @ a).sum().item()
    distnn.set_num_threads(2)
    os._exit(0 if alone == (a @ a).sum().item() == expected else 1)
print(os.wait()[1])
"""
    assert output(start(code)) == "0\n"


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param(
            {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}, id="avx2", marks=on_x86
        ),
        pytest.param({"NUMBA_CPU_NAME": "generic"}, id="sse2", marks=on_x86),
        pytest.param({"DISTNN_VECTOR_BITS": 128}, id="neon-width"),
    ],
)
def test_kernels_on_narrower_vectors(environment):
    tests = Path(__file__).with_name("test_kernels.py")
    arguments = [str(tests), "-q", "-p", "no:cacheprovider", "-k", "matmul or bounds or layout or ulp or half"]
    assert "passed" in output(start(f"import pytest, sys; sys.exit(pytest.main({arguments}))", **environment))
