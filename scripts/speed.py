"""Speed, beside the bare simulator in the same process.

kernels  steps a second of each kernel, by batch size
rate     a whole warm `train` on the noisy lock, and where its steps and time go
cold     the command on `lock`, H = 100, with no compilation cache
breakout warm time until PPO's final score is reached, beside PPO's whole run
memory   warm time for a step with a GRU, beside one without
tenfold  time and memory for ten times the draws or episodes
devices  four devices against one
sharing  two CPU devices on a core each against one, on a wide batch of the stream
seeds    8 seeds in one command against 8 commands, with the compilation cache cold and warm
host     MiniGrid and Pong through their adapter, beside their bare `step`
study    `rvfs scale` of 4 points and 8 seeds against 32 commands, with the compilation cache cold
loop     memory over 30 new environment objects
many     64 seeds of `lock`, H = 100
"""

import argparse
import collections
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import no_resets
import rvfs_envs
import rvfs_jax as rvfs
import study
from rvfs_jax.driver.chunks import advance
from rvfs_jax.run.timing import CompileClock
from rvfs_jax.stages import compiled_step
from tasks import EVERY


def noisy_lock(quick: bool) -> Any:
    return rvfs_envs.make("lock", 3, distractors=4) if quick else rvfs_envs.make("lock", 100, distractors=100)


