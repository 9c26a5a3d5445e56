"""Imports run one way: a part of the package may import only the lines above its own."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "rvfs_jax"
LINES = [
    "pytrees programs reaching backend compiling callbacks scores ledger actions protocol",
    "checks rules features encoding networks neighbours members stages history windows",
    "kernels values policies",
    "learners",
    "driver",
    "probe",
    "auto",
    "compat",
    "run",
    "studies report theory",
    "cli _public __init__ __main__",
]
PLACES = {part: place for place, line in enumerate(LINES) for part in line.split()}
BARRED = {"driver": {"learners"}, "compat": {"learners", "driver", "probe", "auto"}}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")})
)
def test_a_part_imports_only_what_lies_above_it(part):
    paths = [PACKAGE / part] if part.endswith(".py") else list((PACKAGE / part).rglob("*.py"))
    own = part.removesuffix(".py")
    used = {name.split(".")[1] for path in paths for name in imported(path) if name.startswith("rvfs_jax.")}
    assert {other for other in used if PLACES[other] > PLACES[own] or other in BARRED.get(own, ())} == set()
