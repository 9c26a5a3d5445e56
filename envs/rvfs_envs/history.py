"""Any simulator, with its last few observations and actions in view."""

from typing import Any

import jax

from rvfs_envs import _checks as check


def with_history(env: Any, n: int) -> Any:
    """`env`, with an observation that holds its last `n` observations and actions.

    A policy that is trained on it keeps that window itself, in its carry. So call it by `initial_carry` and
    `step` on the observations of `env`, and score it on either.

    Raises:
        ValueError: if `env` breaks the protocol, or the window would be past the limit of an observation.
    """
    # Here, since the rest of this package does without `rvfs_jax`.
    from rvfs_envs._windowed import WithHistory
    from rvfs_jax.checks import MAX_OBSERVATION, check_shapes
    from rvfs_jax.protocol import actions_of, as_arrays

    n = check.integer("The length of a history", n)
    if isinstance(env, WithHistory):
        raise ValueError("This environment has a history already. Give the one inside it a longer one.")
    check_shapes(key := jax.random.key(0), env)
    observation = jax.eval_shape(lambda: as_arrays(env.observe(as_arrays(env.init(key)))))
    entries = n * (sum(leaf.size for leaf in jax.tree.leaves(observation)) + actions_of(env).encoded_size + 1)
    if entries > MAX_OBSERVATION:
        raise ValueError(
            f"A history of {n:,} would have {entries:,} entries, past the limit of {MAX_OBSERVATION:,}. "
            "Shorten it, or use Stream(recurrent=True) (--recurrent)."
        )
    return WithHistory(env, n)
