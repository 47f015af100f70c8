"""Fakes the parts of torch.cuda that the NVENC engine uses, with host memory and the stand-in."""

import contextlib
import ctypes
import itertools
import threading

import torch

from vcllm_comm.codec.engines.video import nvidia_driver

GPU = 1
_DLPACK_CPU = 1
_DLPACK_CUDA = 2


class TorchCuda:
    """`waits` lists (waiting stream, awaited stream) by handle; the caller's stream is 0."""

    def __init__(self, driver, monkeypatch):
        self.driver = driver
        self.waits = []
        self.gpu_name = "NVIDIA GeForce RTX 5090"
        self._handles = itertools.count(0x1000, 0x10)
        self._local = threading.local()
        self._from_dlpack = torch.from_dlpack
        monkeypatch.setattr(nvidia_driver, "get_device_ordinal", lambda device: GPU)
        monkeypatch.setattr(torch.cuda, "Stream", self.create_stream)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: self.gpu_name)
        monkeypatch.setattr(torch.cuda, "current_stream", self.current_stream)
        monkeypatch.setattr(torch.cuda, "stream", self.stream)
        monkeypatch.setattr(torch, "from_dlpack", self.from_dlpack)

    def create_stream(self, device, priority=0):
        return Stream(self, next(self._handles))

    def current_stream(self, device=None):
        return getattr(self._local, "stream", None) or Stream(self, 0)

    @contextlib.contextmanager
    def stream(self, stream):
        outer = self.current_stream()
        self._local.stream = stream
        try:
            yield
        finally:
            self._local.stream = outer

    def from_dlpack(self, frame):
        """Alias the decoder's buffer. It is filled only if this is the decoder's stream."""
        handle = self.current_stream().cuda_stream
        capsule = frame.__dlpack__(stream=handle or 1)
        self.driver.run_stream(handle)

        get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
        get_pointer.argtypes = (ctypes.py_object, ctypes.c_char_p)
        get_pointer.restype = ctypes.c_void_p
        # A DLTensor begins with its data pointer, device type and device number.
        device = (ctypes.c_int * 2).from_address(get_pointer(capsule, b"dltensor") + 8)
        assert tuple(device) == (_DLPACK_CUDA, GPU)
        device[:] = _DLPACK_CPU, 0
        return self._from_dlpack(capsule)


class Stream:
    def __init__(self, cuda, handle):
        self._cuda = cuda
        self.cuda_stream = handle

    def wait_stream(self, other):
        self._cuda.waits.append((self.cuda_stream, other.cuda_stream))

    def synchronize(self):
        self._cuda.driver.run_stream(self.cuda_stream)
