"""What a JPEG's header says. A GPU decodes a picture in less time than Pillow takes to open one."""

import struct
from typing import NamedTuple

from trtpool.errors import InputError

MAGIC = b"\xff\xd8\xff"

_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_BASELINE, _SCAN, _APP1, _ADOBE = 0xC0, 0xDA, 0xE1, 0xEE
_MAX_SEGMENTS = 4096
_ORIENTATION_TAG = 0x0112
_COMMON_SAMPLING = {b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}  # 4:4:4, 4:2:2 and 4:2:0


class Header(NamedTuple):
    width: int
    height: int
    orientation: int
    """EXIF's number for how the stored pixels must be turned; 1 is upright."""
    plain: bool
    """Baseline, 8-bit, grey or YCbCr with common subsampling: what hardware decoders take."""


def read_header(data: bytes) -> Header:
    """Raises InputError for a file that is cut short, which decoders would complete with grey."""
    frame, orientation, ycbcr, at = None, 0, True, 2
    try:
        for _ in range(_MAX_SEGMENTS):
            if data[at] != 0xFF:
                at = data.index(b"\xff", at)
            marker = data[at + 1]
            if marker == _SCAN:
                break
            if marker == 0xFF:  # padding
                at += 1
                continue
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _FRAMES:
                if frame:
                    raise InputError("the JPEG is damaged: it has two frame headers")
                frame = marker, struct.unpack_from(">BHHB", data, at + 4), data[at + 10 : end]
            elif marker == _APP1 and not orientation and data.startswith(b"Exif\0\0", at + 4):
                orientation = _orientation(data[at + 10 : end])
            elif marker == _ADOBE and data.startswith(b"Adobe", at + 4):
                ycbcr = data[at + 15] == 1
            at = end
    except InputError:
        raise
    except (IndexError, ValueError, struct.error):
        raise InputError("the JPEG is cut short") from None
    if not frame or marker != _SCAN:
        raise InputError("the JPEG's header is damaged")
    if data.rfind(b"\xff\xd9", at) < 0:
        raise InputError("the JPEG is cut short")
    kind, (bits, height, width, count), components = frame
    colour = ycbcr and components[::3] != b"RGB" and components[1::3] in _COMMON_SAMPLING
    plain = kind == _BASELINE and bits == 8 and (count == 1 or colour)
    return Header(width, height, orientation or 1, plain)


def _orientation(tiff: bytes) -> int:
    """Damaged EXIF data is common, and viewers then show the picture as it is stored."""
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
