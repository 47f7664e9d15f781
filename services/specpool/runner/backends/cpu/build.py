"""Picks the kernels for this CPU, and compiles them into the user's cache on first use.

Compiling here rather than at install keeps the distribution pure Python, so the SDK needs no compiler.
"""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from specpool.errors import StartupError
from specpool.host.cache import cache_folder, make_once

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent / "csrc"
_BUILT = Path(__file__).parent / "built"
# Contraction is off so that the compiler cannot round one tile shape differently from another.
_FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off")
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The CPU features that each set of kernels needs, best first.
FEATURES = {
    "amx": (*_AVX512, "avx512_vnni", "amx_tile", "amx_bf16"),
    "avx512-bf16": (*_AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512-vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2-vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
}
_DEFINES = {"amx": ("-DAMX_TILES=HardwareTiles",), "avx512-bf16": ("-DSPECPOOL_BF16_DOT",)}
_DECODER, _AMX_CHECK = "decoder.cpp", "amx_check.cpp"
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_TIMEOUT_S = 600


def runnable_kernels() -> list[str]:
    """The kernels that this CPU can run, best first."""
    try:
        words = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return []
    runnable = [name for name, features in FEATURES.items() if words.issuperset(features)]
    if "amx" in runnable and not _can_use_amx():
        runnable.remove("amx")
    if "avx512-bf16" in runnable and "AuthenticAMD" not in words:
        # Intel's bfloat16 dot product is no faster than two fused multiply-adds, and it rounds the activations.
        runnable.remove("avx512-bf16")
        runnable.append("avx512-bf16")
    return runnable


def compiler_flags(kernels: str) -> list[str]:
    # AMX is written in assembly, which needs no flag.
    features = [feature.replace("_", "") for feature in FEATURES[kernels] if not feature.startswith("amx")]
    return [*_FLAGS, *(f"-m{feature}" for feature in features), *_DEFINES.get(kernels, ())]


def amx_obstacle(flags: list[str]) -> str | None:
    """Why products on these flags' tiles cannot be trusted, if they cannot. A child tries them, in case they fault."""
    program = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).specpool_check_amx())"
    try:
        command = [sys.executable, "-I", "-S", "-c", program, str(_built(_AMX_CHECK, flags))]
        status = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S).returncode
    except (StartupError, OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return f"their self-check ended with status {status}" if status else None


def load_library(flags: list[str]) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_built(_DECODER, flags)))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"cannot build or load the kernels: {error}") from error
    library.specpool_start.restype = ctypes.c_void_p
    library.specpool_stop.argtypes = (ctypes.c_void_p,)
    library.specpool_forward.argtypes = (*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p)
    return library


def build_all() -> None:
    """Compiles into the installed package, for an image that has no compiler and does not know its CPU."""
    _BUILT.mkdir(exist_ok=True)
    if platform.machine() != "x86_64":
        return
    for source, kernels in [(_AMX_CHECK, "amx"), *((_DECODER, each) for each in FEATURES)]:
        flags = compiler_flags(kernels)
        _compile(source, flags, _BUILT / _file_name(source, flags))


@functools.cache
def _can_use_amx() -> bool:
    """Linux lets a process use the tiles only once it has asked, which this does."""
    refused = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))
    if reason := "Linux refuses the use of tiles" if refused else amx_obstacle(compiler_flags("amx")):
        logger.warning("this CPU has AMX, but the amx kernels cannot run: %s", reason)
    return not reason


def _built(source: str, flags: list[str]) -> Path:
    name = _file_name(source, flags)
    if (_BUILT / name).exists():
        return _BUILT / name
    return make_once(cache_folder("kernels") / name, functools.partial(_compile, source, flags))


def _file_name(source: str, flags: list[str]) -> str:
    """The flags name every CPU feature that the code uses, so machines of all kinds can share one cache."""
    digest = hashlib.sha256(repr((source, flags, platform.libc_ver())).encode())
    for each in sorted(_SOURCES.iterdir()):
        digest.update(each.read_bytes())
    return f"{digest.hexdigest()[:24]}.so"


def _compile(source: str, flags: list[str], path: Path) -> None:
    found = [name for name in ("c++", "g++", "clang++") if shutil.which(name)]
    compiler = shlex.split(os.environ.get("CXX", "")) or found[:1]
    if not compiler:
        raise StartupError("there is no C++ compiler to build the kernels with; install g++ or clang, or set CXX")
    logger.info("compiling the CPU kernels, once")
    command = [*compiler, *flags, str(_SOURCES / source), "-o", str(path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    if result.returncode:
        raise StartupError(f"{compiler[0]} could not compile the kernels:\n{result.stderr[-2000:]}")
