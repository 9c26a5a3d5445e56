"""A stream with memory: what it learns, what its rows remember, and the one way to call its policy."""

import dataclasses
import json

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from hiding_envs import Echoing, Recall, Wearing
from rvfs_jax.cli import main
from rvfs_jax.learners.stream.carries import Carries
from rvfs_jax.learners.stream.core import Core, Entries
from rvfs_jax.policies import memory

KEY = jax.random.key(0)
BITS = np.float32([1, 0, 0, 1, 1, 0])


def recurrent(**settings):
    return rvfs.Stream(recurrent=True, hidden=16, **settings)


def actions_on(step, carry, bits=BITS, rest=lambda layer: (np.int32(layer),)):
    actions = []
    for layer, bit in enumerate(bits):
        carry, action = step(carry, {"bit": bit}, *rest(layer))
        actions.append(int(action))
    return actions


@pytest.fixture(scope="module")
def result():
    return rvfs.train(KEY, Recall(), recurrent(temperature=0), max_steps=40_000)


def test_it_names_each_bit_one_step_late(result):
    assert rvfs.evaluate(KEY, Recall(), result.policy).mean == 6
    assert actions_on(result.policy.step, result.policy.initial_carry()) == [0, *BITS[:-1]]
    assert rvfs.rollout(KEY, Recall(), result.policy).rewards.tolist() == [1] * 6
    gain = rvfs.compare(KEY, Recall(), result.policy, lambda obs, layer, legal=None: 0)
    assert gain.mean == pytest.approx(2.5, abs=4 * gain.stderr)


def test_a_rollout_goes_on_from_a_carry(result):
    policy, state = result.policy, jnp.array([False, True])
    for bit in (0, 1):
        carry, _ = policy.step(policy.initial_carry(), {"bit": bit}, 0)
        assert rvfs.rollout(KEY, Recall(), policy, state, 1, carry=carry).actions[1] == bit
        assert policy.action_values({"bit": 0}, 1, carry=carry).argmax() == bit


def test_a_call_without_the_carry_shows_the_right_one(result):
    policy, seen = result.policy, {"bit": 1.0}
    calls = [
        lambda: policy(seen, 0),
        lambda: jax.jit(policy)(seen, 0),
        lambda: policy.action_values(seen, 0),
        lambda: policy.step((), seen, 0),
        lambda: policy.step(jnp.zeros(3), seen, 0),
        lambda: policy.step(seen, 0),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"carry, action = policy\.step\(carry, observation, layer\)"):
            call()
    with pytest.raises(ValueError, match="carry holds a NaN"):
        policy.step(policy.initial_carry() * np.nan, seen, 0)
    with pytest.raises(ValueError, match="the form that initial_carry gives"):
        rvfs.rollout(KEY, Recall(), Echoing(), carry=3.0)
    with pytest.raises(ValueError, match=r"planner\.step\(key, carry, state, layer\)"):
        result.planner(KEY, Recall().init(KEY), 0)


def test_a_policy_with_no_memory_steps_with_an_empty_carry():
    policy = rvfs.clone(KEY, Recall(), lambda obs, layer, legal=None: jnp.int32(obs["bit"]), episodes=32)
    assert policy.initial_carry() == () and policy.step((), {"bit": 1.0}, 2) == ((), 1)


def test_the_file_and_the_export_keep_the_memory(result, tmp_path):
    rvfs.save(tmp_path / "policy", result.policy)
    loaded = rvfs.load(tmp_path / "policy")
    assert actions_on(loaded.step, loaded.initial_carry()) == [0, *BITS[:-1]]
    for batch in (False, True):
        rvfs.export(tmp_path / "program", result.policy, {"bit": 0.0}, batch=batch)
        program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
        carry = np.zeros(program.in_avals[0].shape[batch:], np.float32)

        def step(*given, program=program, batch=batch):
            if not batch:
                return program.call(*given)
            return jax.tree.map(lambda x: x[0], program.call(*jax.tree.map(lambda x: x[None], given)))

        played = actions_on(step, carry, rest=lambda layer: (np.int32(layer), np.ones(2, bool)))
        assert played == [0, *BITS[:-1]]


@pytest.mark.filterwarnings("ignore:The observation hides state")
def test_lookahead_plans_with_the_memory_and_tells_it_what_was_done(result):
    assert rvfs.evaluate(KEY, Recall(), rvfs.lookahead(Recall(), result.policy, 200), 32).mean == 6
    # Told a bit that was not shown, the policy errs, and the planner corrects it from the state.
    planner = rvfs.lookahead(Recall(), result.policy, 2000)
    carry, _ = result.policy.step(planner.initial_carry(), {"bit": 0.0}, 4)
    own, wrong = result.policy.step(carry, {"bit": 0.0}, 5)
    after, action = planner.step(KEY, carry, jnp.array([False, True]), 5)
    assert (wrong, action) == (0, 1)
    np.testing.assert_allclose(after, [*own[:-3], 0, 1, 1], atol=1e-6)


