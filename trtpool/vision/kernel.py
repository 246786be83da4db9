"""CUDA kernels, compiled at run time by NVRTC so that no CUDA toolkit is needed."""

import ctypes
from functools import cache
from importlib.resources import files

from cuda.bindings import nvrtc

from trtpool.backends.cuda import check, cu
from trtpool.errors import DeviceError

BLOCK = 256


class Kernel:
    """The function `name` of the file `name`.cu, loaded into the current context."""

    def __init__(self, name: str, **macros: int | str) -> None:
        device = check(cu.cuCtxGetDevice())
        attributes = cu.CUdevice_attribute
        major = check(
            cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        )
        minor = check(
            cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        )
        self._module = check(cu.cuModuleLoadData(compile_kernel(name, f"sm_{major}{minor}", **macros)))
        self._function = check(cu.cuModuleGetFunction(self._module, name.encode()))

    def launch(self, threads: int, rows: int, stream: int, *arguments: int) -> None:
        """Every argument is 64 bits wide: an address or a `long long`."""
        grid, block = (-(-threads // BLOCK), rows, 1), (BLOCK, 1, 1)
        typed = arguments, (ctypes.c_longlong,) * len(arguments)
        check(cu.cuLaunchKernel(self._function, *grid, *block, 0, stream, typed, 0))


@cache
def compile_kernel(name: str, architecture: str, **macros: int | str) -> bytes:
    """Machine code rather than PTX, which a driver older than NVRTC would refuse."""
    source = files("trtpool.vision").joinpath(f"{name}.cu").read_bytes()
    options = [f"--gpu-architecture={architecture}", *(f"-D{key}={value}" for key, value in macros.items())]
    program = check(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = bytearray(check(nvrtc.nvrtcGetProgramLogSize(program)))
            check(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(f"NVRTC cannot compile {name}.cu for {architecture}: {log[:-1].decode()}")
        code = bytearray(check(nvrtc.nvrtcGetCUBINSize(program)))
        check(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
