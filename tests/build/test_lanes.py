"""Lanes that share a GPU must not change each other's answers, nor fail each other's jobs."""

import numpy as np
import pytest

from tests import models
from tests.build import graphs
from trtpool import Pool

OPEN_SIZES = {"x": {"min": [1, 3, 64, 224], "opt": [1, 3, 224, 224], "max": [1, 3, 224, 224]}}


def write_residual_net(path, height):
    """A short ResNet-50. With the first stage alone, kernels that overlap do no harm."""
    rng, weights = np.random.default_rng(0), {}

    def conv(name, source, inward, outward, size, stride=1, gain=1.4):
        scale = gain / (size * inward**0.5)
        weights[f"w{name}"] = rng.normal(0, scale, (outward, inward, size, size)).astype("f")
        weights[f"b{name}"] = rng.normal(0, 0.1, outward).astype("f")
        options = f"pads = {[size // 2] * 4}, strides = {[stride] * 2}"
        return f"{name} = Conv<{options}>({source}, w{name}, b{name})"

    steps = [conv("stem", "x", 3, 64, 7, 2), "lit = Relu(stem)"]
    steps += ["x0 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(lit)"]
    inward = 64
    for n, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        widens = inward != 4 * width
        stride = 2 if n and widens else 1
        steps += [conv(f"p{n}", f"x{n}", inward, width, 1), f"q{n} = Relu(p{n})"]
        steps += [conv(f"r{n}", f"q{n}", width, width, 3, stride), f"s{n} = Relu(r{n})"]
        steps += [conv(f"t{n}", f"s{n}", width, 4 * width, 1, gain=0.3)]
        steps += [conv(f"v{n}", f"x{n}", inward, 4 * width, 1, stride, gain=1)] if widens else []
        steps += [f"u{n} = Add(t{n}, {'v' if widens else 'x'}{n})", f"x{n + 1} = Relu(u{n})"]
        inward = 4 * width
    steps += ["pooled = GlobalAveragePool(x8)", "flat = Flatten(pooled)", "y = Gemm<transB = 1>(flat, w, b)"]
    weights["w"] = rng.normal(0, 0.02, (1000, inward)).astype("f")
    weights["b"] = rng.normal(0, 0.1, 1000).astype("f")
    text = f"(float[n,3,{height},224] x) => (float[n,1000] y) {{ {' '.join(steps)} }}"
    return graphs.write(path, text, **weights)


@pytest.mark.parametrize("height", [224, "height"])
def test_busy_lanes_give_the_answers_of_an_idle_one(tmp_path, device, height):
    """A fixed size runs from graphs that are kept, and an open one does not."""
    path = write_residual_net(tmp_path / "m.onnx", height)
    model = {"path": path, "precision": "fp16"} | (
        {"max_batch": 1} if height == 224 else {"shapes": OPEN_SIZES}
    )
    jobs = [models.rows(1, 3, 224, 224, seed=n) for n in range(3)]
    count = 12 if device == "cpu" else 6000 if height == 224 else 600
    with (
        Pool({"devices": "cpu" if device == "cpu" else [0], "models": {"m": model}}) as pool,
        pool.client() as client,
    ):
        alone = [client.infer(x)["y"] for x in jobs]
        busy = [result["y"] for result in client.map(jobs[n % 3] for n in range(count))]
    for x, y in zip(jobs, alone, strict=True):
        np.testing.assert_allclose(y, models.reference(path, {"x": x})["y"], rtol=0.02, atol=0.02)
    errors = np.array([np.abs(y - alone[n % 3]).max() for n, y in enumerate(busy)])
    # Kernels for an open size are swapped for better ones in the meantime, which round differently.
    assert errors.max() <= (0 if height == 224 else 0.02), f"{np.count_nonzero(errors)} answers differ"
