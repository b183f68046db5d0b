"""Loader workers: what they pass on, and how they end."""

import copy
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import distnn
from distnn import distributed as dist
from distnn.utils.data import DataLoader, DistributedLoader, TensorDataset, get_worker_info
from ranks import PATIENCE, Job, write_script


def loader_of(function, size=6, **options):
    """Batch i is `function(i)`, computed in one of two workers."""
    return DataLoader(range(size), None, collate_fn=function, **{"num_workers": 2, "timeout": PATIENCE} | options)


@pytest.fixture(autouse=True)
def _nothing_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_batches_of_any_size_and_layout_can_be_kept_and_written_to():
    def batch(index):
        large = distnn.full((1 + index % 3, 300, 301), float(index))
        return {
            "large": large,
            "turned": large[0].t(),
            "half": large.bfloat16(),
            "none": large[:0],
            "text": "x" * 10**6,
        }

    for index, got in enumerate(list(loader_of(batch, 9))):
        for key, expected in batch(index).items():
            assert got[key] == expected if key == "text" else distnn.equal(got[key].add_(1), expected + 1)


def test_a_batch_can_be_larger_than_a_containers_dev_shm():
    (batch,) = loader_of(lambda index: distnn.ones(70 << 20, dtype=distnn.uint8), 1)
    assert len(batch) == 70 << 20 and batch.numpy().all()


def test_workers_run_kernels_after_the_parent_has_used_threads(threads):
    threads(3)
    matrix = distnn.rand(300, 300)
    expected = matrix @ matrix
    assert all(distnn.allclose(product, expected) for product in loader_of(lambda index: matrix @ matrix))


def test_a_fork_waits_for_another_thread_that_is_compiling():
    is_held = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            is_held.set()
            time.sleep(0.5)

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    is_held.wait()
    assert all(loader_of(lambda index: global_compiler_lock._lock.acquire(blocking=False)))
    thread.join()


