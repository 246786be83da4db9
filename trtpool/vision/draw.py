"""Answers drawn onto their picture."""

import colorsys
import functools

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trtpool.tensors import Array, Tensors
from trtpool.vision.decode import as_bgr

MASK_OPACITY = 0.5


def draw(pixels: Array, answer: Tensors) -> Image.Image:
    """`pixels` is an OpenCV array; `answer` is that picture's row of each output."""
    rgb = cv2.cvtColor(as_bgr(pixels), cv2.COLOR_BGR2RGB)
    if "mask" in answer and "region" in answer:
        rgb = _tinted(rgb, mask_in_picture(answer["mask"], answer["region"], rgb.shape[1], rgb.shape[0]))
    image = Image.fromarray(rgb)
    if "classes" not in answer or "scores" not in answer:
        return image
    pen, size = ImageDraw.Draw(image), max(12, max(image.size) // 40)
    font = _font(size)
    classes, names = answer["classes"].ravel(), answer.get("labels", answer["classes"]).ravel()
    places = np.flatnonzero(classes >= 0)[::-1]  # the best one ends up on top
    boxes = answer["boxes"].tolist() if "boxes" in answer else []
    for place in places if boxes else ():  # before any caption, so that no line crosses one
        x0, y0, x1, y1 = boxes[place]
        pen.rectangle((x0, y0, max(x0, x1), max(y0, y1)), None, _colour(classes[place]), max(2, size // 7))
    for place in places:
        text, colour = f"{names[place]} {answer['scores'].flat[place]:.0%}", _colour(classes[place])
        width, height = pen.textlength(text, font) + size / 2, size * 1.3
        x, y = 0.0, place * height
        if boxes:
            x, y = max(0, min(boxes[place][0], image.width - width)), max(0, boxes[place][1] - height)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + size / 4, y + height / 2), text, "black", font, anchor="lm")
    return image


def mask_in_picture(mask: Array, region: Array, width: int, height: int) -> Array:
    """The class of each of the picture's own pixels; 0 where a crop left the picture unseen."""

    def cells(pixels: int, start: float, end: float, count: int) -> Array:
        cell = np.floor((np.arange(pixels) + 0.5 - start) * count / (end - start)).astype(int)
        return np.asarray(cell.clip(-1, count) + 1)

    x0, y0, x1, y1 = region
    rows, columns = cells(height, y0, y1, mask.shape[0]), cells(width, x0, x1, mask.shape[1])
    return np.asarray(np.pad(mask, 1)[np.ix_(rows, columns)])


@functools.lru_cache(maxsize=64)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has little more than ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except OSError:
        return ImageFont.load_default(size)


def _tinted(rgb: Array, mask: Array) -> Array:
    """Class 0 is taken to be the background."""
    palette = np.array([_colour(number) for number in range(int(mask.max()) + 1)], np.uint8)
    blend = cv2.addWeighted(rgb, 1 - MASK_OPACITY, palette[mask], MASK_OPACITY, 0)
    return np.where(mask[..., None] > 0, blend, rgb)


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio round the colour wheel keep neighbouring classes apart."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(number * 0.381966 % 1, 0.7, 1))
