"""Packages and programs that may be missing, and the commands that install them beside this interpreter.

lowtide is not on PyPI, so a command names the packages themselves, never an extra of lowtide's.
"""

import importlib
import shlex
import shutil
import sys
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder
from types import ModuleType

from lowtide.core.errors import InputError

REQUIREMENTS = {
    "dvc": "dvc>=3.60",
    "highspy": "highspy>=1.11",
    "hydra": "hydra-core>=1.3",
    "pandas": "pandas>=2.2",
    "peft": "peft>=0.17",
    "pyomo": "pyomo>=6.9.3",
    "swiglpk": "swiglpk>=5",
    "torchaudio": "torchaudio>=2.11",
    "torchvision": "torchvision>=0.26",
    "transformers": "transformers>=5",
}
"""By the name that is imported; the same as in pyproject.toml."""
_BUILT_FOR_TORCH = {"torchaudio", "torchvision"}
_COMPILER_COMMANDS = {
    "apt-get": "sudo apt-get install g++",
    "dnf": "sudo dnf install gcc-c++",
    "zypper": "sudo zypper install gcc-c++",
    "pacman": "sudo pacman -S gcc",
    "apk": "sudo apk add g++",
    "xcode-select": "xcode-select --install",
}


def require(module: str) -> ModuleType:
    """The module, or an `InputError` with the command that installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:  # the last two: a build for another release of torch
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        problem = "is not installed" if absent else f"cannot be imported ({' '.join(str(error).split())[:200]})"
        command = install_command(package, repair=not absent)
        raise InputError(f"this needs {package}, which {problem}. Run: {command}") from None


def install_command(*packages: str, repair: bool = False) -> str:
    """A shell command that installs these into the running environment, and leaves its torch as it is."""
    wanted = [REQUIREMENTS.get(package, package) for package in packages]
    if _BUILT_FOR_TORCH.intersection(packages):
        with suppress(metadata.PackageNotFoundError):
            wanted.append(f"torch=={metadata.version('torch').partition('+')[0]}")
    python, arguments = shlex.quote(sys.executable), shlex.join(["--upgrade"] * repair + wanted)
    if PathFinder.find_spec("pip"):  # setuptools watches the other finders for pip, and then cannot be imported
        return f"{python} -m pip install {arguments}"
    if shutil.which("uv"):
        return f"uv pip install --python {python} {arguments}"
    return f"{python} -m ensurepip && {python} -m pip install {arguments}"


def compiler_command() -> str:
    """A shell command that installs a C++ compiler on this system."""
    command = _COMPILER_COMMANDS[next(filter(shutil.which, _COMPILER_COMMANDS), "apt-get")]
    return command if shutil.which("sudo") else command.removeprefix("sudo ")
