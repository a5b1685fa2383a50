"""Runs the side-by-side benchmarks, all or those named, and prints each one's ratios."""

import argparse
import importlib

from report import print_table

BENCHMARKS = ("rows", "training", "latency", "allreduce", "softroce")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    for name in names:
        benchmark = importlib.import_module(name)
        print(f"\n## {name}\n\n{benchmark.__doc__}\n", flush=True)
        print_table(benchmark.measure())


if __name__ == "__main__":
    main()
