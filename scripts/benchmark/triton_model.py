"""model.py for Triton's Python backend."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from scripts.benchmark.runner import Runner


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._runner = Runner(parameters["runner"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        jobs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        # Triton reads the arrays after this returns. One batch here is one batch of the runner's.
        return [
            triton.InferenceResponse(
                [triton.Tensor(name, np.ascontiguousarray(a)) for name, a in outputs.items()]
            )
            for outputs in self._runner(jobs)
        ]
