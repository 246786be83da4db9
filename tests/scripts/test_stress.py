import re

import numpy as np
import pytest

from scripts.benchmark.prepare import onnx_file
from scripts.stress import watch
from scripts.stress.cases import Case

SMALL = "--clients", 1, "--concurrency", 8


def counts(run):
    [line] = [line for line in run.stdout.splitlines() if line.startswith("submitted")]
    return {name: int(count.replace(",", "")) for name, count in re.findall(r"(\w+) ([\d,]+)\b", line)}


def test_chaos_passes_on_a_config(script, tmp_path, device):
    model = f"{{path: {onnx_file(tmp_path, 'double', tiny=True).name}}}"
    devices = "cpu" if device == "cpu" else "[0]"
    config = tmp_path / "pool.yaml"
    config.write_text(f"{{devices: {devices}, workers_per_device: 2, models: {{a: {model}, b: {model}}}}}")
    faults = "--kills", 1, "--freezes", 1, "--client-kills", 1, "--cuda-faults", int(device == "gpu")
    run = script("stress", "chaos", config, "--jobs", 2000, *faults, *SMALL)
    assert run.returncode == 0, run.stdout + run.stderr
    total = counts(run)
    assert total["submitted"] == total["right"] + total.get("abandoned", 0) >= 2000
    assert "1 x kill: the worker was back" in run.stdout and "1 x freeze" in run.stdout


@pytest.mark.parametrize(
    "scenario", [("soak", "--seconds", 1), ("reload", "--reloads", 2)], ids=lambda s: s[0]
)
def test_other_scenarios_pass(script, scenario):
    run = script("stress", *scenario, *SMALL)
    assert run.returncode == 0, run.stdout + run.stderr
    assert counts(run)["submitted"] == counts(run)["right"] > 0


def test_overload_sheds_jobs_and_loses_none(script):
    total = counts(script("stress", "overload", "--seconds", 1, "--timeout", 0.2, *SMALL))
    assert total["submitted"] == total["right"] + total["shed"]


@pytest.mark.parametrize("fault", ["wrong", "failed", "lost", "duplicated"])
def test_a_planted_fault_is_caught(script, fault):
    run = script("stress", "load", "--seconds", 1, "--patience", 3, "--plant", fault, *SMALL)
    assert run.returncode == 1 and "BREACH" in run.stderr
    assert [name for name in ("wrong", "failed", "lost", "duplicated") if counts(run)[name]] == [fault]


def test_a_planted_leak_is_caught(script):
    run = script("stress", "load", "--seconds", 5, "--plant", "leak", *SMALL)
    assert run.returncode == 1 and "workers fds grew" in run.stderr, run.stdout


def test_warming_up_and_spikes_are_not_growth():
    def verdict(values):
        return list(watch.growth([{"pool MB": value} for value in values]))

    assert verdict([10, 50, 90, *[100] * 7, 900, 100]) == []
    assert verdict(range(100, 340, 20)) == ["pool MB grew from 180 to 300"]


def test_a_run_of_few_jobs_judges_descriptors_but_not_memory():
    readings = [{"pool MB": value, "pool fds": value} for value in range(100, 340, 20)]
    assert list(watch.growth(readings, jobs=500)) == ["pool fds grew from 180 to 300"]


def test_one_wrong_row_among_many_is_wrong():
    answer = np.random.default_rng(0).random((1000, 8), np.float32)
    case = Case("m", [], {"y": answer}, tolerance=0.05)
    assert case.accepts({"y": answer * 1.01})
    assert not case.accepts({"y": answer[[1, 0, *range(2, 1000)]]})
    assert not case.accepts({"y": answer[:-1]})
    assert not case.accepts({"y": answer * np.nan})
    assert not case.accepts({"z": answer})


def test_a_wrong_answer_is_explained():
    ones = np.ones((3, 8), np.float32)
    case, other = (Case("m", [], {"y": answer}, tolerance=0.05) for answer in (ones, -ones))
    assert case.explain({"y": -ones}, [case, other]) == "it is another job's answer"
    halved = {"y": ones * [[1], [0.5], [1]]}
    assert case.explain(halved, [case, other]) == "1 of the 3 rows of 'y' are off: {1: '50.0%'}"
    assert "shapes" in case.explain({"y": ones[:2]}, [case, other])
