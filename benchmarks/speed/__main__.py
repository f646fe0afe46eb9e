"""Time gacli and its peers, each in a process of its own.

    python -m benchmarks.speed --install-peers
    python -m benchmarks.speed --workloads mlp --contenders gacli keras-tuned --keep-tuning
    python -m benchmarks.speed --workloads chats

For mlp, cnn and transformer, every contender trains the same model on a batch of 128 as 8 × 16 with
Adam, on data in memory, shuffles each epoch and tracks accuracy. Compiling is not timed. Only gacli
logs and checkpoints. Each other workload has its method in its own module.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed import contenders, language, sharding, tables, text_trimming
from benchmarks.speed.contenders import CONTENDERS, Failed, Gacli, python_of
from benchmarks.speed.workloads import WORKLOADS

# What measures each, and its peer's environment.
COMPARISONS = {
    "trimming": (text_trimming.measure, None),
    "chats": (language.chats, "trl"),
    "long-example": (language.long_example, None),
    "sharding": (sharding.measure, None),
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    workloads = [*WORKLOADS, *COMPARISONS]
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=2, help="how long each timed run is, roughly")
    add(
        "--cache",
        type=Path,
        default=contenders.REPOSITORY / ".venv-peers",
        help="where the peers' environments and Keras's tuning are kept",
    )
    add("--keep-tuning", action="store_true", help="reuse the tuning of an earlier run")
    add(
        "--install-peers",
        nargs="?",
        const=sys.executable,
        metavar="PYTHON",
        help="first make the peers' environments; TensorFlow 2.12 needs Python 3.11",
    )
    add("--json", type=Path, help="also write every measurement to this file")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    options.cache = options.cache.absolute()
    return options


def is_available(name, environment, options):
    if environment and options.install_peers:
        contenders.install(environment, options.cache, options.install_peers)
    if not (exists := python_of(environment, options.cache).exists()):
        say(f"Leaving out {name}: make its environment with --install-peers.")
    return exists


def run_once(name, workload, data, options, first_round):
    contender = CONTENDERS[name]
    if isinstance(contender, Gacli):
        return contender.run(workload, data, options.seconds)
    python = python_of(contender.environment, options.cache)
    if not contender.tuned:
        return contender.run(workload, data, options.seconds, python)
    tuning = options.cache / f"{name}-{workload.name}.json"
    if not tuning.exists() or (first_round and not options.keep_tuning):
        best = contender.run(workload, data, options.seconds / 2, python, tune=True)
        options.cache.mkdir(parents=True, exist_ok=True)
        tuning.write_text(json.dumps(best["options"]))
    return contender.run(workload, data, options.seconds, python, **json.loads(tuning.read_text()))


def is_needed(name, workload, runs):
    if name.endswith("-mirrored"):
        return workload.name == "mlp"
    # The setting that jit=auto chose has been timed already, as `gacli`.
    default = runs.get((workload.name, "gacli"))
    return not default or name != f"gacli-jit-{json.dumps(default[0]['options']['jit'])}"


def time_contenders(workloads, options):
    """Returns the runs by workload and contender, and how many failed."""
    names = [
        name
        for name in options.contenders
        if is_available(name, getattr(CONTENDERS[name], "environment", None), options)
    ]
    runs, failures = {}, 0
    for workload in workloads:
        with tempfile.TemporaryDirectory() as scratch:
            workload.write_data(data := Path(scratch, "data.npz"))
            # Taking turns spreads any drift in the machine's speed over all contenders.
            for number, name in ((n, name) for n in range(options.rounds) for name in names):
                if not is_needed(name, workload, runs):
                    continue
                try:
                    run = run_once(name, workload, data, options, first_round=number == 0)
                except Failed as error:
                    failures += 1
                    say(f"{workload.name}, {name} failed:\n{str(error)[-2000:]}")
                    continue
                runs.setdefault((workload.name, name), []).append(run)
                say(f"{workload.name} {number + 1}: {name} {run['examples_per_second']:,.0f}")
    return runs, failures


def compare(name, options):
    """Print the comparison's own figures, and return its rows of the table of targets."""
    measure, environment = COMPARISONS[name]
    if not is_available(name, environment, options):
        return []
    return measure(python_of(environment, options.cache)) if environment else measure()


def main():
    options = parse_arguments()
    print(
        f"{os.cpu_count()} {platform.machine()} cores, TensorFlow {version('tensorflow')}, "
        f"Keras {version('keras')}"
    )
    runs, failures = {}, 0
    if workloads := [WORKLOADS[name] for name in options.workloads if name in WORKLOADS]:
        runs, failures = time_contenders(workloads, options)
        print(f"\nMedians of {options.rounds} × {options.seconds:g} s\n{tables.measurements(runs)}")
    rows = tables.target_rows(runs)
    for name in (name for name in options.workloads if name in COMPARISONS):
        print(f"\n{name}", flush=True)
        try:
            rows += compare(name, options)
        except Failed as error:
            failures += 1
            say(f"{name} failed:\n{str(error)[-2000:]}")
    print(f"\n{tables.targets(rows)}")
    if options.json:
        options.json.write_text(json.dumps({"/".join(pair): runs[pair] for pair in runs}, indent=1))
    return 1 if failures else 0


def say(text):
    print(text, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
