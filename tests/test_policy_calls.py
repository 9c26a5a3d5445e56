"""What a policy takes: leaves by name, and an error or a stated rule for what makes no sense."""

import collections
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Shelf:
    """The right action is the stock. The observation's keys are not sorted."""

    horizon, num_actions = 2, 3

    def init(self, key):
        return jax.random.randint(key, (2,), 0, 3)

    def step(self, key, state, action):
        return self.init(key), action == state[0]

    def observe(self, state):
        return collections.OrderedDict(stock=1.0 * state[0], price=1.0 * state[1])


def by_stock(obs, layer, legal=None):
    return obs["stock"].astype(jnp.int32)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    rvfs.save(path := tmp_path_factory.mktemp("calls") / "policy", rvfs.clone(KEY, Shelf(), by_stock))
    return rvfs.load(path)


def exported(path, policy, example):
    rvfs.export(path, policy, example)
    return jax.export.deserialize(bytearray(path.read_bytes())).call


def test_leaves_go_by_name(policy, tmp_path):
    stock, price = np.float32(2), np.float32(1)
    Row = collections.namedtuple("Row", "price stock")
    forms = [
        {"price": price, "stock": stock},
        collections.OrderedDict(price=price, stock=stock),
        Row(price, stock),
    ]
    stored = rvfs.load(Path(__file__).parent / "data/policy-v3/names.safetensors")
    for form in (*forms, (stock, price)):
        assert policy(form, 0) == jax.jit(policy)(form, 0) == stored(form, 0) == 2
    rest = np.int32(0), np.ones(3, bool)
    assert exported(tmp_path / "a", policy, forms[0])(forms[0], *rest) == 2
    assert exported(tmp_path / "b", policy, forms[1])([price, stock], *rest) == 2
    with pytest.raises(ValueError, match="lacks 'price' and has the unknown 'cost'"):
        policy({"stock": stock, "cost": price}, 0)
    with pytest.raises(ValueError, match="lacks 'price'"):
        rvfs.export(tmp_path / "c", policy, {"stock": stock})


SEEN = {"stock": np.float32(2), "price": np.float32(0)}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        *(
            ((SEEN, layer), "layer must be from 0 to 1")
            for layer in (2, np.int64(-1), jnp.int32(2), 0.5, None)
        ),
        ((SEEN, np.zeros(2, int)), "layer must be one number"),
        ((SEEN | {"price": np.nan}, 0), r"observation\['price'\] holds a NaN"),
        ((SEEN, 0, [False] * 3), "legal allows no action"),
    ],
)
def test_what_makes_no_sense_is_refused(policy, call, cause):
    with pytest.raises(ValueError, match=cause):
        policy(*call)


def test_traced_calls_follow_the_stated_rule(tmp_path):
    policy = rvfs.clone(KEY, Shelf(), lambda obs, layer, legal=None: 1 + layer, episodes=4)
    for act in (jax.jit(policy), exported(tmp_path / "program", policy, SEEN)):
        every = np.ones(3, bool)
        assert [int(act(SEEN, np.int32(layer), every)) for layer in (-1, 0, 1, 9)] == [1, 1, 2, 2]
        assert act(SEEN, np.int32(0), ~every) == 0
        assert act(SEEN | {"stock": np.float32("nan")}, np.int32(0), np.arange(3) == 2) == 2


@pytest.mark.parametrize("count", [2, 3])  # 2 is the horizon too
def test_a_batch_of_policies_is_named(policy, count):
    learner = rvfs.learner(Shelf(), rvfs.Stream(), max_steps=10_000)
    for one in (policy, learner.policy(learner.init(KEY))):
        batch = jax.tree.map(lambda x: jnp.stack([x] * count), one)
        with pytest.raises(ValueError, match="batch of policies"):
            batch(SEEN, 0)
        assert jax.vmap(lambda x: x(SEEN, 0))(batch).shape == (count,)


@dataclasses.dataclass(frozen=True)
class Queues:
    """Eight real lengths. Joining the shortest costs least."""

    horizon, num_actions = 3, 8

    def init(self, key):
        return jax.random.uniform(key, (8,))

    def step(self, key, state, action):
        return self.init(key), -state[action]

    def observe(self, state):
        return state


def test_a_clone_takes_a_class_that_suits_and_says_if_it_is_still_astray():
    def shortest(obs, layer, legal=None):
        return obs.argmin()

    with pytest.warns(UserWarning, match=r"\(Nearest\) departs from the expert in \d+%"):
        near = rvfs.clone(KEY, Queues(), shortest, rvfs.policies.Nearest())
    with pytest.warns(UserWarning, match="departs"):
        chosen = rvfs.clone(KEY, Queues(), shortest)
    costs = [-rvfs.evaluate(KEY, Queues(), x, 4000).mean for x in (near, chosen)]
    assert costs[1] < 1.2 * 3 / 9 < costs[0]  # The least of eight uniform numbers has mean 1 / 9.


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg", "threefry2x32"])
def test_every_kind_of_key_shares_its_luck(kind):
    env, key = rvfs_envs.make("put"), jax.random.key(0, impl=kind)
    states = jax.tree.map(lambda x: jnp.stack([x] * 6), env.init(key))
    drawn = rvfs.kernels.draw_shared(key, env, states, jnp.zeros(6, int), jnp.arange(6) // 2)
    prices = np.asarray(drawn.observation).reshape(3, 2)
    assert (prices[:, 0] == prices[:, 1]).all() and len(set(prices[:, 0])) == 3


def test_an_integer_for_a_key_gets_one_message():
    env = Shelf()
    state, learner = env.init(KEY), rvfs.learner(env, rvfs.Stream(), max_steps=10_000)
    sweep = rvfs.learner(env, rvfs.RVFS(schedule="sweep", values=rvfs.values.Nearest()), max_steps=10**6)
    for call in (
        learner.init,
        sweep.init,
        lambda key: learner.step(key, learner.init(KEY)),
        lambda key: rvfs.rollout(key, env, by_stock),
        lambda key: rvfs.clone(key, env, by_stock),
        lambda key: rvfs.backup(key, env, lambda obs: 0.0, state, 1),
        lambda key: rvfs.kernels.search(key, env, state),
    ):
        with pytest.raises(ValueError, match=r"must be one key, such as jax.random.key\(0\)"):
            call(0)
