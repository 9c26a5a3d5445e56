"""`rvfs report`."""

import base64
import json
import shutil
from html.parser import HTMLParser

import jax
import numpy as np
import pytest

from rvfs_jax.cli import main
from rvfs_jax.report import plots
from rvfs_jax.run.folder import read_runs
from rvfs_jax.run.training import train_seeds
from toy_algorithm import Bandits, HillClimb

MARKUP = '_<b title="x">$\\oops$ & co'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    return folder, train_seeds(jax.random.split(jax.random.key(0)), Bandits(), HillClimb(), run_dir=folder)


def test_one_page_holds_the_plots_and_users_text_stays_text(seeds, tmp_path):
    folder, _ = seeds
    odd = shutil.copytree(folder / "seed-0", tmp_path / MARKUP)
    result = json.loads((odd / "result.json").read_text())
    (odd / "result.json").write_text(json.dumps({**result, "warnings": ["<script>alert(1)</script>"]}))
    rows = [row | {"core_pairs": [1] * 3, "widths": [0.5] * 3} for row in read_runs(odd)[0].rounds]
    (odd / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert main(["report", str(folder), str(odd), "--out", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    assert MARKUP in page.text and "<script>" in page.text and "seed-1" in page.text
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [
        attrs["src"].removeprefix("data:image/png;base64,") for _, attrs in page.tags if "src" in attrs
    ]
    files = [tmp_path / f"page-{name}.png" for name in ("returns", "layers", "phases", "planner")]
    assert [base64.b64decode(source) for source in sources] == [file.read_bytes() for file in files]


def test_the_mean_line_is_the_mean_of_the_seeds(seeds):
    folder, results = seeds
    lines = plots.returns({"toy": read_runs(folder)}).axes[0].lines
    steps, means = max(lines, key=lambda line: line.get_linewidth()).get_data()
    curves = [[row["return_mean"] for row in run.rounds] for run in results]
    np.testing.assert_array_equal(steps, np.arange(48, 313, 24))
    np.testing.assert_allclose(means, np.mean(curves, 0))


def test_a_run_with_nothing_to_plot_still_gets_a_page(seeds, tmp_path):
    shutil.copy(seeds[0] / "seed-0" / "run.json", tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert "unfinished" in Page(tmp_path / "report" / "report.html").text
