"""The models that check_pretrained.py serves, and real inputs for them.

Run by itself, it packs the pretrained weights into a folder, in FP16, for a machine with no network:

    python scripts/pretrained_models.py FOLDER
"""

import shutil
import sys
from pathlib import Path

import numpy as np

RESNET = "resnet50.a1_in1k"
MINILM = "Xenova/all-MiniLM-L6-v2"
DETR = "facebook/detr-resnet-50"
PHOTOS = [
    *("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "motorcycle_left.png", "camera.png"),
    *("hubble_deep_field.jpg", "coins.png", "brick.png", "grass.png", "ihc.png", "retina.jpg"),
]
SENTENCES = [
    "A cat.",
    "The kitten sleeps on the warm windowsill.",
    "Interest rates rose for the third quarter in a row, and the markets took it badly.",
    "¿Dónde está la estación de tren más cercana?",
    " ".join(["The engine is built once, verified, cached, and then served to every client that asks."] * 12),
]


def photos(size: int, crops: int = 0, seed: int = 0) -> np.ndarray:
    """scikit-image's photos, normalised as for ImageNet: each whole, or `crops` random parts of each."""
    import skimage.data
    from PIL import Image

    rng, pictures = np.random.default_rng(seed), []
    for name in PHOTOS:
        photo = Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")
        for _ in range(crops or 1):
            side = int(min(photo.size) * (rng.uniform(0.6, 1) if crops else 1))
            left, top = (int((length - side) * (rng.random() if crops else 0.5)) for length in photo.size)
            pictures.append(photo.resize((size, size), box=(left, top, left + side, top + side)))
    pixels = (np.stack(pictures) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def sentences(folder: Path) -> list[dict[str, np.ndarray]]:
    """Each sentence at its own length, then all of them padded into one batch."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    batches = map(tokenizer.encode_batch, [*([sentence] for sentence in SENTENCES), SENTENCES])
    return [
        {name: np.array([getattr(row, f) for row in batch]) for name, f in fields.items()}
        for batch in batches
    ]


def write_resnet(path: Path, weights: Path | None) -> None:
    from trtpool.build import export, torch_sources

    source = torch_sources.load(f"timm:{RESNET}", weights and weights / "resnet/model.safetensors")
    export.export(source.model, source.inputs, path)


def write_minilm(path: Path, weights: Path | None) -> None:
    source = weights / "minilm" if weights else _download_minilm()
    shutil.copyfile(source / "tokenizer.json", path.with_name("tokenizer.json"))
    _store_weights_as(np.float32, source / ("weights.onnx" if weights else "onnx/model.onnx"), path)


def write_detr(path: Path, weights: Path | None) -> None:
    """With packed weights there is no hub to ask, so the architecture gets random ones."""
    import torch
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    from trtpool.build import export

    torch.manual_seed(0)
    if weights:
        backbone = ResNetConfig(out_features=["stage4"])
        model = DetrForObjectDetection(DetrConfig(backbone_config=backbone, num_labels=91))
    else:
        model = DetrForObjectDetection.from_pretrained(DETR)
    inputs = [export.Input("pixel_values", (1, 3, 480, 480))]
    export.export(model.eval(), inputs, path, outputs=["logits", "pred_boxes"])


def write_unet(path: Path, weights: Path | None) -> None:
    """A small U-Net with random weights, at the fixed and odd size of the DRIVE retina photographs."""
    import torch
    from torch import nn

    from trtpool.build import export

    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
            self.up = nn.ModuleList([block(96, 32), block(48, 16)])
            self.head = nn.Conv2d(16, 2, 1)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            levels = [self.down[0](x)]
            for down in self.down[1:]:
                levels.append(down(nn.functional.max_pool2d(levels[-1], 2)))
            x = levels.pop()
            for up, skip in zip(self.up, reversed(levels), strict=True):
                x = up(torch.cat([nn.functional.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
            return self.head(x)

    torch.manual_seed(0)
    export.export(UNet().eval(), [export.Input("input", (1, 3, 584, 565), axes={})], path)


def pack(folder: Path) -> None:
    import timm
    from safetensors.torch import save_file

    resnet, minilm = folder / "resnet", folder / "minilm"
    resnet.mkdir(parents=True, exist_ok=True)
    save_file(timm.create_model(RESNET, pretrained=True).half().state_dict(), resnet / "model.safetensors")
    labels = timm.data.ImageNetInfo().label_descriptions()
    (resnet / "labels.txt").write_text("".join(f"{label.split(',')[0]}\n" for label in labels))

    minilm.mkdir(exist_ok=True)
    source = _download_minilm()
    shutil.copyfile(source / "tokenizer.json", minilm / "tokenizer.json")
    _store_weights_as(np.float16, source / "onnx/model.onnx", minilm / "weights.onnx")


def _download_minilm() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MINILM, allow_patterns=["onnx/model.onnx", "tokenizer.json"]))


def _store_weights_as(dtype: type, source: Path, target: Path) -> None:
    """Only the storage changes: a file with FP16 weights is a way to carry them, not a runnable model."""
    import onnx

    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if (values := onnx.numpy_helper.to_array(tensor)).dtype.kind == "f":
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(dtype), tensor.name))
    onnx.save(model, target)


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
