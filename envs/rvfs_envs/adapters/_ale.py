"""The Atari emulator, whose state and sticky actions live outside Python."""

import sys
from typing import Any

import numpy as np

CANNOT_RESTORE = (
    "This version of ale-py cannot restore this game: its snapshots leave part of the game out. "
    "Choose another game or another version."
)
_EPISODES, _FRAMES = 3, 400


def is_atari(env: Any) -> bool:
    return "ale_py" in sys.modules and isinstance(
        getattr(env, "ale", None), sys.modules["ale_py"].ALEInterface
    )


def _setting(ale: Any) -> tuple[int, int]:
    return (state := ale.cloneState()).getCurrentMode(), state.getDifficulty()


class Emulator:
    """A second emulator with the same game, mode and difficulty, and with sticky actions of ours.

    The emulator's own generator cannot be seeded between steps. As there, each frame keeps the last action
    with the chance `repeat_action_probability`, and an episode begins with no action held.
    """

    generator: np.random.Generator

    def __init__(self, env: Any, name: str) -> None:
        self._package = sys.modules["ale_py"]
        self._chance = env.ale.getFloat("repeat_action_probability")
        twin: Any = object.__new__(type(env))
        vars(twin).update(vars(env), ale=self._package.ALEInterface())
        self._ale, self._held = twin.ale, (0, 1.0)
        self._ale.setFloat("repeat_action_probability", 0.0)
        self._ale.setInt("random_seed", 0)
        self._ale.setInt("max_num_frames_per_episode", env.ale.getInt("max_num_frames_per_episode"))
        self._ale.setBool("sound_obs", env.ale.getBool("sound_obs"))
        twin.load_game()
        theirs, before = env.ale, env.ale.cloneState(include_rng=True)
        if (before.getCurrentMode(), before.getDifficulty()) != _setting(self._ale):
            self._ale.setMode(before.getCurrentMode())
            self._ale.setDifficulty(before.getDifficulty())
            self._ale.reset_game()
        self.origin = self.save()
        try:
            self._prove(theirs, name)
        finally:
            theirs.restoreState(before)

    def _prove(self, theirs: Any, name: str) -> None:
        """Play on the user's emulator, and on this one from snapshots: only no-ops, if actions stick."""
        rng, actions = np.random.default_rng(0), theirs.getMinimalActionSet()
        for _ in range(_EPISODES):
            theirs.reset_game()  # In many games it keeps a few bytes of the last episode.
            self._ale.restoreState(theirs.cloneState())
            for _ in range(_FRAMES // 20):
                action, snapshot = 0 if self._chance else int(rng.choice(actions).value), self.save()
                self.restore(self.origin)
                self._ale.act(0)
                self.restore(snapshot)
                paid = [sum(ale.act(action) for _ in range(20)) for ale in (theirs, self._ale)]
                if paid[0] != paid[1] or (theirs.getRAM() != self._ale.getRAM()).any():
                    raise ValueError(f"{name} and its adapter's emulator play differently. {CANNOT_RESTORE}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._ale, name)

    def act(self, action: Any, strength: float = 1.0) -> int:
        if not self._chance or self.generator.random() >= self._chance:
            self._held = int(getattr(action, "value", action)), float(strength)
        return int(self._ale.act(*self._held))

    def reset_game(self) -> None:
        self.restore(self.origin)
        self._ale.reset_game()

    def save(self) -> bytes:
        return np.array(self._held, np.float64).tobytes() + self._ale.cloneState().serialize()

    def restore(self, data: bytes) -> None:
        action, strength = np.frombuffer(data, np.float64, 2).tolist()
        self._held = int(action), strength
        self._ale.restoreState(self._package.ALEState(data[16:]))
