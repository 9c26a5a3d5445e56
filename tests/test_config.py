"""Settings from TOML files."""

from pathlib import Path

import pytest

from rvfs_jax.cli import algorithms, options
from rvfs_jax.cli.train import Options, parse

SETTINGS = """env = "lock"
horizon = 5
max-steps = 1e6
epsilon = 0.1
out = "runs/a"
json = true

[env_args]
noise = 0.2
label = "12"
"""


def parsed(tmp_path, data, *flags):
    (tmp_path / "run.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return parse(Options, "train", [*flags, "--config", str(tmp_path / "run.toml")])


@pytest.mark.parametrize("data", [SETTINGS, SETTINGS.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_gives_what_the_flags_would(tmp_path, data):
    chosen = parsed(tmp_path, data)
    assert (chosen.env, chosen.horizon, chosen.epsilon, chosen.json) == ("lock", 5, 0.1, True)
    assert (repr(chosen.max_steps), chosen.out) == ("1000000", Path("runs/a"))
    assert options.assignments("--env-arg", chosen.env_arg) == {"noise": 0.2, "label": "12"}


def test_flags_override_the_file(tmp_path):
    chosen = parsed(tmp_path, SETTINGS, "deep-sea", "--horizon", "7", "--no-json", "--env-arg", "noise=0")
    assert (chosen.env, chosen.horizon, chosen.epsilon, chosen.json) == ("deep-sea", 7, 0.1, False)
    assert options.assignments("--env-arg", chosen.env_arg) == {"noise": 0, "label": "12"}


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ("horizn = 5", "'horizn'. The nearest is 'horizon'"),
        ("Epsilon = 0.1", "The nearest is 'epsilon'"),
        ("[env_arg]\nnoise = 1", "The nearest is 'env_args'"),
        ("env_args = 1", "must be a table"),
        ('horizon = "5"', "horizon in .* must be a whole number"),
        ("horizon = 2.5", "must be a whole number"),
        ("seed = true", "must be a whole number"),
        ('schedule = "sweeep"', "must be 'sweep' or 'stream' or 'recursive'"),
        ("max_steps = 1\nmax-steps = 2", "twice"),
        ('env = "lock"\nhorizon 5', "not valid TOML.*line 2"),
        (SETTINGS.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, named):
    with pytest.raises(ValueError, match=named):
        parsed(tmp_path, data)


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "examples").glob("*.toml")), ids=str)
def test_the_examples_build(path):
    chosen = parse(Options, "train", ["--config", str(path)])
    env = options.make_env(chosen.env, chosen.horizon, options.assignments("--env-arg", chosen.env_arg))
    assert env.horizon == chosen.horizon
    assert algorithms.build(chosen, env, {}).epsilon == chosen.epsilon
