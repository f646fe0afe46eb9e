"""Secrets and control characters in errors, notices, logs and spreadsheets."""

import csv
import io
import os
import random
import string
import tempfile
from urllib.parse import quote

import pytest

from gacli.errors import UserError
from gacli.launch.display import Display, describe
from gacli.launch.process.pipes import CHUNK_BYTES, LogCopier
from gacli.runs.events import LoggedMetrics, Notice
from gacli.runs.predictions import write
from gacli.safe_text import redact, secrets_in, shown


@pytest.mark.parametrize(
    "form",
    [
        "http://ann:{}@host:5000/api",
        "https://{}@host/repository.git",
        "https://{}:x-oauth-basic@host",
        "redis://:{}@host",
        "postgresql+psycopg2://ann:{}@[::1]/db",
        "mysql://ann@host/db?charset=utf8&password={}&ssl=1",
        "mssql+pyodbc:///?odbc_connect={}",
        "https://host/file?X-Amz-Signature={}&X-Amz-Expires=60",
        "https://host/#access_token={}",
        "postgresql%3A%2F%2Fann%3A{}%40host",
    ],
)
def test_a_uris_secret_is_hidden_and_the_rest_is_kept(form):
    uri = form.format("Hunter2")
    assert "Hunter2" in secrets_in(uri)
    hidden = form.format("***").replace("x-oauth-basic", "***")
    assert redact(f"Cannot reach '{uri}', sorry.", {}) == f"Cannot reach '{hidden}', sorry."


@pytest.mark.parametrize(
    "text",
    [
        "hf://owner/name@0a1b2c",
        "http://[::1]:5000/#/experiments/1/runs/2",
        "postgresql://ann@host:5432/db?sslmode=require&sslkey=/etc/key.pem",
        "sqlite:////data/a@b/mlflow.db",
        "https://host/search?author=ann&keyword=x",
        "Write to ann@host: 3 of 4 at 10:30.",
    ],
)
def test_text_without_a_secret_stays(text):
    assert (redact(text, {"PWD": "/data/a@b", "HF_TOKEN": "host"}), secrets_in(text)) == (text, [])


def test_any_password_of_the_environment_is_hidden_however_a_library_prints_it():
    draw = random.Random(0)
    for _ in range(300):
        password = (
            "".join(draw.choices(string.punctuation + " é", k=draw.randint(1, 9))) + "Hunter2"
        )
        written = draw.choice([password, quote(password, safe="")])
        uri = f"postgresql://ann:{written}@host/db"
        text = f"{uri} failed: password {password!s} ({quote(password, safe='')}) is wrong"
        assert "Hunter2" not in redact(text, {"DATABASE": uri}), uri


def test_errors_notices_and_figures_reach_the_terminal_as_text(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789")
    text, safe = "\x1b[2J\r\x9b\u202e é\t0123456789", r"\x1b[2J\r\x9b\u202e é" + "\t***"
    assert str(UserError(text)) == describe(Notice(text)) == shown(safe) == safe
    Display().show(LoggedMetrics(1, 1, {"\x1b]0;title\x07_loss": 1}))
    assert r"\x1b]0;title\x07_loss" in capsys.readouterr().out


def test_a_log_gets_no_secret_even_from_two_writes():
    with tempfile.TemporaryFile() as log:
        copier = LogCopier(log, {"MY_TOKEN": "0123456789"}, "[w] ")
        padding = b" " * (CHUNK_BYTES - 4)
        for piece in (padding + b"0123", b"456789\r\n\x1b[1mbold\x1b[0m\x1b[2J\nlast \xff"):
            os.write(copier.descriptor, piece)
        os.close(copier.descriptor)
        copier.drain()
        log.seek(0)
        assert log.read().replace(padding, b"").decode() == (
            "[w] ***\n[w] bold\\x1b[2J\n[w] last \ufffd\n"
        )


@pytest.mark.parametrize(("format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_no_cell_of_a_header_or_a_row_is_a_formula(format, delimiter):
    file = io.StringIO(newline="")
    write([{"=id": ["@SUM(1)"], "text": ["a\r=1+1"], "-3": ["-2.5"]}], file, format)
    rows = csv.reader(io.StringIO(file.getvalue(), newline=""), delimiter=delimiter)
    assert list(rows) == [["'=id", "text", "-3"], ["'@SUM(1)", "a\r=1+1", "-2.5"]]
