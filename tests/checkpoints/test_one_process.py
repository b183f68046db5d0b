"""What a Checkpointer keeps, and what it does about damage."""

import errno
import itertools
import os
import resource
import shutil
import sys
import warnings
from pathlib import Path

import pytest

import distnn
from distnn import distributed as dist
from distnn import nn
from distnn.checkpointing import folder as disk
from distnn.core.nesting import map_tensors
from distnn.utils.data import DistributedLoader

VERSION_1 = Path(__file__).with_name("version_1")


class Counter:
    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def checkpointer(folder, **options):
    return distnn.Checkpointer(folder, grace_period=0, **options)


def saved_steps(folder, *steps, **options):
    checkpoints = checkpointer(folder, counter=(counter := Counter()), **options)
    for counter.value in steps:
        checkpoints.save(counter.value)
    return checkpoints, counter


def steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def test_it_saves_every_so_often_and_keeps_the_newest(tmp_path):
    checkpoints = checkpointer(tmp_path / "new" / "run", every=3, keep=2, scheduler=None)
    assert checkpoints.restore() == 0
    for step in range(1, 14):
        checkpoints.step(step)
    assert steps(checkpoints.directory) == [9, 12] and (checkpoints.restore(), checkpoints.restore(9)) == (12, 9)
    with pytest.raises(RuntimeError, match="no checkpoint of step 6"):
        checkpoints.restore(6)
    with pytest.warns(RuntimeWarning, match="step 12 of an earlier run"):
        checkpoints.save(1)
    assert steps(checkpoints.directory) == [1, 9, 12]


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_several_models_tied_weights_extra_state_and_loose_parameters(tmp_path):
    def build():
        first, second, loose = Noted(100, 100), nn.Linear(100, 100), nn.Parameter(distnn.randn(()))
        second.weight = first.weight
        first.register_buffer("half_type", distnn.randn(3, 2).bfloat16().t())
        optimizer = distnn.optim.Adam([*first.parameters(), second.bias, loose])
        return {"first": first, "second": second, "optimizer": optimizer}, loose

    (old, loose), (new, _) = build(), build()
    (old["first"](distnn.ones(100)).sum() * loose).backward()
    old["optimizer"].step()
    old["first"].note = {"seen": [1]}
    folder = checkpointer(tmp_path, **old).save(1)
    assert next(folder.glob("*.pt")).stat().st_size < 3.5 * old["first"].weight.nbytes
    checkpointer(tmp_path, **new).restore()
    for name in old:
        plain = [map_tensors(lambda x: (x.dtype, x.tolist()), side[name].state_dict()) for side in (old, new)]
        assert plain[0] == plain[1]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["*.pt", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 50)])
def test_damage_falls_back_loudly(pattern, damage, tmp_path):
    checkpoints, counter = saved_steps(tmp_path, 1, 3, keep=2)
    damage(next((tmp_path / "step-00000003").glob(pattern)))
    with pytest.warns(RuntimeWarning, match="step-00000003"):
        assert checkpoints.restore() == 1 == counter.value
    checkpoints.save(4)
    assert checkpoints.restore(1) == 1  # the damaged one does not count among those kept


def test_a_linked_checkpoint_of_another_run_is_never_changed(tmp_path):
    saved_steps(tmp_path / "other", 5)
    (tmp_path / "step-00000005").symlink_to(tmp_path / "other/step-00000005")
    with pytest.raises(RuntimeError, match="is a link"):
        saved_steps(tmp_path, 5)
    assert checkpointer(tmp_path).restore() == 5
    saved_steps(tmp_path, 6, keep=1)
    assert steps(tmp_path) == [6] and checkpointer(tmp_path / "other").restore() == 5


def test_nothing_intact_is_an_error(tmp_path):
    checkpoints, _ = saved_steps(tmp_path, 1)
    flip_a_bit(next(tmp_path.glob("*/*.pt")))
    with pytest.raises(RuntimeError, match=r"no intact checkpoint.*does not match its checksum"):
        checkpoints.restore()


