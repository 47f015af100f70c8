"""The stand-in driver's encode and decode callbacks, which use FFmpeg. See stand_in.h."""

import ctypes
import functools
import threading
from fractions import Fraction

import av
import numpy as np

from vcllm_comm.codec.engines.video.software import create_padded_packet

_lock = threading.Lock()


def encode(driver, is_hevc, qp, width, height, nv12, out, capacity):
    planes = np.frombuffer(ctypes.string_at(nv12, width * height * 3 // 2), np.uint8)
    if (planes[width * height :] != 128).any():
        driver.violations.append("the chroma plane is not grey")
    with _lock:
        if (planes == 128).all():
            picture = _encode_grey_picture(is_hevc, qp, width, height)
        else:
            driver.queue_depths.append(driver.controls.frames_in_flight)
            picture = _encode_picture(is_hevc, qp, planes.reshape(-1, width))
        if driver.writes_invalid_headers:
            picture = _create_unused_header(is_hevc) + picture
    picture = picture[:capacity]
    ctypes.memmove(out, picture, len(picture))
    return len(picture)


def decode(driver, is_hevc, picture, size, width, height, nv12, capacity):
    driver.decode_callback()
    decoder = av.CodecContext.create("hevc" if is_hevc else "h264", "r")
    try:
        (frame,) = (
            decoder.decode(create_padded_packet(ctypes.string_at(picture, size))) + decoder.decode()
        )
    except (av.FFmpegError, ValueError):
        return 0
    width[0], height[0] = frame.width, frame.height
    planes = frame.to_ndarray(format="nv12").tobytes()[:capacity]
    ctypes.memmove(nv12, planes, len(planes))
    return len(planes)


def _encode_picture(is_hevc, qp, planes):
    frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
    (packet,) = _get_encoder(is_hevc, qp, frame.width, frame.height).encode(frame)
    return bytes(packet)


@functools.cache
def _encode_grey_picture(is_hevc, qp, width, height):
    return _encode_picture(is_hevc, qp, np.full((height * 3 // 2, width), 128, np.uint8))


def _create_unused_header(is_hevc):
    """Returns parameter sets for another size, which the picture's parameter sets override."""
    units = _encode_grey_picture(is_hevc, 26, 256, 256).split(b"\0\0\1")
    return b"\0\0\1".join(units[: 3 if is_hevc else 2])


@functools.cache
def _get_encoder(is_hevc, qp, width, height):
    """Keeps the loop filters and default dead zone, so its rates differ from SoftwareEngine's."""
    context = av.CodecContext.create("libx265" if is_hevc else "libx264", "w")
    context.width, context.height, context.pix_fmt = width, height, "yuv420p"
    context.time_base = Fraction(1, 30)
    context.thread_count = 1
    extra_parameters = "info=0:log-level=none" if is_hevc else "cabac=1:deblock=0,0"
    context.options = {
        "preset": "ultrafast",
        "tune": "zerolatency",
        "x265-params"
        if is_hevc
        else "x264-params": f"qp={qp}:ipratio=1:keyint=1:{extra_parameters}",
    }
    context.encode(av.VideoFrame(width, height, "yuv420p"))  # A dummy frame gets x264's banner.
    return context
