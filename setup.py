"""Installs the start-up files that activate the DeepSpeed plugin, which pyproject.toml cannot."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python 3.15 runs the first file and skips the second. Python 3.14 reads only the second.
STARTUP_FILES = {
    "vcllm_comm.start": "_vcllm_comm_startup:install_finder\n",
    "vcllm_comm.pth": "import _vcllm_comm_startup; _vcllm_comm_startup.install_finder()\n",
}


class BuildWithStartup(build_py):
    def run(self) -> None:
        super().run()
        # An editable install ignores the build directory.
        install = self.get_finalized_command("install")
        directory = install.install_lib if self.editable_mode else self.build_lib
        for name, content in STARTUP_FILES.items():
            Path(directory, name).write_text(content)


setup(cmdclass={"build_py": BuildWithStartup})
