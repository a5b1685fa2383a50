"""Compile each .cu file beside this script to ptx/NAME.ptx, and assemble the result for every supported GPU.

Needs the packages in requirements.txt, and no GPU.
"""

import argparse
import ctypes
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
OUTPUT = SOURCES / "ptx"
# A kernel fuses a product and a sum only where it says fmaf, so its host build rounds as the GPU does.
OPTIONS = ("--gpu-architecture=compute_70", "--std=c++17", "--fmad=false")
ARCHITECTURES = ("sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90")


def pinned_file(package: str, path: str) -> str:
    """Return the path of a file in one of NVIDIA's wheels, which must have the pinned version."""
    requirements = SOURCES / "requirements.txt"
    try:
        wheel = importlib.metadata.distribution(package)
        if f"{package}=={wheel.version}" in requirements.read_text().splitlines():
            return str(wheel.locate_file(path))
    except importlib.metadata.PackageNotFoundError:
        pass
    sys.exit(f"{package} is missing or not the pinned version; run: pip install -r {requirements}")


def c_strings(strings: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*strings)


def program_text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path) -> str:
    """Compile one file. A warning is an error."""
    headers = sorted(SOURCES.glob("*.cuh"))
    program = ctypes.c_void_p()
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        source.read_bytes(),
        source.name.encode(),
        len(headers),
        c_strings([header.read_bytes() for header in headers]),
        c_strings([header.name.encode() for header in headers]),
    )
    options = c_strings([option.encode() for option in OPTIONS])
    status = status or nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = program_text(nvrtc, program, "ProgramLog")
    if status or log:
        sys.exit(f"{source}: NVRTC status {status}\n{log}")
    ptx = program_text(nvrtc, program, "PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return ptx


def assemble(ptx: Path) -> None:
    """Prove that each GPU accepts the file, with every value in a register."""
    ptxas = pinned_file("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas")
    strict = ["--warning-as-error", "--warn-on-spills"]
    for architecture in ARCHITECTURES:
        command = [ptxas, *strict, f"--gpu-name={architecture}", "--output-file", os.devnull, str(ptx)]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"{ptx} does not assemble for {architecture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the committed PTX differs")
    check = parser.parse_args().check
    # NVRTC opens its built-ins by name, which finds them only if they are loaded already.
    ctypes.CDLL(pinned_file("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(pinned_file("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"))
    sources = sorted(SOURCES.glob("*.cu"))
    wanted = {OUTPUT / f"{source.stem}.ptx": compile_to_ptx(nvrtc, source) for source in sources}
    present = {path: path.read_text() for path in OUTPUT.glob("*.ptx")}
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if check and stale:
        sys.exit(f"out of date: {', '.join(path.name for path in stale)}; run {sys.argv[0]}")
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()
    for path in wanted:
        assemble(path)
    print(f"{len(wanted)} PTX files are current and assemble for {', '.join(ARCHITECTURES)}")


if __name__ == "__main__":
    main()
