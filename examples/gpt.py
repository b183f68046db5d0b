"""Train a character-level GPT on a text file and sample from it, in one process or on several ranks.

    python examples/gpt.py
    distnn launch -n 2 examples/gpt.py --text book.txt
    distnn launch -n 4 examples/gpt.py --tensor 2 --shard
    distnn launch -n 8 examples/gpt.py --data 2 --pipeline 2 --tensor 2

The default text is the language reference that Python's `help()` shows. Without dropout, every arrangement of ranks
trains the same model.
"""

import argparse
import itertools
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.nn import functional as F
from distnn.utils.data import DistributedLoader, TensorDataset


class Embed(nn.Module):
    def __init__(self, vocabulary, context, width):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)

    def forward(self, tokens):  # (batch, length) to (batch, length, width)
        return self.tokens(tokens) + self.places(distnn.arange(tokens.shape[1]))


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.norm1, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):  # (batch, length, width)
        batch, length, width = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()  # each (batch, heads, length, width / heads)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).reshape(batch, length, width)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))  # through (batch, length, 4 * width)


class Head(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.norm, self.logits = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, x):  # (batch, length, width) to (batch, length, vocabulary)
        return self.logits(self.norm(x))


def gpt(vocabulary, options):
    embed, head = Embed(vocabulary, options.context, options.width), Head(vocabulary, options.width)
    head.logits.weight = embed.tokens.weight
    blocks = [Block(options.width, options.heads, options.dropout) for _ in range(options.layers)]
    model = nn.Sequential(embed, *blocks, head)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
    return model


def spread_out(model, mesh, loader, options):
    depth = options.width // options.heads
    plan = {
        "*.tokens": "vocabulary",
        "*.qkv": parallel.Column(parts=3, unit=depth),
        "*.mix": parallel.Row(unit=depth),
        "*.up": "column",
        "*.down": "row",
        "*.logits": parallel.Vocabulary(gather=False),
    }
    model, data = parallel.shard_tensors(model, plan, mesh.group("tensor")), mesh.group("data")
    if options.pipeline > 1:
        stages = mesh.group("pipeline")
        return parallel.Pipeline(model, group=stages, data_group=data, loader=loader, shard=options.shard)
    if options.shard:
        return parallel.fully_shard(model, data, loader=loader)
    return parallel.DistributedDataParallel(model, process_group=data, loader=loader)


def loss_of(logits, targets):  # (batch, length, vocabulary) and (batch, length)
    return parallel.cross_entropy(logits.flatten(0, 1), targets.flatten())


def backward(model, loader, inputs, targets):
    """Returns the loss of the global batch."""
    if isinstance(model, parallel.Pipeline):
        return model.step(inputs, targets, loss_of).item()
    loss = loss_of(model(inputs), targets)
    loss.backward()
    return parallel.global_mean(loss.item() * loader.count, loader.count)


def train(model, loader, steps):
    optimizer = distnn.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (inputs, targets) in zip(range(1, steps + 1), epochs):
        warm_up, decay = min(1, 10 * step / steps), 0.55 + 0.45 * math.cos(math.pi * step / steps)
        optimizer.param_groups[0]["lr"] = 3e-3 * warm_up * decay
        optimizer.zero_grad()
        loss = backward(model, loader, inputs, targets)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and (step % 50 == 0 or step in (1, steps)):
            print(f"step {step}/{steps}  loss {loss:.4f}")


@distnn.no_grad()
def sample(model, tokens, count, context):
    """All ranks run this, and draw the same tokens."""
    model.eval()
    generator = distnn.Generator().manual_seed(0)
    for _ in range(count):
        logits = model(distnn.tensor([tokens[-context:]]))[0, -1]  # (vocabulary,)
        tokens = [*tokens, distnn.multinomial((logits / 0.8).softmax(0), 1, generator=generator).item()]
    return tokens


def read(path):
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--data", type=positive, help="ranks that share each batch; default: all that are left")
    parser.add_argument("--pipeline", type=positive, default=1, help="pipeline stages")
    parser.add_argument("--tensor", type=positive, default=1, help="ranks that share each layer")
    parser.add_argument("--shard", action="store_true", help="data-parallel ranks each store a part of the model")
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--batch-size", type=positive, default=32, help="sequences a step, over all ranks")
    parser.add_argument("--context", type=positive, default=64, help="characters a sequence")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--heads", type=positive, default=4)
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--sample", type=int, default=400, help="characters to generate")
    options = parser.parse_args()
    if options.width % options.heads:
        parser.error(f"--width {options.width} is not a multiple of --heads {options.heads}")
    return options


def main():
    options = parse_options()
    text = read(options.text) if options.text else "\n".join(topics.values())
    if len(text) <= options.context:
        sys.exit(f"the text has {len(text)} characters, but --context {options.context} needs more")
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = distnn.tensor([numbers[character] for character in text])
    windows = tokens.unfold(0, options.context + 1, 1)  # (starts, context + 1), a view

    dist.init_process_group()
    mesh = dist.Mesh(data=options.data or -1, pipeline=options.pipeline, tensor=options.tensor)
    dataset = TensorDataset(windows[:, :-1], windows[:, 1:])
    loader = DistributedLoader(dataset, options.batch_size, shuffle=True, group=mesh.group("data"))
    if dist.get_rank() == 0:
        print(f"{len(text)} characters, {len(alphabet)} different, on {mesh}")

    distnn.manual_seed(0)
    model = spread_out(gpt(len(alphabet), options), mesh, loader, options)
    train(model, loader, options.steps)
    drawn = sample(model, tokens[:1].tolist(), options.sample, options.context)
    if dist.get_rank() == 0:
        print("".join(alphabet[token] for token in drawn))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