class Torso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(4)(obs["bit"][None])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Recall("masked"), {"network": Torso()}),
        (Recall("parts"), {}),
        (Recall("real"), {}),
        (Recall(horizon=None), {}),
    ],
    ids=["a mask and a network", "parts", "real", "no end"],
)
def test_every_kind_of_task_is_learnt(env, settings, tmp_path):
    stream = recurrent(temperature=0, **settings)
    rvfs.save(tmp_path / "policy", rvfs.train(KEY, env, stream, max_steps=60_000).policy)
    score = rvfs.evaluate(KEY, env, rvfs.load(tmp_path / "policy", like=stream), 32)
    assert score.mean == pytest.approx(env.horizon or 1, rel=0.01)


def test_it_comes_near_the_exact_filter():
    env = Wearing()
    policy = rvfs.train(KEY, env, recurrent(), max_steps=400_000).policy
    score = rvfs.evaluate(KEY, env, policy, 20_000)
    assert 0.98 * env.optimum() < score.mean < env.optimum() + 4 * score.stderr


def test_resets_teach_it_a_cue_whose_reward_chance_never_finds():
    env = rvfs_envs.make("t-maze", corridor=40)
    scores = [
        rvfs.evaluate(KEY, env, rvfs.train(KEY, env, stream, max_steps=300_000).policy).mean
        for stream in (recurrent(), recurrent(search=False, shared_key=False))
    ]
    assert scores[0] > 0.95 and scores[1] < 0.05


@dataclasses.dataclass(frozen=True)
class Diary:
    """The state holds the episode so far, so the memory that it should bring can be worked out again."""

    horizon, num_actions = 40, 3

    def init(self, key):
        return jnp.int32(0), jax.random.normal(key, (self.horizon + 1,)), jnp.zeros(self.horizon, jnp.int32)

    def step(self, key, state, action):
        layer, readings, actions = state
        return (layer + 1, readings, actions.at[layer].set(action)), (action == layer % 3) * 1.0

    def observe(self, state):
        return state[1][state[0]]


class Summing:
    def initial_carry(self):
        return 0

    def step(self, carry, observation, layer):
        return carry + observation, 0


def test_every_row_path_and_restart_has_the_memory_of_its_own_past():
    stream = recurrent(num_envs=64, beam=8, search_share=0.4)
    learner = rvfs.learner(Diary(), stream, max_steps=40_000, baseline=Summing())
    state = learner.init(KEY)
    state, _ = learner.step(KEY, state)  # It gives the inputs their scales.
    model = state.model
    state = learner.init(KEY)._replace(model=model)
    for key in jax.random.split(KEY, 10):
        state = learner.step(key, state)[0]._replace(model=model)
    actor = learner.actor

    def replay(diary):
        length, readings, actions = diary

        def step(layer, carry):
            heads = actor.heads(model.params, readings[layer], layer, jnp.ones(3, bool), carry)
            return actor.next_carry(heads.memory, actions[layer])

        total = jnp.where(jnp.arange(len(readings)) < length, readings, 0).sum()
        return Carries(jax.lax.fori_loop(0, length, step, actor.initial_carry()), total)

    shard = state.shards
    assert shard.paths.size >= 40 and shard.far.size > 0 and not shard.batch.rows.fresh.all()
    for held in (shard.batch.rows, shard.waiting, shard.paths.entries, shard.far.entries):
        chex.assert_trees_all_close(held.carries, jax.vmap(replay)(held.state), atol=2e-3)


def test_sequences_of_paths_begin_at_a_start_and_break_where_a_path_does():
    layers = jnp.array([0, 1, 2, 0, 1, 0, 1, 2, 3, 4])
    entries = Entries(jnp.arange(10), Carries(None, ()), layers, layers, jnp.zeros(10))
    core = Core.empty(jnp.int32(0), Carries(None, ()), jnp.int32(0), 32).add(entries, layers >= 0)
    found, follows = core.sequences(KEY, 64, 8)
    assert set(found.state[0].tolist()) == {0, 3, 5}
    np.testing.assert_array_equal(follows, found.layer > 0)


def test_along_a_sequence_the_network_gives_what_its_steps_do(result):
    actor, params, legal = result.policy.family.value, result.policy.params, jnp.ones(2, bool)
    carries, values = [actor.initial_carry()], []
    for layer, bit in enumerate(BITS):
        heads = actor.heads(params, {"bit": jnp.float32(bit)}, layer, legal, carries[-1])
        carries.append(actor.next_carry(heads.memory, jnp.int32(layer % 2)))
        values.append(heads.value)
    follows = np.array([0, 1, 1, 0, 1, 1], bool)
    stored = jnp.stack(carries[:-1]).at[follows, : actor.memory_width].set(7)  # which it must not read
    found = actor.along(params, {"bit": BITS}, jnp.arange(6), np.ones((6, 2), bool), stored, follows[:, None])
    np.testing.assert_allclose(found.value, values, rtol=2e-3)


