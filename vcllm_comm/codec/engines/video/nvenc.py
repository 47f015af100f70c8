"""NVENC and NVDEC through PyNvVideoCodec. Frames stay on the GPU; bitstreams reach the host."""

import itertools
import logging
import threading
from collections.abc import Sequence

import torch

from ....errors import EngineError
from . import nvidia_driver
from .codec import VideoCodec
from .engine import FrameShape, VideoEngine
from .nvdec import DecoderPool
from .nvenc_session import OUTPUT_DELAY, Session, Surface, to_surfaces

logger = logging.getLogger("vcllm_comm")


class NvencEngine(VideoEngine):
    """The GPU engine. Holds a session per hardware encoder for each QP. Training uses one QP."""

    backend = "nvenc"
    frame_shape = (512, 1024)

    def __init__(self, codec: str, device: torch.device) -> None:
        super().__init__(codec, device)
        self._nvc = nvidia_driver.load_pynvvideocodec()
        self._gpu = nvidia_driver.get_device_ordinal(device)
        # Encoders and decoders are separate hardware, so they have separate locks.
        self._encode_lock, self._decode_lock = threading.Lock(), threading.Lock()
        self._sessions: dict[int, list[Session]] = {}
        self._decoders = DecoderPool(self._nvc, codec, device)

    def encode(self, frames: torch.Tensor, qp: int) -> list[bytes]:
        self._check_frames(frames)
        surfaces = to_surfaces(frames)
        with self._encode_lock:
            # Sessions are reused only after success: a failure leaves unknown frames in flight.
            sessions = self._sessions.pop(qp, None) or self._open_sessions(qp)
            try:
                self._distribute_frames(surfaces, sessions[: len(surfaces)])
            except Exception as error:  # PyNvVideoCodec's errors share no narrower base.
                cause = str(error)
            else:
                self._sessions[qp] = sessions
                return [surface.picture for surface in surfaces]
            # Synchronise first, or a queued copy could write to a freed session's buffers.
            while sessions:
                sessions[-1].stream.synchronize()
                del sessions[-1]
            # Raise outside `except`: a chained traceback would keep the sessions open.
            raise EngineError(f"NVENC failed to encode a frame: {cause}")

    def decode(self, pictures: Sequence[bytes], shape: FrameShape) -> torch.Tensor:
        with self._decode_lock:
            return self._decoders.decode(pictures, shape)

    def require_decoder(self) -> None:
        """Checks for NVDEC only, since GPUs such as the H100 have NVDEC but no NVENC."""
        self._decoders.count_engines()

    def close(self) -> None:
        with self._encode_lock, self._decode_lock:
            self._sessions.clear()
            self._decoders.close()

    def _distribute_frames(self, surfaces: list[Surface], sessions: list[Session]) -> None:
        """Submits frames to the sessions round-robin, so that one thread keeps them all busy.

        The caller's stream need not wait for the sessions' streams: once a picture is returned, its
        frame has been read.
        """
        caller_stream = torch.cuda.current_stream(self.device)
        for session in sessions:
            session.stream.wait_stream(caller_stream)
        for surface, session in zip(surfaces, itertools.cycle(sessions)):
            session.submit(surface)
        for _ in range(OUTPUT_DELAY):
            for session in sessions:
                session.flush_picture()
        if not all(surface.picture for surface in surfaces):
            raise EngineError("the encoder returned no picture for it.")

    def _open_sessions(self, qp: int) -> list[Session]:
        sessions: list[Session] = []
        error_message = ""
        max_sessions = max(
            1, nvidia_driver.compute_session_limit(self.device) // (len(self._sessions) + 1)
        )
        self._sessions = {
            other_qp: sessions[:max_sessions] for other_qp, sessions in self._sessions.items()
        }
        try:
            with nvidia_driver.restore_context_on_error(self._gpu):
                capabilities = self._nvc.GetEncoderCaps(self._gpu, self.codec)
            for _ in range(max(1, min(capabilities.get("num_encoder_engines", 1), max_sessions))):
                sessions.append(Session(self._nvc, self.codec, self.frame_shape, qp, self.device))
        except Exception as error:
            error_message = nvidia_driver.describe_session_error(error, self.codec)
        if sessions:
            if error_message:
                logger.info("Using %d of this GPU's encoders. %s", len(sessions), error_message)
            return sessions
        if not self._sessions:
            raise EngineError(error_message)
        # The machine may be at its session cap, so close the other QPs' sessions and retry.
        self._sessions.clear()
        return self._open_sessions(qp)


def open_codec(name: str, device: torch.device) -> VideoCodec:
    return VideoCodec(NvencEngine(name, device))
