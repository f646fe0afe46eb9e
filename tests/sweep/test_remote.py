"""Jobs that a launcher has pickled and sent away, with the stand-in for training."""

import pickle
import threading

from hydra._internal.core_plugins import basic_launcher

from gacli.runs.sweep_folder import SweepJob
from gacli.sweep import runner, search

LINE = ["search", "optimizer.learning_rate=0.01,1,10", "search.sampler=grid", "epochs=2"]


def send_away(task_function, run_job=basic_launcher.run_job, **others):
    return run_job(task_function=pickle.loads(pickle.dumps(task_function)), **others)


def test_only_the_commands_own_process_uses_the_study(gacli, trainer, summary, monkeypatch):
    assert gacli(*LINE, "run_dir=here").code == 0
    should_prune, threads = search.Study.should_prune, set()

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        return should_prune(*arguments)

    monkeypatch.setattr(basic_launcher, "run_job", send_away)
    monkeypatch.setattr(search.Study, "should_prune", record_thread)
    assert gacli(*LINE, "hydra/launcher=basic", "run_dir=there").code == 0
    assert threads == {threading.main_thread()}
    assert summary("there") == summary("here")
    assert "pruned" in {row["status"] for row in summary("there")}


def test_a_job_that_gets_no_reply_waits_once_and_trains_on(gacli, trainer, summary, monkeypatch):
    waits = []

    def never_replied(job, validations):
        waits.append(validations)

    monkeypatch.setattr(basic_launcher, "run_job", send_away)
    monkeypatch.setattr(runner, "PRUNE_REPLY_SECONDS", 0.1)
    monkeypatch.setattr(SweepJob, "pruning_reply", never_replied)
    line = [*LINE[:-1], "epochs=4", "search.trials=1", "hydra/launcher=basic", "run_dir=there"]
    assert gacli(*line).code == 0
    assert [(row["status"], row["steps"]) for row in summary("there")] == [("finished", "4")]
    assert waits.count(1) > 1 and waits[-2:] == [2, 3]