def test_the_gradient_through_time_is_that_of_the_steps():
    weights = memory.init(KEY, 5, 4, 10)
    inputs, carries = (jax.random.normal(KEY, (7, 2, size)).at[..., -1].set(1) for size in (5, 6))
    follows = np.arange(14).reshape(7, 2) % 5 > 1

    def by_steps(weights, carries, inputs, follows):
        states = [carries[0, :, :4]]
        for carry, x, goes_on in zip(carries, inputs, follows, strict=True):
            carry = carry.at[:, :4].set(jnp.where(goes_on[:, None], states[-1], carry[:, :4]))
            states.append(jax.vmap(memory.step, (None, 0, 0))(weights, carry, x))
        return jnp.stack(states[1:])

    def gradient(unroll):
        return jax.grad(lambda w, x: jnp.sin(unroll(w, carries, x, follows)).sum(), (0, 1))(weights, inputs)

    with jax.default_matmul_precision("highest"):
        chex.assert_trees_all_close(gradient(memory.unroll), gradient(by_steps), atol=1e-5)


def test_its_steps_are_counted_exactly_and_seeds_run_as_one_program():
    learner = rvfs.learner(Recall(), recurrent(), max_steps=10_000)

    def run(key):
        keys = jax.random.split(key, learner.iterations)
        return jax.lax.scan(lambda state, key: learner.step(key, state), learner.init(key), keys)[1]

    infos = jax.jit(jax.vmap(run))(jax.random.split(KEY))
    assert 9000 < infos.simulator_steps[0].sum() <= 10_000 and infos.loss[0, -1] != infos.loss[1, -1]


def test_the_commands_take_it(tmp_path, capsys):
    out, name = tmp_path / "run", f"{__file__.replace('test_memory', 'hiding_envs')}:Recall"
    train = ["train", name, "--recurrent", "--hidden", "16", "--out", str(out), "--quiet", "--json"]
    assert main([*train, "--max-steps", "3e4"]) == 0
    assert main([*train, "--max-steps", "4e4", "--resume"]) == 0
    assert main(["report", str(out)]) == 0
    capsys.readouterr()
    assert main(["evaluate", str(out), "--lookahead", "100", "--episodes", "64", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert min(scores["return_mean"], scores["lookahead_return_mean"]) > 5.8


# A rule that keeps state


def test_a_rule_with_a_carry_is_scored_as_it_runs():
    assert rvfs.evaluate(KEY, Recall(), Echoing()).mean == 6
    assert rvfs.rollout(KEY, Recall(), Echoing()).rewards.sum() == 6
    assert rvfs.evaluate(KEY, Recall(horizon=None), Echoing(), steps=100).mean == pytest.approx(1)


def test_a_changed_first_carry_is_noticed():
    rule = Echoing()
    assert rvfs.evaluate(KEY, Recall(), rule).mean == 6
    rule.initial_carry = lambda: {"last": 1}
    assert rvfs.evaluate(KEY, Recall(), rule).mean == 5


def test_a_rule_with_a_carry_is_cloned_and_handed_back(tmp_path):
    result = rvfs.train(KEY, Recall(), recurrent(), max_steps=40_000, baseline=Echoing())
    assert not result.improved and result.baseline_score.mean == 6 and result.gain.mean > -0.1
    rvfs.save(tmp_path / "policy", result.policy)
    loaded = rvfs.load(tmp_path / "policy", like=Echoing())
    rvfs.export(tmp_path / "program", loaded, {"bit": 0.0})
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    for policy in (result.policy, loaded):
        assert actions_on(policy.step, policy.initial_carry()) == [0, *BITS[:-1]]
    played = actions_on(program.call, {"last": np.float32(0)}, rest=lambda h: (np.int32(h), np.ones(2, bool)))
    assert played == [0, *BITS[:-1]]
    with pytest.raises(ValueError, match="rule with a carry"):
        rvfs.load(tmp_path / "policy", like=lambda obs, layer, legal=None: 0)


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"step": lambda self, carry, obs, layer: 0}, r"return \(carry, action\)"),
        ({"step": lambda self, carry, obs, layer: ([1], 0)}, r"return \(carry, action\)"),
        ({"initial_carry": lambda self: {"last": jnp.zeros(1)}}, "Keep one shape"),
        (
            {"initial_carry": lambda self: {"last": 0, "before": None}},
            r"(?m)'before': None.*in place of any None\.$",
        ),
        ({"initial_carry": lambda self: Echoing()}, r"(?m)register_dataclass\.$"),
        ({"initial_carry": lambda self, key: 0}, "initial_carry failed"),
    ],
)
def test_a_broken_rule_is_told_what_to_mend(members, said):
    with pytest.raises(ValueError, match=said):
        rvfs.evaluate(KEY, Recall(), type("Broken", (Echoing,), members)())
    with pytest.raises(ValueError, match="not its class"):
        rvfs.evaluate(KEY, Recall(), Echoing)
