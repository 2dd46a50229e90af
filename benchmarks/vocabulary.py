"""What a sharded vocabulary saves on 2 hosts at 1 Gbit/s, and when it stops paying. Needs root.

python -m benchmarks.vocabulary --tokens 512 2048
python -m benchmarks.vocabulary --words 8192 --width 256 --tokens 2048 4096 8192 16384 --turns 0

The model is a tied embedding and head with nothing in between, since a backbone's traffic is the
same either way. The tokens follow Zipf's law, as those of a text do.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import roundel
from roundel._bench import timing
from roundel._tables import print_table
from tests.support.hosts import Cluster


class Replicated(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.embedding = nn.Embedding(words, width)

    def forward(self, ids, labels):
        features = 0.02 * self.embedding(ids)
        return functional.cross_entropy(functional.linear(features, self.embedding.weight), labels)


class Sharded(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.embedding = roundel.nn.ShardedEmbedding(words, width)
        self.head = roundel.nn.ShardedClassifier(width, words)
        self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        return self.head(0.02 * self.embedding(ids), labels)


def measure(host, words, width, counts, turns):
    """For each count of tokens: each model's bytes that leave `host` in a step, and its seconds."""
    batch = []

    def contender(model):
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-3), model)

        def step():
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()

        return step

    def sent(step):
        roundel.barrier()
        before = host.bytes_sent()
        roundel.barrier()
        step()
        roundel.barrier()
        return host.bytes_sent() - before

    steps = {kind.__name__: contender(kind(words, width)) for kind in (Replicated, Sharded)}
    torch.manual_seed(roundel.rank())
    frequencies = 1 / (1.0 + torch.randperm(words, generator=torch.Generator().manual_seed(0)))
    results = []
    for count in counts:
        tokens = torch.multinomial(frequencies, count // roundel.size() + 1, replacement=True)
        batch[:] = tokens[:-1], tokens[1:]
        seconds = timing.interleave(steps, turns=turns, turn_seconds=0) if turns else {}
        results.append(({name: sent(step) for name, step in steps.items()}, seconds))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--words", type=int, default=50_257)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048], help="of all ranks")
    parser.add_argument("--ranks", type=int, default=1, help="on each host")
    parser.add_argument("--turns", type=int, default=3, help="timed steps; 0 only counts bytes")
    args = parser.parse_args()
    with Cluster(2, rate="1gbit") as cluster:
        job = cluster.job([args.ranks] * 2)
        sizes = args.words, args.width, args.tokens, args.turns
        results = job.run(measure, cluster.hosts[0], *sizes, timeout=3600)[0]
    rows = []
    for count, (sent, seconds) in zip(args.tokens, results, strict=True):
        row = [f"{count:,}", *(f"{x / 1e6:.1f}" for x in sent.values())]
        row.append(f"{sent['Sharded'] / sent['Replicated']:.3f}")
        rows.append(row + ([f"{x:.2f}" for x in seconds.values()] or ["-", "-"]))
    title = f"{args.words:,} words x {args.width} in float32; MB that leave a host in a step"
    columns = ["tokens", "replicated MB", "sharded MB", "ratio", "replicated s", "sharded s"]
    print_table(title, columns, rows)


if __name__ == "__main__":
    main()
