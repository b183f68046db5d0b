"""examples/finetune.py, on a tiny GPT-2 in the published layout."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import distnn
from ranks import launch, run

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune.py"
TEXT = "the quick brown fox jumps over the lazy dog. " * 12
WIDTH, HEADS, LAYERS, POSITIONS, VOCABULARY = 16, 2, 2, 12, 270


@pytest.fixture
def published(tmp_path):
    config = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": POSITIONS, "vocab_size": VOCABULARY}
    config |= {"layer_norm_epsilon": 1e-5, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = {word: number for number, word in enumerate(dict.fromkeys(["?", *TEXT.split()]))}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    block = {"ln_1": [1], "attn.c_attn": [1, 3], "attn.c_proj": [1, 1], "ln_2": [1], "mlp.c_fc": [1, 4]}
    widths = {f"h.{n}.{name}": sizes for n in range(LAYERS) for name, sizes in (block | {"mlp.c_proj": [4, 1]}).items()}
    state = {"wte.weight": torch.randn(VOCABULARY, WIDTH), "wpe.weight": torch.randn(POSITIONS, WIDTH)}
    for name, sizes in (widths | {"ln_f": [1]}).items():
        state[f"{name}.weight"] = torch.randn([size * WIDTH for size in sizes]) * 0.3
        state[f"{name}.bias"] = torch.randn(sizes[-1] * WIDTH) * 0.3
    state["h.0.attn.bias"] = torch.ones(1, 1, POSITIONS, POSITIONS).tril()
    safetensors.torch.save_file({f"transformer.{key}": x for key, x in state.items()}, tmp_path / "model.safetensors")
    return tmp_path


def pytorch_logits(folder, tokens):
    state = safetensors.torch.load_file(folder / "model.safetensors")

    def parameters(name):
        return state[f"transformer.{name}.weight"], state[f"transformer.{name}.bias"]

    def norm(name, x):
        return torch.nn.functional.layer_norm(x, [WIDTH], *parameters(name))

    def affine(name, x):
        weight, bias = parameters(name)
        return x @ weight + bias

    length = len(tokens)
    x = state["transformer.wte.weight"][tokens] + state["transformer.wpe.weight"][:length]
    for n in range(LAYERS):
        query, key, value = affine(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x)).view(length, 3, HEADS, -1).unbind(1)
        scores = torch.einsum("ihd,jhd->hij", query, key) / (WIDTH / HEADS) ** 0.5
        weights = (scores + torch.full((length, length), -torch.inf).triu(1)).softmax(-1)
        x = x + affine(f"h.{n}.attn.c_proj", torch.einsum("hij,jhd->ihd", weights, value).flatten(1))
        hidden = affine(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x))
        x = x + affine(f"h.{n}.mlp.c_proj", torch.nn.functional.gelu(hidden, approximate="tanh"))
    return (norm("ln_f", x) @ state["transformer.wte.weight"].T).numpy()


def test_logits_agree_with_pytorch_and_survive_saving(published):
    example, tokens = runpy.run_path(str(EXAMPLE)), [5, 269, 0, 17, 17, 100, 3]
    files = example["model_files"](published)
    model = example["load_model"](files)
    example["save_model"](model, files, published / "again")
    for folder in (published, published / "again"):
        logits = model(distnn.tensor([tokens]))[0].detach().numpy()
        np.testing.assert_allclose(logits, pytorch_logits(folder, tokens), atol=1e-5)


def test_it_learns_and_goes_on_with_two_ranks(published):
    (published / "text").write_text(TEXT)
    arguments = ["--model", published, "--text", published / "text", "--out", published / "out"]
    arguments += "--length 8 --batch-size 5 --lr 0.02 --steps 30 --every 20".split()
    jobs = run([sys.executable, EXAMPLE, *arguments]), launch(EXAMPLE, 2, arguments=arguments)
    assert [job.status for job in jobs] == [0, 0], jobs[0].text + jobs[1].text
    alone, resumed = ([float(x) for x in re.findall(r"held-out loss \w+ (\S+)", job.text)] for job in jobs)
    assert alone[1] < alone[0] / 2 and resumed == pytest.approx(alone, abs=2e-3)
    assert "going on from step 20" in jobs[1].text and "step 21/30" in jobs[1].text
