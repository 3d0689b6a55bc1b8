"""The EGL device, against a stand-in for the driver's library that numbers its GPUs backwards."""

import subprocess

from hvdrl.host import egl

LIBRARY = """
#include <stdint.h>
#include <string.h>
static unsigned list(int most, intptr_t* devices, int* count) {
    for (*count = 0; *count < 4; ++*count) devices[*count] = *count + 1;
    return 1;
}
static unsigned attribute(intptr_t device, int name, intptr_t* value) {
    *value = 3 - device;
    return name == 0x323A && device < 4;  // The last is a software renderer.
}
extern "C" void* eglGetProcAddress(const char* name) {
    return strcmp(name, "eglQueryDevicesEXT") ? (void*)attribute : (void*)list;
}
"""


def test_variables_name_the_cuda_devices_egl_index(tmp_path, monkeypatch):
    build = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libEGL.so.1"]
    subprocess.run(build, input=LIBRARY, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("EGL_DEVICE_ID", "7")
    assert egl.variables(0) == {"EGL_VISIBLE_DEVICES": "2", "MUJOCO_EGL_DEVICE_ID": "2"}
    assert egl.variables(5) == {}
