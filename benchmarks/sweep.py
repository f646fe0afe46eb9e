"""A 12-job sweep of short runs, against the same 12 commands one after another.

    python -m benchmarks.sweep

Both sides are whole `gacli` commands. The overhead per job is the time that a sweep takes for each
further job, where a job ends as soon as its fresh process, with its devices set up, opens the data.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = [sys.executable, "-m", "gacli", "train"]
GRID = {
    "accum_steps": ["1", "4", "8"],
    "optimizer": ["sgd", "adam"],
    "strategy": ["one_device", "mirrored"],
}


def seconds(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [*TRAIN, *arguments, f"run_dir={folder}/run"]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-steps", type=int, default=20)
    options = parser.parse_args()
    length = f"max_steps={options.max_steps}"
    swept = [f"{key}={','.join(values)}" for key, values in GRID.items()]
    jobs = list(itertools.product(*([f"{k}={v}" for v in values] for k, values in GRID.items())))
    contenders = {
        f"{len(jobs)} commands": lambda: sum(seconds(*job, length) for job in jobs),
        "one sweep": lambda: seconds("-m", *swept, length),
        "one sweep, `sweep.parallel=2`": lambda: seconds("-m", *swept, length, "sweep.parallel=2"),
    }
    times = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, run in contenders.items():
            times[name].append(run())

    baseline = statistics.median(next(iter(times.values())))
    print("| How | Seconds, median | Range | Speed-up |\n|---|---|---|---|")
    for name, taken in times.items():
        median = statistics.median(taken)
        spread = f"{min(taken):.1f}–{max(taken):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {baseline / median:.2f} × |")
    print(f"\nOverhead per job: {overhead_per_job():.2f} s")


def overhead_per_job(few=2, many=32):
    def sweep(count):
        with tempfile.TemporaryDirectory() as folder:
            line = ["-m", "dataset._target_=sys.exit", f"seed=range({count})", f"run_dir={folder}"]
            start = time.perf_counter()
            subprocess.run([*TRAIN, *line], stdout=subprocess.DEVNULL)
            taken = time.perf_counter() - start
            assert Path(folder, "summary.csv").read_text().count("SystemExit") == count
            return taken

    return (sweep(many) - sweep(few)) / (many - few)


if __name__ == "__main__":
    main()
