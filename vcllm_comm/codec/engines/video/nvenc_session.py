"""One NVENC session. It keeps frames in flight, so that its encoder never waits for the host."""

from collections import deque
from types import ModuleType

import torch

from . import nvidia_driver
from .engine import GREY, FrameShape

OUTPUT_DELAY = 3
"""The encoder returns a frame's picture once this many later frames have been submitted."""

_FORCE_IDR = 2
_OUTPUT_SPS_PPS = 4
# Drivers may refuse a GOP of one frame. Each frame is forced to IDR, so any longer one will do.
_GOP_FRAMES = 30


class _Plane:
    """One plane of a surface, with the exact shape and strides that PyNvVideoCodec requires."""

    def __init__(self, address: int, height: int, width: int, channels: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "data": (address, False),
            "shape": (height, width, channels),
            "strides": (width * channels, channels, 1),
        }


class Surface:
    """One frame of an NV12 batch, which it keeps alive. PyNvVideoCodec takes no bare tensor."""

    def __init__(self, batch: torch.Tensor, index: int) -> None:
        self._batch = batch
        self.picture = b""
        """The frame's bitstream, which `Session.submit` sets when the encoder returns it."""
        height, width = batch.shape[1] * 2 // 3, batch.shape[2]
        luma = batch.data_ptr() + index * batch.stride(0)
        self._planes = [
            _Plane(luma, height, width, 1),
            _Plane(luma + height * width, height // 2, width // 2, 2),
        ]

    def cuda(self) -> list[_Plane]:
        return self._planes


def to_surfaces(frames: torch.Tensor) -> list[Surface]:
    """Converts luma frames to NV12 surfaces, all at once, on the current stream."""
    count, height, width = frames.shape
    batch = _create_grey_nv12(count, (height, width), frames.device)
    batch[:, :height] = frames
    return [Surface(batch, index) for index in range(count)]


class Session:
    """An NVENC session. PyNvVideoCodec has no close(), so dropping the last reference frees it."""

    def __init__(
        self, nvc: ModuleType, codec: str, shape: FrameShape, qp: int, device: torch.device
    ) -> None:
        # PyNvVideoCodec replaces the default stream (handle 0) with one that waits for nothing.
        self.stream = torch.cuda.Stream(device, priority=-1)
        gpu = nvidia_driver.get_device_ordinal(device)
        height, width = shape
        # Assign the encoder before its inputs, so it is freed first: its teardown still reads them.
        with nvidia_driver.restore_context_on_error(gpu):
            # Test any new keyword: unknown ones are ignored, and `aq=0` has switched AQ on.
            self._encoder = nvc.CreateEncoder(
                width,
                height,
                "NV12",
                False,
                gpu_id=gpu,
                cudastream=self.stream.cuda_stream,
                codec=codec,
                preset="P1",
                tuning_info="ultra_low_latency",
                rc="constqp",
                constqp=qp,
                gop=_GOP_FRAMES,
                bf=0,
                extra_output_delay=OUTPUT_DELAY,
            )
        self._in_flight: deque[Surface] = deque()
        with torch.cuda.stream(self.stream):
            self._filler = Surface(_create_grey_nv12(1, shape, device), 0)

    def submit(self, surface: Surface) -> None:
        """Queues a frame, and waits only for the one submitted OUTPUT_DELAY calls earlier."""
        self._in_flight.append(surface)
        for packet in self._encoder.Encode(surface, _FORCE_IDR | _OUTPUT_SPS_PPS):
            self._in_flight.popleft().picture = bytes(packet["data"])

    def flush_picture(self) -> None:
        """Flushes one pending picture by submitting a grey filler frame.

        PyNvVideoCodec's only flush is EndEncode, which tells the driver that the stream has ended.
        """
        self.submit(self._filler)


def _create_grey_nv12(count: int, shape: FrameShape, device: torch.device) -> torch.Tensor:
    height, width = shape
    return torch.full((count, height * 3 // 2, width), GREY, dtype=torch.uint8, device=device)
