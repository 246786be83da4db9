"""Send real photos through a pool, and compare its answers with the models' own PyTorch pipelines.

ResNet-50 is compared with timm, and DETR with Transformers. Exits 1 if an answer differs.

    python scripts/check_pictures.py resnet                              # on GPU 0, in FP16
    python scripts/check_pictures.py resnet detr --devices cpu --draw drawn
"""

import io
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pretrained_models as models
import skimage.data
import torch
from PIL import Image, ImageOps

from trtpool import Pool
from trtpool.vision.draw import draw

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
DETECTION_THRESHOLD = 0.7
TOLERANCES = {"cpu": 0.001, "gpu": 0.05}
"""Of a probability. The GPU computes in FP16, and its JPEG decoder rounds differently."""


def photo_files() -> dict[str, bytes]:
    """Each photo as it ships, and as a phone held upright would save it: a JPEG on its side."""
    files = {name: Path(skimage.data.__file__).with_name(name).read_bytes() for name in models.PHOTOS}
    for name in models.PHOTOS[:5]:
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = 6
        upright(files[name]).rotate(90, expand=True).save(file, "JPEG", quality=92, exif=exif)
        files[f"phone-{Path(name).stem}.jpg"] = file.getvalue()
    return files


def upright(data: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def resnet(weights: Path | None):
    """The model's settings, and a function from a photo and our answer to (agrees, score error, remark)."""
    import timm

    checkpoint = weights and weights / "resnet/model.safetensors"
    model = timm.create_model(models.RESNET, pretrained=not weights, checkpoint_path=checkpoint).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    labels = [label.split(",")[0] for label in timm.data.ImageNetInfo().label_descriptions()]

    def compare(photo, ours):
        theirs = model(transform(photo)[None])[0].softmax(0).numpy()
        error = np.abs(theirs[ours["classes"]] - ours["scores"]).max()
        remark = (
            f"{ours['labels'][0]} {ours['scores'][0]:.3f}; timm: {labels[theirs.argmax()]} {theirs.max():.3f}"
        )
        return ours["classes"][0] == theirs.argmax(), error, remark

    image = IMAGENET | {"resize": "crop", "crop_fraction": 0.95, "interpolation": "bicubic"}
    return {
        "precision": "fp16",
        "image": image,
        "postprocess": {"task": "classify", "labels": labels},
    }, compare


def detr(weights: Path | None):
    from transformers import AutoImageProcessor, DetrForObjectDetection

    if weights:
        raise click.UsageError("DETR's weights are not packed; it needs the hub")
    model = DetrForObjectDetection.from_pretrained(models.DETR).eval()
    size = {"height": 480, "width": 480}  # as exported
    processor = AutoImageProcessor.from_pretrained(models.DETR, size=size, backend="pil")
    labels = [model.config.id2label[number] for number in range(model.config.num_labels)]

    def compare(photo, ours):
        outputs = model(**processor(photo, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, DETECTION_THRESHOLD, [photo.size[::-1]])
        theirs = {
            name: tensor[found["scores"].argsort(descending=True)].numpy() for name, tensor in found.items()
        }
        count = ours["count"]
        if ours["classes"][:count].tolist() != theirs["labels"].tolist():
            return (
                False,
                1.0,
                f"{ours['labels'][:count]}; Transformers: {[labels[n] for n in theirs['labels']]}",
            )
        shift = np.abs(ours["boxes"][:count] - theirs["boxes"].clip(0, photo.size * 2)).max(initial=0)
        error = np.abs(ours["scores"][:count] - theirs["scores"]).max(initial=0)
        return shift < 1, error, f"boxes within {shift:.3f} px: {', '.join(ours['labels'][:count])}"

    postprocess = {"task": "detr", "threshold": DETECTION_THRESHOLD, "labels": labels}
    return {
        "max_batch": 2,
        "image": IMAGENET | {"interpolation": "antialias"},
        "postprocess": postprocess,
    }, compare


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, required=True, type=click.Choice(["resnet", "detr"]))
@click.option("--devices", default="0", help="A GPU's number, or cpu.")
@click.option("--weights", type=click.Path(exists=True, path_type=Path), help="From pretrained_models.py.")
@click.option(
    "--folder", type=Path, default=Path(tempfile.gettempdir(), "trtpool-pretrained"), help="For ONNX files."
)
@click.option("--draw", "drawn", type=Path, help="A folder for the annotated photos.")
def main(parts, devices, weights, folder, drawn):
    files, failures = photo_files(), 0
    tolerance = TOLERANCES["cpu" if devices == "cpu" else "gpu"]
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts:
        settings, compare = {"resnet": resnet, "detr": detr}[part](weights)
        if not (path := folder.absolute() / f"{part}.onnx").exists():
            getattr(models, f"write_{part}")(path, weights)
        config = {
            "devices": devices if devices == "cpu" else [int(devices)],
            "models": {part: {"path": str(path), **settings}},
        }
        with Pool(config) as pool, pool.client() as client:
            answers = client.infer(list(files.values()), timeout=300)
        for row, (name, data) in enumerate(files.items()):
            photo, ours = upright(data), {key: array[row] for key, array in answers.items()}
            with torch.inference_mode():
                agrees, error, remark = compare(photo, ours)
            failures += (failed := not (agrees and error <= tolerance))
            print(
                f"{'FAILED' if failed else 'ok':7}{part:7}{name:26}scores within {error:.5f}; {remark}",
                flush=True,
            )
            if drawn:
                drawn.mkdir(parents=True, exist_ok=True)
                draw(np.asarray(photo)[..., ::-1], ours).save(drawn / f"{part}-{name}.jpg", quality=90)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
