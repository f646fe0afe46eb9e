import os
import sys
from pathlib import Path

import pytest

from tests.launch.processes import ROOT, finish, running
from tests.launch.recipe import drift, result
from tests.launch.slurm import one_node_slurm


@pytest.mark.slow
def test_the_example_script_trains_one_run_on_all_tasks(tiny, reference, tmp_path):
    # This Slurm has one node and no GPU.
    script = (ROOT / "examples/train.sbatch").read_text()
    lines = [line for line in script.splitlines() if not line.startswith("#SBATCH --gpus")]
    (tmp_path / "train.sbatch").write_text("\n".join(lines) + "\n")
    shape = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--output=printed"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["sbatch", "--wait", *shape, "train.sbatch", *tiny, "accum_steps=2"]
    with one_node_slurm() as slurm, running(command, cwd=tmp_path, PATH=path, **slurm) as sbatch:
        code, output = finish(sbatch)
    printed = (tmp_path / "printed").read_text()
    assert code == 0, output + printed
    assert "2 workers from Slurm" in printed
    (folder,) = (tmp_path / "outputs").iterdir()
    assert result(folder)["workers"] == 2
    assert drift(folder, reference) < 1e-4
