"""Send the same requests, bad ones too, to a real Triton and to trtpool, and compare the replies.

    python -m scripts.compare_triton [--record tests/gateway/triton_replies.json]

`scripts/benchmark/triton.py` says how to install Triton. The tests compare with the recorded replies.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from scripts.benchmark.triton import Triton
from scripts.kserve import grpc_cases, http_cases, models
from trtpool import Pool

Reply = dict[str, Any]

WIRES = {"http": http_cases, "grpc": grpc_cases}
ONLY_TRTPOOL_ACCEPTS = {
    "http: FP16 JSON",
    "http: BF16 JSON",
    "http: more rows than max_batch",
    "http: no rows",
}
ONLY_TRITON_ACCEPTS = {
    "http: INT32 given 1099511627776",  # Triton wraps these three around
    "http: INT8 given 300",
    "grpc: INT8 given 300",
    "grpc: raw too many",
    "grpc: SystemSharedMemoryStatus",
}
_CALLERS_FAULT = (400, 404, 405, "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED")


def replies(endpoints: Mapping[str, str]) -> dict[str, Reply]:
    return {
        f"{wire}: {name}": module.send(endpoints[wire], case)
        for wire, module in WIRES.items()
        for name, case in module.cases()
    }


def verdict(name: str, theirs: Reply, ours: Reply) -> str:
    they_accept, we_accept = (reply["status"] in (200, "OK") for reply in (theirs, ours))
    we_refuse = ours["status"] in _CALLERS_FAULT
    if ours == theirs:
        return "same"
    if we_refuse and not they_accept:
        return "refused with another status"  # Triton answers many malformed requests with 500
    if (we_accept and name in ONLY_TRTPOOL_ACCEPTS) or (we_refuse and name in ONLY_TRITON_ACCEPTS):
        return "different on purpose"
    return "DIFFERENT"


@click.command(help=__doc__)
@click.option("--record", type=click.Path(path_type=Path), help="Save Triton's replies in this file.")
def main(record: Path | None) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Triton(folder, models.for_triton()) as triton:
            theirs = replies({"http": triton.http, "grpc": triton.grpc})
        listen = dict.fromkeys(WIRES, "127.0.0.1:0")
        config = {"folder": folder, "devices": "cpu", "models": models.for_trtpool(folder), **listen}
        with Pool(config) as pool, pool.client() as client:
            ours = replies(client.status()["endpoints"])
    if record:
        lines = [f"{json.dumps(name)}: {json.dumps(reply)}" for name, reply in theirs.items()]
        record.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    verdicts = {name: verdict(name, theirs[name], ours[name]) for name in theirs}
    for name, outcome in verdicts.items():
        if outcome != "same":
            shown = [
                side[name] if outcome == "DIFFERENT" else side[name]["status"] for side in (theirs, ours)
            ]
            click.echo(f"{outcome}: {name}: Triton {shown[0]}, trtpool {shown[1]}")
    click.echo(", ".join(f"{count} {outcome}" for outcome, count in Counter(verdicts.values()).items()))
    sys.exit("DIFFERENT" in verdicts.values())


if __name__ == "__main__":
    main()
