"""Pictures to a model's input on the GPU, and large scores reduced before they cross the bus."""

import math
from collections.abc import Sequence

import numpy as np

from trtpool.backends.base import DeviceTensor
from trtpool.backends.cuda import DeviceBuffer, PinnedBuffer, address_of, check, cu
from trtpool.backends.stream import Stream
from trtpool.errors import InputError
from trtpool.tensors import Array, Tensors
from trtpool.vision import jpeg, nvjpeg
from trtpool.vision.decode import TURNS, Source, decode, threads
from trtpool.vision.kernel import Kernel
from trtpool.vision.postprocess import BestClass
from trtpool.vision.preprocess import Faults
from trtpool.vision.recipe import Recipe

GROUP_BYTES = 256 << 20
"""A batch of large pictures is resized in groups of about this size, to bound the memory of a lane."""

View = tuple[int, int, int, int, int, int]
"""Pixels on the GPU, as resize.cu reads them: address, width, height, x step, y step, channel step."""

_BLANK: View = (0, 1, 1, 0, 0, 0)
_C_TYPES = {1: "unsigned char", 2: "short", 4: "int", 8: "long long"}


class GpuPreprocessor:
    """Only compressed bytes or uint8 pixels cross the bus. Used by one thread, in the current context."""

    def __init__(self, recipe: Recipe, stream: int) -> None:
        self._recipe, self._lane_stream = recipe, stream
        # nvJPEG launches a kernel per picture. At normal priority each waits behind other lanes' models.
        self._stream = Stream(urgent=True, siblings=[]).handle
        self._filled = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._kernel = Kernel("resize", **resize_macros(recipe))
        self._levels, self._table, self._pixels = DeviceBuffer(), DeviceBuffer(), DeviceBuffer()
        self._levels.reserve(recipe.levels.nbytes)
        self._upload(self._levels.address, recipe.levels)
        library = nvjpeg.library()
        self.decoder = nvjpeg.JpegDecoder(library) if library else None

    def fill(self, pictures: Sequence[Array], batch: DeviceTensor) -> tuple[Array, Faults]:
        """Queue the work on the stream; rows left over become blank. Wait for it before the next call.

        Returns each picture's upright (width, height), and the faults.
        """
        faults: Faults = {}
        sizes: list[Array] = []
        group: dict[int, tuple[Source, int]] = {}
        first = used = 0
        for row, picture in enumerate(pictures):
            try:
                source = self._recipe.admit(picture)
            except InputError as error:
                faults[row] = str(error)
                continue
            channels = 3 if isinstance(source.data, bytes) else source.data.shape[2]
            room = -(-source.width * source.height * channels // 256) * 256
            if group and used + room > GROUP_BYTES:
                sizes.append(self._resize(self._load(group, used, faults), range(first, row), batch))
                check(cu.cuStreamSynchronize(self._stream))
                group, first, used = {}, row, 0
            group[row] = source, used
            used += room
        sizes.append(self._resize(self._load(group, used, faults), range(first, batch.shape[0]), batch))
        check(cu.cuEventRecord(self._filled, self._stream))
        check(cu.cuStreamWaitEvent(self._lane_stream, self._filled, 0))
        return np.concatenate(sizes)[: len(pictures)], faults

    def close(self) -> None:
        if self.decoder:
            self.decoder.close()
            self.decoder = None

    def _load(self, group: dict[int, tuple[Source, int]], nbytes: int, faults: Faults) -> dict[int, View]:
        """Put each row's pixels at its offset in the buffer: by nvJPEG if it can, or else from the host."""
        self._pixels.reserve(nbytes)
        views = self._decode_jpegs(group)
        rest = {row: entry for row, entry in group.items() if row not in views}
        decoding = {
            row: threads().submit(decode, s) for row, (s, _) in rest.items() if isinstance(s.data, bytes)
        }
        for row, (source, offset) in rest.items():
            try:
                pixels = np.ascontiguousarray(decoding[row].result() if row in decoding else source.data)
            except InputError as error:
                faults[row] = str(error)
                continue
            address, (height, width, channels) = self._pixels.address + offset, pixels.shape
            self._upload(address, pixels)
            views[row] = address, width, height, channels, width * channels, int(channels > 1)
        return views

    def _decode_jpegs(self, group: dict[int, tuple[Source, int]]) -> dict[int, View]:
        files, targets, views = [], [], {}
        for row, ((data, width, _, header), offset) in group.items():
            if header and isinstance(data, bytes) and nvjpeg.takes(header):
                address = self._pixels.address + offset
                files.append(data)
                targets.append((address, width * 3))
                views[row] = _upright(address, header)
        if not (files and self.decoder):
            return {}
        if self.decoder.decode(files, targets, self._stream):
            return views
        check(cu.cuStreamSynchronize(self._stream))  # raises if the GPU, not a picture, is at fault
        return {}

    def _resize(self, views: dict[int, View], rows: range, batch: DeviceTensor) -> Array:
        recipe = self._recipe
        sources = np.array([views.get(row, _BLANK) for row in rows], np.int64)
        placement = recipe.place(sources[:, 1:3])
        table = np.hstack([sources, placement.resized, placement.corner])
        self._table.reserve(table.nbytes)
        self._upload(self._table.address, np.ascontiguousarray(table))
        target = batch.address + math.prod(recipe.shape(rows.start)) * recipe.dtype.itemsize
        addresses = self._table.address, self._levels.address, target
        self._kernel.launch(recipe.width * recipe.height, len(rows), self._stream, *addresses)
        return placement.size

    def _upload(self, address: int, array: Array) -> None:
        """The driver has staged pageable memory by the time it returns, so temporary arrays are safe."""
        check(cu.cuMemcpyHtoDAsync(address, address_of(array), array.nbytes, self._stream))


class GpuBestClass:
    """`BestClass` on the GPU, for float16 or float32 scores."""

    def __init__(self, job: BestClass, dtype: str, stream: int) -> None:
        self._job, self._stream = job, stream
        index = _C_TYPES[job.index_type.itemsize]
        self._kernel = Kernel("best_class", HALF=int(dtype == "float16"), LEAD=job.lead, INDEX=index)
        self._device, self._host = DeviceBuffer(), PinnedBuffer()

    def __call__(self, scores: DeviceTensor) -> Tensors:
        """Queue the work. The arrays hold the result once the stream has been waited for."""
        job, (before, channels, after) = self._job, self._job.around_axis(scores.shape)
        shape = before + after
        positions, width = math.prod(shape), job.lead + 1 if job.lead else 0
        kept_bytes = positions * width * 4
        nbytes = kept_bytes + positions * job.index_type.itemsize
        self._device.reserve(nbytes)
        self._host.reserve(nbytes)
        kept = self._device.address
        arguments = scores.address, positions, channels, math.prod(after), kept + kept_bytes, kept
        self._kernel.launch(positions, 1, self._stream, *arguments)
        check(cu.cuMemcpyDtoHAsync(self._host.address, kept, nbytes, self._stream))
        return {
            "best": np.ndarray(shape, job.index_type, self._host.array, kept_bytes),
            "kept": np.ndarray((*shape, width), np.float32, self._host.array),
        }


def resize_macros(recipe: Recipe) -> dict[str, int | str]:
    config = recipe.config
    return {
        "WORD": _C_TYPES[recipe.dtype.itemsize],
        "WIDTH": recipe.width,
        "HEIGHT": recipe.height,
        "CHANNELS": recipe.channels,
        "PLANAR": int(recipe.planar),
        "RGB": int(config.channels == "rgb"),
        "FILL": config.fill,
        "ANTIALIAS": int(config.interpolation != "linear"),
        "BICUBIC": int(config.interpolation == "bicubic"),
    }


def _upright(address: int, header: jpeg.Header) -> View:
    """EXIF orientation costs nothing: the kernel just walks the stored pixels another way."""
    width, height, x_step, y_step = header.width, header.height, 3, header.width * 3
    transpose, x, y = TURNS[header.orientation]
    if transpose:
        width, height, x_step, y_step = height, width, y_step, x_step
    address += (x < 0) * (width - 1) * x_step + (y < 0) * (height - 1) * y_step
    return address, width, height, x * x_step, y * y_step, 1
