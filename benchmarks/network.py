"""Bytes that two workers send each other per step, for several values of accum_steps.

    python benchmarks/network.py

It runs in a network namespace of its own, whose loopback counters see nothing else. Each figure is
the difference between a long run and a short one, which leaves out start-up. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import psutil

from gacli.config.compose import compose
from gacli.launch.job import Job, run_job
from gacli.runs.folder import RunFolder

WORKERS = 2
SHORT_RUN = 4


def traffic(overrides, steps):
    """The bytes and packets of one whole run."""
    cluster = [f"strategy.workers={WORKERS}", "strategy.accelerator=cpu", "jit=false"]
    config = compose([*cluster, "dataset.validation_fraction=0", f"max_steps={steps}", *overrides])
    before = psutil.net_io_counters()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_job(Job(config, RunFolder(Path(folder))))
    after = psutil.net_io_counters()
    if outcome.status != "finished":
        sys.exit(outcome.cause)
    return after.bytes_sent - before.bytes_sent, after.packets_sent - before.packets_sent


def gradient_bytes(hidden):
    widths = [28 * 28, *hidden, 10]
    return 4 * sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="steps to average over")
    parser.add_argument("--accum-steps", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        isolated = ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv, "--inside"]
        os.execvp(isolated[0], isolated)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    cases = [([128], accum_steps) for accum_steps in options.accum_steps]
    # Ten times the tensors in about the same bytes shows whether they are packed.
    cases.append(([112, *[28] * 18], options.accum_steps[-1]))
    print("| Gradient tensors | `accum_steps` | Bytes per step | ÷ least possible | Packets |")
    print("|---|---|---|---|---|")
    for hidden, accum_steps in cases:
        overrides = [f"model.hidden={hidden}".replace(" ", ""), f"accum_steps={accum_steps}"]
        short, long = (traffic(overrides, SHORT_RUN + extra) for extra in (0, options.steps))
        sent, packets = ((b - a) / options.steps for a, b in zip(short, long, strict=True))
        least = 2 * (WORKERS - 1) * gradient_bytes(hidden)  # One ring all-reduce.
        tensors = 2 * (len(hidden) + 1)
        row = f"| {tensors} | {accum_steps} | {sent:,.0f} | {sent / least:.3f} | {packets:.0f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
