import json
import math
import os
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import urljoin
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image

from gacli.runs.folder import RunFolder
from gacli.runs.mistakes import Example, Mistakes, OutputMistakes
from gacli.runs.report import write_comparison, write_run_report
from gacli.runs.report.charts import Series, draw, numeric_axis
from gacli.runs.report.run_data import MAX_POINTS, downsample

MARKUP = '<script>alert("x")<script><img src=x onerror=alert(1)>&amp;{{ 7*7 }}'


class Page(HTMLParser):
    """What a browser would make of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.rows, self.links, self.charts, self._open = [], [], {}, None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        attributes = dict(attributes)
        self.links += [attributes["href"]] if "href" in attributes else []
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._open = "cell"
        elif tag == "figcaption":
            self._open = "caption"
        elif tag == "path" and "nofill" in attributes.get("class", ""):
            numbers = [float(number) for number in re.findall(r"[-\d.]+", attributes["d"])]
            self._chart["lines"].append(np.reshape(numbers, (-1, 2)))
        elif tag == "circle":
            self._chart["dots"].append((float(attributes["cx"]), float(attributes["cy"])))

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._open = None

    def handle_data(self, data):
        self.text += data
        if self._open == "cell":
            self.rows[-1][-1] += data.strip()
        elif self._open == "caption" and data.strip():
            self._chart = self.charts[data] = {"lines": [], "dots": []}
            self._open = None

    def column(self, name):
        return [row[self.rows[0].index(name)] for row in self.rows[1:]]


def make_run(path, score=0.5, *, steps=40, status="finished", config=None, **result):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.config.write_text(yaml.safe_dump({"seed": 0, **(config or {})}))
    records = [
        {"step": step, "epoch": 1, "loss": 1 + 1 / step, "learning_rate": 0.001}
        for step in range(1, steps + 1)
    ]
    metrics = {"loss": 1.0, "accuracy": 0.5, "val_loss": score, "val_accuracy": score}
    for record in records[9::10]:
        record |= metrics | {"loss": record["loss"], "examples_per_second": 12000.0}
    folder.metrics.write_text("".join(json.dumps(record) + "\n" for record in records))
    folder.update_result(status=status, steps=steps, metrics=metrics, **result)
    return folder


def test_a_run_shows_its_curves_and_config(tmp_path):
    folder = make_run(tmp_path / "run", config={"optimizer": {"learning_rate": 0.001}})
    write_run_report(folder)
    page = Page(folder.report)

    assert list(page.charts) == ["loss", "accuracy", "learning rate", "examples per second"]
    training, validation = page.charts["loss"]["lines"]
    steps = np.arange(1, 41)
    assert np.corrcoef(training[:, 0], steps)[0, 1] > 0.9999
    # On a screen, y grows downwards.
    assert np.corrcoef(training[:, 1], 1 / steps)[0, 1] < -0.9999
    assert np.array_equal(validation[:, 0], training[9::10, 0])
    assert folder.config.read_text() in page.text


def test_a_long_run_makes_a_small_page(tmp_path):
    folder = make_run(tmp_path / "run", steps=30_000)
    write_run_report(folder)
    assert len(Page(folder.report).charts["loss"]["lines"][0]) == MAX_POINTS
    assert folder.report.stat().st_size < 60_000


@pytest.mark.parametrize("seed", range(20))
def test_every_point_counts_in_a_downsampled_curve(seed):
    draw = random.Random(seed)
    count = draw.randrange(1, 5000)
    spike = draw.choice([0, count - 1, draw.randrange(count)])
    points = downsample(range(count), [float(step == spike) for step in range(count)])
    assert len(points) == min(count, MAX_POINTS)
    [(step, _)] = [point for point in points if point[1]]
    assert abs(step - spike) <= count / MAX_POINTS


def test_a_chart_holds_any_values_and_has_a_few_true_labels():
    rng = random.Random(0)
    for _ in range(80):
        scale = 10.0 ** rng.randrange(-38, 39)
        base = rng.choice([0, scale, -scale]) * rng.random()
        values = [base + scale * rng.choice([0, 1e-15, 1e-3, 1, 1e6]) * rng.random() for _ in "ab"]
        axis = numeric_axis(values, from_zero=rng.random() < 0.2)
        labels = [
            (float(guide.findtext("text").replace(",", "")), guide.find("path").get("d").split()[1])
            for guide in chart_of(values, axis).find(".//g[@class='axis y always_show']").iter("g")
            if guide.find("text") is not None
        ]
        assert 2 <= len(dict(labels)) == len(labels) <= 8, values
        # A dot with a label's value lies on that label's line.
        dots = chart_of(values + [value for value, _ in labels], axis).iter("circle")
        heights = [float(dot.get("cy")) for dot in dots]
        assert all(0 <= height <= 170 for height in heights), values
        assert heights[2:] == pytest.approx([float(line) for _, line in labels], abs=2), values


def chart_of(values, y_axis):
    series = Series("", list(enumerate(values)), "muted")
    return ElementTree.fromstring(draw([series], numeric_axis([9], from_zero=True), y_axis))


@pytest.mark.parametrize("losses", [[], [None], [0.0], [3.0, 1e38, None], [-1.0, math.inf]])
def test_a_failed_run_shows_its_cause(tmp_path, losses):
    folder = RunFolder(tmp_path)
    lines = [
        json.dumps({"step": step + 1, "loss": loss}) + "\n" for step, loss in enumerate(losses)
    ]
    folder.metrics.write_text("".join(lines) + '{"step": 9, "lo')
    folder.update_result(status="failed", error="The loss was not finite.")
    write_run_report(folder)
    page = Page(folder.report)
    assert "The loss was not finite." in page.text
    finite = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    assert len(page.charts.get("loss", {"dots": []})["dots"]) == len(finite)


@pytest.mark.parametrize(("metric", "best"), [("val_loss", "bac"), ("val_accuracy", "cab")])
def test_only_finished_finite_runs_are_ranked(tmp_path, metric, best):
    folders = [
        make_run(tmp_path / "nan", math.nan),
        make_run(tmp_path / "failed", 0.01, status="failed"),
        RunFolder(tmp_path / "waiting"),
        make_run(tmp_path / "pruned", 0.01, pruned=True),
        *(make_run(tmp_path / name, score) for name, score in {"a": 0.5, "b": 0, "c": 1}.items()),
    ]
    write_comparison(folders, tmp_path / "report.html", metric=metric)
    page = Page(tmp_path / "report.html")
    assert page.column("run") == [*best, "failed", "pruned", "nan", "waiting"]
    assert page.column("rank") == ["1", "2", "3", *"––––"]
    assert page.column("status")[3:] == ["failed", "pruned", "finished", "pending"]
    assert len(page.charts["loss"]["lines"]) == 6


def test_the_metric_is_drawn_against_each_swept_key(tmp_path):
    rates = np.logspace(-5, -1, 12)
    folders = [make_run(tmp_path / str(job), 1.0 + job, steps=10) for job in range(12)]
    settings = [{"rate": rate, "optimizer": "ab"[job % 2]} for job, rate in enumerate(rates)]
    write_comparison(folders, tmp_path / "report.html", settings=settings)
    charts = Page(tmp_path / "report.html").charts

    # Rates are evenly spaced only on a logarithmic axis.
    gaps = np.diff(sorted(charts["rate"]["dots"]), axis=0)
    assert len(gaps) == 11 and np.ptp(gaps, axis=0).max() < 0.3 and (gaps[:, 1] < 0).all()
    assert len({x for x, _ in charts["optimizer"]["dots"]}) == 2
    assert len(charts["loss"]["lines"]) == 8


def test_each_curve_has_the_colour_and_name_of_its_run(tmp_path):
    folders = [make_run(tmp_path / name, steps=steps) for name, steps in {"a": 10, "b": 20}.items()]
    write_comparison(folders, tmp_path / "report.html", settings=[{"seed": 1}, {"seed": 2}])
    html = (tmp_path / "report.html").read_text("utf-8")
    figure = re.search("<figure.*?</figure>", html, re.DOTALL)[0]
    for index, line in enumerate(Page(tmp_path / "report.html").charts["loss"]["lines"]):
        name, seed = {10: ("a", 1), 20: ("b", 2)}[len(line)]
        [colour] = re.findall(rf'color: (var\(.*\))"></i><a href="{name}">', html)
        assert f"--series-{index}: {colour}" in figure
        assert f'hover-{index}">{name}: seed={seed}<' in figure


def test_users_text_stays_text(tmp_path):
    folder = make_run(tmp_path / MARKUP, config={MARKUP: MARKUP}, error=MARKUP, devices=[MARKUP])
    with folder.metrics.open("a") as log:
        log.write(json.dumps({"step": 41, MARKUP: 1.0}) + "\n")
    folder.update_result(metrics={MARKUP: 1.0})
    other = make_run(tmp_path / os.fsdecode(b"caf\xe9\x01"))
    write_run_report(folder)
    settings = [{MARKUP: f"</title></svg>{MARKUP}"}, {MARKUP: "\x01"}]
    write_comparison(
        [folder, other], tmp_path / "both.html", settings=settings, metric=MARKUP, direction="min"
    )

    for page in (Page(folder.report), Page(tmp_path / "both.html")):
        assert MARKUP in page.text and MARKUP in page.charts
        assert not page.tags & {"script", "img", "link"}
        assert not page.attributes & {"src", "xlink:href", "onerror"}
        assert all(re.fullmatch(r"[\w%./-]+", link) for link in page.links)


def test_a_comparison_links_to_its_runs_from_where_it_is_written(tmp_path):
    folders = [make_run(tmp_path / name) for name in ("javascript:a #1", "b?")]
    write_run_report(folders[0])
    for page in (tmp_path / "report.html", tmp_path / "b?" / "both.html"):
        write_comparison(folders, page)
        targets = [urljoin(page.as_uri(), link).rstrip("/") for link in Page(page).links]
        assert targets == [folders[0].report.as_uri(), folders[1].path.as_uri()]


@pytest.mark.parametrize(
    ("metric", "best", "step"),
    [("val_loss", "0.2000", "20"), ("val_accuracy", "0.9000", "10"), ("loss", "0.2000", "20")],
)
def test_a_comparison_shows_the_best_score_beside_the_last(tmp_path, metric, best, step):
    folder = make_run(tmp_path / "run", 0.5)
    logged = {10: 0.9, 20: 0.2, 30: None, 40: 0.2, 50: 0.5}
    names = ("val_loss", "val_accuracy", "epoch_loss")
    records = [{"step": at, "loss": 0.01} | dict.fromkeys(names, x) for at, x in logged.items()]
    folder.metrics.write_text("".join(json.dumps(record) + "\n" for record in records))
    write_comparison([folder, RunFolder(tmp_path / "waiting")], folder.report, metric=metric)
    page = Page(folder.report)
    assert page.rows[0][:5] == ["rank", "run", metric, "its best", "at step"]
    assert (page.column("its best"), page.column("at step")) == ([best, "–"], [step, "–"])


@pytest.mark.parametrize("classes", [3, 21])
def test_a_run_shows_its_confusions_and_worst_mistakes(tmp_path, classes):
    folder, names = make_run(tmp_path / "run"), [MARKUP, *map(str, range(1, classes))]
    confusion = 5 * np.eye(classes, dtype=int)
    confusion[0, 2], confusion[2, 1], confusion[1] = 2, 1234, 0
    worst = [
        Example(name=name, text=MARKUP, label="2", predicted=predicted, confidence=0.876, loss=1)
        for name, predicted in {"wrong.png": "1", "unsure.png": "2"}.items()
    ]
    output = OutputMistakes(class_names=names, confusion=confusion.tolist(), worst=worst)
    scored = {"split": "validation", "examples": 9, "split_size": 9}
    Mistakes(model="model.keras", outputs=[output], **scored).write(folder.mistakes)
    write_run_report(folder)
    page = Page(folder.report)

    matrix = [[MARKUP, "5", "", "2"], ["1", "", "", ""], ["2", "", "1,234", "5"]]
    listed = [["2", "1", "1,234"], [MARKUP, "2", "2"]]
    expected = matrix if classes == 3 else listed
    assert page.rows[1 : 1 + len(expected)] == expected
    assert "2, taken for 1 at 88%" in page.text and "wrong.png" in page.text
    assert "unsure.png" not in page.text and not page.tags & {"script", "img"}


def test_a_run_shows_its_layers(gacli, tmp_path):
    keys = ("model=mlp", "model.hidden=[5]", "model.freeze=[dense1]", "max_steps=1", "jit=false")
    trained = gacli("train", *keys, "run_dir=run")
    assert trained.code == 0, trained.output
    page = Page(tmp_path / "run" / "report.html")
    dense = [row[2:] for row in page.rows if row[1:2] == ["Dense"]]
    assert dense == [["5", "3,925", "0"], ["10", "60", "60"]]
    assert "3,985 parameters, of which 60 are trained" in page.text


def test_the_command_compares_runs_and_sweeps_by_what_differs(gacli, tmp_path):
    sgd = {"_target_": "keras.optimizers.SGD", "momentum": 0.9}
    adam = {"_target_": "keras.optimizers.Adam"}
    make_run(tmp_path / "alone", 0.3, config={"optimizer": sgd})
    make_run(tmp_path / "sweep" / "0", 0.2, config={"optimizer": adam})
    make_run(tmp_path / "sweep" / "1", 0.1, config={"optimizer": adam, "seed": 1})

    finished = gacli("report", "alone", "sweep", "sweep/1")

    assert finished.code == 0, finished.output
    page = Page(tmp_path / finished.output.strip())
    assert page.rows[0][5:9] == ["val_accuracy", "status", "optimizer", "seed"]
    assert page.column("run") == ["sweep/1", "sweep/0", "alone"]
    assert page.column("optimizer") == ["Adam", "Adam", "SGD"]

    assert gacli("report", "sweep", "--direction", "max", "-o", "new/page.html").code == 0
    assert Page(tmp_path / "new" / "page.html").column("run") == ["0", "1"]
    assert gacli("report", "alone").output.strip() == "alone/report.html"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["empty"], "empty holds no run"),
        (["run", "--metric", "val_acuracy"], "Did you mean 'val_accuracy'?"),
        (["run", "-o", "run/config.yaml"], "must name an .html file"),
        (["run", "-o", "run/config.yaml/page.html"], "Cannot write run/config.yaml/page.html"),
        (["run", "damaged"], "Cannot read damaged/result.json"),
    ],
)
def test_the_command_explains_bad_input(gacli, tmp_path, arguments, message):
    make_run(tmp_path / "run")
    make_run(tmp_path / "damaged").result.write_text("{")
    (tmp_path / "empty").mkdir()
    finished = gacli("report", *arguments)
    assert finished.code == 2 and message in " ".join(finished.output.split())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_paints_each_run_in_its_colour(tmp_path):
    folders = [make_run(tmp_path / name, score) for name, score in {"a": 0.2, "b": 0.9}.items()]
    write_comparison(folders, tmp_path / "report.html")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--window-size=1300,900",
        "--screenshot=page.png",
        "--user-data-dir=profile",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    page = (tmp_path / "report.html").as_uri()
    subprocess.run(["chromium", *flags, page], cwd=tmp_path, check=True, capture_output=True)

    below_the_table = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"), int)[220:]
    for colour in [(0x3B, 0x6F, 0xE0), (0xEE, 0x7D, 0x1F)]:
        assert (np.abs(below_the_table - colour).max(axis=-1) < 70).sum() > 300


def test_runs_from_python_differ_in_their_inputs_only_by_content(tmp_path):
    def run(name, data):
        inputs = tmp_path / name / "python_inputs"
        keys = {
            "model": {"path": f"{inputs}/model-1.keras"},
            "dataset": {"path": f"{inputs}/{data}"},
        }
        return make_run(tmp_path / name, config=keys)

    write_comparison([run("a", "data-1.npz"), run("b", "data-2.npz")], tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "model.path" not in page.rows[0]
    assert page.column("dataset.path") == ["python_inputs/data-1.npz", "python_inputs/data-2.npz"]


def test_a_score_stands_beside_its_baseline_and_its_start(tmp_path):
    baseline = {"predictor": "the commonest class", "metrics": {"val_accuracy": 0.25}}
    folder = make_run(tmp_path / "run", baseline=baseline, initial_metrics={"val_accuracy": 0.125})
    write_run_report(folder)
    text = Page(folder.report).text
    assert re.search(r"val_accuracy0.5000\s*before training 0.1250\s*baseline 0.2500", text)
    assert "Baseline: the commonest class." in text


def test_no_page_shows_a_password(tmp_path):
    folders = [
        make_run(tmp_path / name, config={"source": uri}, error=f"Cannot open {uri}")
        for name, uri in (("a", "ftp://me:hunter2@a/b"), ("b", "ftp://me:hunter2@c/d"))
    ]
    write_run_report(folders[0])
    write_comparison(folders, tmp_path / "page.html")
    for page in (folders[0].report, tmp_path / "page.html"):
        assert "me:***@a" in page.read_text() and "hunter2" not in page.read_text()
