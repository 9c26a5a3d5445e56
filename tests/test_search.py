"""The search kernel, against brute force and on simulators that set traps for it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
import traps
from rvfs_jax.kernels import search
from rvfs_jax.kernels.beam import Beam, Draws, Settings
from rvfs_jax.kernels.novelty import Coordinates, Novelty, Spread
from small_envs import Counted, KeepsPaying, Offers, Tree, Wrapper

KEY = jax.random.key(0)


def searches(env, count, **settings):
    def one(key):
        return search(key, env, env.init(jax.random.fold_in(key, 1)), **settings)

    return jax.jit(lambda keys: jax.lax.map(one, keys))(jax.random.split(KEY, count))


def test_a_beam_that_holds_every_state_finds_the_optimum():
    rng = np.random.default_rng(0)
    transitions, rewards = np.eye(5)[rng.integers(5, size=(5, 3))], rng.normal(size=(5, 3))
    legal = (rng.random((5, 3)) < 0.7) | (np.arange(3) == 0)
    env = rvfs_envs.Tabular(transitions, rewards + 9 * ~legal, horizon=7, legal=legal)
    path = search(KEY, env, env.init(KEY), beam=16, surprise=jnp.inf)
    assert path.worth == pytest.approx(env.optimal_return, abs=1e-5) and path.live.all() and path.finished
    assert not path.luck.any()


def test_a_path_is_an_episode_from_its_layer_and_stops_at_an_end():
    env = rvfs_envs.make("rooms", 30, rooms=2)
    state, path = env.init(KEY), jax.jit(search, static_argnums=1)(KEY, env, env.init(KEY), 3)
    layers = np.flatnonzero(path.live)
    assert layers.tolist() == list(range(3, 3 + len(layers)))
    for h in layers:
        assert tuple(map(int, state[:2])) == (path.states.row[h], path.states.column[h])
        state, reward = env.step(KEY, state, path.actions[h])
        assert reward == path.rewards[h]
    door = int(state.doors[0])
    assert env.is_terminal(state) and len(layers) == 10 + door  # the shortest way
    assert search(KEY, KeepsPaying(), 0).rewards.tolist() == [1, 0, 0, 0, 0]
    ended = search(KEY, KeepsPaying(), 1)
    assert (ended.simulator_steps, ended.worth, ended.live.any()) == (0, 0, False)


@pytest.mark.parametrize("max_steps", [10, 90, 10**6])
def test_every_step_is_counted_within_the_limit(max_steps):
    env = counted(Tree())
    before = env.transitions
    path = jax.block_until_ready(limited(env)(max_steps))
    assert env.transitions - before == path.simulator_steps <= max_steps
    assert path.finished == (max_steps == 10**6) and (path.worth == 1) == path.finished


@functools.cache
def counted(env):
    return Counted(env)


@functools.cache
def limited(env):
    return jax.jit(lambda most: search(KEY, env, env.init(KEY), beam=64, max_steps=most))


def test_searches_side_by_side_match_single_ones_and_count_their_padding():
    env, keys = Counted(rvfs_envs.make("rooms", 40, rooms=3)), jax.random.split(KEY, 3)

    def one(key, **settings):
        return search(key, env, env.init(key), enough=0.5, **settings)

    together = jax.block_until_ready(
        jax.jit(jax.vmap(functools.partial(one, axis_name="s"), axis_name="s"))(keys)
    )
    assert together.simulator_steps.sum() == env.transitions
    alone = jax.lax.map(one, keys)
    np.testing.assert_array_equal(together.actions, alone.actions)
    assert (together.worth == 1).all() and alone.simulator_steps.sum() < together.simulator_steps.sum()


def test_masks_are_obeyed_and_luck_is_taken_away():
    paths = searches(Offers(), 64)
    assert (paths.actions < 2).all()
    # The last offer is part of the state, so only a guide's values can tell that it was luck.
    values = jnp.array([Offers.optimal_return, 0.625, 0.5, 0])

    def guide(observation, layer, legal):
        return jnp.maximum((observation["offer"] - 5000) / 100, values[jnp.minimum(layer + 1, 3)]), jnp.zeros(
            3
        )

    guided = searches(Offers(), 256, guide=guide, surprise=jnp.inf)
    clairvoyant, worth = (rvfs.Score.of(x) for x in (guided.rewards.sum(1), guided.worth))
    assert clairvoyant.mean == pytest.approx(0.75, abs=4 * clairvoyant.stderr)
    assert worth.mean < Offers.optimal_return + 2 * worth.stderr


@pytest.mark.parametrize("name", ["decoy", "bet", "wet"])
def test_no_trap_ends_the_search(name):
    env = getattr(traps, name)
    paths = searches(env, 8, beam=64, enough=0.6)
    last = paths.states[0].column[np.arange(8), paths.live.sum(1) - 1]
    assert (last == env.inner.columns - 2).all()


class Blind(Wrapper):
    """The observation says nothing. The state has a clock and noise that no action touches."""

    def init(self, key):
        return self.env.init(key), 0, jnp.zeros(20), key

    def step(self, key, state, action):
        after, reward = self.env.step(key, state[0], action)
        return (after, state[1] + 1, jax.random.normal(key, (20,)), key), reward

    def observe(self, state):
        return state[2]

    def is_terminal(self, state):
        return self.env.is_terminal(state[0])


def test_it_reads_the_state_only_if_allowed_and_says_so():
    env = Blind(rvfs_envs.make("rooms"))
    reads, looks = (searches(env, 4, beam=32, sees=sees) for sees in ("state", "observation"))
    assert reads.read_state.all() and (reads.worth == 1).all()
    assert not looks.read_state.any() and not looks.worth.any()


def test_a_guide_makes_a_path_cheaper():
    env = Tree(horizon=20)
    plain = search(KEY, env, env.init(KEY), beam=16)
    guided = search(KEY, env, env.init(KEY), beam=16, guide=lambda *_: (0.0, jnp.array([0.0, 9.0])))
    assert plain.worth < 1 == guided.worth


def test_no_action_seems_tried_because_its_state_was_met():
    met = Coordinates(jnp.arange(1, 9, dtype=jnp.uint32)[:, None], jnp.zeros((8, 0)))
    start = Coordinates.of(jnp.int32(0))
    novelty, names, _ = Novelty.around(start).meet(met, met.real, jnp.ones(8, bool))
    assert not novelty.tries(names[:, None], jnp.arange(40)).any()


def test_a_fault_is_named_and_its_draw_is_dropped():
    class Spoilt(Wrapper):
        def step(self, key, state, action):
            node, reward = self.env.step(key, state, action)
            return node, jnp.where(node == 7, jnp.nan, reward)

    path = search(KEY, Spoilt(Tree(4)), jnp.int32(1), max_steps=10**10)
    assert (path.worth, path.fault_layer, path.fault_observation[0]) == (0.5, 1, 3) and path.fault


def test_a_fault_spoils_neither_a_guide_nor_a_worth():
    class Foggy(Wrapper):
        def step(self, key, state, action):
            node, reward = self.env.step(key, state, action)
            return node, jnp.where((reward == 1) & jax.random.bernoulli(key), jnp.inf, reward)

        def observe(self, state):
            return jnp.where(state == 5, jnp.nan, state)

    paths = searches(Foggy(Tree(4)), 8, guide=lambda seen, *_: (0 * seen, jnp.zeros(2)))
    assert paths.fault.all() and paths.live.all() and ((paths.worth > 0) & (paths.worth <= 1)).all()


def test_wide_integers_and_infinite_starts_tell_states_apart():
    with jax.enable_x64():
        states = [
            (jnp.int64(n << 32), jnp.float32(x)) for n, x in ((0, jnp.inf), (1, jnp.inf), (0, 1), (0, 2))
        ]
        met = jax.tree.map(lambda *x: jnp.stack(x), *map(Coordinates.of, states))
        start = Coordinates.of(states[0])
        assert len(set(Novelty.around(start).meet(met, met.real, jnp.ones(4, bool))[1].tolist())) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"beam": 0}, "beam must"), ({"beam": 10**5}, "limit"), ({"sees": "all"}, "sees must")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        search(KEY, Tree(), 1, **settings)


def test_on_the_host_it_reads_attributes_and_not_bytes():
    pytest.importorskip("minigrid")
    env = rvfs_envs.make("gymnasium:MiniGrid-DoorKey-6x6-v0", 40)
    assert (searches(env, 2, beam=64, enough=0).worth > 0.9).all()
    turned = list(
        itertools.accumulate([0] * 4, lambda state, a: env.step(KEY, state, a)[0], initial=env.init(KEY))
    )
    first, last = (jax.jit(env.describe_state)(turned[i])[0][0] for i in (0, 4))
    assert (last - first)[first != last].tolist() == [4]  # the clock alone


def test_a_beam_of_real_actions_does_not_descend_from_its_few_extreme_states():
    class Drift(Wrapper):
        horizon, num_actions, action_bounds = 30, None, (np.float32([-1]), np.float32([1]))

        def init(self, key):
            return jnp.zeros(2)

        def step(self, key, state, action):
            return state + jnp.append(state[1], action[0]), 0.0

        def observe(self, state):
            return state

    env = Drift(Tree())
    sim = rvfs.Simulator.of(env)
    settings = Settings(width=32, hold=1, greed=0.0, enough=jnp.inf, surprise=jnp.inf)

    def layer(carry, key):
        beam, states = carry
        draws = Draws(
            coordinates=jax.vmap(Coordinates.of)(states),
            reward=jnp.zeros(32),
            value=jnp.zeros(32),
            distribution=jnp.zeros((32, 2, 1)),
            legal=jnp.ones((32, 1), bool),
            live=jnp.ones(32, bool),
            finite=jnp.ones(32, bool),
        )
        beam = beam.advance(key, sim, settings, draws)
        states = jax.vmap(env.step, (None, 0, 0))(key, states[beam.parent], beam.action)[0]
        return (beam, states), beam.parent

    start = Beam.begin(sim, Coordinates.of(jnp.zeros(2)), 0, 32), jnp.zeros((32, 2))
    parents = jax.lax.scan(layer, start, jax.random.split(KEY, 30))[1]
    assert np.mean([len(np.unique(row)) for row in parents[1:]]) > 21  # of 32


def test_the_spread_of_a_search_is_that_of_all_its_draws_at_any_scale():
    rng, scales = np.random.default_rng(0), np.float32([1e-20, 1, 1e30])
    offsets, wanted = np.float32(rng.normal(2, size=(4, 8, 3))), rng.random((4, 8)) < 0.7
    spread, reach = Spread(jnp.float32(0), jnp.zeros(3), jnp.zeros(3)), np.zeros(3, np.float32)
    for layer, mask in zip(offsets * scales, wanted, strict=True):
        reach = np.maximum(reach, np.abs(layer[mask]).max(0))
        spread = spread.including(layer, mask, reach)
    np.testing.assert_allclose(spread.mean / scales, offsets[wanted].mean(0), rtol=1e-5)
    np.testing.assert_allclose(spread.deviation / scales, offsets[wanted].std(0), rtol=1e-4)


def test_among_many_busy_coordinates_the_draw_that_moves_a_still_one_is_the_newest():
    rng, wanted = np.random.default_rng(0), jnp.ones(32, bool)
    novelty = Novelty.around(Coordinates.of(jnp.zeros(301)))
    for layer in range(6):
        reals = np.float32(np.c_[rng.standard_t(5, (32, 300)), np.zeros(32)])
        reals[7, -1] = 0.01 * (layer == 5)
        novelty, _, scores = novelty.meet(jax.vmap(Coordinates.of)(reals), jnp.zeros_like(reals), wanted)
    assert scores.argmax() == 7 and scores[7] > np.median(scores) + 2
