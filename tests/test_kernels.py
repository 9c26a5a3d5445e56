import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.kernels import batches
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle
from small_envs import Counted, Fork, KeepsPaying, Wrapper

KEY = jax.random.key(0)


def first_action(obs, layer, legal=None):
    return 0


def test_backup_is_unbiased_and_its_error_falls_as_one_over_root_n():
    env = rvfs_envs.make("random-mdp", horizon=3, num_states=6, num_actions=3)
    values, state = np.linspace(-2, 3, 6, dtype=np.float32), env.init(KEY)
    exact = env.rewards[0, state.latent] + env.transitions[0, state.latent] @ values
    sizes, errors, repeats = [4, 32, 256], [], 1000
    for n in sizes:
        estimate = jax.vmap(lambda k, n=n: rvfs.backup(k, env, lambda s: jnp.asarray(values)[s], state, n))
        found = np.asarray(jax.jit(estimate)(jax.random.split(jax.random.key(n), repeats)), np.float64)
        assert (np.abs(found.mean(0) - exact) < 4 * found.std(0) / repeats**0.5).all()
        errors.append(np.sqrt(((found - exact) ** 2).mean()))
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.03)


def test_backup_takes_the_mean_over_outcomes_and_not_the_luckiest():
    env = Fork()
    found = rvfs.backup(KEY, env, env.value, env.init(KEY), 10_000)
    np.testing.assert_allclose(found, [0.6, 0.5], atol=4 * 0.5 / 100)


def test_backup_in_chunks_makes_exactly_its_draws_in_bounded_memory():
    class Wide(Counted):
        def observe(self, state):
            return jnp.full(1 << 16, state)

    env, traces = Wide(Fork()), []

    def value(obs):
        traces.append(obs)
        return env.value(obs[0])

    found = np.asarray(rvfs.backup(KEY, env, value, env.init(KEY), 1000))
    np.testing.assert_allclose(found, [0.6, 0.5], atol=4 * 0.5 / 1000**0.5)
    assert found[0] == pytest.approx(0.6) and env.transitions == 2000 and len(traces) == 1
    lock = rvfs_envs.make("lock", horizon=100)
    huge = jax.jit(lambda key: rvfs.backup(key, lock, jnp.sum, lock.init(key), 10**8)).lower(KEY).compile()
    assert huge.memory_analysis().temp_size_in_bytes < 1 << 29


def test_a_terminal_state_is_worth_nothing_and_pays_nothing():
    env = KeepsPaying()
    np.testing.assert_array_equal(rvfs.backup(KEY, env, lambda obs: 100.0, env.init(KEY), 3), [1, 1])
    assert rvfs.evaluate(KEY, env, first_action, episodes=4)[:2] == (1, 0)
    episode = rvfs.rollout(KEY, env, first_action)
    np.testing.assert_array_equal(episode.rewards, [1, 0, 0, 0, 0])
    np.testing.assert_array_equal(episode.live, [True, False, False, False, False])
    np.testing.assert_array_equal(episode.states, [0, 1, 1, 1, 1])


def test_an_illegal_action_is_never_stepped_and_backs_up_to_minus_infinity():
    class Masked(Wrapper):
        def legal_actions(self, state):
            return jnp.array([False, True])

        def step(self, key, state, action):
            return state + 1, jnp.where(action == 0, jnp.nan, 2.0)

    env = Masked(KeepsPaying())
    np.testing.assert_array_equal(rvfs.backup(KEY, env, lambda obs: 0.0, env.init(KEY), 2), [-np.inf, 2])


def test_a_rollout_from_a_later_layer_takes_only_the_steps_that_are_left():
    env = Counted(rvfs_envs.make("lock", horizon=5))
    episode = jax.block_until_ready(rvfs.rollout(KEY, env, first_action, env.init(KEY), layer=3))
    assert env.transitions == 2
    np.testing.assert_array_equal(episode.live, [False, False, False, True, True])


def _kernels(env):
    linear = rvfs.values.Linear()
    seen = jax.vmap(lambda k: linear.features(env.observe(env.init(k))))(jax.random.split(KEY, 12))
    params = linear.fit(KEY, rvfs.values.Regression.of(seen[None], seen[None, :, 0]))

    def expert(obs, layer, legal=None):
        return (obs[1] > 0).astype(jnp.int32) + layer

    def two(state):
        return jax.tree.map(lambda x: jnp.stack([x, x]), state)

    return {
        "draw": lambda k, s: rvfs.draw(k, env, two(s), jnp.array([0, 1]), 3),
        "backup": lambda k, s: rvfs.backup(k, env, jnp.sum, s, 3),
        "rollout": lambda k, s: rvfs.rollout(k, env, expert, s),
        "confidence_width": lambda k, s: rvfs.confidence_width(k, env, linear, params, s, 3),
        "core_set": lambda k, s: rvfs.CoreSet.empty(s, 3).add(
            two(s), jnp.array([4, 5]), jax.random.bernoulli(k, shape=(2,))
        ),
        "clone": lambda k, s: rvfs.clone(k, env, expert, episodes=4).params,
    }


