"""Points EGL renderers at this rank's GPU. EGL numbers GPUs in its own order, and ignores CUDA's variables.

Run as a script, with a CUDA index, it prints that GPU's EGL index. It imports only the standard library.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import suppress

VARIABLES = ("EGL_VISIBLE_DEVICES", "EGL_DEVICE_ID", "MUJOCO_EGL_DEVICE_ID")  # PyBullet, pyrender, MuJoCo.
_EGL_CUDA_DEVICE_NV = 0x323A
_MOST_DEVICES = 64


def variables(cuda_index: int) -> dict[str, str]:
    """Those that the user has not set. Asked in another process, since EGL does not survive a fork."""
    with suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-I", "-S", __file__, str(cuda_index)]
        index = subprocess.run(
            command, capture_output=True, text=True, timeout=30, check=False
        ).stdout.strip()
        if index.isdigit():
            return {name: index for name in VARIABLES if name not in os.environ}
    return {}


def _find(cuda_index: int) -> int | None:
    address = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    address.restype = pointer = ctypes.c_void_p
    found = address(b"eglQueryDevicesEXT"), address(b"eglQueryDeviceAttribEXT")
    if not all(found):
        return None
    list_devices = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, pointer, pointer)(found[0])
    attribute = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, ctypes.c_int, pointer)(found[1])
    devices, count, ordinal = (pointer * _MOST_DEVICES)(), ctypes.c_int(), ctypes.c_ssize_t()
    list_devices(_MOST_DEVICES, devices, ctypes.byref(count))
    for index in range(count.value):
        if (
            attribute(devices[index], _EGL_CUDA_DEVICE_NV, ctypes.byref(ordinal))
            and ordinal.value == cuda_index
        ):
            return index
    return None


if __name__ == "__main__":
    print(_find(int(sys.argv[1])))
