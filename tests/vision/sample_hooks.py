"""Hooks for test_stages.py."""

import sys

from trtpool.errors import InputError

NOT_A_FUNCTION = 3


def swap_red_and_blue(picture):
    if picture.shape[0] == 13:
        raise RuntimeError("unlucky")
    picture[:] = picture[..., ::-1].copy()
    return picture


def from_levels(inputs):
    if "quit" in inputs:
        sys.exit(3)
    if "levels" not in inputs:
        raise InputError("send levels")
    return {"x": inputs["levels"][..., None, None].repeat(32, 2).repeat(32, 3)}


def total(outputs):
    if outputs["logits"].sum() == 0:
        return {"total": object()}
    return {
        "total": outputs["logits"].sum(),
        "note": "fine",
        **({"region": outputs["region"]} if "region" in outputs else {}),
    }
