"""Time whole commands, start-up included, on a small and a large input.

    python -m benchmarks.breadth --install-peers       (needs the hub extra)
    python -m benchmarks.breadth --jobs predict-vectors --sizes large --rounds 3

The peer and gacli alternate, in float32 and on all cores. Each reads the same files and writes its
result. Models are downloaded, and runs to predict with are trained, before the clock starts. Every
command starts with an empty cache of gacli's own.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import constants

from benchmarks.breadth.jobs import JOBS
from benchmarks.speed import contenders

SIZES = ("small", "large")


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--rounds", type=int, default=1)
    add("--cache", type=Path, default=contenders.REPOSITORY / ".venv-peers")
    add("--install-peers", action="store_true", help="first make the peers' environment")
    return parser.parse_args()


def made(folder, write):
    """Inputs are kept in the cache, since some take a minute to make."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def seconds(command, peers, **paths):
    """Run a line of `jobs.py`, which starts with `gacli` or with a module of `peers`."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = {"out": Path(scratch, "out")} | paths
        if "{copy}" in command:
            paths["copy"] = shutil.copytree(paths["run"], Path(scratch, "copy"))
        program, *arguments = (word.format(**paths) for word in shlex.split(command))
        python = peers if program.endswith("torch") else sys.executable
        module = "gacli" if program == "gacli" else f"benchmarks.breadth.peers.{program}"
        environment = os.environ | {"XDG_CACHE_HOME": scratch, "HF_HOME": constants.HF_HOME}
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        start = time.perf_counter()
        done = subprocess.run(
            [python, "-m", module, *arguments], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise contenders.Failed(f"{command}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return time.perf_counter() - start


def measure(name, count, options):
    """Returns gacli's seconds and the peer's."""
    job, inputs = JOBS[name], options.cache.absolute() / "inputs"
    peers = contenders.python_of("breadth", options.cache)

    def files(count):
        folder = inputs / f"{job.files.__name__}-{count}"
        return made(folder, lambda partial: job.files(partial, count))

    def train(folder):
        for command in job.before:
            seconds(command, peers, data=files(job.counts[0]), run=folder)

    paths = {"data": files(count), "run": made(inputs / f"run-{job.shares or name}", train)}
    rounds = [
        [seconds(command, peers, **paths) for command in (job.theirs, job.ours)]
        for _ in range(options.rounds)
    ]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    return ours, theirs


def row(job, timings):
    """`timings` has both sides' seconds, by the size of the input."""
    cells = [job.work, job.peer]
    for count in (*job.counts, None)[:2]:
        if count in timings:
            ours, theirs = timings[count]
            cells += [f"{count:,}", f"{ours:.1f} / {theirs:.1f}", f"{theirs / ours:.2f}"]
        else:
            cells += [""] * 3
    added = ""
    if len(timings) > 1:
        ours, theirs = (large - small for small, large in zip(*timings.values(), strict=True))
        added = f"{theirs / ours:.1f}"
    return f"| {' | '.join(cells)} | {added} |"


def main():
    options = parse()
    if options.install_peers:
        contenders.install("breadth", options.cache, sys.executable)
    columns = ["Work", "Peer", "Small", "Seconds", "Speed", "Large", "Seconds", "Speed", "Added"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.jobs:
        counts = zip(SIZES, JOBS[name].counts, strict=False)
        timings = {n: measure(name, n, options) for size, n in counts if size in options.sizes}
        print(row(JOBS[name], timings), flush=True)


if __name__ == "__main__":
    main()
