"""A one-node Slurm of the tests' own, with a throw-away key."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.launch.processes import SYSTEM_PATH, free_ports, serving, wait_until

CONFIG = """\
ClusterName=gacli
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
"""


@contextmanager
def one_node_slurm():
    """Yield the variables that point srun and sbatch at it. Skips where it cannot run."""
    programs = {n: shutil.which(n, path=SYSTEM_PATH) for n in ("munged", "slurmctld", "slurmd")}
    if not all(programs.values()) or os.geteuid() != 0:
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        # Not under pytest's folder, whose path may be too long for a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        text = CONFIG.format(host=host, ports=free_ports(2), folder=folder)
        (folder / "slurm.conf").write_text(text)
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        def ask(*command):
            environment = os.environ | variables
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        munge = [programs["munged"], "-F", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(serving(munge))
        wait_until((folder / "munge.socket").exists)
        stack.enter_context(serving([programs["slurmctld"], "-D"], **variables))
        stack.enter_context(serving([programs["slurmd"], "-D", "-N", "localhost"], **variables))
        wait_until(lambda: ask("sinfo", "-h", "-o", "%t").strip() == "idle", seconds=90)
        try:
            yield variables
        finally:
            ask("scancel", "--full", "--signal=KILL", "--partition=main")
            wait_until(lambda: not ask("squeue", "-h").strip(), seconds=90)
