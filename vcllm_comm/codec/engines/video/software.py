"""x264, x265 and FFmpeg's decoders, through PyAV."""

import ctypes
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, cast

import numpy as np
import torch

from ....errors import EngineError, PacketError
from .codec import VideoCodec
from .engine import GREY, MAX_DECODER_SHAPES, FrameShape, VideoEngine, map_in_threads

try:
    import av
except ImportError as error:
    raise EngineError(
        f"Software video needs PyAV, which does not load: {error}. Run `pip install av`, or use "
        'codec="quant".'
    ) from error


_LIBRARIES = {"h264": "libx264", "hevc": "libx265"}


def _build_encoder_options(codec: str, qp: int, dump_descriptor: int | None) -> dict[str, str]:
    # Loop filters and perceptual tuning assume pictures; on tensors they only add error.
    common = f"qp={qp}:ipratio=1:keyint=1:aq-mode=0"
    if codec == "h264":
        # A dead zone saves bits at low rates, which use a high QP, and wastes them at high ones.
        dead_zone = 9 if qp > 24 else 1
        name = "x264-params"
        parameters = f"cabac=1:psy=0:no-deblock=1:deadzone-intra={dead_zone}"
        if dump_descriptor is not None:
            parameters += f":dump-yuv=/proc/self/fd/{dump_descriptor}"
    else:
        name = "x265-params"
        parameters = (
            "psy-rd=0:psy-rdoq=0:deblock=0:sao=0:info=0:log-level=none:pools=none:frame-threads=1"
        )
    return {"preset": "ultrafast", "tune": "zerolatency", name: f"{common}:{parameters}"}


def _create_memory_file() -> int:
    """Return a file descriptor. The builds of Python that uv installs have no `os.memfd_create`."""
    close_on_exec = 1
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"x264", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Picture(bytes):
    luma: np.ndarray
    """The samples that the picture decodes to, as reported by its encoder."""


