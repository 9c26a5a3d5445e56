"""One key's run of a job: the driver's loop, with its folder, its signals, its clock and its reports."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax import auto
from rvfs_jax.callbacks import own_errors
from rvfs_jax.checks import check_start
from rvfs_jax.compat import checkpoints as old_checkpoints
from rvfs_jax.compat.buffers import plain_object
from rvfs_jax.driver import background, baseline
from rvfs_jax.driver.loop import STAGE_KEYS, Limits, Loop
from rvfs_jax.driver.record import Record
from rvfs_jax.history import Searches
from rvfs_jax.learners.settings import RVFS
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import RUN_STEPS, SimulatorError
from rvfs_jax.run import codec, devices, ending, final_score, identity, snapshots, storage
from rvfs_jax.run.folder import BEST_POLICY, POLICY, RESULT, VERSION, Opened, RunFolder
from rvfs_jax.run.job import MOST_STEPS, Job
from rvfs_jax.run.progress import Progress
from rvfs_jax.run.result import Result
from rvfs_jax.run.timing import CompileClock, Usage
from rvfs_jax.scores import UNSCORED
from rvfs_jax.stages import NOMINAL_STEPS, Status, Stop

_WORK_PER_CHECKPOINT = 20
"""A large state is saved less often, so that saving takes at most one part in this many of the time."""

_SHORTEST_RUN = 1000
_RUNS = 500
"""With no end, a run that is scored in training is the shortest, or longer while the budget has this many."""


class Run:
    """Call it once."""

    loop: Loop

    def __init__(
        self, job: Job, index: int, key: Array, path: Path | None, command: dict[str, Any] | None
    ) -> None:
        self.job = job
        self.index = index
        self.key = key
        self.path = path
        self.command = command
        self.folder = RunFolder(path) if path is not None and devices.is_leader() else None
        self.budgets = 1  # how many values of `max_steps` the run has had
        self.clock = CompileClock()
        self.usage = Usage()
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
            with own_errors():
                self._start()
            try:
                with own_errors():
                    self._train()
            except Exception as error:
                if self.job.on_host or isinstance(error, SimulatorError):
                    self._rescue(error)
                raise
            return self._finish()

    def record(self) -> dict[str, Any]:
        """What `run.json` holds of a new run."""
        job = self.job
        given = {"devices": max(len(job.devices), 1), "memory": job.memory, "baseline": job.baseline}
        given |= identity.of_aims(self.key, job.sim, job.limits, job.held_out if job.has_eval_env else None)
        return {
            "command": self.command,
            "budgets": [{"max_steps": job.max_steps}],
            "settings": identity.settings(self.key, job.sim, job.algorithm, **given),
            "versions": identity.versions(),
            "platform": jax.default_backend(),
            "optimal_return": final_score.optimal_return(job.env),
        }

    def _charge(self, phase: str) -> None:
        self.usage.add(phase, *self.clock.lap())

    def _start(self) -> None:
        self.loop = self._new_loop(
            self.job.max_steps
        )  # Its checks come first, so bad settings leave no folder.
        check_start(self.key, self.loop.sim)
        if self.path is not None:
            self._open()
        self._charge("setup")

    def _new_loop(self, max_steps: int | None) -> Loop:
        job = self.job
        limits = Limits(
            max_steps=min(max_steps or job.usual_steps, MOST_STEPS),
            is_given=max_steps is not None,
            memory=job.memory,
            max_rounds=job.algorithm.max_rounds if isinstance(job.algorithm, RVFS) else None,
        )
        run_steps = (limits.max_steps if limits.is_given else NOMINAL_STEPS) // _RUNS
        sim = job.sim.for_training(self.key, devices.mesh_of(job.devices))
        sim = sim.lasting(int(np.clip(run_steps, _SHORTEST_RUN, RUN_STEPS)))
        rule = None if job.baseline is None else baseline.checked(self.key, sim, job.baseline)
        ledger = Ledger(jnp.asarray(self.key), limits.max_steps, keys_used=STAGE_KEYS)
        if rule is not None:
            baseline.try_out(ledger, sim, rule)
        held_out = job.held_out and job.held_out.for_training(
            self.key, None if job.held_out.on_host else sim.mesh
        ).lasting(sim.horizon)
        start = auto.Start(job.algorithm, ledger.key, sim, rule, job.limits)
        loop = Loop(start, sim, limits, rule, self._charge, Record(ledger), job.limits, held_out)
        loop.first_stage(loop.budget(), None, None)
        return loop

    def _open(self) -> None:
        job = self.job
        record = self.record()

        def open_folder() -> Any:
            assert self.folder is not None
            return codec.pack(tuple(self.folder.open(record, job.resume, job.on_host, job.usual_steps)))

        opened = Opened(*codec.unpack(devices.from_leader(open_folder)))
        for said in self.folder.damaged if self.folder else ():
            self._warn(f"{said} The run goes on from the one before.")
        if changed := [name for name in ("versions", "platform") if opened.record.get(name) != record[name]]:
            self._warn(
                f"{self.path} was started under other {' and another '.join(changed)}, so the resumed run "
                "may differ from an unbroken one."
            )
        self.budgets = len(opened.record["budgets"])
        if (max_steps := opened.record["budgets"][-1]["max_steps"]) != job.max_steps:
            self.loop = self._new_loop(max_steps)
        if opened.checkpoint is not None:
            self._restore(opened)
        self._write_metrics()

    def _restore(self, opened: Opened) -> None:
        assert opened.checkpoint is not None
        loop = self.loop
        algorithm = self.job.algorithm
        stored = codec.unpack(opened.checkpoint, plain_object)
        if opened.version == VERSION:
            snapshots.restore(loop, stored, algorithm)
            self.usage = Usage(**stored["usage"])
        else:
            old = old_checkpoints.read(stored, opened.result or {}, loop.now.ledger.key, loop.sim, algorithm)
            snapshots.restore_old(loop, old)
            self.usage = Usage(**old.usage)
        if not opened.ended:
            loop.now.reopen()

    def _train(self) -> None:
        job = self.job
        now = self.loop.now
        if now.stop is not None:
            return
        due = time.monotonic() + job.checkpoint_seconds
        while now.stop is None and not devices.any_process(job.stop.is_set()):
            # Arrays are replicated, so the leader saves alone, and no process need know when.
            if self.folder is not None and time.monotonic() >= due:
                cost = self._checkpoint()
                due = time.monotonic() + job.checkpoint_seconds
                due += _WORK_PER_CHECKPOINT * cost if job.checkpoint_seconds else 0
            self._step()
        if self.folder is not None:
            self._checkpoint()

    def _step(self) -> None:
        job = self.job
        now = self.loop.now
        known = len(now.rounds)
        try:
            self.loop.step()
            dropped = False
        except background.InterruptedStepError:
            self._charge(self.loop.phase)
            dropped = True
        self.usage.hold(now.state)
        for row in now.rounds[known:]:
            if self.folder is not None:
                with self._writing("metrics"):
                    self.folder.append_metrics(row)
            if job.callback is not None:
                policy = self.loop.scored
                policy = policy if self.loop.sim.mesh is None else devices.to_one_device(policy)
                job.callback(self.index, copy.deepcopy(row), policy)
        if job.progress is not None and not dropped:
            job.progress(self._progress())

    def _progress(self) -> Progress:
        now = self.loop.now
        work = self.loop.latest
        return Progress(
            run=self.index,
            phase=self.loop.phase,
            layer=work.layer,
            core_pairs=work.core_pairs,
            simulator_steps=now.ledger.steps,
            max_steps=self.loop.limits.max_steps,
            seconds=self.usage.seconds,
            last_round=now.rounds[-1] if now.rounds else None,
            done=now.stop is not None,
            searches=Searches.of(now.counts),
        )

    def _checkpoint(self) -> float:
        """Save the run as it stands. Returns the seconds that this took."""
        assert self.folder is not None
        started = time.monotonic()
        now = self.loop.now
        mark = {
            "ended": now.stop is not None,
            "converged": now.stop is not None and now.stop.status == Status.CONVERGED,
            "simulator_steps": now.ledger.steps,
            "budgets": self.budgets,
        }
        with self._writing("checkpoint"):
            self.folder.write_checkpoint(mark, snapshots.of(self.loop) | {"usage": vars(self.usage)})
        self._charge("checkpoint")
        return time.monotonic() - started

    def _write_metrics(self) -> None:
        if self.folder is not None:
            with self._writing("metrics"):
                self.folder.write_metrics(self.loop.now.rounds)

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

    def _rescue(self, error: Any) -> None:
        """Put the best policy so far on the error, and in the folder."""
        if self.loop.now.best is None and self.loop.baseline is None:
            return
        error.policy = ending.policies_of(self.loop).policy
        place = "this error's attribute `policy`"
        if self.folder is not None:
            with self._writing("policy"):
                storage.save(self.folder.path / POLICY, error.policy)
                place = str(self.folder.path / POLICY)
        said = f"The best policy so far is in {place}."
        if isinstance(error, SimulatorError):
            error.args = (f"{error} {said}",)
        else:
            error.add_note(said)

    def _finish(self) -> Result:
        policies = ending.policies_of(self.loop)
        folder = self.folder
        self._charge("setup")
        # A run that was already finished and stored is only read, but for a policy that has been lost.
        finished = folder is not None and (folder.path / RESULT).exists()
        self._write_metrics()
        if folder is not None:
            with self._writing("policy"):
                for name, held in ((POLICY, policies.policy), (BEST_POLICY, policies.member)):
                    if held is not None and not (finished and storage.is_whole(folder.path / name)):
                        storage.save(folder.path / name, held)
        remedy = "Resume it with resume=True (--resume)" if self.path else "A run_dir (--out) allows a resume"
        stop = self.loop.now.stop or Stop(Status.INTERRUPTED, f"The run was interrupted. {remedy}.")
        scores = final_score.scores(self.key, self.job, self.loop, policies, self._warn)
        if scores.policy is None and self.job.scores != "none":
            scores = scores._replace(
                policy=UNSCORED if self.loop.now.best is None else self.loop.now.best.score
            )
            self.warnings.append("A signal cut scoring short, so the score is the one from training, if any.")
        result = ending.result_of(self.loop, stop, policies, scores, self.usage)

        def with_own_warnings() -> Result:
            return dataclasses.replace(
                result, warnings=tuple(dict.fromkeys([*result.warnings, *self.warnings]))
            )

        if folder is not None and not finished and "policy" not in self.unwritten:
            with self._writing("result"):
                folder.write_result(with_own_warnings().summary())
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=2)
        return dataclasses.replace(with_own_warnings(), run_dir=None if self.unwritten else self.path)
