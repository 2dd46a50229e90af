"""The control plane at scale, with simulated ranks and with real ones. Hosts have eight ranks.

python -m benchmarks.control simulated 128 1024 8192
python -m benchmarks.control real 128
"""

import argparse


def main():
    # Not at the top, since every forked rank runs this file again and would import them all.
    from roundel._tables import print_table
    from tests.support import large_job, simulation

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ranks", choices=["simulated", "real"])
    parser.add_argument("sizes", type=int, nargs="+", help="multiples of 8, from 16")
    arguments = parser.parse_args()
    measure = simulation.measure if arguments.ranks == "simulated" else large_job.exercise
    columns = [measure(size) for size in arguments.sizes]
    print_table(
        f"The control plane with {arguments.ranks} ranks",
        ["ranks", *(f"{size:,}" for size in arguments.sizes)],
        [[name, *(f"{column[name]:,}" for column in columns)] for name in columns[0]],
    )


if __name__ == "__main__":
    main()
