"""The command line, clocks and report shared by the benchmarks."""

import argparse
import multiprocessing
import os
import resource
import sys
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numba.core.event import install_timer

THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass
class Bench:
    """What a case receives: the data folder and which sides to run."""

    folder: Path
    ours: bool = True
    peers: bool = True
    every: int = 1
    first: int = 0

    def share(self, items):
        """Return the series or splits that the command line asks for."""
        return list(items)[self.first :: self.every]

    def read(self, name, **options):
        return pd.read_csv(self.folder / f"{name}.csv", **options)

    def compare(self, title, ours, peers=None, targets=None):
        """Run each contender, a function that returns named figures, and print them side by side.

        Ours runs first, so that the process's peak memory is still its own.
        """
        figures = ours() if self.ours else {}
        if not self.peers:
            peers = None
        report(title, figures, {name: run() for name, run in (peers or {}).items()}, targets)


def report(title, ours, peers=None, targets=None):
    """Print one line per figure and peer."""
    peers, targets = peers or {}, targets or {}
    print(title)
    for name in dict.fromkeys(key for side in (ours, *peers.values()) for key in side):
        rivals = [(peer, side[name]) for peer, side in peers.items() if name in side]
        for peer, theirs in rivals or [(None, None)]:
            line = f"  {name:<28}" + (f" ours {ours[name]:<10.5g}" if name in ours else " " * 16)
            if peer:
                line += f" {peer:<20} {theirs:<10.5g}"
                if ours.get(name):
                    line += f" peer/ours {theirs / ours[name]:<8.3g}"
            print(line + (f" target: {targets[name]}" if name in targets else ""), flush=True)


def timed(call, *, clock=time.process_time, repeat_for=1.0, least=1):
    """Return the result of `call` and its least time, in CPU seconds unless `clock` differs.

    A run in which Numba spent over 2% of the time compiling or loading is only the warm-up.
    There are `least` runs, and quick calls get up to 20, until `repeat_for` seconds are spent.
    """
    times = []
    while len(times) < least or (sum(times) < repeat_for and len(times) < 20):
        result, compiling = None, []  # frees the last result before the next is made
        with install_timer("numba:compiler_lock", compiling.append):
            start = clock()
            result = call()
            elapsed = clock() - start
        if sum(compiling) <= 0.02 * elapsed:
            times.append(elapsed)
    return result, min(times)


def traced_bytes(call):
    """Return the most memory that `call` holds at once in Python, NumPy and Numba."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def process_gigabytes():
    """Return the peak resident memory of this case's process (Linux reports it in KiB)."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def folds(n_rows):
    """Return five (train, test) masks: fold k holds the rows at positions k modulo 5."""
    return [(np.arange(n_rows) % 5 != k, np.arange(n_rows) % 5 == k) for k in range(5)]


def rmse(predicted, truth, axis=None):
    return np.sqrt(np.nanmean((np.asarray(predicted) - np.asarray(truth)) ** 2, axis=axis))


def coverage(truth, lower, upper):
    return np.mean((lower <= truth) & (truth <= upper))


def mixing(model):
    """Return the convergence figures of a sampled fit."""
    return {"max R-hat": model.diagnostics_["max_rhat"], "least ESS": model.diagnostics_["min_ess"]}


def average(runs):
    """Average the figures of several folds or seeds; of R-hat and ESS, keep the worst."""
    table = pd.DataFrame(list(runs))
    worst = {"max R-hat": np.max, "least ESS": np.min}
    return {name: worst.get(name, np.mean)(table[name].to_numpy()) for name in table}


def main(description, *cases, **named_cases):
    """Run the chosen cases, each in a new process with the same number of threads for all sides."""
    by_name = {case.__name__: case for case in cases} | named_cases
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="the folder of data sets")
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(by_name)}")
    parser.add_argument("--no-peers", action="store_true", help="run only our side")
    parser.add_argument("--only-peers", action="store_true", help="run only the peers")
    parser.add_argument("--threads", default="1", help="BLAS and OpenMP threads (default: 1)")
    parser.add_argument("--every", type=int, default=1, help="run every so many series or splits")
    parser.add_argument("--first", type=int, default=0, help="begin with this series or split")
    args = parser.parse_intermixed_args()
    if unknown := set(args.cases) - set(by_name):
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(by_name)}")
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, args.threads))
    os.environ["PJRT_NPROC"] = args.threads  # XLA's pool
    bench = Bench(args.folder, not args.only_peers, not args.no_peers, args.every, args.first)
    failed = []
    for name in args.cases or by_name:
        process = multiprocessing.get_context("spawn").Process(target=by_name[name], args=(bench,))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
