"""Fine-tune a published GPT-2 on a text, in one process or on several ranks.

    python examples/finetune.py
    distnn launch -n 2 --max-restarts 3 examples/finetune.py --text book.txt --out run/book

It needs `pip install "distnn[finetune]"`.
The default model is Hugging Face's DistilGPT2 (350 MB), and the default text is Python's language reference.
A run that is stopped goes on from its last checkpoint. At the end, --out holds the model in the layout that it was
published in, which --model and Hugging Face's transformers both read.
"""

import argparse
import json
import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import distnn
import distnn.nn.functional as F
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.utils.data import DistributedLoader, TensorDataset

FILES = CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads, self.dropout = config["n_embd"], config["n_head"], config["attn_pdrop"]
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):  # (batch, length, width)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, 2))
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))  # from (batch, heads, length, width / heads)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        hidden = config.get("n_inner") or 4 * width
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(width, eps), Attention(config), nn.LayerNorm(width, eps)
        self.mlp = nn.Sequential(
            OrderedDict(c_fc=nn.Linear(width, hidden), act=nn.GELU("tanh"), c_proj=nn.Linear(hidden, width))
        )
        self.drop = nn.Dropout(config["resid_pdrop"])

    def forward(self, x):
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    """Its parameters have the published names."""

    def __init__(self, config):
        super().__init__()
        width = config["n_embd"]
        self.wte, self.wpe = nn.Embedding(config["vocab_size"], width), nn.Embedding(config["n_positions"], width)
        self.drop = nn.Dropout(config["embd_pdrop"])
        self.h = nn.Sequential(*(Block(config) for _ in range(config["n_layer"])))
        self.ln_f = nn.LayerNorm(width, config["layer_norm_epsilon"])

    def forward(self, tokens):  # (batch, length)
        x = self.drop(self.wte(tokens) + self.wpe(distnn.arange(tokens.size(1))))
        return F.linear(self.ln_f(self.h(x)), self.wte.weight)  # (batch, length, vocabulary)


def transposed(state):
    """The published blocks hold their matrices as (in, out), and nn.Linear holds (out, in)."""
    return {key: x.t() if key.startswith("h.") and x.ndim == 2 else x for key, x in state.items()}


def model_files(name):
    """From a folder, or else from the Hugging Face Hub's cache, which fetches them once."""
    if not Path(name).is_dir():
        return {file: Path(hf_hub_download(name, file)) for file in FILES}
    if missing := [file for file in FILES if not Path(name, file).is_file()]:
        sys.exit(f"{name} lacks {' and '.join(missing)}")
    return {file: Path(name, file) for file in FILES}


def load_model(files):
    config = json.loads(files[CONFIG].read_text())
    for setting, expected in ARCHITECTURE.items():
        if config.get(setting, expected) != expected:
            sys.exit(f"this example needs {setting} to be {expected!r}, but the model's is {config[setting]!r}")
    published = {key.removeprefix("transformer."): x for key, x in distnn.load(files[WEIGHTS]).items()}
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")  # causal masks, and a copy of wte
    model = GPT2(config)
    model.load_state_dict(transposed({key: x for key, x in published.items() if not key.endswith(unused)}))
    return model


def save_model(model, files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    distnn.save({f"transformer.{key}": x for key, x in transposed(model.state_dict()).items()}, folder / WEIGHTS)
    for file in (CONFIG, TOKENIZER):
        shutil.copyfile(files[file], folder / file)


def datasets(tokens, length):
    """Windows of text and their next tokens: for training, and a few from the end that are held out."""
    if len(tokens) <= 2 * length:
        sys.exit(f"the text has {len(tokens)} tokens, but two windows of --length {length} need {2 * length + 1}")
    windows = distnn.tensor(tokens).unfold(0, length + 1, length)
    held_out = min(max(len(windows) // 10, 1), 16)
    return [TensorDataset(part[:, :-1], part[:, 1:]) for part in (windows[:-held_out], windows[-held_out:])]


def loss_of(model, inputs, targets):
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@distnn.no_grad()
def evaluate(model, dataset, batch_size):
    model.eval()
    loader = DistributedLoader(dataset, batch_size)
    total = sum(loss_of(model, *batch).item() * loader.count for batch in loader)
    return parallel.global_mean(total, len(dataset) / dist.get_world_size())


@distnn.no_grad()
def complete(model, tokenizer, prompt, count=24):
    model.eval()
    tokens = list(tokenizer.encode(prompt).ids)
    for _ in range(count if tokens else 0):
        logits = model(distnn.tensor([tokens[-model.wpe.num_embeddings :]]))
        tokens.append(logits[0, -1].argmax().item())
    return tokenizer.decode(tokens)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(model, dataset, options):
    loader = DistributedLoader(dataset, options.batch_size, shuffle=True, seed=0)
    model = parallel.DistributedDataParallel(model.train(), loader=loader)
    optimizer = distnn.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = distnn.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    checkpoints = distnn.Checkpointer(
        options.out, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, every=options.every, keep=2
    )
    if step := checkpoints.restore():
        say(f"going on from step {step} in {options.out}")
    while step < options.steps:
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            step += 1
            mean = parallel.global_mean(loss.item() * loader.count, loader.count)
            say(f"step {step}/{options.steps}  loss {mean:.4f}")
            checkpoints.step(step)
            if step == options.steps:
                break


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--text", type=argparse.FileType(encoding="utf-8", errors="replace"), help="what to train on")
    parser.add_argument("--out", type=Path, default=Path("run/finetune"), help="for checkpoints and the result")
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--every", type=positive, default=25, help="steps between checkpoints")
    parser.add_argument("--batch-size", type=positive, default=4, help="windows a step, over all ranks")
    parser.add_argument("--length", type=positive, default=128, help="tokens a window")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--prompt", default="The return statement")
    options = parser.parse_args()
    if options.out.resolve() == Path(options.model).resolve():
        parser.error("--out must not be the folder of --model")

    dist.init_process_group()
    distnn.manual_seed(0)
    files = model_files(options.model)
    model, tokenizer = load_model(files), Tokenizer.from_file(files[TOKENIZER]).compile()
    if options.length > model.wpe.num_embeddings:
        parser.error(f"--length is {options.length}, but the model has {model.wpe.num_embeddings} positions")
    text = options.text.read() if options.text else "\n".join(topics.values())
    train_set, held_out = datasets(tokenizer.encode(text).ids, options.length)

    say(f"held-out loss before {evaluate(model, held_out, options.batch_size):.4f}")
    train(model, train_set, options)
    say(f"held-out loss after {evaluate(model, held_out, options.batch_size):.4f}")
    if dist.get_rank() == 0:
        save_model(model, files, options.out)
        print(f"saved {options.out / WEIGHTS}\n{complete(model, tokenizer, options.prompt)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