class _Encoder:
    """An x264 or x265 encoder.

    PyAV hides x264's reconstructed frames, so on Linux x264 dumps them to a file in memory.
    """

    def __init__(self, codec: str, shape: FrameShape, qp: int) -> None:
        height, width = shape
        context = cast(av.VideoCodecContext, av.CodecContext.create(_LIBRARIES[codec], "w"))
        context.height, context.width = shape
        context.pix_fmt = "yuv420p"
        context.time_base = Fraction(1, 30)
        context.thread_count = 1
        self._dump_descriptor = None
        if codec == "h264" and sys.platform == "linux":
            self._dump_descriptor = _create_memory_file()
            weakref.finalize(self, os.close, self._dump_descriptor)
        context.options = {**_build_encoder_options(codec, qp, self._dump_descriptor)}
        self._context = context
        self._planes = np.full((height * 3 // 2, width), GREY, np.uint8)
        self._frame_count = 0
        # x264 puts a 600-byte banner in a stream's first picture, so encode a dummy one now.
        self.encode(self._planes[:height])

    def encode(self, luma: np.ndarray) -> bytes:
        self._planes[: len(luma)] = luma
        frame = av.VideoFrame.from_numpy_buffer(self._planes, format="yuv420p")
        frame.pts = self._frame_count
        self._frame_count += 1
        packets = self._context.encode(frame)
        if len(packets) != 1:
            raise EngineError(f"{self._context.name} output {len(packets)} packets for one frame.")
        if self._dump_descriptor is None:
            return bytes(packets[0])
        # x264 seeks to each frame's offset in its stream. Truncating the file keeps it sparse.
        dumped = os.pread(self._dump_descriptor, luma.size, frame.pts * self._planes.size)
        os.ftruncate(self._dump_descriptor, 0)
        if len(dumped) != luma.size:
            raise EngineError("x264 did not dump its reconstruction. Check that /proc is mounted.")
        picture = _Picture(packets[0])
        picture.luma = np.frombuffer(dumped, np.uint8).reshape(luma.shape)
        return picture


def create_padded_packet(picture: bytes) -> av.Packet:
    """Copies `picture` into a packet with the 64 bytes of padding that FFmpeg may read."""
    packet = av.Packet(len(picture))
    packet.update(picture)
    return packet


class _Decoder:
    def __init__(self, codec: str, shape: FrameShape) -> None:
        context = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
        context.thread_count = 1
        # `max_pixels` allows for FFmpeg's row padding.
        context.options = {
            "err_detect": "explode",
            "flags": "low_delay",
            "max_pixels": str(2 * shape[0] * shape[1]),
        }
        self._context = context

    def decode(self, picture: bytes, luma: np.ndarray) -> None:
        frames = self._context.decode(create_padded_packet(picture)) if picture else []
        actual = [(frame.height, frame.width, frame.format.name) for frame in frames]
        if actual != [(*luma.shape, "yuv420p")]:
            raise PacketError(f"Expected one {luma.shape} yuv420p picture, found {actual}.")
        plane = frames[0].planes[0]
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
        luma[:] = rows[:, : plane.width]


def _count_cores_per_rank() -> int:
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return max(1, (core_count or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


class SoftwareEngine(VideoEngine):
    """The CPU engine. Threads take whole frames, so the thread count does not affect the result."""

    backend = "software"
    frame_shape = (256, 512)

    def __init__(self, codec: str, device: torch.device, thread_count: int | None = None) -> None:
        super().__init__(codec, device)
        self._thread_count = thread_count or min(_count_cores_per_rank(), 16)
        self._lock = threading.Lock()
        self._idle: defaultdict[tuple[object, Hashable], list[Any]] = defaultdict(list)

    def encode(self, frames: torch.Tensor, qp: int) -> list[bytes]:
        self._check_frames(frames)
        lumas = frames.cpu().numpy()

        def encode_frame(index: int) -> bytes:
            with self._acquire_coder(_Encoder, self.frame_shape, qp) as encoder:
                return encoder.encode(lumas[index])

        try:
            return map_in_threads(encode_frame, len(lumas), self._thread_count)
        except av.codec.codec.UnknownCodecError as error:
            raise EngineError(
                f"This PyAV was built without {_LIBRARIES[self.codec]}. "
                "Install its wheel: pip install --force-reinstall --only-binary av av"
            ) from error
        except av.FFmpegError as error:
            raise EngineError(f"{_LIBRARIES[self.codec]} failed: {error}") from error

    def decode(self, pictures: Sequence[bytes], shape: FrameShape) -> torch.Tensor:
        lumas = np.empty((len(pictures), *shape), np.uint8)
        with self._lock:
            other_decoder_keys = [
                key for key in self._idle if key[0] is _Decoder and key[1] != (shape,)
            ]
            if len(other_decoder_keys) >= MAX_DECODER_SHAPES:
                for key in other_decoder_keys:
                    del self._idle[key]

        def decode_picture(index: int) -> None:
            with self._acquire_coder(_Decoder, shape) as decoder:
                decoder.decode(pictures[index], lumas[index])

        try:
            map_in_threads(decode_picture, len(pictures), self._thread_count)
        except av.FFmpegError as error:
            raise PacketError(f"A {self.codec} picture is unreadable: {error}") from error
        return torch.from_numpy(lumas).to(self.device)

    def reconstruct(self, pictures: Sequence[bytes]) -> torch.Tensor:
        lumas = [picture.luma for picture in pictures if isinstance(picture, _Picture)]
        if len(lumas) < len(pictures):
            return super().reconstruct(pictures)
        return torch.from_numpy(np.stack(lumas)).to(self.device)

    def require_decoder(self) -> None:
        """Does nothing: every build of PyAV decodes both H.264 and HEVC."""

    def close(self) -> None:
        with self._lock:
            self._idle.clear()

    @contextmanager
    def _acquire_coder[T](self, coder_class: Callable[..., T], *settings: Hashable) -> Iterator[T]:
        """Yields a pooled or new encoder or decoder. It is discarded if the block raises.

        After an exception its state is unknown.
        """
        with self._lock:
            idle = self._idle[coder_class, settings]
            coder = idle.pop() if idle else None
        if coder is None:
            coder = coder_class(self.codec, *settings)
        yield coder
        with self._lock:
            idle.append(coder)


def open_codec(name: str, device: torch.device) -> VideoCodec:
    return VideoCodec(SoftwareEngine(name, device))
