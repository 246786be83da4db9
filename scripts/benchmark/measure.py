"""One system's figures on one row."""

import time
from dataclasses import asdict, replace

import trtpool
from scripts.benchmark import ceiling, hooks, peers
from scripts.benchmark.callers import Callers
from scripts.benchmark.ceiling import Figures
from scripts.benchmark.pool_server import PoolServer, Usage, resident_bytes
from scripts.benchmark.rows import LARGE, NEIGHBOURS, SMALL, Row
from scripts.benchmark.stage import Stage, server_of
from trtpool.bench import stages
from trtpool.bench.load import Load

PATIENCE = 20


def measure(stage: Stage, row: Row, system: str, variant: str) -> Figures:
    server, way = server_of(system), system.partition("-")[2]
    if server == "bare":
        return _bare(stage, row, system)
    if server in ("triton", "mosec"):
        return _peer(stage, row, server, way or server)
    pool = stage.get(server, variant)
    if row.site is NEIGHBOURS:
        return _beside_neighbour(stage, row, pool)
    address = getattr(pool, way) if way in ("tcp", "http", "grpc") else pool.ipc
    return _pool(stage, row, pool, "sync" if way in ("", "tcp") else way, address)


def _bare(stage: Stage, row: Row, system: str) -> Figures:
    if row.site.name in hooks.SUMMED_RATES:
        return {"rows_per_s": hooks.SUMMED_RATES[row.site.name], "setting": "summed rates, by arithmetic"}
    workload, seconds = stage.workload(row.samples, row.rows), stage.options.seconds
    if row.site is LARGE:
        task = ceiling.memory_copy, workload, seconds
    elif system == "loop":
        task = ceiling.loop, stage.get("engine"), workload, seconds
    else:
        task = ceiling.ceiling, stage.get("engine"), workload, row.jobs_in_flight * row.rows, seconds
    return stage.get("bare").call(*task, timeout=stage.options.patience)


def _load(stage: Stage, row: Row, protocol: str, address: str, model: str) -> Load:
    workload = stage.workload(row.samples, row.rows)
    share = Callers(protocol, address, model, workload, row.callers, row.style, row.clients)
    return Load([replace(share, first=3 * number) for number in range(row.processes)], PATIENCE)


def _peer(stage: Stage, row: Row, peer: str, protocol: str) -> Figures:
    """The best of its settings, each given a whole window. A setting that fails does not stop the others."""
    server, results, tried = stage.get(peer), [], {}
    for setting in peers.settings_for(peer, row):
        try:
            with _load(
                stage, row, protocol, server.grpc if protocol == "grpc" else server.http, setting.model
            ) as load:
                time.sleep(stage.options.warmup)
                start = time.monotonic()
                time.sleep(stage.options.seconds)
                results.append(asdict(load.finish(start, time.monotonic())) | {"setting": str(setting)})
            tried[str(setting)] = round(results[-1]["rows_per_s"])
        except trtpool.PoolError as error:
            tried[str(setting)] = str(error)
    if not results:
        raise RuntimeError(f"every setting failed: {tried}")
    return max(results, key=lambda result: result["rows_per_s"]) | {"tried": tried}


def _pool(stage: Stage, row: Row, pool: PoolServer, protocol: str, address: str) -> Figures:
    model = row.site.network
    with trtpool.PoolClient(pool.ipc) as client, _load(stage, row, protocol, address, model) as load:
        time.sleep(stage.options.warmup)
        before = client.status()
        pids = {kind: [one["pid"] for one in before[kind]] for kind in ("workers", "gateways")}
        usage, start = Usage(supervisor=[before["pid"]], clients=load.pids, **pids), time.monotonic()
        time.sleep(stage.options.seconds)
        cores, end = usage.cores(), time.monotonic()
        inside = stages.between(before, client.status(), model)
        resident = resident_bytes(before)
        figures = asdict(load.finish(start, end))
    if row.site is SMALL:  # With no model to speak of, this is the cost of serving.
        busy = cores["supervisor"] + cores["workers"]
        figures["cpu_us_per_job"] = 1e6 * busy / max(1, figures["jobs_per_s"])
        figures["kb_per_job_in_flight"] = (resident - pool.resident_at_rest) / 1e3 / row.jobs_in_flight
    return figures | {"stages": inside, "cores": cores, "pool_mb": resident / 1e6}


def _beside_neighbour(stage: Stage, row: Row, pool: PoolServer) -> Figures:
    _, slow = row.site.models
    full_batches = replace(row, data=slow, rows=64, processes=1)
    with trtpool.PoolClient(pool.ipc) as client:
        before, batch = client.status(), stage.workload(slow, 64).job(0)
        for _ in range(5):
            client.infer(batch, model=slow)
        slow_batch_ms = stages.between(before, client.status(), slow)["compute_ms"]
    alone = _pool(stage, row, pool, "sync", pool.ipc)
    with _load(stage, replace(full_batches, processes=6), "sync", pool.ipc, slow) as load:
        start = time.monotonic()
        beside = _pool(stage, row, pool, "sync", pool.ipc)
        neighbour = load.finish(start, time.monotonic())
    return beside | {
        "failures": alone["failures"] | beside["failures"] | neighbour.failures,
        "p99_alone_ms": alone["p99_ms"],
        "slow_batch_ms": slow_batch_ms,
        "slow_rows_per_s": neighbour.rows_per_s,
    }