def rate_of(key: jax.Array, env: Any, work: Callable[..., Any], steps: int, batch: int, least: int) -> float:
    """Steps a second of `jit(vmap(work))`, where one example takes `steps`, over at least `least` steps."""
    keys = jax.random.split(key, max(batch // steps, 1))
    states, compiled = jax.jit(jax.vmap(env.init))(keys), jax.jit(jax.vmap(work))
    calls = max(least // (len(keys) * steps), 1)

    def repeat() -> Any:
        for _ in range(calls):
            out = compiled(keys, states)
        return out

    return calls * len(keys) * steps / study.best_seconds(repeat)


def bare(env: Any) -> Callable[..., Any]:
    def step(key: jax.Array, state: Any) -> Any:
        state, reward = env.step(key, state, jnp.int32(0))
        return state, reward, env.observe(state)

    return step


def cheap_policy(env: Any) -> Callable[..., jax.Array]:
    return lambda obs, layer, legal=None: jnp.argmax(obs[: env.num_actions])


def batch_sizes(quick: bool) -> list[int]:
    return [160] if quick else [160 * 4**n for n in range(5 if jax.default_backend() == "cpu" else 7)]


def kernels(args: argparse.Namespace) -> list[study.Row]:
    env, key, linear = noisy_lock(args.quick), jax.random.key(0, impl=args.key_kind), rvfs.values.Linear()
    seen = jax.vmap(lambda k: env.observe(env.init(k)))(jax.random.split(key, 32))
    params = jax.jit(linear.fit)(key, rvfs.values.Regression.of(seen[None], seen[None, :, 0]))
    each, policy = 4 * env.num_actions, cheap_policy(env)

    def draw(key: jax.Array, state: Any) -> Any:
        return rvfs.draw(key, env, jax.tree.map(lambda x: x[None], state), jnp.zeros(1, int), 4)

    works = {
        "bare simulator": (bare(env), 1),
        "draw": (draw, 4),
        "backup": (lambda k, s: rvfs.backup(k, env, lambda x: linear.predict(params, x), s, 4), each),
        "confidence_width": (lambda k, s: rvfs.confidence_width(k, env, linear, params, s, 4), each),
        "rollout": (lambda k, s: rvfs.rollout(k, env, policy, s).rewards.sum(), env.horizon),
    }
    sizes, rows = batch_sizes(args.quick), []
    page, (panel,) = study.figure(1)
    study.print_row("Steps a second, at this many a call", *(f"{size:,}" for size in sizes), head=True)
    for name, (work, steps) in works.items():
        with jax.profiler.TraceAnnotation(name):
            rates = [rate_of(key, env, work, steps, size, 1 if args.quick else 100_000) for size in sizes]
        rows += [{"kernel": name, "batch": n, "rate": rate} for n, rate in zip(sizes, rates, strict=True)]
        study.print_row(name, *(f"{rate:,.0f}" for rate in rates))
        panel.loglog(sizes, rates, marker="o", markersize=4, label=name)
    panel.set(xlabel="simulator steps a call", ylabel="steps a second")
    page.set_size_inches(6.5, 3.4)
    page.legend(loc="outside right center", frameon=False)
    page.savefig(args.out / "speed-kernels.png")
    return rows


def rate(args: argparse.Namespace) -> list[study.Row]:
    env, key = noisy_lock(args.quick), jax.random.key(0, impl=args.key_kind)
    first, warm, limits = rvfs.train(key, env), [], []
    for _ in range(1 if args.quick else 3):  # In turns, so that both see the same load.
        least = 1 if args.quick else 100_000
        limits.append(max(rate_of(key, env, bare(env), 1, size, least) for size in batch_sizes(args.quick)))
        with jax.profiler.TraceAnnotation("train"):
            warm.append(rvfs.train(key, env))
    best, limit = min(warm, key=lambda result: result.seconds), max(limits)
    rows = [{"phase": "all", "steps": best.simulator_steps, "seconds": best.seconds}]
    for phase, seconds in best.seconds_by_phase.items():
        rows.append({"phase": phase, "steps": best.steps_by_phase.get(phase, 0), "seconds": seconds})
    study.print_row("Phase", "Steps", "Seconds", "Bare steps in that time", head=True)
    for row in rows:
        row |= {"bare_rate": limit, "bare_steps": row["seconds"] * limit}
        study.print_row(
            row["phase"], f"{row['steps']:,}", f"{row['seconds']:.2f}", f"{row['bare_steps']:,.0f}"
        )
    print(
        f"\nThe bare simulator makes {limit:,.0f} steps a second. The first run took {first.seconds:.1f} s, "
        f"with {first.compile_seconds:.1f} s compiling. The second compiled for {warm[0].compile_seconds} s."
    )
    return rows


def at_scale(what: str, count: int, kind: str, quick: bool) -> study.Row:
    env = noisy_lock(True) if quick else rvfs_envs.make("lock", 20, distractors=30)
    key, state = jax.random.key(0, impl=kind), env.init(jax.random.key(0))
    backup = jax.jit(lambda key: rvfs.backup(key, env, jnp.sum, state, count))
    policy = cheap_policy(env)

    def work() -> Any:
        if what == "backup":
            return backup(key)
        if what == "evaluate":
            return rvfs.evaluate(key, env, policy, count)
        return rvfs.train(
            key, env, rvfs.RVFS(rvfs.values.Linear(), max_rounds=1, **{what: count}), max_steps=10**9
        )

    seconds = study.best_seconds(work, 1 if quick else 2)
    return {"what": what, "count": count, "seconds": seconds, "peak_gib": study.peak_gib()}


def tenfold(args: argparse.Namespace) -> list[study.Row]:
    counts = {"num_samples": 128, "clone_episodes": 20_000, "backup": 150_000, "evaluate": 80_000}
    counts = {"backup": 10} if args.quick else counts
    tasks = [(what, n * times, args.key_kind, args.quick) for what, n in counts.items() for times in (1, 10)]
    rows = (
        [at_scale(*task) for task in tasks] if args.quick else list(study.in_new_processes(at_scale, tasks))
    )
    study.print_row("What grows", "From", "Seconds", "Ratio", "Process peak, GiB", head=True)
    for small, large in zip(rows[::2], rows[1::2], strict=True):
        study.print_row(
            f"`{small['what']}`",
            f"{small['count']:,}",
            f"{small['seconds']:.1f} to {large['seconds']:.1f}",
            f"{large['seconds'] / small['seconds']:.1f}",
            f"{small['peak_gib']:.2f} to {large['peak_gib']:.2f}",
        )
    return rows


class ByDevice:
    """An environment that counts its steps by the device that computes them; "all" if each one does."""

    def __init__(self, env: Any) -> None:
        self.env, self.steps = env, collections.Counter[str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        def add(device: np.ndarray, marks: np.ndarray) -> None:
            self.steps["all" if device < 0 else str(device)] += marks.size

        @jax.custom_batching.custom_vmap
        def count(device: jax.Array, marks: jax.Array) -> jax.Array:
            jax.debug.callback(add, device, marks)
            return marks

        count.def_vmap(lambda size, batched, device, marks: (count(device, marks), batched[1]))
        try:
            device = jax.lax.axis_index("draws")
        except NameError:  # Not inside a sharded map.
            device = jnp.int32(-1)
        count(device, jax.random.key_data(key)[0])
        return self.env.step(key, state, action)


def on_devices(count: int, quick: bool) -> study.Row:
    env = ByDevice(rvfs_envs.make("random-mdp", 2 if quick else 10))
    result, row = study.run(env.env, 0, "threefry2x32", devices=count)
    if not quick:
        assert rvfs.train(jax.random.key(0), env, devices=count).simulator_steps == result.simulator_steps
        jax.effects_barrier()
    shares = {device: round(steps / result.simulator_steps, 3) for device, steps in sorted(env.steps.items())}
    return {"devices": result.devices, **row, "optimum": env.optimal_return, "shares": shares}


def devices(args: argparse.Namespace) -> list[study.Row]:
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
    on_host = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags} if jax.device_count() < 4 else {}
    with mock.patch.dict(os.environ, on_host):
        rows = list(
            study.in_new_processes(on_devices, [(n, args.quick) for n in ((4,) if args.quick else (1, 4))])
        )
    study.print_row(
        "CPU devices" if on_host else "Devices", "Return", "s.e.", "Optimum", "Steps", "Shares", head=True
    )
    for row in rows:
        figures = (f"{row[name]:.3f}" for name in ("return", "stderr", "optimum"))
        study.print_row(row["devices"], *figures, f"{row['steps']:,}", row["shares"])
    return rows


def on_cores(count: int, quick: bool) -> study.Row:
    """Warm iterations of the stream with 1,024 environments, on this many cores and as many CPU devices."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    env, steps = rvfs_envs.make("rooms", all_doors=True), 200_000 if quick else 4_000_000
    result = rvfs.train(jax.random.key(0), env, rvfs.Stream(num_envs=1024), max_steps=steps, devices=count)
    return {
        "devices": count,
        "seconds": result.seconds - result.compile_seconds,
        "steps": result.simulator_steps,
    }


def sharing(args: argparse.Namespace) -> list[study.Row]:
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
    with mock.patch.dict(os.environ, {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}):
        one, two = study.in_new_processes(on_cores, [(count, args.quick) for count in (1, 2)])
    ratio = one["seconds"] / two["seconds"]
    print(
        f"One device takes {one['seconds']:.1f} s, and two {two['seconds']:.1f} s: {ratio:.2f} times as fast"
    )
    return [one, two]


def timed(cache: Path, *words: Any) -> float:
    """The seconds of one command, with this folder as its compilation cache."""
    began, environment = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    argv = [sys.executable, "-m", "rvfs_jax", *map(str, words)]
    subprocess.run(argv, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def seeds(args: argparse.Namespace) -> list[study.Row]:
    count, task = (1, ["deep-sea", "--horizon", "2"]) if args.quick else (8, ["lock", "--horizon", "25"])

    def command(cache: Path, *flags: Any) -> float:
        return timed(cache, "train", *task, *flags)

    rows = []
    study.print_row("Cache", f"{count} commands, s", "One command, s", "Ratio", head=True)
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold",) if args.quick else ("cold", "warm"):
            apart = sum(command(Path(folder, str(seed)), "--seed", seed) for seed in range(count))
            together = command(Path(folder, "0" if args.quick else "all"), "--seeds", count)
            rows.append({"cache": cache, "apart": apart, "together": together, "ratio": apart / together})
            study.print_row(cache, f"{apart:.0f}", f"{together:.0f}", f"{apart / together:.1f}")
    return rows


def cold(args: argparse.Namespace) -> list[study.Row]:
    rows, tasks = [], ["lock --horizon 100"] + ["lost-sales --max-steps 2e5"] * (not args.quick)
    checkouts = {"this": Path(__file__).parent.parent, **({"other": args.beside} if args.beside else {})}
    # In turns, for the same load.
    for _, task, (name, checkout) in itertools.product(
        range(1 if args.quick else 2), tasks, checkouts.items()
    ):
        with tempfile.TemporaryDirectory() as cache:
            paths = os.pathsep.join(str(checkout.absolute() / part) for part in ("", "envs"))
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache, "PYTHONPATH": paths}
            began, argv = time.perf_counter(), [sys.executable, "-m", "rvfs_jax", "train", *task.split()]
            subprocess.run(argv, env=environment, cwd=cache, check=True, capture_output=True)
            rows.append({"task": task, "checkout": name, "seconds": time.perf_counter() - began})
    for (task, name), same in study.groups(rows, "task", "checkout").items():
        print(f"{task}, {name} checkout: {study.spread((row['seconds'] for row in same), '.1f')} s")
    return rows


def memory(args: argparse.Namespace) -> list[study.Row]:
    """The warm time of the stream's iterations with a GRU and without, each in a process of its own."""
    rows = []
    for label in ["quick"] if args.quick else ["t-maze", "microgrid", "lost-sales", "dispatch"]:
        runs = [(label, recurrent, 20_000 if args.quick else 400_000) for recurrent in (False, True)]
        (plain, _), (seconds, peak) = study.in_new_processes(_iterations, runs)
        rows.append({"task": label, "seconds": plain, "recurrent_seconds": seconds, "peak_gib": peak})
        print(
            f"{label}: {seconds:.1f} s against {plain:.1f}, or {seconds / plain:.2f} times, in {peak:.2f} GiB"
        )
    return rows


def _iterations(label: str, recurrent: bool, steps: int) -> tuple[float, float]:
    """The seconds for the first `steps` of a run of the task's own budget, and the process's peak GiB."""
    task = EVERY[label]
    learner = rvfs.learner(task.make(), rvfs.Stream(recurrent=recurrent), max_steps=max(task.budget, steps))
    key = jax.random.key(0)
    step = compiled_step(learner)
    state, _ = advance(key, step, learner.init(key), 0, 1)
    began = time.perf_counter()
    while (first := int(state.iteration)) < steps // learner.config.batch:
        state, _ = advance(key, step, state, first, 8)
    return time.perf_counter() - began, study.peak_gib()


def breakout(args: argparse.Namespace) -> list[study.Row]:
    """The pilot and the iterations are timed. The policy is scored off the clock, 50 times a run."""
    task, rows = EVERY["quick" if args.quick else "breakout"], []
    env, fresh = task.make(), jax.random.key(1000, impl=args.key_kind)
    ppo = no_resets.ppo(env, task.budget, no_resets.PPO[task.kind], task.reward_scale)
    learner = rvfs.learner(env, rvfs.Stream(), max_steps=task.budget)
    keys = [jax.random.key(seed, impl=args.key_kind) for seed in range(1 if args.quick else 3)]

    def warm(work: Callable[..., Any], *given: Any, **named: Any) -> tuple[Any, float]:
        began = time.perf_counter()
        with CompileClock() as compiling:
            result = jax.block_until_ready(work(*given, **named))
        return result, time.perf_counter() - began - compiling.seconds

    def stop_at_the_stream(progress: rvfs.Progress) -> None:
        if progress.phase == "stream":
            signal.raise_signal(signal.SIGINT)

    peers = [warm(ppo, key) for key in keys]
    aim = np.mean([max(task.score(fresh, env, x).mean for x in found[0]) for found, _ in peers])
    for key, (_, whole) in zip(keys, peers, strict=True):
        seconds = warm(rvfs.train, key, env, max_steps=task.budget, progress=stop_at_the_stream)[1]
        state, steps, score = learner.init(key), 0, -np.inf
        while score < aim and (first := int(state.iteration)) < learner.iterations:
            (state, infos), taken = warm(
                advance, key, compiled_step(learner), state, first, max(learner.iterations // 50, 1)
            )
            seconds, steps = seconds + taken, steps + int(infos["simulator_steps"].sum())
            score = task.score(fresh, env, learner.policy(state)).mean
        rows.append({"aim": aim, "score": score, "steps": steps, "seconds": seconds, "ppo_seconds": whole})
        print(f"{score:.1f} against PPO's {aim:.1f}, at {steps:,} steps: {seconds:.1f} s against {whole:.1f}")
    return rows


def many(args: argparse.Namespace) -> list[study.Row]:
    env = noisy_lock(True) if args.quick else rvfs_envs.make("lock", 100)
    keys = jax.random.split(jax.random.key(0, impl=args.key_kind), 2 if args.quick else 64)
    began = time.perf_counter()
    results = rvfs.train_seeds(keys, env)
    seconds, rows = time.perf_counter() - began, []
    for seed, result in enumerate(results):
        score = rvfs.evaluate(jax.random.key(1_000_000 + seed, impl=args.key_kind), env, result.policy)
        figures = {"return": score.mean, "stderr": score.stderr, "steps": result.simulator_steps}
        rows.append({"run": seed, **figures, "seconds_for_all": seconds})
    returns, steps = ([row[name] for row in rows] for name in ("return", "steps"))
    print(
        f"{len(rows)} seeds in {seconds:.0f} s: return {study.spread(returns)}, "
        f"steps {study.spread(steps, ',.0f')}"
    )
    return rows


def host(args: argparse.Namespace) -> list[study.Row]:
    """In the processor's time, which other load does not change."""
    import gymnasium

    rows, keys, calls = [], jax.random.split(jax.random.key(0), 32), 1 if args.quick else 30
    study.print_row("Steps a second", "Bare", "Adapter", "Ratio", head=True)
    for name in ["MiniGrid-DoorKey-6x6-v0"] + ["ALE/Pong-v5"] * (not args.quick):
        env, own = rvfs_envs.make(f"gymnasium:{name}", 40), gymnasium.make(name).unwrapped
        actions, step, spent = np.arange(len(keys)) % 3, jax.jit(jax.vmap(env.step)), np.zeros(2)
        states = jax.block_until_ready(step(keys, jax.vmap(env.init)(keys), actions)[0])
        own.reset(seed=0)
        for _ in range(calls):
            began = time.process_time()
            for action in actions:
                if any(own.step(action)[2:4]):
                    own.reset()
            between = time.process_time()
            jax.block_until_ready(step(keys, states, actions))
            spent += between - began, time.process_time() - between
        bare, adapted = calls * len(keys) / spent
        rows.append({"simulator": name, "bare": bare, "adapter": adapted, "ratio": adapted / bare})
        study.print_row(name, f"{bare:,.0f}", f"{adapted:,.0f}", f"{adapted / bare:.2f}")
    return rows


def loop(args: argparse.Namespace) -> list[study.Row]:
    """Linux only, since it reads /proc."""
    rows, inner = [], rvfs_envs.make("deep-sea", 3)
    members = {name: getattr(inner, name) for name in ("horizon", "num_actions", "init", "step", "observe")}
    study.print_row("Environments", "Resident MiB", "Memory maps", head=True)
    for count in range(1, 3 if args.quick else 31):
        rvfs.train(jax.random.key(0, impl=args.key_kind), type("Plain", (), members)(), max_steps=5000)
        pages, maps = (Path("/proc/self", name).read_text() for name in ("statm", "maps"))
        mib = int(pages.split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        rows.append({"environments": count, "mib": mib, "maps": maps.count("\n")})
        if count % 6 == 0:  # Caches are cleared after every three.
            study.print_row(*rows[-1].values())
    return rows


def one_study(args: argparse.Namespace) -> list[study.Row]:
    """The commands start with an empty cache each, as on a cluster; or share one that starts empty."""
    task, budgets, seeds = ["lock", "--horizon", 25], (100_000, 200_000, 400_000, 800_000), range(8)
    with tempfile.TemporaryDirectory() as folder:
        over = f"max_steps={','.join(map(str, budgets))}"
        row = {"study": timed(Path(folder, "study"), "scale", *task, "--over", over, "--seeds", len(seeds))}
        calls = [
            ("train", *task, "--max-steps", steps, "--seed", seed) for steps in budgets for seed in seeds
        ]
        shared = [timed(Path(folder, "shared"), *call) for call in calls]
        # Seeds of one point take alike, so its first stands for all eight.
        cold = [timed(Path(folder, str(call)), *call) for call in calls[:: len(seeds)]]
    row |= {"shared_cache": sum(shared), "own_caches": len(seeds) * sum(cold)}
    print(", ".join(f"{name}: {seconds:.0f} s" for name, seconds in row.items()))
    return [row]


def main(argv: list[str] | None = None) -> None:
    every = kernels, rate, cold, breakout, memory, tenfold, devices, sharing, seeds, host, loop, many
    parts = {part.__name__: part for part in every}
    parts["study"] = one_study
    parser = study.options(__doc__, parts)
    parser.add_argument("--trace", type=Path, help="write a profiler trace of this process to this folder")
    parser.add_argument("--beside", type=Path, help="another checkout, for `cold` to time as well")
    args = parser.parse_args(argv)
    with (
        jax.profiler.trace(args.trace, create_perfetto_trace=True) if args.trace else contextlib.nullcontext()
    ):
        study.run_parts("speed", parts, args)


if __name__ == "__main__":
    main()