@pytest.mark.parametrize("name", ["draw", "backup", "rollout", "confidence_width", "core_set", "clone"])
def test_a_kernel_under_jit_and_vmap_equals_a_loop_and_traces_once(name):
    env = rvfs_envs.make("lock", horizon=3)
    kernel, keys = _kernels(env)[name], jax.random.split(KEY, 3)
    states = jax.vmap(env.init)(keys)
    chex.clear_trace_counter()
    batched = jax.jit(jax.vmap(chex.assert_max_traces(kernel, n=1)))
    batched(keys[::-1], states)
    single = jax.jit(kernel)
    loop = [single(keys[i], jax.tree.map(lambda x, i=i: x[i], states)) for i in range(3)]
    chex.assert_trees_all_close(
        batched(keys, states), jax.tree.map(lambda *x: jnp.stack(x), *loop), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("offers", [[4, 4, 4], [12]])
def test_a_core_set_keeps_its_first_pairs_and_says_that_it_overflowed(offers):
    core, offered = rvfs.CoreSet.empty(jnp.int32(-1), 10), 0
    for count in offers:
        assert not core.overflowed
        pairs = jnp.arange(offered, offered + count, dtype=jnp.int32)
        core, offered = core.add(pairs, pairs + 100), offered + count
    assert core.size == 10 and core.overflowed and core.mask.all()
    np.testing.assert_array_equal(core.states, np.arange(10))
    np.testing.assert_array_equal(core.actions, np.arange(10) + 100)


def test_a_clone_of_the_optimal_table_is_optimal():
    env = rvfs_envs.make("random-mdp", horizon=4, num_states=5)
    table = jnp.asarray(env.solve().greedy)
    policy = rvfs.clone(KEY, env, lambda obs, layer, legal=None: table[layer, obs], episodes=512)
    score = rvfs.evaluate(KEY, env, policy, episodes=4000)
    assert abs(score.mean - env.optimal_return) < 4 * score.stderr


def test_sample_sums_the_draws_that_were_asked_for_and_no_padding():
    sim, family = Simulator.of(KeepsPaying()), rvfs.values.Nearest()
    params = family.fit(KEY, rvfs.values.Regression.of(jnp.zeros((1, 1, 2)), jnp.zeros((1, 1))))
    pairs, states = jnp.array([3, 0, 0, 0]), jnp.zeros(2, int)
    sums, _ = batches.sample(KEY, sim, Bundle(family), params, 0, states, pairs, 2, 6, 11, jnp.zeros(2), 16)
    sizes = np.bincount(np.arange(6, 17) % batches.GROUPS)
    np.testing.assert_array_equal(sums, [sizes, 0 * sizes, 0 * sizes, sizes])
    np.testing.assert_array_equal(batches.group_sizes(6, 11), sizes)


def _lowered(function, *args, platform):
    return jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_public_kernel_lowers_for_an_accelerator(platform):
    env = rvfs_envs.make("lock", horizon=3)
    for name, kernel in _kernels(env).items():
        assert "func.func public @main" in _lowered(kernel, KEY, env.init(KEY), platform=platform), name


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["Linear", "Nearest", "Neural"])
def test_the_sweep_lowers_for_an_accelerator_with_widths_in_full_precision(name, platform):
    family = getattr(rvfs.values, name)()
    sim, values = Simulator.of(rvfs_envs.make("lock", horizon=20)), Bundle(family)
    shape = batches.Shape(rows=40, draws=8, chunk=10, states=True, prints=True)

    def learn(key, features, live):
        candidates = rvfs.values.base.Candidates(features.reshape(40, 8, -1), live.reshape(40, 8))
        data = rvfs.values.Regression.of(candidates.features[:2], jnp.ones((2, 8)))
        params = family.fit(key, data._replace(frame=family.select(key, candidates, 4, 4, None).frame))
        return (
            params,
            batches.widths(values, params, features, live, 40, 1.0, shape),
            batches.predict(values, params, features, 9, 8),
        )

    def sweep(key):
        states, _ = batches.starts(key, sim, 4)
        draws = batches.expand(key, sim, values, 0, states, jnp.arange(40), 40, False, shape)
        params, *rest = learn(key, draws.features, draws.live)
        sums = batches.sample(key, sim, values, params, 0, states, jnp.arange(40), 40, 0, 2, jnp.zeros(4), 16)
        return (
            rest,
            sums,
            batches.advance(key, sim, states, jnp.zeros(4, int)),
            batches.begin(key, sim, values, shape),
        )

    assert "func.func public @main" in _lowered(sweep, KEY, platform=platform)
    if name != "Neural":  # A network's own layers may round; a width's algebra may not.
        text = _lowered(learn, KEY, jnp.zeros((320, 32)), jnp.ones(320, bool), platform=platform)
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)
