"""Containers end up with PyTorch's names, order and repr after the same edits."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch

import distnn


def layers(T, *widths):
    return [T.nn.Linear(width, 2) for width in widths]


def edited_sequential(T):
    model = T.nn.Sequential(*layers(T, 1, 2, 3))
    model.insert(-1, T.nn.ReLU()).extend(layers(T, 4, 5))
    model[-1] = T.nn.Linear(6, 2)
    del model[:1]
    model += T.nn.Sequential(model.pop(0))
    return 2 * model + model[1:3]


def named_sequential(T):
    model = T.nn.Sequential(OrderedDict(zip("abc", layers(T, 1, 2, 3))))
    model[0] = model.c
    model.append(T.nn.Sequential())
    return model[::2]


def edited_list(T):
    model = T.nn.ModuleList(layers(T, 1, 1, 1, 2))
    model += [T.nn.Sequential(*layers(T, 3)) for _ in range(3)]
    model.insert(1, T.nn.ModuleList())
    model.append(None)
    model[4] = model[T.tensor(0)]
    del model[-2]
    return model[:] + layers(T, 7)


def edited_dict(T):
    model = T.nn.ModuleDict(dict(zip("zyx", layers(T, 1, 2, 3))))
    model.update([("a", model.pop("y"))])
    model["z"] = model.x
    assert "a" in model and "y" not in model and len(model) == 3
    assert list(model.items()) == list(zip(model.keys(), model.values()))
    return model


def parameter_list(T):
    model = T.nn.ParameterList([T.ones(2, 3), "text"])
    model += [T.nn.Parameter(T.ones(4).double()), T.ones(1)]
    model[-1] = T.ones(5)
    return model[::-1]


def parameter_dict(T):
    model = T.nn.ParameterDict({"z": T.ones(2, 3), "b": T.ones(1), "other": 3})
    model.setdefault("c", T.ones(4).double())
    model |= T.nn.ParameterDict(OrderedDict(y=T.ones(1), x=T.ones(2)))
    assert model.popitem()[0] == "x" and model.get("x") is None
    del model["b"]
    return model.copy()


BUILDERS = [edited_sequential, named_sequential, edited_list, edited_dict, parameter_list, parameter_dict]


@pytest.mark.parametrize("build", BUILDERS)
def test_same_structure(build):
    ours, theirs = build(distnn), build(torch)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert repr(model).replace("distnn.", "torch.") == repr(theirs)
        assert list(model.state_dict()) == list(theirs.state_dict())
        assert [p.shape for p in model.parameters()] == [tuple(p.shape) for p in theirs.parameters()]


def test_appending_to_a_slice_loses_nothing():
    first, second, third, extra = layers(distnn, 1, 2, 3, 4)
    assert list(distnn.nn.Sequential(first, second, third)[1:].append(extra)) == [second, third, extra]


@pytest.mark.parametrize("T", [distnn, torch])
@pytest.mark.parametrize(
    ("error", "action"),
    [
        (IndexError, lambda nn: nn.Sequential(nn.ReLU())[1]),
        (IndexError, lambda nn: nn.Sequential().insert(1, nn.ReLU())),
        (TypeError, lambda nn: nn.Sequential([nn.ReLU()])),
        (ValueError, lambda nn: nn.Sequential() * 0),
        (ValueError, lambda nn: nn.Sequential() + nn.ReLU()),
        (TypeError, lambda nn: nn.ModuleList(nn.ReLU())),
        (NotImplementedError, lambda nn: nn.ModuleList()(1)),
        (KeyError, lambda nn: nn.ModuleDict()["training"]),
        (KeyError, lambda nn: nn.ModuleDict({"keys": nn.ReLU()})),
        (TypeError, lambda nn: nn.ParameterList(nn.Linear(2, 2).weight)),
        (TypeError, lambda nn: nn.ParameterDict({1: None})),
        (RuntimeError, lambda nn: nn.ParameterList()(1)),
    ],
)
def test_errors(T, error, action):
    with pytest.raises(error):
        action(T.nn)
