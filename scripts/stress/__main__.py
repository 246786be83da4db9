"""`python -m scripts.stress --help`."""

import functools
import signal
import time
from collections.abc import Callable
from typing import Any

import click
import yaml

from scripts.benchmark import hooks
from scripts.stress import chaos as strikes
from scripts.stress import faults
from scripts.stress.trial import Breach, Options, Trial, trial
from trtpool import PoolError
from trtpool.bench.load import processes
from trtpool.cli.options import existing_file, parse_shapes

KEPT_UNDER_OVERLOAD = 0.9
COUNT, POSITIVE, SECONDS = click.IntRange(0), click.IntRange(1), click.FloatRange(0, min_open=True)


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Stress a private pool made from CONFIG, or from a tiny CPU model. Exits 1 if it breaks a promise."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the pool is stopped.
    processes.set_forkserver_preload(["scripts.stress.clients"])


def scenario(function: Callable[..., None]) -> click.Command:
    """A subcommand that is given the options common to all as an Options."""

    @main.command()
    @click.argument("config", type=existing_file, required=False)
    @click.option("--clients", type=POSITIVE, default=4, help="Client processes.")
    @click.option("--concurrency", type=POSITIVE, default=32, help="Jobs that each keeps in flight.")
    @click.option(
        "--input", "files", type=existing_file, multiple=True, help="Jobs to send, not random ones."
    )
    @click.option(
        "--shape", "shapes", multiple=True, callback=parse_shapes, help="NAME:1x128 fixes an input's shape."
    )
    @click.option(
        "--tolerance", type=SECONDS, help="Relative error allowed.  [default: 0.001; 0.05 on a GPU]"
    )
    @click.option("--patience", type=SECONDS, default=60.0, help="Seconds until an unanswered job is lost.")
    @click.option(
        "--plant", type=click.Choice([*faults.IN_WORKER, "lost", "duplicated"]), help="To see it fail."
    )
    @click.option("--seed", type=COUNT, default=0)
    @functools.wraps(function)
    def command(**arguments: Any) -> None:
        options = Options(**{name: arguments.pop(name) for name in Options.__annotations__})
        try:
            function(options, **arguments)
        except Breach as breach:
            raise click.ClickException(f"BREACH: {breach}") from None
        except PoolError as error:
            raise click.ClickException(str(error)) from None
        print("PASSED")

    return command


def _rates(run: Trial, seconds: float) -> dict[str, float]:
    before, start = run.counts(), time.monotonic()
    run.run_for(seconds)
    after, elapsed = run.counts(), time.monotonic() - start
    return {name: (after[name] - before[name]) / elapsed for name in ("submitted", "right")}


@scenario
@click.option("--seconds", type=SECONDS, default=20.0)
def load(options: Options, seconds: float) -> None:
    """As many jobs as the pool will take."""
    with trial(options) as run:
        run.start_load()
        print(f"{_rates(run, seconds)['right']:,.0f} right answers per second")


@scenario
@click.option("--seconds", type=SECONDS, default=3600.0)
def soak(options: Options, seconds: float) -> None:
    """A long load, with a client arriving and leaving every second."""
    with trial(options) as run:
        run.start_load()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            visitor = run.start_client()
            run.run_for(1)
            run.retire(visitor)


@scenario
@click.option("--jobs", type=POSITIVE, default=100_000)
@click.option("--kills", type=COUNT, default=5, help="Workers to kill with SIGKILL.")
@click.option("--freezes", type=COUNT, default=5, help="Workers to freeze with SIGSTOP.")
@click.option("--cuda-faults", type=COUNT, default=0, help="Kernels that write to an illegal address.")
@click.option("--client-kills", type=COUNT, default=10)
@click.option("--hang", type=SECONDS, default=2.0, help="Replaces the config's timeouts.hang.")
def chaos(
    options: Options, jobs: int, kills: int, freezes: int, cuda_faults: int, client_kills: int, hang: float
) -> None:
    """Kill and freeze workers and kill clients, under load."""
    plan = {
        "kill": kills,
        "freeze": freezes,
        faults.ILLEGAL_ADDRESS: cuda_faults,
        strikes.CLIENT_KILL: client_kills,
    }
    with trial(
        options, lambda pool: pool.setdefault("timeouts", {}).update(hang=hang), bool(cuda_faults)
    ) as run:
        if cuda_faults and not run.on_gpu:
            raise click.UsageError("--cuda-faults needs a pool on a GPU")
        strikes.run(run, jobs, plan, hang)


@scenario
@click.option(
    "--seconds", type=SECONDS, default=20.0, help="Of overload. Capacity is measured for a quarter of it."
)
@click.option("--factor", type=SECONDS, default=10.0, help="Times the pool's capacity.")
@click.option("--timeout", type=SECONDS, default=0.5, help="Of each job under overload.")
def overload(options: Options, seconds: float, factor: float, timeout: float) -> None:
    """Offer many times what the pool can do. It must keep 90% of its throughput."""

    def slow_down(pool: dict[str, Any]) -> None:
        """No client could offer the tiny model ten times its capacity."""
        pool["models"]["affine"] |= {"after": f"{hooks.__name__}:equal"}

    with trial(options, None if options.config else slow_down) as run:
        run.start_load()
        run.run_for(seconds / 20)
        capacity = _rates(run, seconds / 4)["right"]
        if not capacity:
            raise Breach("no job ended while the capacity was being measured")
        run.start_load(rate=factor * capacity / options.clients, timeout=timeout)
        run.run_for(2 * timeout)
        rates = _rates(run, seconds)
        offered, kept = rates["submitted"] / capacity, rates["right"] / capacity
        print(f"capacity {capacity:,.0f} jobs/s; offered {offered:.1f} times that; kept {kept:.1%}")
        if offered < 0.9 * factor:
            raise Breach(f"the clients could not offer {factor:g} times the capacity: use more --clients")
        if kept < KEPT_UNDER_OVERLOAD:
            raise Breach(f"the pool kept only {kept:.1%} of its throughput")


@scenario
@click.option("--reloads", type=POSITIVE, default=20)
def reload(options: Options, reloads: int) -> None:
    """Reload again and again under load, each time with a change that needs new workers."""
    with trial(options) as run:
        file, times = run.pool.folder / "pool.yaml", []
        original = yaml.safe_load(file.read_text())
        run.start_load()
        for number in range(reloads):
            run.run_for(0.5)
            before, start = run.worker_pids(), time.monotonic()
            file.write_text(
                yaml.safe_dump(original if number % 2 else original | {"lanes": original.get("lanes", 2) + 1})
            )
            run.client.reload()
            run.wait_for("new workers", functools.partial(run.has_replaced, before, len(before)))
            times.append(time.monotonic() - start)
        run.run_for(0.5)
        print(f"{reloads} reloads took {strikes.summary(times)}")


if __name__ == "__main__":
    main()
