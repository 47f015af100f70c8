import pytest

from helpers import skip_without_nvenc


@pytest.fixture(params=["software quant", "software h264", "nvenc h264", "nvenc hevc"])
def engine(request):
    """Explicit `backend` and `codec` settings, so that a broken NVENC cannot pass by a fallback."""
    backend, codec = request.param.split()
    if backend == "nvenc":
        pytest.importorskip("PyNvVideoCodec")
        skip_without_nvenc()
    elif codec != "quant":
        pytest.importorskip("av")
    return {"backend": backend, "codec": codec}
