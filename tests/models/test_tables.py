"""What `evaluate` and `predict` write, from figures that are known."""

import csv
import io
import json
import sys

import pytest

from gacli.errors import UserError
from gacli.runs.evaluation import ClassFigures, Evaluation, show
from gacli.runs.predictions import Destination, one_by_one, write, write_records


def written(record):
    file = io.StringIO(newline="")
    write(one_by_one([record]), file, "csv")
    file.seek(0)
    return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1", "-1\n=2"])
def test_a_formula_becomes_text_in_the_header_too(text):
    assert written({text: text}) == [[f"'{text}"]] * 2


@pytest.mark.parametrize("value", ["cat", "a=b", "-1", "+2.5e-3", "", -1.5])
def test_other_cells_stay_as_they_are(value):
    assert written({"name": value}) == [["name"], [str(value)]]


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\n"), (False, "\x1b[2J\n")])
def test_generated_controls_are_escaped_on_a_terminal_alone(
    capsys, monkeypatch, is_terminal, shown
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    write_records([{"reply": [iter(["\x1b", "[2J"])]}], Destination("text"))
    assert capsys.readouterr().out == shown


def evaluation(confusion):
    names = [f"class{number}" for number in range(len(confusion))]
    figures = ClassFigures(class_names=names, confusion=confusion)
    return Evaluation(examples=1, metrics={}, outputs={None: figures}, notices=())


def test_precision_and_recall_by_hand():
    first, _, absent = evaluation([[3, 1, 0], [2, 4, 0], [0, 0, 0]]).outputs[None].per_class()
    assert first == {
        "class": "class0",
        "precision": 3 / 5,
        "recall": 3 / 4,
        "f1": 6 / 9,
        "support": 4,
    }
    assert [absent[name] for name in ("precision", "recall", "f1")] == [None] * 3


def test_many_classes_list_their_commonest_mistakes(capsys):
    confusion = [[9 * (row == column) for column in range(30)] for row in range(30)]
    confusion[4][7], confusion[29][0] = 2, 5
    show(evaluation(confusion))
    last = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert last == [["class29", "class0", "5"], ["class4", "class7", "2"]]


def test_a_failed_prediction_leaves_the_earlier_file(tmp_path):
    def records():
        yield {"input": "a"}
        raise UserError("unreadable")

    path = tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(UserError, match="unreadable"):
        write_records(one_by_one(records()), Destination("csv", path))
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "earlier")]


def test_json_and_tab_separated_files_follow_their_names(tmp_path):
    records = [{"input": "a,b", "prediction": 1.5}, {"input": "c", "prediction": 2.0}]
    for name in ("p.json", "p.tsv", "p.txt"):
        destination = Destination.choose(tmp_path / name, None, ("csv", "tsv", "json"))
        write_records(one_by_one(records), destination)
    assert json.loads((tmp_path / "p.json").read_text()) == records
    assert (tmp_path / "p.tsv").read_text() == "input\tprediction\na,b\t1.5\nc\t2.0\n"
    assert (tmp_path / "p.txt").read_text() == 'input,prediction\n"a,b",1.5\nc,2.0\n'
