"""The sharded optimizer beside its peers, on hosts made of network namespaces. Needs root.

python -m benchmarks.sharding --hosts 2 --ranks 2
"""

import argparse

from roundel._bench import sharding, train
from roundel._tables import print_table
from tests.support.hosts import Cluster


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2, help="on each host")
    parser.add_argument("--rate", default="1gbit", help="of each host's link")
    parser.add_argument("--model", choices=train.MODELS, default="wide")
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    with Cluster(arguments.hosts, rate=arguments.rate) as cluster:
        job = cluster.job([arguments.ranks] * arguments.hosts)
        options = train.MODELS[arguments.model], "cpu", True, arguments.turns
        seconds = job.run(sharding.time_steps, *options, timeout=900)[0]
    peers = sharding.ZERO, sharding.FSDP
    print_table(
        f"AdamW, {arguments.hosts} hosts x {arguments.ranks} ranks at {arguments.rate}",
        ["", "step ms", *(f"speed over {peer}'s" for peer in peers)],
        [
            [who, f"{own * 1e3:.0f}", *(f"{seconds[peer] / own:.2f}" for peer in peers)]
            for who, own in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
