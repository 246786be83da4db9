import json
import os

import numpy as np
import pytest

from scripts.benchmark import peer_clients, report, workload
from scripts.benchmark.samples import OUTPUT


def benchmark(script, folder, *arguments):
    quick = "--seconds", 0.3, "--warmup", 0, "--work", folder, "--json", folder / "out.json"
    run = script("benchmark", *quick, *arguments)
    return run, {
        (r["row"], report.label(r)): r for r in json.loads((folder / "out.json").read_text())["results"]
    }


def test_rows_that_need_no_gpu(script, tmp_path):
    run, results = benchmark(script, tmp_path, "--rows", "large,unequal", "--plot", tmp_path / "plot.svg")
    assert run.returncode == 0, run.stderr
    assert len(results) == 7
    assert (
        0 < results["unequal", "trtpool"]["rows_per_s"] <= 1.1 * results["unequal", "ceiling"]["rows_per_s"]
    )
    assert 0 < (tmp_path / "plot.svg").stat().st_size < 100_000
    assert script("benchmark", "--report", tmp_path / "out.json").stdout == run.stdout


def test_a_broken_pool_fails_the_run_but_not_the_other_systems(script, tmp_path):
    run, results = benchmark(script, tmp_path, "--rows", "simulated", "--variant", "{lanez: 2}")
    assert run.returncode == 1
    assert "lanez" in results["simulated", "trtpool {lanez: 2}"]["error"]
    assert not report.problem(results["simulated", "trtpool"])


@pytest.mark.skipif("TRITON_PYTHON" not in os.environ, reason="needs Triton and Mosec; see docs/bench.md")
def test_every_system_gives_right_answers_in_a_rehearsal(script, tmp_path):
    run, results = benchmark(script, tmp_path, "--devices", "cpu", "--rows", "single")
    assert run.returncode == 0, run.stderr
    assert len(results) == 12


def test_the_check_allows_rounding_and_nothing_else(tmp_path):
    rows = (
        np.random.default_rng(0).normal(100, 1, (6, 1, 1000)).astype(np.float32)
    )  # All within 2% of each other.
    workload.save(tmp_path / "w.answers", [{"input": row} for row in rows], list(rows))
    jobs = workload.Workload(tmp_path / "w.answers", rows=4)
    right = jobs.job(10)["input"]
    assert np.array_equal(right, rows[[4, 5, 0, 1], 0])
    assert jobs.judge(10, {OUTPUT: right.astype(np.float16).astype(np.float32)}) is None
    for wrong in right[::-1], right[:3], right * np.nan, jobs.job(11)["input"]:
        assert jobs.judge(10, {OUTPUT: wrong}).startswith("wrong")


def test_mosec_bodies_round_trip():
    tensors = {"ids": np.arange(5)[None], "strided": np.ones((3, 4), np.float32)[:, :2]}
    decoded = peer_clients.decode(b"".join(peer_clients.encode(tensors)))
    assert decoded.keys() == tensors.keys()
    assert all(np.array_equal(decoded[name], tensors[name]) for name in tensors)


def test_targets_use_the_best_sound_peer_and_stop_at_the_ceiling():
    def result(system, rate, **more):
        return {"row": "batch32", "system": system, "variant": "", "rows_per_s": rate, **more}

    results = [
        result("ceiling", 100.0),
        result("trtpool", 96.0),
        result("triton-http", 10.0),
        result("mosec", 40.0),
        result("triton-shm", 90.0, failures={"wrong answer": 1}),
    ]
    assert report.targets(results).splitlines()[2:] == [
        "| batch32 | trtpool | rate against ceiling | at least 0.95 | 0.960 | yes |",
        "| batch32 | trtpool | rate against mosec | at least 2.5 (the ceiling) | 2.400 | NO |",
    ]
    assert "FAILED: 1 x wrong answer" in report.table(results)
