"""Pages, tables, metrics and the terminal. Users' text stays text in each."""

import csv
import io
import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser

import polars as pl
import pytest

from support.analyzers import document, keepstep, refusal
from support.dumps import dump, row
from support.joblogs import EXIT, Output

NAME = '=cmd("x")</td><script>alert(1)</script>\x1b[2J\x1b]0;t\x07[bold]\\"} 9\u202e'
SACCT = dump(row(7, "FAILED", 0, 400, name=NAME), row(7, "COMPLETED", 500, 2400, name=NAME))
SAMPLE = re.compile(r'keepstep_\w+(?:\{(?:\w+="(?:[^"\\\n]|\\["\\])*",?)+\})? [0-9.e+-]+')


@pytest.fixture
def sources(tmp_path):
    log = Output().start().train(100).save().train(150)
    log.say("ValueError: {text}", text=NAME).wait(10).say(EXIT).wait(100)
    path = log.start(100).train(1000).finish().write(tmp_path / "<b>x-7.out")
    (tmp_path / "sacct").write_bytes(SACCT)
    return ["--log", path, "--sacct", tmp_path / "sacct", "--timezone=UTC"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def classes(self, tag):
        return [attrs.get("class") for name, attrs in self.tags if name == tag]


@pytest.mark.parametrize("command", ["report", "history", "advise"])
def test_a_page_is_self_contained_and_runs_nothing(command, sources):
    page = Page(keepstep(command, *sources, "--html", "-").out)
    assert page.classes("svg")
    assert not {name for name, _ in page.tags} & {"script", "link", "img", "iframe"}
    assert not any({"src", "href"} & set(attrs) for _, attrs in page.tags)
    assert command == "advise" or "=cmd(" in page.text


def test_the_report_draws_attempts_rollbacks_and_parts(sources, tmp_path):
    result = keepstep("report", *sources, "--html", tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    assert "Goodput" in result.out
    assert {"useful", "startup", "rework", "requeue"} <= set(page.classes("rect"))
    lines = [style.split()[1] for style in page.classes("polyline")]
    assert lines == ["useful", "rework", "rollback", "useful"]
    assert "<script>alert(1)</script>" in page.text
    assert f"{document('report', *sources)['goodput']:.1%}" in page.text


def test_a_page_of_thousands_of_restarts_stays_small():
    log = Output(total=10**6)
    for _ in range(1500):
        log.start(log.step).train(log.step + 3).save().kill().wait(60)
    assert (
        len(keepstep("report", "--log=-", "--no-sacct", "--html=-", stdin=log.text).out) < 500_000
    )


@pytest.mark.parametrize("command", ["report", "history"])
def test_the_terminal_gets_no_control_from_a_name(command, sources):
    for flags in ([], ["--json"]):
        out = keepstep(command, *sources, *flags).out
        assert "=cmd(" in out
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f\u202e]", out)


def test_csv_holds_no_formula_and_parquet_keeps_names_whole(sources, tmp_path):
    out = keepstep("history", *sources, "--csv=-", "--parquet", tmp_path / "h.parquet").out
    first, _ = csv.DictReader(io.StringIO(out))
    assert (first["name"][:6], first["start"]) == ("'=cmd(", "2026-01-01T00:00:00+00:00")
    table = pl.read_parquet(tmp_path / "h.parquet")
    assert table.select("name", "gpus", "cause").row(0) == (NAME, 16, "crash")


def test_the_ledger_as_a_table_leaves_unknowns_empty(sources):
    rows = csv.DictReader(io.StringIO(keepstep("report", *sources, "--csv=-").out))
    seconds = {row["part"]: float(row["seconds"]) if row["seconds"] else None for row in rows}
    assert seconds == document("report", *sources)["seconds"]
    assert seconds["straggler"] is None


@pytest.mark.parametrize("command", ["report", "history"])
def test_metrics_are_well_formed(command):
    text = SACCT + row(8, "FAILED", 0, 9, name="a").encode()
    lines = keepstep(command, "--sacct=-", "--prometheus=-", stdin=text).out.splitlines()
    samples = [line for line in lines if not line.startswith("# ")]
    assert len({line.rpartition(" ")[0] for line in samples}) == len(samples) > 3
    assert all(map(SAMPLE.fullmatch, samples))
    assert not any("goodput" in line for line in lines)  # unknown, so not zero


def test_metrics_carry_the_goodput(sources):
    goodput = document("report", *sources)["goodput"]
    out = keepstep("report", *sources, "--prometheus=-").out
    assert f'keepstep_goodput_ratio{{run="<b>x-7"}} {goodput}\n' in out


def test_outputs_that_would_lose_something_are_refused(sources, tmp_path):
    assert "would overwrite" in refusal("report", *sources, "--csv", tmp_path / "sacct")
    assert "no folder" in refusal("report", *sources, "--html", tmp_path / "no" / "r.html")
    assert "standard output" in refusal("report", *sources, "--csv=-", "--json")
    assert (tmp_path / "sacct").read_bytes() == SACCT


def test_progress_goes_to_a_terminal_on_long_inputs(sources):
    ours, theirs = pty.openpty()
    code = (
        "from keepstep.analyze.output import terminal; terminal._QUIET_S = 0\n"
        "from keepstep.cli.main import main; main()"
    )
    argv = [sys.executable, "-c", code, "report", *sources, "--json"]
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=theirs, check=True)
    shown = os.read(ours, 10_000)
    os.close(ours)
    os.close(theirs)
    assert b"reading " in shown
    assert done.stdout.startswith(b"{")


def test_help_loads_no_heavy_library():
    code = (
        "import sys, keepstep.cli.advise, keepstep.cli.history\n"
        "print({'numpy', 'polars', 'scipy', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
