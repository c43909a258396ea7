"""Install the makers' vLLM wheel for a machine with no accelerator.

The wheel asks for several gigabytes of CUDA libraries that it never loads on a CPU, so it is
installed bare and then given the rest of its own requirements.
"""

import argparse
import re
import subprocess
import sys
from importlib import metadata

RELEASES = ("0.30.0", "0.35.0")
# 0.35 asks for torch 2.14, but only its compiled kernels need that, and a CPU loads none of them.
TORCH = "torch==2.13.0"
TORCHVISION = "torchvision==0.28.*"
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
    """One made for another build of torch fails to import, and takes transformers down with it."""
    pip("install", "--no-deps", TORCHVISION)
    tried = subprocess.run([sys.executable, "-c", "import torchvision"], capture_output=True)
    if tried.returncode:
        pip("uninstall", "--yes", "torchvision")
        print(
            "Left out torchvision, which does not import beside this build of torch. Models whose "
            "image processor needs it will not start. Take both from one index to have it.",
            file=sys.stderr,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", choices=RELEASES, default=RELEASES[0])
    parser.add_argument("--torchvision", action="store_true", help="add it, if it imports")
    arguments = parser.parse_args()
    install_vllm(arguments.release)
    if arguments.torchvision:
        install_torchvision()


if __name__ == "__main__":
    main()