def test_workers_outlive_the_thread_that_started_them():
    started = []
    thread = threading.Thread(target=lambda: started.append(iter(loader_of(abs, 20))))
    thread.start()
    thread.join()
    assert list(started.pop()) == list(range(20))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_the_epoch_goes_on(workers):
    batches = iter(loader_of(lambda index: 6 // (index - 1), 4, num_workers=workers))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError, match=r"(?s)worker process 1.*in <lambda>" if workers else "zero"):
        next(batches)
    assert list(batches) == [6, 3]


def test_what_cannot_be_pickled_is_reported():
    class Local(Exception):
        pass

    def fail(worker):
        raise Local("no such file")

    with pytest.raises(RuntimeError, match="Local: no such file"):
        list(loader_of(abs, worker_init_fn=fail))
    with pytest.raises(TypeError, match="cannot pickle"):
        list(loader_of(lambda index: threading.Lock()))


@pytest.mark.parametrize(
    ("die", "says"), [(lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"), (lambda: sys.exit(3), "exit code 3")]
)
def test_a_death_is_reported_while_waiting_for_another_worker(die, says):
    with pytest.raises(RuntimeError, match=f"worker 1 .* exited unexpectedly.*{says}"):
        list(loader_of(lambda index: die() if index else time.sleep(PATIENCE)))


def test_a_timeout_ends_the_workers():
    batches = iter(loader_of(lambda index: time.sleep(PATIENCE), timeout=0.1))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.1 seconds"):
        next(batches)
    with pytest.raises(RuntimeError, match="have been stopped"):
        next(batches)


def test_out_of_order_batches_pass_a_slow_worker():
    released = multiprocessing.Event()
    batches = iter(loader_of(lambda index: index if index or released.wait() else None, 8, in_order=False))
    assert [next(batches) for _ in range(6)] == [1, 3, 4, 5, 6, 7]
    released.set()
    assert list(batches) == [0, 2]


def test_persistent_workers_serve_the_newest_iterator():
    loader = loader_of(lambda index: (index, os.getpid()), persistent_workers=True)
    older = iter(loader)
    first = next(older)
    again = list(loader)
    assert again[0] == first and [index for index, _ in again] == list(range(6))
    assert next(iter(copy.copy(loader))) != first
    with pytest.raises(RuntimeError, match="one iterator at a time"):
        next(older)


def test_persistent_workers_are_replaced_after_a_broken_exchange():
    indices = [0, 1, 2, 3, 4, threading.Lock()]
    loader = DataLoader(range(5), None, sampler=indices, num_workers=2, persistent_workers=True)
    with pytest.raises(TypeError, match="cannot pickle"):
        list(loader)
    indices.pop()
    assert list(loader) == indices


def test_worker_init_fn_changes_that_workers_dataset():
    def mark(worker):
        get_worker_info().dataset[:] = [worker] * 4

    assert list(DataLoader([9] * 4, None, num_workers=2, worker_init_fn=mark)) == [0, 1, 0, 1]
    assert get_worker_info() is None


def test_spawned_workers():
    rows = distnn.rand(4, 9000)
    loader = DataLoader(TensorDataset(rows), 2, num_workers=1, multiprocessing_context="spawn")
    assert distnn.equal(distnn.cat([batch for (batch,) in loader]), rows)


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM", "exit"])
def test_no_worker_outlives_its_parent(tmp_path, ending):
    body = """
        import ctypes
        def stuck(index):
            os.write(1, b"stuck\\n")
            ctypes.pythonapi.sleep(1000)  # it keeps the GIL
        distnn.utils.data.pool._GRACE_SECONDS = 0.1
        loader = distnn.utils.data.DataLoader(range(9), num_workers=2, collate_fn=stuck)
        held = iter(loader), iter(loader)
        sys.stdin.read()
    """
    with Job([sys.executable, write_script(tmp_path, body)], stdin=-1) as job:
        job.wait_for("stuck", 4)
        if ending != "exit":
            job.process.send_signal(signal.Signals[ending])
        job.process.stdin.close()
        job.finish()
        deadline = time.monotonic() + 30
        while job.pids() and time.monotonic() < deadline:
            time.sleep(0.02)
        assert not job.pids() and "Traceback" not in job.text


def test_workers_leave_sigterm_and_sigint_to_their_parent():
    def signalled(index):
        os.kill(os.getpid(), signal.SIGTERM if index % 2 else signal.SIGINT)
        return index

    assert list(loader_of(signalled)) == list(range(6))


@pytest.fixture
def group_of_one():
    dist.init_process_group()
    yield
    dist.destroy_process_group()


def test_distributed_loader_describes_the_batch_last_given_out(group_of_one):
    def epochs(**options):
        loader = DistributedLoader(range(11), 4, shuffle=True, **options)
        next(iter(loader))  # an epoch that is broken off
        return [(batch.tolist(), loader.count, loader.state_dict()) for _ in range(2) for batch in loader]

    assert epochs() == epochs(num_workers=2) == epochs(num_workers=3, persistent_workers=True)


def test_distributed_loader_resumes_with_the_same_random_numbers(group_of_one):
    def collate(samples):
        return distnn.rand(1).item(), random.random(), np.random.rand()

    whole = list(DistributedLoader(range(12), 2, collate_fn=collate, num_workers=2))
    resumed = DistributedLoader(range(12), 2, collate_fn=collate, num_workers=3)
    resumed.load_state_dict({"epoch": 0, "step": 3})
    assert list(resumed) == whole[3:]
    assert len(np.unique([*whole, *resumed])) == 36


def test_distributed_loader_resumes_after_set_epoch_and_with_another_batch_size(group_of_one):
    first, resumed = (DistributedLoader(range(11), size, shuffle=True) for size in (4, 3))
    first.set_epoch(2)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(2)
    assert distnn.cat(list(resumed)).tolist() == distnn.cat(list(batches)).tolist()
