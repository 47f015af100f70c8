"""Builds and loads a fake NVIDIA driver, which encodes and decodes with FFmpeg.

It verifies keywords, layouts, stream order and buffer lifetime. It cannot verify that a real driver
accepts the settings, nor NVENC's quality or speed.
"""

import ctypes
import functools
import os
import subprocess
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
LIBRARIES = {
    "libcuda.so.1": "cuda.c",
    "libnvidia-encode.so.1": "encode.c",
    "libnvcuvid.so.1": "decode.c",
}

ReportCallback = CFUNCTYPE(None, c_char_p)
EncodeCallback = CFUNCTYPE(c_int, c_int, c_int, c_int, c_int, c_void_p, c_void_p, c_int)
DecodeCallback = CFUNCTYPE(
    c_int, c_int, c_void_p, c_int, POINTER(c_int), POINTER(c_int), c_void_p, c_int
)


class Controls(ctypes.Structure):
    _fields_ = (
        ("report", ReportCallback),
        ("encode", EncodeCallback),
        ("decode", DecodeCallback),
        ("has_encoder", c_int),
        ("decoder_count", c_int),
        ("session_cap", c_int),
        ("frames_until_failure", c_int),
        ("encoder_count", c_int),
        ("live_session_count", c_int),
        ("live_context_count", c_int),
        ("live_decoder_count", c_int),
        ("encoders_initialised", c_int),
        ("frames_encoded", c_int),
        ("frames_in_flight", c_int),
        ("frames_decoded", c_int),
        ("last_device", c_int),
    )


def find_headers():
    """Returns the parent directory of ffnvcodec/, or None. scripts/test.sh puts one in .venv."""
    roots = [
        Path(sys.prefix, "ffnvcodec"),
        sys.prefix,
        os.environ.get("FFNVCODEC_PREFIX", "/usr/local"),
    ]
    directories = [Path(root, "include") for root in roots]
    return next(
        (directory for directory in directories if (directory / "ffnvcodec").is_dir()), None
    )


def build_libraries(headers, directory):
    for library, source in LIBRARIES.items():
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            f"-I{headers}",
            SOURCE_DIRECTORY / source,
        ]
        if library != "libcuda.so.1":
            command.append(directory / "libcuda.so.1")
        subprocess.run([*command, f"-Wl,-soname,{library}", "-o", directory / library], check=True)


class Driver:
    """Loads the stand-in libraries, to which the real sonames then resolve in this process.

    Attributes:
        violations: Each misuse of the driver.
        queue_depths: For each non-grey frame, the frames in flight when the host waited for it.
        writes_invalid_headers: If set, pictures still decode, but fail the packet's header check.
        decode_callback: Called for each picture, while the host waits for it.
    """

    def __init__(self, directory):
        from . import pictures  # Imported lazily, so that tests can be collected without PyAV.

        self.cuda, *_ = (ctypes.CDLL(str(directory / name)) for name in LIBRARIES)
        self.controls = Controls.in_dll(self.cuda, "controls")
        self.controls.report = ReportCallback(lambda text: self.violations.append(text.decode()))
        self.controls.encode = EncodeCallback(functools.partial(pictures.encode, self))
        self.controls.decode = DecodeCallback(functools.partial(pictures.decode, self))
        self.reset()

    def reset(self):
        self.violations = []
        self.queue_depths = []
        self.writes_invalid_headers = False
        self.decode_callback = lambda: None
        controls = self.controls
        controls.has_encoder = True
        controls.encoder_count = 1
        controls.decoder_count = 1
        controls.session_cap = 8
        controls.frames_until_failure = -1
        controls.encoders_initialised = controls.frames_encoded = controls.frames_decoded = 0

    def run_stream(self, handle):
        self.cuda.run_stream(c_void_p(handle))
