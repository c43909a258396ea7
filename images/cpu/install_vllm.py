"""Install the makers' vLLM wheel for a machine with no accelerator.

The wheel asks for several gigabytes of CUDA libraries that it never loads on a CPU, so it is
installed bare and then given the rest of its own requirements.
"""

import argparse
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

RELEASES = ("0.30.0", "0.35.0")
# 0.35 asks for torch 2.14, but only its compiled kernels need that, and a CPU loads none of them.
TORCH = "torch==2.13.0"
TORCHVISION = "torchvision==0.28.*"
# vLLM moves a KV cache through this thin package, which finds the build that the plugin installs.
# Its own requirements would add a second build, for CUDA 12.
NIXL = "nixl==1.5.2"
NOT_FOR_CPU = re.compile(
    r"torch(audio|vision|codec)?\b|nvidia-|pynv|nvtx|flashinfer|tilelang|fastsafetensors"
    r"|instanttensor|quack-|tokenspeed-|humming-|xgrammar",
    re.IGNORECASE,
)


def pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def install_vllm(release: str) -> None:
    pip("install", TORCH)
    pip("install", "--no-deps", f"vllm=={release}")
    required = [line for line in metadata.requires("vllm") or [] if "extra ==" not in line]
    # xgrammar requires Triton, which vLLM would then take for a usable GPU back end.
    pip("install", "--no-deps", *(line for line in required if line.startswith("xgrammar")))
    wanted = [line for line in required if not NOT_FOR_CPU.match(line)]
    pip("install", "--no-warn-conflicts", TORCH, *wanted)
    # A CUDA build of torch brings Triton too.
    if any(metadata.distributions(name="triton")):
        pip("uninstall", "--yes", "triton")


def install_torchvision() -> None:
    """Image processors need its transforms, which are plain Python.

    Its compiled ops load only beside the build of torch that they were made for. Its import fails
    when it describes those ops to the compiler, so that one module is emptied.
    """
    pip("install", "--no-deps", TORCHVISION)
    package = metadata.distribution("torchvision")
    Path(str(package.locate_file("torchvision/_meta_registrations.py"))).write_text("")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", choices=RELEASES, default=RELEASES[0])
    install_vllm(parser.parse_args().release)
    install_torchvision()
    pip("install", "--no-deps", NIXL)


if __name__ == "__main__":
    main()
