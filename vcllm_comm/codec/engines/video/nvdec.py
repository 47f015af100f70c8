"""NVDEC decoding. PyNvVideoCodec blocks on each picture, so several decoders run in parallel."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from ....errors import EngineError, PacketError
from . import nvidia_driver
from .engine import MAX_DECODER_SHAPES, FrameShape, map_in_threads

# With two decoders, a hardware engine decodes one's picture while the host handles the other's.
_DECODERS_PER_ENGINE = 2
# Each decoder holds surfaces in GPU memory, and needs a thread.
_MAX_DECODERS = 8


class _Decoder:
    """A decoder for one frame size, since NVDEC rescales other sizes to the first it saw."""

    def __init__(self, nvc: ModuleType, codec: str, device: torch.device) -> None:
        self._nvc = nvc
        gpu = nvidia_driver.get_device_ordinal(device)
        # Unless given a stream, PyNvVideoCodec waits for the default one after each picture.
        self.stream = torch.cuda.Stream(device, priority=-1)
        try:
            with nvidia_driver.restore_context_on_error(gpu):
                self._decoder = nvc.CreateDecoder(
                    gpuid=gpu,
                    codec=getattr(nvc.cudaVideoCodec, codec.upper()),
                    cudastream=self.stream.cuda_stream,
                    usedevicememory=True,
                    latency=nvc.DisplayDecodeLatencyType.ZERO,
                )
        except Exception as error:  # PyNvVideoCodec's errors share no narrower base.
            raise _create_open_error(error) from error

    def decode(self, picture: bytes, frame: torch.Tensor) -> None:
        """Decodes a picture's luma into `frame`. `self.stream` must be the current stream."""
        bitstream = np.frombuffer(picture, np.uint8)
        packet = self._nvc.PacketData()
        packet.bsl_data = bitstream.ctypes.data
        packet.bsl = len(bitstream)
        packet.decode_flag = self._nvc.VideoPacketFlag.ENDOFPICTURE
        decoded = [torch.from_dlpack(item) for item in self._decoder.Decode(packet)]
        height, width = frame.shape
        actual = [(*planes.shape, planes.dtype) for planes in decoded]
        if actual != [(height * 3 // 2, width, torch.uint8)]:
            raise PacketError(f"expected one {(height, width)} NV12 picture, found {actual}")
        # The next Decode overwrites this buffer; a copy on the same stream comes before that.
        frame.copy_(decoded[0][:height])


class DecoderPool:
    """A GPU's decoders for one codec, opened on demand. Not thread-safe."""

    def __init__(self, nvc: ModuleType, codec: str, device: torch.device) -> None:
        self._nvc = nvc
        self._codec = codec
        self._device = device
        self._decoders_by_shape: dict[FrameShape, list[_Decoder]] = {}
        self._engine_count = 0

    def count_engines(self) -> int:
        """Returns the number of NVDEC engines. Raises EngineError if none supports the codec."""
        if not self._engine_count:
            codec = getattr(self._nvc.cudaVideoCodec, self._codec.upper())
            try:
                capabilities = self._nvc.GetDecoderCaps(
                    nvidia_driver.get_device_ordinal(self._device), codec
                )
            except Exception as error:
                raise _create_open_error(error) from error
            if not capabilities["supported"]:
                raise EngineError(
                    f'This GPU has no NVDEC for {self._codec}. Use backend="software".'
                )
            self._engine_count = max(1, capabilities.get("num_decoder_engines", 1))
        return self._engine_count

    def decode(self, pictures: Sequence[bytes], shape: FrameShape) -> torch.Tensor:
        """Decodes pictures into frames, ordered as if on the caller's current CUDA stream."""
        frames = torch.empty((len(pictures), *shape), dtype=torch.uint8, device=self._device)
        decoders = self._open_decoders(shape, len(pictures))
        caller_stream = torch.cuda.current_stream(self._device)

        def run_decoder(decoder_index: int) -> None:
            decoder = decoders[decoder_index]
            # A new thread starts on device 0, and outside its caller's inference mode.
            with torch.cuda.device_of(frames), torch.inference_mode():
                decoder.stream.wait_stream(caller_stream)
                with torch.cuda.stream(decoder.stream):
                    for index in range(decoder_index, len(pictures), len(decoders)):
                        decoder.decode(pictures[index], frames[index])

        try:
            # PyNvVideoCodec releases the GIL while it waits, so the threads overlap.
            map_in_threads(run_decoder, len(decoders), thread_count=len(decoders))
        except Exception as error:
            self._close_decoders(shape)
            raise PacketError(f"NVDEC cannot read a {self._codec} picture: {error}") from error
        finally:
            for decoder in decoders:
                caller_stream.wait_stream(decoder.stream)
        return frames

    def close(self) -> None:
        for shape in [*self._decoders_by_shape]:
            self._close_decoders(shape)

    def _open_decoders(self, shape: FrameShape, picture_count: int) -> list[_Decoder]:
        count = min(picture_count, _DECODERS_PER_ENGINE * self.count_engines(), _MAX_DECODERS)
        if (
            shape not in self._decoders_by_shape
            and len(self._decoders_by_shape) >= MAX_DECODER_SHAPES
        ):
            self.close()
        decoders = self._decoders_by_shape.setdefault(shape, [])
        while len(decoders) < count:
            decoders.append(_Decoder(self._nvc, self._codec, self._device))
        return decoders[:count]

    def _close_decoders(self, shape: FrameShape) -> None:
        """Frees one size's decoders, after waiting for copies that still read their buffers."""
        for decoder in self._decoders_by_shape.pop(shape):
            decoder.stream.synchronize()


def _create_open_error(error: Exception) -> EngineError:
    return EngineError(f"NVDEC did not open: {error}. {nvidia_driver.VIDEO_CAPABILITY_ADVICE}")
