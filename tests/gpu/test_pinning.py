"""Host memory that the mailbox's kernels address."""

import weakref

import pytest
import torch

from afd_runtime.connectors.mailbox.memory import HostMemory

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)


def test_memory_that_was_never_closed_does_not_keep_other_memory_from_being_pinned():
    addresses = {HostMemory(4096, DEVICE).nixl_address for _ in range(8)}
    assert len(addresses) == 8


def test_closed_memory_is_freed():
    memory = HostMemory(4096, DEVICE)
    memory.close()
    gone = weakref.ref(memory)
    del memory
    assert gone() is None
