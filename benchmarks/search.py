"""A 30-trial search on the bundled data, with early stopping and without.

    python -m benchmarks.search

Steps and accuracy do not depend on the machine's speed or load, since trials run one at a time.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

SEARCH = [
    "optimizer.learning_rate=tag(log,interval(1e-5,1e-1))",
    "model.hidden=choice(32,64,128,256)",
    "model.dropout=interval(0,0.5)",
    "search.metric=val_accuracy",
]


def search(*overrides):
    """The steps of all trials, the trials stopped early, and the best accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "gacli", "search", *SEARCH, *overrides]
        subprocess.run([*command, f"run_dir={folder}"], check=True, stdout=sys.stderr)
        with Path(folder, "summary.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
    return (
        sum(int(row["steps"] or 0) for row in rows),
        sum(row["status"] == "pruned" for row in rows),
        max(float(row["val_accuracy"]) for row in rows if row["status"] == "finished"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="the sampler's")
    options = parser.parse_args()
    common = [f"search.trials={options.trials}", f"search.seed={options.seed}"]
    results = {prune: search(*common, f"search.prune={prune}") for prune in ("false", "true")}
    all_steps = results["false"][0]
    print("| `search.prune` | Steps | Share | Trials stopped early | Best `val_accuracy` |")
    print("|---|---|---|---|---|")
    for prune, (steps, pruned, accuracy) in results.items():
        print(f"| {prune} | {steps:,} | {steps / all_steps:.2f} | {pruned} | {accuracy:.3f} |")


if __name__ == "__main__":
    main()
