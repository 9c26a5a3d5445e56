"""The host loop of one run: budget, progress, checkpoints and the result."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.callbacks import own_errors
from rvfs_jax.checks import check_start
from rvfs_jax.compat import migration
from rvfs_jax.driver import background, baseline, chance
from rvfs_jax.driver.base import Algorithm, Info, Ledger, Outcome, OutOfStepsError, Status
from rvfs_jax.driver.scoring import SHORTFALL, Score, returned_round, score_of, shortfall
from rvfs_jax.driver.stream import LEAST_STEPS
from rvfs_jax.policies.base import Policy, Rule
from rvfs_jax.protocol import RUN_STEPS, Simulator, SimulatorError
from rvfs_jax.pytrees import storable
from rvfs_jax.run import codec, devices, final_score, identity, storage
from rvfs_jax.run.folder import BEST_POLICY, POLICY, RESULT, RunFolder
from rvfs_jax.run.progress import Progress
from rvfs_jax.run.result import Result
from rvfs_jax.run.timing import CompileClock

DEFAULT_MAX_STEPS = 50_000_000
DEFAULT_MAX_HOST_STEPS = 10_000_000
MOST_STEPS = 10**12
"""A larger budget is as good as none, and would overflow the stream's count of iterations."""

_WORK_PER_CHECKPOINT = 20
"""A large state is saved less often, so that saving takes at most one part in this many of the time."""

_SHORTEST_RUN, _RUNS = 1000, 500
"""With no end, a run that is scored in training lasts this long, or longer while the budget has this many."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What the runs of one call share."""

    env: Any
    algorithm: Algorithm
    max_steps: int | None
    memory: int
    devices: Sequence[Any]
    resume: bool
    checkpoint_seconds: float
    scores: Literal["none", "policy", "both"]  # after training: of the policy, and of the planner too
    episodes: int | None  # of the policy's; None for the usual number
    progress: Callable[[Progress], Any] | None
    callback: Callable[[int, dict[str, Any]], Any] | None
    stop: threading.Event
    baseline: Any = None


@storable
@dataclasses.dataclass
class RunState:
    """All that a checkpoint holds."""

    ledger: Ledger
    state: Any  # the algorithm's
    whole_steps: int = 0  # calls of `step` after which the run could go on
    rounds: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    compile_seconds: float = 0.0
    seconds_by_phase: dict[str, float] = dataclasses.field(default_factory=dict)
    status: Status | None = None  # set once the run has ended, which an interrupted one has not
    message: str = ""
    memory_bytes: int = 0
    random: list[Any] | None = None  # the score of random play
    judged: int = 0  # the rounds that it has been held against
    form: int = 1
    verdict: baseline.Verdict | None = None

    def stored(self) -> RunState | dict[str, Any]:
        """What a checkpoint holds. A state that is a dict is stored with no name of a class around it."""
        if not isinstance(self.state, dict):
            return self
        return {**vars(self), "ledger": vars(self.ledger), "status": self.status and str(self.status)}

    @staticmethod
    def of(stored: RunState | dict[str, Any]) -> RunState:
        if isinstance(stored, RunState):
            return stored
        status = stored["status"] and Status(stored["status"])
        return RunState(**{**stored, "ledger": Ledger(**stored["ledger"]), "status": status})


def _bytes(state: Any) -> int:
    if isinstance(state, dict | list | tuple):
        return sum(map(_bytes, state.values() if isinstance(state, dict) else state))
    return state.size * state.dtype.itemsize if isinstance(state, jax.Array | np.ndarray) else 0


