"""A split model's end of its links."""

import socket

import torch

from afd_runtime.config import link_secret
from afd_runtime.connectors.base import Endpoint
from afd_runtime.link.protocol.handshake import Identity
from afd_runtime.split.fingerprint import fingerprint
from afd_runtime.split.model import Skeleton


def endpoint_of(skeleton: Skeleton, device: torch.device, rank: int) -> Endpoint:
    config = skeleton.share.config
    name = f"{config.ffn_set or socket.gethostname()}/{rank}"
    identity = Identity(
        name, fingerprint(skeleton.vllm_config, config, skeleton.plan), link_secret()
    )
    return Endpoint(config, identity, skeleton.plan, device)
