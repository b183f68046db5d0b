"""`distnn doctor`: what this machine offers, and whether two ranks can work together on it."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys

import click
import llvmlite.binding

import distnn
from distnn import distributed as dist
from distnn.distributed.shared_team import SharedTeam
from distnn.distributed.world import resolve
from distnn_kernels.cpu.jit import cache, host
from distnn_launcher.cores import usable_cores
from distnn_launcher.mpiexec import find_mpiexec

_TRIAL_SECONDS = 120


def _output_of(*command: str) -> tuple[bool, str]:
    """In another process, since a broken MPI or GPU driver can crash or hang."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TRIAL_SECONDS, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_TRIAL_SECONDS} s"
    return not done.returncode, (done.stderr or done.stdout if done.returncode else done.stdout).strip()


def _versions() -> str:
    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "numba", "pyzmq")]
    return f"{distnn.__version__} on Python {platform.python_version()}, with {', '.join(packages)}"


def _processor() -> str:
    name = llvmlite.binding.get_host_cpu_name()
    return f"{name} ({platform.machine()}), {8 * host.VECTOR_BYTES}-bit vectors, {usable_cores()} usable cores"


def _threads() -> str:
    reason = f", as OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']} asks" if "OMP_NUM_THREADS" in os.environ else ""
    return f"{distnn.get_num_threads()} in distnn's own pool{reason}; it needs neither OpenMP nor TBB"


def _cache() -> str:
    folder = cache.folder()
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{folder} cannot be written, so every run compiles; set DISTNN_CACHE_DIR"
    sizes = [path.stat().st_size for path in folder.glob("*") if not path.suffix]
    return f"{folder}, {len(sizes)} kernels, {sum(sizes) / 2**20:.0f} MiB"


def _gpus() -> str:
    cupy = "CuPy is installed" if importlib.util.find_spec("cupy") else "CuPy is not installed"
    if not shutil.which("nvidia-smi"):
        return f"none (no nvidia-smi); {cupy}"
    _, cards = _output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    return f"{'; '.join(cards.splitlines())}; {cupy}"


def _mpi() -> tuple[bool, str]:
    if not dist.is_mpi_available():
        return False, "mpi4py is not installed; only the mpi back end needs it"
    code = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
    is_loaded, text = _output_of(sys.executable, "-c", code)
    if not is_loaded:
        return False, f"mpi4py finds no MPI library; try `pip install mpich` ({text.splitlines()[-1]})"
    try:
        return True, f"{' '.join(text.splitlines()[0].split()).partition(',')[0]}, started by {find_mpiexec()[0]}"
    except click.ClickException as error:
        return False, error.message


def _try_all_reduce() -> None:
    dist.init_process_group()
    tensor = distnn.tensor([dist.get_rank() + 1.0] * 10_000)
    dist.all_reduce(tensor)
    if set(tensor.tolist()) != {3}:
        raise RuntimeError(f"1 + 2 gave {tensor}")
    if dist.get_rank() == 0:
        is_shared = isinstance(resolve(None).team, SharedTeam)
        print("works, through", "shared memory" if is_shared else "messages, since the ranks cannot share memory")


def main() -> int:
    def show(topic: str, text: str) -> None:
        print(f"{topic:<17}{text}", flush=True)

    for topic, report in (("distnn", _versions), ("CPU", _processor), ("threads", _threads), ("GPUs", _gpus)):
        show(topic, report())
    show("cache", _cache())
    has_mpi, text = _mpi()
    show("MPI", text)
    status = 0
    for backend in ("zmq", "mpi") if has_mpi else ("zmq",):
        launch = [sys.executable, "-m", "distnn_launcher", "launch", "-n", "2", "--backend", backend]
        has_worked, text = _output_of(*launch, "-m", "distnn.distributed.doctor", "rank")
        show(f"all-reduce, {backend}", text if has_worked else f"FAILED\n{text}")
        status |= not has_worked
    return status


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        _try_all_reduce()
    else:
        sys.exit(main())