class Run:
    """One key's run of a job.

    `budgets` lists each `max_steps` that the run has had, with the algorithm step from which it held.
    A step that meets the budget may leave its state half done. So when a finished run is given more,
    it is replayed under the old budget from the checkpoint before its end, up to its last whole step.
    """

    now: RunState
    sim: Simulator

    def __init__(
        self, job: Job, index: int, key: Array, path: Path | None, command: dict[str, Any] | None
    ) -> None:
        self.job, self.index, self.key, self.path, self.command = job, index, key, path, command
        self.host = bool(getattr(job.env, "host", False))
        self.usual_steps = DEFAULT_MAX_HOST_STEPS if self.host else DEFAULT_MAX_STEPS
        self.folder = RunFolder(path) if path is not None and devices.is_leader() else None
        self.budgets: list[dict[str, Any]] = [{"from_step": 0, "max_steps": job.max_steps}]
        self.baseline: Any = None
        self.clock = CompileClock()
        self.warnings: list[str] = []
        self.unwritten: set[str] = set()  # what the folder lacks because a write failed

    def __call__(self) -> Result:
        with contextlib.ExitStack() as stack:
            if len(self.job.devices) == 1:
                stack.enter_context(jax.default_device(self.job.devices[0]))
            if self.folder is not None:
                stack.callback(self.folder.close)
            stack.enter_context(self.clock)
            if jax.process_count() == 1:  # Several must stop after the same step.
                stack.callback(background.STOP.reset, background.STOP.set(self.job.stop))
            self._lap = time.perf_counter(), 0.0
            with own_errors():
                self._start()
            try:
                with own_errors():
                    self._loop()
            except Exception as error:
                if self.host or isinstance(error, SimulatorError):
                    self._rescue(error)
                raise
            return self._finish()

    def _rescue(self, error: Any) -> None:
        """Put the best policy so far on the error, and in the folder."""
        if not (self.now.rounds or self.baseline):
            return
        error.policy, place = self._outcome().policy, "this error's attribute `policy`"
        if self.folder is not None:
            with self._writing("policy"):
                storage.save(self.folder.path / POLICY, error.policy)
                place = str(self.folder.path / POLICY)
        said = f"The best policy so far is in {place}."
        if isinstance(error, SimulatorError):
            error.args = (f"{error} {said}",)
        else:
            error.add_note(said)

    def _outcome(self) -> Outcome:
        """The algorithm's, with policies that give the simulator's own actions, on one device."""
        outcome, verdict = (
            self.job.algorithm.outcome(self.now.state, self.now.ledger, self.sim),
            self.now.verdict,
        )
        if self.baseline is not None and not (verdict and verdict["improved"]):
            is_rule = isinstance(self.baseline, Policy) and isinstance(self.baseline.family.value, Rule)
            notes = (*outcome.notes, *[baseline.STORAGE] * is_rule)
            outcome = outcome._replace(policy=self.baseline, best_policy=None, planner=None, notes=notes)
        both: list[Any] = [outcome.policy, outcome.best_policy]
        policy, best = (x.acting_in(self.sim) if hasattr(x, "acting_in") else x for x in both)
        held: Any = {"policy": policy, "best_policy": best, "planner": outcome.planner}
        return outcome._replace(**(held if self.sim.mesh is None else devices.to_one_device(held)))

    def _charge(self, phase: str) -> None:
        """Book the time since the last call to `phase`, but for what went on compiling."""
        lap = time.perf_counter(), self.clock.seconds
        elapsed, compiled = lap[0] - self._lap[0], lap[1] - self._lap[1]
        self._lap, by_phase = lap, self.now.seconds_by_phase
        self.now.seconds += elapsed
        self.now.compile_seconds += compiled
        by_phase[phase] = by_phase.get(phase, 0.0) + max(elapsed - compiled, 0.0)

    def _budget(self, step: int) -> tuple[int, bool]:
        """The ledger's `max_steps` and `patient` at this step."""
        chosen = [budget["max_steps"] for budget in self.budgets if budget["from_step"] <= step][-1]
        return min(chosen or self.usual_steps, MOST_STEPS), chosen is not None

    def _fresh(self) -> RunState:
        max_steps, patient = self._budget(0)
        ledger = Ledger(jnp.asarray(self.key), max_steps, self.job.memory, patient)
        self._set_budget(ledger, 0)
        if self.baseline is not None:
            baseline.try_out(ledger, self.sim, self.baseline)
        return RunState(ledger, self.job.algorithm.init(ledger, self.sim), form=migration.FORM)

    def _set_budget(self, ledger: Ledger, step: int) -> None:
        ledger.max_steps, ledger.patient = self._budget(step)
        steps = ledger.max_steps if ledger.patient else LEAST_STEPS
        self.sim = self.sim.lasting(int(np.clip(steps // _RUNS, _SHORTEST_RUN, RUN_STEPS)))
        ledger.kept_back = 0 if self.baseline is None else baseline.kept_back(ledger.max_steps, self.sim)

    def _start(self) -> None:
        self.sim = Simulator.of(self.job.env).for_training(self.key, devices.mesh_of(self.job.devices))
        self.any_task = getattr(self.job.algorithm, "takes_any_task", False)
        self.sim = self.sim if self.any_task else self.sim.listed()
        if self.job.baseline is not None:
            self.baseline = baseline.checked(self.key, self.sim, self.job.baseline)
        self.now = self._fresh()  # Its checks come first, so that bad settings leave no folder.
        check_start(self.key, self.sim)
        if self.path is not None:
            self._open()
        self._charge("setup")

    def record(self) -> dict[str, Any]:
        """What `run.json` holds of a new run."""
        job = self.job
        return {
            "command": self.command,
            "budgets": self.budgets,
            "settings": identity.settings(
                self.key,
                job.env,
                job.algorithm,
                devices=max(len(job.devices), 1),
                memory=job.memory,
                baseline=job.baseline,
            ),
            "versions": identity.versions(),
            "platform": jax.default_backend(),
            "optimal_return": final_score.optimal_return(job.env),
        }

    def _open(self) -> None:
        job, record = self.job, self.record()

        def open_folder() -> Any:
            assert self.folder is not None
            return codec.pack(self.folder.open(record, job.resume, self.host, self.usual_steps))

        stored, buffer, mark = codec.unpack(devices.from_leader(open_folder))
        for said in self.folder.damaged if self.folder else ():
            self._warn(f"{said} The run goes on from the one before.")
        changed = [name for name in ("versions", "platform") if stored.get(name) != record[name]]
        if changed:
            self._warn(
                f"{self.path} was started under other {' and another '.join(changed)}, so the resumed run "
                "may differ from an unbroken one."
            )
        budget, self.budgets = self._budget(0), stored["budgets"]
        if buffer is not None:
            try:
                self.now = RunState.of(codec.unpack(buffer))
            except codec.UnstorableError as error:
                raise ValueError(
                    f"The checkpoint in {self.path} cannot be resumed: {error}. Use rvfs-jax "
                    f"{stored['versions']['rvfs-jax']}, which wrote it, or choose a new folder."
                ) from None
            if "version" not in mark:
                self._upgrade(mark["ended"])
            migration.whole_rounds(self.now.state, self.now.ledger)
            migration.race(self.now.state)
            if self.now.form < migration.FORM and not mark["ended"]:  # The latest budget holds from here.
                self.now.status, self.now.message, self.now.form = None, "", migration.FORM
                self.now.whole_steps = max(self.now.whole_steps, self.budgets[-1]["from_step"])
        elif budget != self._budget(0):
            self.now = self._fresh()
        if self.folder is not None:
            with self._writing("metrics"):
                self.folder.write_metrics(self.now.rounds)

    def _upgrade(self, ended: bool) -> None:
        """Bring a checkpoint of format 1 up to date. Its ledger, its rounds and its best policy stay."""
        now = self.now
        if (upgraded := getattr(self.job.algorithm, "_upgraded", None)) is not None:
            now.ledger.max_steps, now.ledger.patient = self._budget(now.whole_steps)
            now.state = upgraded(now.state, now.ledger, self.sim)
            now.status, now.message = (now.status, now.message) if ended else (None, "")

    def _loop(self) -> None:
        job, now = self.job, self.now
        if now.status is not None:
            return
        due, info = time.monotonic() + job.checkpoint_seconds, Info("setup")
        while now.status is None and not devices.any_process(job.stop.is_set()):
            # Arrays are replicated, so the leader saves alone, and no process need know when.
            if self.folder is not None and time.monotonic() >= due:
                cost = self._checkpoint()
                due = time.monotonic() + job.checkpoint_seconds
                due += _WORK_PER_CHECKPOINT * cost if job.checkpoint_seconds else 0
            info = self._step(info)
        if self.folder is not None:
            self._checkpoint()

    def _advance(self) -> tuple[Any, Info]:
        """One step of the algorithm. On a host simulator that can take minutes, so a signal may undo it."""
        now = self.now
        given = [self.baseline] * (self.any_task and self.baseline is not None)
        step = functools.partial(self.job.algorithm.step, now.state, now.ledger, self.sim, *given)
        if not self.host:
            return step()
        before = copy.deepcopy((now.state, now.ledger))
        try:
            return background.wait_for([step], background.GRACE_SECONDS)[0]
        except background.InterruptedStepError:
            now.state, now.ledger = before
            raise

    def _step(self, last: Info) -> Info:
        job, now, ledger = self.job, self.now, self.now.ledger
        self._set_budget(ledger, now.whole_steps)
        try:
            if now.random is None or now.judged < len(now.rounds):
                self._play_at_random(ended=False)
            ledger.random = now.random
            now.state, info = self._advance()
        except background.InterruptedStepError:
            self._charge(last.phase)
            return last
        except OutOfStepsError:
            remedy = "Raise max_steps (--max-steps)" + (" and resume." if self.path else ".")
            message = f"The budget of {ledger.max_steps:,} simulator steps ran out. {remedy}"
            info = last._replace(round=None, status=Status.STEP_BUDGET, message=message)
        self._charge(info.phase)
        now.status, now.message = info.status, info.message
        now.memory_bytes = max(now.memory_bytes, _bytes(now.state))
        if info.round is not None:
            now.rounds.append({"simulator_steps": ledger.steps, **info.round})
            if self.folder is not None:
                with self._writing("metrics"):
                    self.folder.append_metrics(now.rounds[-1])
            if job.callback is not None:
                job.callback(self.index, dict(now.rounds[-1]))
        if self.baseline is not None and info.status is not None:
            learnt = job.algorithm.outcome(now.state, ledger, self.sim).policy.acting_in(self.sim)
            now.verdict = baseline.judge(ledger, self.sim, learnt, self.baseline)
            self._charge(baseline.PHASE)
        if now.rounds and info.status is not None:
            with contextlib.suppress(background.InterruptedStepError):
                self._play_at_random(ended=True)
        now.whole_steps += info.status is None
        if job.progress is not None:
            place = (info.phase, int(info.layer), int(info.core_pairs))
            counts = (ledger.steps, ledger.max_steps, now.seconds)
            latest = now.rounds[-1] if now.rounds else None
            job.progress(
                Progress(self.index, *place, *counts, latest, info.status is not None, info.searches)
            )
        return info

    def _play_at_random(self, ended: bool) -> None:
        now = self.now
        own = score_of(returned_round(now.rounds)) if now.rounds else None
        ledger = dataclasses.replace(now.ledger, by_phase=dict(now.ledger.by_phase))  # A signal may drop it.
        work = functools.partial(
            chance.measure, Score(*now.random) if now.random else None, own, ended, ledger, self.sim
        )
        known = background.wait_for([work], background.GRACE_SECONDS)[0] if self.host else work()
        now.random, now.judged = None if known is None else list(known), len(now.rounds)
        now.ledger.by_phase, now.ledger.calls = ledger.by_phase, ledger.calls
        self._charge("random")

    def _checkpoint(self) -> float:
        """Save the run as it stands. Returns the seconds that this took."""
        assert self.folder is not None
        started, now = time.monotonic(), self.now
        mark = {
            "ended": now.status is not None,
            "converged": now.status == Status.CONVERGED,
            "whole_steps": now.whole_steps,
            "simulator_steps": now.ledger.steps,
            "budgets": len(self.budgets),
        }
        with self._writing("checkpoint"):
            self.folder.write_checkpoint(mark, now.stored())
        self._charge("checkpoint")
        return time.monotonic() - started

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """A failed write is a warning: the run is still whole in memory, and the disk may yet be freed."""
        try:
            yield
        except (OSError, codec.UnstorableError) as error:
            if what not in self.unwritten:
                remedy = " Free some disk space, then resume." if isinstance(error, OSError) else ""
                self._warn(
                    f"The {what} could not be written to {self.path} ({error}). The last checkpoint, if "
                    f"there is one, is still whole.{remedy}"
                )
            self.unwritten.add(what)
        else:
            self.unwritten.discard(what)

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        warnings.warn(message, stacklevel=2)

    def _scores(self, policy: Any, planner: Any) -> tuple[Score | None, Score | None]:
        """Those that follow training. After a signal they get a few seconds."""
        job, score, planned = self.job, None, None

        def soon(scorer: Callable[..., Score | None], *args: Any) -> Score | None:
            work = functools.partial(scorer, self.key, job.env, *args, job.stop)
            return background.wait_for([work], background.GRACE_SECONDS)[0]

        if job.scores == "none":
            return None, None
        with contextlib.suppress(background.InterruptedStepError):
            score = soon(final_score.score_policy, policy, job.episodes, self._warn)
            if job.scores == "both" and planner is not None and not devices.any_process(job.stop.is_set()):
                planned = soon(final_score.score_planner, planner)
        if score is None:
            score = score_of(returned_round(self.now.rounds))
            self.warnings.append("A signal cut scoring short, so the score is the one from training, if any.")
        return score, planned

    def _finish(self) -> Result:
        now, folder = self.now, self.folder
        outcome = self._outcome()
        policy, best, planner = outcome.policy, outcome.best_policy, outcome.planner
        self._charge("setup")
        status, message = now.status, now.message
        if status is None:
            remedy = (
                "Resume it with resume=True (--resume)" if self.path else "A run_dir (--out) allows a resume"
            )
            status, message = Status.INTERRUPTED, f"The run was interrupted. {remedy}."
        # A run that was already finished and stored is only read, but for a policy that has been lost.
        finished = folder is not None and (folder.path / RESULT).exists()
        if folder is not None:
            with self._writing("metrics"):
                folder.write_metrics(now.rounds)
            with self._writing("policy"):
                for name, held in ((POLICY, policy), (BEST_POLICY, best)):
                    if held is not None and not (finished and storage.is_whole(folder.path / name)):
                        storage.save(folder.path / name, held)
        score, planner_score = self._scores(policy, planner)
        gap = shortfall(score, planner_score) if score and planner_score and best is None else None
        # The algorithm may have made the same comparison, on fewer episodes.
        late = [w for w in outcome.warnings if not (gap and w.startswith(SHORTFALL))] + ([gap] if gap else [])
        random, first = Score(*now.random) if now.random else None, []
        verdict: Any = now.verdict or {}
        tested = {name: Score(*verdict[name]) if verdict.get(name) else None for name in ("baseline", "gain")}
        if self.baseline is not None:
            message = f"{baseline.text(now.verdict, self.sim)} {message}".strip()
        own = score if self.baseline is not None else score or score_of(returned_round(now.rounds))
        if now.status and (said := chance.verdict(own, random)):
            first, message = [said], f"{said} {message}".strip()
        result = Result(
            policy=policy,
            best_policy=policy if best is None else best,
            planner=planner,
            status=status,
            message=message,
            simulator_steps=now.ledger.steps,
            simulator_calls=now.ledger.calls,
            steps_by_phase=dict(now.ledger.by_phase),
            values=outcome.values,
            notes=tuple(outcome.notes),
            warnings=(*first, *self.warnings, *late),
            rounds=tuple(now.rounds),
            seconds=now.seconds,
            compile_seconds=now.compile_seconds,
            seconds_by_phase=dict(now.seconds_by_phase),
            devices=self.sim.num_devices,
            score=score,
            planner_score=planner_score,
            schedule=outcome.schedule,
            memory_bytes=now.memory_bytes,
            random_score=random,
            baseline_score=tested["baseline"],
            gain=tested["gain"],
            improved=None if self.baseline is None else bool(now.verdict and now.verdict["improved"]),
        )
        if folder is not None and not finished and "policy" not in self.unwritten:
            with self._writing("result"):
                folder.write_result(result.summary())
        for warning in (*first, *late):
            warnings.warn(warning, stacklevel=2)
        return dataclasses.replace(
            result, warnings=(*first, *self.warnings, *late), run_dir=None if self.unwritten else self.path
        )
