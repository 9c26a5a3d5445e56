"""The examples in the README, the docs and the docstrings run, and the links lead somewhere."""

import doctest
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [p for p in sorted(ROOT.glob("rvfs_jax/**/*.py")) if ">>> " in p.read_text("utf-8")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, checkout):
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


def test_the_readme_commands_train_and_report(checkout):
    commands = re.findall(
        r"\brvfs ((?:train|check|evaluate|report|scale) [^&#\n]*)", "".join(blocks(PAGES[0], "sh"))
    )
    assert len(commands) >= 4
    for command in commands:
        subprocess.run([sys.executable, "-m", "rvfs_jax", *shlex.split(command)], check=True)
    assert json.loads(Path("runs/lock/result.json").read_text())["return_mean"] >= 0.95
    assert Path("runs/shop/report/report.html").exists() and Path("runs/budgets/scaling.png").exists()


@pytest.mark.parametrize("module", ["", ".kernels", ".values", ".policies"])
def test_every_public_name_is_in_the_manual(module):
    text = "".join(page.read_text("utf-8") for page in PAGES)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert set(importlib.import_module(f"rvfs_jax{module}").__all__) - words == set()


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda p: p.stem)
def test_docstring_examples(path):
    found = doctest.testmod(importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)))
    assert found.attempted and not found.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_has_each_public_name_once_and_no_other():
    packages = [
        "rvfs_jax",
        *(f"rvfs_jax.{x}" for x in ("kernels", "values", "policies", "theory")),
        "rvfs_envs",
    ]
    modules = [importlib.import_module(name) for name in packages]
    public = {f"{module.__name__}.{x}": getattr(module, x) for module in modules for x in module.__all__}
    # A function that has its module's name is given by its full path, under a heading.
    entries = re.findall(r"::: (.*)(?:\n.*heading: (\S+))?", (ROOT / "docs/reference.md").read_text("utf-8"))
    shown = [heading or path for path, heading in entries]
    assert set(shown) <= set(public)
    expected = {id(x) for x in public.values() if hasattr(x, "__qualname__")}
    assert sorted(id(public[name]) for name in shown) == sorted(expected)
