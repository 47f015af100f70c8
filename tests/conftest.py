import functools
import importlib.util
import os
import re
import shutil
import sys

import hypothesis
import pytest
import torch

import nvidia_stand_in
from helpers import skip_or_fail_in_ci
from nvidia_stand_in.torch_cuda import TorchCuda
from support import releases
from support.ranks import PRELOADED, RankError, read_loopback_bytes, run_ranks
from vcllm_comm.codec.engines.select import close_codecs

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)
# With more ranks than cores, gloo's thread preempts the holder of the lock that it needs, and then
# spins. SCHED_BATCH threads do not preempt on wake-up, and every rank inherits the policy.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# DeepSpeed imports Inductor to build a ZeRO engine. Each import would cost every rank seconds.
PRELOADED += ["torch._inductor.compile_fx", "torch.distributed.fsdp", "transformers.trainer"]

QUICK = re.compile(
    r"tests/(codec/test_(codec|engines|packet|quant)|ddp/test_ddp_setups|fsdp/test_hsdp"
    r"|exchange/test_(collectives|shapes)|checkpoint/test_(every|legacy)|weights/"
    r"|local/test_local_steps|project/test_(commands|layout)|hf/test_cache"
    r"|test_(config|registration))"
    r"|test_deepspeed_setup|test_a_script_is_compressed"
)
"""The tests of `-m quick`, which touch every part of the package."""

SLOWEST_FILES = {
    f"test_{name}"
    for name in [
        "triton",
        "scripts",
        "every_entry",
        "lifetime",
        "deepspeed_launch",
        "trainers",
        "launcher",
    ]
}
"""These run first, so that no worker is still running one while the others are idle."""

# Patterns of the error raised when each package is missing, in this process or on a rank.
OPTIONAL_PACKAGES = {
    "av": "needs PyAV|No module named 'av'|import of av halted",
    "deepspeed": "No module named 'deepspeed'|import of deepspeed halted",
    "PyNvVideoCodec": "PyNvVideoCodec is not installed|video library .* is missing",
}


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files with such tests, since the others need more packages."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if sys.version_info >= (3, 14):
        items[:] = [item for item in items if not item.get_closest_marker("floor_only")]
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FILES)
    for item in items:
        if QUICK.search(item.nodeid):
            item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Skip a gpu test that fails because of a missing package, as GPU machines often lack some."""
    if call.excinfo and item.get_closest_marker("gpu"):
        for package, expected_message in OPTIONAL_PACKAGES.items():
            if re.search(expected_message, str(call.excinfo.value)) and not is_installed(package):
                skip = functools.partial(pytest.skip, f"needs {package}")
                call.excinfo = pytest.CallInfo.from_call(skip, call.when).excinfo
    return (yield)


def is_installed(package):
    return importlib.util.find_spec(package) is not None


@pytest.fixture(scope="session")
def network_namespace():
    """Require network namespaces, for tests that count the bytes on an interface."""
    try:
        run_ranks(read_loopback_bytes, 1, isolated=True)
    except RankError as error:
        skip_or_fail_in_ci(str(error))


@pytest.fixture(scope="session")
def old_deepspeed():
    if not releases.OLD_DIRECTORY.exists():
        skip_or_fail_in_ci(releases.INSTALL_HINT)
    return releases.OLD_VERSION


@pytest.fixture(scope="session")
def driver_directory(tmp_path_factory):
    """The directory of the fake NVIDIA driver's libraries."""
    if torch.cuda.is_available():
        pytest.skip(
            "the fake driver would conflict with the real driver; the gpu tests run instead"
        )
    if sys.version_info >= (3, 15):
        pytest.skip("PyNvVideoCodec has no build for Python 3.15")
    headers = nvidia_stand_in.find_headers()
    if not (headers and shutil.which("cc") and all(map(is_installed, ["av", "PyNvVideoCodec"]))):
        skip_or_fail_in_ci(
            "the fake driver needs cc, av, pynvvideocodec and ffnvcodec's headers: "
            "see docs/development.md"
        )
    directory = tmp_path_factory.mktemp("driver")
    nvidia_stand_in.build_libraries(headers, directory)
    return directory


@pytest.fixture(scope="session")
def loaded_driver(driver_directory):
    return nvidia_stand_in.Driver(driver_directory)


@pytest.fixture
def cuda(loaded_driver, monkeypatch):
    """Lets NVENC engines run on CPU tensors, and fails the test if they misuse the driver."""
    loaded_driver.reset()
    yield TorchCuda(loaded_driver, monkeypatch)
    close_codecs()
    assert loaded_driver.violations == []
    controls = loaded_driver.controls
    assert (
        controls.live_session_count
        == controls.live_decoder_count
        == controls.live_context_count
        == 0
    )
    assert loaded_driver.cuda.count_pending_copies() == 0
    assert loaded_driver.cuda.is_in_primary_context()
