"""What is measured: each row's model, load, systems and targets."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from scripts.benchmark import hooks, samples
from scripts.benchmark.callers import Style


@dataclass(frozen=True, eq=False)
class Site:
    """A pool's settings, and so a set of servers that several rows can share."""

    name: str
    models: dict[str, dict[str, Any]]
    """Settings by the name of the network. The first is the one that callers use."""
    pool: dict[str, Any] | None = None
    """Set for a pool on the CPU. Pools on the GPU keep their defaults."""

    @property
    def network(self) -> str:
        return next(iter(self.models))


_SENTENCE = {"min": [1, 1], "opt": [32, 128], "max": [64, samples.LONGEST]}
_FP16 = {"precision": "fp16", "tolerance": 0.25}  # Random weights exaggerate rounding.
_TEXT = _FP16 | {"shapes": {"input_ids": _SENTENCE}, "pad": True}
_LABELS = _FP16 | {
    "image": {"mean": [*samples.MEAN], "std": [*samples.STD]},
    "postprocess": {"task": "classify"},
}
_GPUS = {"devices": "cpu", "workers_per_device": hooks.SIMULATED_GPUS}

RESNET = Site("resnet", {"resnet": _FP16})
VIT = Site("vit", {"vit": _FP16})
SEGMENTER = Site("segmenter", {"segmenter": _FP16})
MINILM = Site("minilm", {"minilm": _TEXT})
PICTURES = Site("pictures", {"resnet": _LABELS})
NEIGHBOURS = Site("neighbours", {"resnet": _FP16, "vit": _FP16})
LARGE = Site("large", {"corner": {}}, {"devices": "cpu"})
SMALL = Site("small", {"double": {}}, {"devices": "cpu", "workers_per_device": 4})
EQUAL, UNEQUAL = (
    Site(hook, {"double": {"max_batch": 1, "before": f"{hooks.__name__}:{hook}"}}, _GPUS)
    for hook in ("equal", "unequal")
)


class Target(NamedTuple):
    """A `figure` of report.FIGURES, over that of `against` if given: a system, "peer" or another row."""

    figure: str
    against: str
    bound: float
    at_most: bool = False
    system: str = "trtpool"


PEERS = ("triton-http", "triton-shm", "mosec")
_INTERFACES = ("trtpool", "trtpool-async", "trtpool-buffer", "trtpool-tcp")
_KSERVE = ("trtpool-http", "trtpool-grpc", "triton-grpc")
_EVERYONE = ("ceiling", "loop", *_INTERFACES, *PEERS, *_KSERVE)
_GATEWAYS = tuple(Target("rate", f"triton-{way}", 1, system=f"trtpool-{way}") for way in ("http", "grpc"))


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    site: Site
    systems: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    rows: int = 1
    """In each job."""
    processes: int = 8
    callers: int = 1
    """In each process. For a pipeline, the jobs that each client keeps out."""
    style: Style = "call"
    clients: int = 1
    """In each process."""
    instances: tuple[int, ...] = (3, 8)
    """The numbers of model processes that each peer is tried with."""
    data: str = ""
    """The samples, if not the network's own."""

    @property
    def samples(self) -> str:
        return self.data or self.site.network

    @property
    def jobs_in_flight(self) -> int:
        return self.processes * self.clients * self.callers

    @property
    def merges(self) -> bool:
        """Whether a peer can gain by waiting for requests to share a batch."""
        return self.jobs_in_flight > 8 and self.rows < 32


def _rate(against: str, bound: float) -> Target:
    return Target("rate", against, bound)


_BARE = ("ceiling", "loop", *_INTERFACES)
_FLAT = (Target("cpu", "small", 1.25, at_most=True), Target("memory", "small", 1.25, at_most=True))
_SMALL = Row(
    "small",
    "Small jobs to trivial workers: 8 clients, 100 out each",
    SMALL,
    ("trtpool",),
    (_rate("", 60_000),),
    callers=100,
    style="pipeline",
)
_SIMULATED = Row(
    "simulated",
    "8 simulated GPUs",
    EQUAL,
    ("ceiling", "trtpool"),
    (_rate("ceiling", 0.95),),
    processes=1,
    callers=64,
    style="pipeline",
)

ROWS = (
    Row("batch32", "ResNet-50: 8 processes, batches of 32", RESNET, _EVERYONE,
        (_rate("ceiling", 0.95), _rate("peer", 4), *_GATEWAYS), rows=32),
    Row("map", "ResNet-50: one process using map, batches of 32", RESNET, ("ceiling", *_INTERFACES),
        (_rate("ceiling", 0.90),), rows=32, processes=1, callers=8, style="map"),
    Row("callers64", "ResNet-50: 64 callers, one image each", RESNET, _EVERYONE,
        (_rate("ceiling", 0.85), _rate("peer", 4), *_GATEWAYS), callers=8),
    Row("single", "ResNet-50: one caller, one image", RESNET, _EVERYONE,
        (Target("p50", "peer", 0.5, at_most=True), Target("added", "ceiling", 0.35, at_most=True),
         Target("tail", "", 1.5, at_most=True), *_GATEWAYS), processes=1, instances=(1,)),
    Row("minilm", "MiniLM: 64 callers, lengths 8 to 256", MINILM, ("trtpool", *PEERS), (_rate("peer", 2),),
        callers=8, instances=(4, 8)),
    Row("jpeg", "500x375 JPEGs to labels: 16 callers, 32 each", PICTURES, ("trtpool", *PEERS),
        (_rate("", 15_000), _rate("peer", 2)), rows=32, callers=2, instances=(2, 6), data="jpegs"),
    Row("frames", "1080p frames to labels: 8 callers, 4 each", PICTURES, ("trtpool", *PEERS),
        rows=4, instances=(2, 6), data="frames"),
    Row("vit", "ViT-B/16: 8 processes, batches of 32", VIT, _BARE, rows=32),
    Row("vit64", "ViT-B/16: 64 callers, one image each", VIT, ("ceiling", "trtpool"), callers=8),
    Row("segmenter", "Segmentation (4.2 MB out): 8 processes, batches of 8", SEGMENTER, _BARE, rows=8),
    Row("neighbour", "ResNet-50, one caller, beside a saturated ViT", NEIGHBOURS, ("trtpool",),
        (Target("growth", "", 2, at_most=True),), processes=1),
    Row("large", "A 19 MB job to a trivial model", LARGE, ("ceiling", *_INTERFACES),
        (Target("p50", "ceiling", 2, at_most=True),), rows=32, processes=1),
    _SMALL,
    replace(_SMALL, name="clients10", title="Small jobs: ten times the clients", clients=10, targets=_FLAT),
    replace(_SMALL, name="depth10", title="Small jobs: ten times the depth", callers=1000, targets=_FLAT),
    _SIMULATED,
    replace(_SIMULATED, name="unequal", title="8 simulated GPUs, one 3x slower", site=UNEQUAL),
)  # fmt: skip

SYSTEMS = _EVERYONE