@pytest.mark.parametrize("step", [1, 2])
def test_a_full_disk_loses_nothing(step, tmp_path):
    checkpoints, counter = saved_steps(tmp_path, 1, keep=1)
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.EFBIG):
            checkpoints.save(step)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.rglob("*")) == before and checkpoints.restore() == 1 == counter.value


def save_in_a_child_that_dies(checkpoints, step, moment):
    """Just before the child's `moment`th file operation. Returns whether it got that far."""
    if not (child := os.fork()):
        try:
            count = itertools.count()
            sys.addaudithook(
                lambda event, _: event.startswith(("open", "os.")) and next(count) == moment and os._exit(1)
            )
            checkpoints.save(step)
            os._exit(0)
        finally:
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1)
    return bool(status)


@pytest.mark.parametrize("step", [1, 2])
def test_death_at_any_point_of_a_save_leaves_the_old_or_the_new(step, tmp_path):
    outcomes = []
    for moment in itertools.count():
        checkpoints, counter = saved_steps(folder := tmp_path / str(moment), 1, keep=1)
        counter.value = "new"
        if not save_in_a_child_that_dies(checkpoints, step, moment):
            break
        with warnings.catch_warnings(action="ignore"):
            outcomes.append((checkpoints.restore(), counter.value))
        checkpoints.save(3)
        assert len(list(folder.rglob("*"))) == 3
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(1, 1), (step, "new")]


def test_a_mismatch_is_named_and_changes_nothing(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    checkpointer(tmp_path, counter=Counter(5), model=model, optimizer=distnn.optim.SGD(model[0].parameters())).save(1)
    for complaint, objects in {
        r"model/0.weight has shape \[4, 2\], but was saved with shape \[3, 2\]": {
            "model": nn.Sequential(nn.Linear(2, 4))
        },
        "model lacks: model/1.weight, model/1.bias": {"model": model[:1]},
        "it lacks model/2.weight": {"model": nn.Sequential(*model, nn.Linear(1, 1))},
        "holds no 'scaler'": {"scaler": Counter()},
        "optimizer did not have model/1.bias": {"model": model, "optimizer": distnn.optim.SGD(model.parameters())},
    }.items():
        with pytest.raises(RuntimeError, match=complaint):
            checkpointer(tmp_path, counter=(counter := Counter()), **objects).restore()
        assert counter.value == 0


def test_bad_arguments_and_states(tmp_path):
    with pytest.raises(TypeError, match="epoch is a int"):
        checkpointer(tmp_path, epoch=3)
    with pytest.raises(ValueError, match="keep must be at least 1"):
        checkpointer(tmp_path, keep=0)
    with pytest.raises(TypeError, match=r"could not be restored.*PosixPath"):
        checkpointer(tmp_path, counter=Counter(tmp_path)).save(1)
    assert not steps(tmp_path)


def test_a_later_format_is_an_error_and_not_damage(tmp_path, monkeypatch):
    checkpoints, _ = saved_steps(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "FORMAT_VERSION", 2)
        checkpoints.save(2)
    with pytest.raises(RuntimeError, match="format version 2"):
        checkpoints.restore()


def test_version_1_always_opens(tmp_path, request):
    """Two fully sharded ranks wrote this checkpoint. Never write it again: users have ones like it."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    dist.init_process_group()
    request.addfinalizer(dist.destroy_process_group)
    model, loader = nn.Linear(2, 4), DistributedLoader(range(9), 2)
    optimizer = distnn.optim.Adam(model.parameters())
    scheduler = distnn.optim.lr_scheduler.StepLR(optimizer, 1)
    assert checkpointer(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader).restore() == 7
    assert model.weight.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]] and model.bias.tolist() == [1, 2, 3, 4]
    assert distnn.equal(optimizer.state[model.weight]["exp_avg"], -model.weight)
    assert optimizer.state[model.bias]["step"] == 1 and optimizer.param_groups[0]["lr"] == 0.25
    assert scheduler.last_epoch == 1 and scheduler.gamma == 0.5 and next(iter(loader)).tolist() == [2, 3]
    assert distnn.equal(distnn.rand(3), distnn.rand(3, generator=distnn.Generator().manual_seed(5)))
