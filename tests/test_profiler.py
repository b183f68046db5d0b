"""`distnn.profiler`."""

import gzip
import json
import sys

import pytest
import torch

import distnn
from distnn import nn
from distnn.distributed import ProcessGroup
from distnn.nn import functional as F
from distnn.profiler import profile, record_function, schedule, tensorboard_trace_handler
from distnn.utils.data import DataLoader, TensorDataset
from ranks import launch, write_script


def counts(profiler):
    return {row.key: row.count for row in profiler.key_averages()}


def spans(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [entry for entry in json.loads(content)["traceEvents"] if entry["ph"] == "X"]


def test_a_training_step():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = distnn.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(TensorDataset(distnn.ones(4, 4), distnn.ones(4).long()), 2)

    def train():
        for x, y in loader:
            optimizer.zero_grad()
            with record_function("forward"):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()

    train()
    with profile(with_modules=True) as profiler:
        train()
    expected = {"linear": 4, "relu": 2, "cross_entropy": 2, "forward": 2, "backward": 2, "ReluBackward0": 2}
    expected |= {"Optimizer.step#SGD.step": 2, "nn.Module: Linear": 4}
    assert expected.items() <= counts(profiler).items() and "DataLoader" in counts(profiler)
    outermost = sum(event.cpu_time_total for event in profiler.events() if not event.cpu_parent)
    assert profiler.key_averages().self_cpu_time_total == pytest.approx(outermost)
    lines = profiler.key_averages().table("cpu_time_total", row_limit=2).splitlines()
    longest = max(profiler.key_averages(), key=lambda row: row.cpu_time_total)
    assert len(lines) == 7 and "Self CPU %" in lines[1] and lines[3].strip().startswith(longest.key)


def test_every_spelling_of_an_op_is_one_event():
    class Double(distnn.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    x, tanh = distnn.ones(2, 2), distnn.tanh
    with profile() as profiler:
        tanh(x), x.tanh(), x.exp(), x + x, distnn.add(x, x, out=x), x.add_(1), x[0], x.sum(axis=0), Double.apply(x)
    names = [event.name for event in profiler.events() if not event.cpu_parent]
    assert names == ["tanh", "tanh", "exp", "add", "add", "copy_", "add_", "getitem", "sum", "Double"]


def test_shapes_memory_flops_and_stacks():
    x, weight = distnn.ones(5, 4), distnn.ones(3, 4)
    with profile(record_shapes=True, profile_memory=True, with_flops=True, with_stack=True) as profiler:
        F.linear(x, weight), F.linear(x[:2], weight), x.view(20)
        distnn.ones(2, 2, 4) @ weight.T
    first, second = (row for row in profiler.key_averages(True) if row.key == "linear")
    assert (first.input_shapes, first.cpu_memory_usage, first.flops, second.flops) == ([[5, 4], [3, 4]], 60, 120, 48)
    assert profiler.events().total_average().flops == 120 + 48 + 96
    assert not any(event.cpu_memory_usage for event in profiler.events() if event.name == "view")
    table = profiler.key_averages(True, 1).table("self_cpu_memory_usage")
    assert "[[5, 4], [3, 4]]" in table and "test_profiler.py" in table and "60 B" in table


@pytest.mark.parametrize(
    "options", [{"wait": 1, "repeat": 2}, {"wait": 0, "skip_first": 3}, {"wait": 2, "skip_first_wait": 1}]
)
def test_schedules_are_pytorchs(options):
    ours, theirs = (make(warmup=1, active=2, **options) for make in (schedule, torch.profiler.schedule))
    assert [ours(step).name for step in range(20)] == [theirs(step).name for step in range(20)]


def test_cycles(tmp_path):
    plan, hooked = schedule(wait=1, warmup=1, active=2), []
    with profile(schedule=plan, on_trace_ready=tensorboard_trace_handler(tmp_path, use_gzip=True)) as profiler:
        for _ in range(9):
            hooked.append(sys.getprofile() is not None)
            distnn.ones(1)
            profiler.step()
    assert hooked == [False, False, True, True] * 2 + [False]
    assert counts(profiler)["ones"] == counts(profiler)["ProfilerStep*"] == 2
    for end in (4, 8):
        steps = [x["name"] for x in spans(tmp_path / f"step.{end}.pt.trace.json.gz") if x["cat"] == "range"]
        assert steps == [f"ProfilerStep#{end - 2}", f"ProfilerStep#{end - 1}"]
    with profile(schedule=plan, acc_events=True) as profiler:
        for _ in range(9):
            profiler.step()
    assert counts(profiler) == {"ProfilerStep*": 4}


def test_errors_leave_nothing_switched_on():
    submit = ProcessGroup.submit

    @record_function("failing")
    def fail():
        distnn.ones(2) @ distnn.ones(3)

    with pytest.raises(RuntimeError), profile(with_flops=True) as profiler:
        fail()
    assert sys.getprofile() is None and ProcessGroup.submit is submit and counts(profiler)["failing"] == 1
    with profile() as profiler:
        with pytest.raises(RuntimeError, match="already running"):
            profile().start()
        with pytest.raises(RuntimeError, match="no events yet"):
            profiler.key_averages()
    with pytest.raises(AttributeError, match="'speed'"):
        profiler.key_averages().table("speed")


def test_one_trace_for_all_ranks(tmp_path):
    body = """
        os.chdir(sys.argv[1])
        dist.init_process_group()
        model = distnn.parallel.DistributedDataParallel(distnn.nn.Linear(2, 2))
        with distnn.profiler.profile() as profiler:
            if not (child := os.fork()):
                os._exit(sys.getprofile() is not None)
            assert os.waitpid(child, 0)[1] == 0, "a forked worker is still profiled"
            model(distnn.ones(1, 2)).sum().backward()
            dist.broadcast(distnn.ones(3), 0, async_op=True).wait()
        profiler.export_chrome_trace("gathered.json", group=dist.group.WORLD)
        if dist.get_rank() == 1:
            profiler.export_chrome_trace("alone.json")
        dist.destroy_process_group()
        profiler.export_chrome_trace("shared.json")
    """
    stale = {"distributedInfo": {"job": "old", "world_size": 2}, "traceEvents": [{"ph": "X", "pid": 0}]}
    (tmp_path / "alone.json").write_text(json.dumps(stale))
    (tmp_path / "shared.json").write_text("not a trace")
    job = launch(write_script(tmp_path, body), arguments=[tmp_path])
    assert job.status == 0, job.text
    assert {entry["pid"] for entry in spans(tmp_path / "alone.json")} == {1}
    for name in ("gathered.json", "shared.json"):
        found = {(entry["pid"], entry["name"]) for entry in spans(tmp_path / name) if entry["cat"] == "collective"}
        assert found >= {(rank, call) for rank in (0, 1) for call in ("all_reduce", "broadcast (async)", "wait")}
