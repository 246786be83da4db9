"""Writes a timing model as ONNX: `python -m scripts.benchmark.networks NAME FILE [--tiny]`.

Weights are random, since they do not change the time. With --tiny, a small network of the same
interface stands in, for rehearsing on a CPU.
"""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn

from scripts.benchmark import samples

CLASSES = 1000
SEGMENT_CLASSES = 21


def resnet() -> nn.Module:
    import torchvision

    network = torchvision.models.resnet50()
    for name, module in network.named_modules():
        if name.endswith("bn3"):  # Trained residual branches are small too, which keeps FP16 accurate.
            nn.init.constant_(module.weight, 0.1)
    return network


def vit() -> nn.Module:
    import timm

    return timm.create_model("vit_base_patch16_224")


class Segmenter(nn.Module):
    """FCN on ResNet-18, with every class's score at every pixel: seven bytes out for each byte in."""

    def __init__(self, tiny: bool = False) -> None:
        super().__init__()
        import torchvision

        trunk = [nn.Conv2d(3, 512, 32, 32)] if tiny else list(torchvision.models.resnet18().children())[:-2]
        head = [nn.Conv2d(512, 128, 3, padding=1), nn.ReLU(), nn.Conv2d(128, SEGMENT_CLASSES, 1)]
        self.layers = nn.Sequential(*trunk, *head, nn.Upsample(scale_factor=32, mode="bilinear"))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)


class MiniLM(nn.Module):
    """The architecture of all-MiniLM-L6-v2, with its token embeddings as the output."""

    def __init__(self, tiny: bool = False) -> None:
        super().__init__()
        width, self.heads, layers = (16, 2, 1) if tiny else (384, 12, 6)
        self.words, self.places = nn.Embedding(samples.VOCABULARY, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {name: nn.Linear(width, width) for name in ("query", "key", "value", "mix")}
                | {"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width)}
                | {"norm1": nn.LayerNorm(width), "norm2": nn.LayerNorm(width)}
            )
            for _ in range(layers)
        )
        self.head_width = width // self.heads

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        rows, length = input_ids.shape
        x = self.norm(self.words(input_ids) + self.places(torch.arange(length)))
        bias = (attention_mask[:, None, None, :].float() - 1) * 1e4
        for block in self.blocks:
            query, key, value = (
                block[name](x).view(rows, length, self.heads, self.head_width).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            weights = (query @ key.transpose(2, 3) * self.head_width**-0.5 + bias).softmax(-1)
            attended = (weights @ value).transpose(1, 2).reshape(rows, length, self.heads * self.head_width)
            x = block["norm1"](x + block["mix"](attended))
            x = block["norm2"](x + block["down"](nn.functional.gelu(block["up"](x))))
        return x


def tiny_classifier() -> nn.Module:
    features = [nn.AvgPool2d(32), nn.Flatten(), nn.BatchNorm1d(147)]
    return nn.Sequential(*features, nn.Linear(147, CLASSES))


def calibrate(network: nn.Module, images: torch.Tensor) -> None:
    """Without real batch statistics a random network gives every picture nearly the same answer."""
    norms = [module for module in network.modules() if hasattr(module, "running_mean")]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        network.train()(images)


@torch.no_grad()
def export(name: str, file: Path, tiny: bool) -> None:
    torch.manual_seed(0)
    if name == "minilm":
        network: nn.Module = MiniLM(tiny)
        example = {key: torch.ones(2, 16, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
        axes = {0: "batch", 1: "length"}
    else:
        classifier = tiny_classifier if tiny else {"resnet": resnet, "vit": vit}.get(name)
        network = Segmenter(tiny) if name == "segmenter" else classifier()
        images = torch.from_numpy(samples.images())
        calibrate(network, images)
        example, axes = {"input": images[:2]}, {0: "batch"}
    # The tracing exporter takes seconds where the default one takes a minute.
    torch.onnx.export(
        network.eval(),
        tuple(example.values()),
        file,
        input_names=list(example),
        output_names=[samples.OUTPUT],
        dynamic_axes=dict.fromkeys([*example, samples.OUTPUT], axes),
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    export(sys.argv[1], Path(sys.argv[2]), "--tiny" in sys.argv)
