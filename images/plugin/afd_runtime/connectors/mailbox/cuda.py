"""The calls to the CUDA driver that torch does not offer."""

import ctypes
import functools
import random
from typing import Any

import torch
from cuda.bindings import driver

MAX_WAITS = 255
"""The most operations that the driver takes in one batch."""


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise OSError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def _context(index: int) -> Any:
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, index))


def _enter(device: torch.device) -> None:
    """Make the device's context current, since a link's thread starts with none."""
    _call(driver.cuCtxSetCurrent, _context(device.index))


def is_under_mps(device: torch.device) -> bool:
    _enter(device)
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
    return bool(_call(driver.cuDeviceGetAttribute, attribute, _call(driver.cuCtxGetDevice)))


def pin(address: int, size: int, device: torch.device) -> int:
    _enter(device)
    _call(driver.cuMemHostRegister, address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
    return int(_call(driver.cuMemHostGetDevicePointer, address, 0))


def unpin(address: int, device: torch.device) -> None:
    _enter(device)
    _call(driver.cuMemHostUnregister, address)


def wait_for_flags(addresses: list[int]) -> None:
    """The stream waits, with no kernel running, so other processes can have the device.

    Waits that are issued together make one node of a CUDA graph, which halves the cost of each.
    """
    stream = torch.cuda.current_stream().cuda_stream
    for start in range(0, len(addresses), MAX_WAITS):
        waits = [_wait_for_flag(address) for address in addresses[start : start + MAX_WAITS]]
        _call(driver.cuStreamBatchMemOp, stream, len(waits), waits, 0)


@functools.cache
def _wait_for_flag(address: int) -> Any:
    wait = driver.CUstreamBatchMemOpParams()
    wait.operation = driver.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WAIT_VALUE_32
    wait.waitValue.address, wait.waitValue.value = address, 1
    wait.waitValue.flags = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ)
    return wait


class DeviceMemory:
    """Allocated by the driver. An IPC handle from torch's allocator would expose other tensors."""

    handle = b""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        _enter(device)
        self.nixl_address = self.address = int(_call(driver.cuMemAlloc, size))

    def close(self) -> None:
        _enter(self._device)
        _call(driver.cuMemFree, self.address)


class SharedDeviceMemory(DeviceMemory):
    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        _call(driver.cuMemsetD8, self.address, 0, size)
        handle = _call(driver.cuIpcGetMemHandle, self.address)
        self.handle = ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE)


class FabricMemory:
    """Memory that another node of an NVLink domain can map. UCX exports the handle by itself."""

    handle = b""
    handle_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC

    def __init__(self, size: int, device: torch.device) -> None:
        _enter(device)
        wanted, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        for each in (wanted, access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = device.index
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = self.handle_type
        # A shard outside the NVLink domain can then still reach it by RDMA.
        wanted.allocFlags.gpuDirectRDMACapable = 1
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        best = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        page = _call(driver.cuMemGetAllocationGranularity, wanted, best)
        self._size = size = size + -size % page
        pages = _call(driver.cuMemCreate, size, wanted, 0)
        try:
            # A shard's UCX knows a mapping by its owner's process id and its address, but not by
            # its node. Pods on two nodes could agree in both, so the address is left to chance.
            hint = random.SystemRandom().randrange(2**40, 2**46, page)
            self.address = int(_call(driver.cuMemAddressReserve, size, page, hint, 0))
            _call(driver.cuMemMap, self.address, size, 0, pages, 0)
        finally:
            _call(driver.cuMemRelease, pages)  # The mapping keeps them.
        _call(driver.cuMemSetAccess, self.address, size, [access], 1)
        _call(driver.cuMemsetD8, self.address, 0, size)
        self.nixl_address = self.address

    def close(self) -> None:
        _call(driver.cuMemUnmap, self.address, self._size)
        _call(driver.cuMemAddressFree, self.address, self._size)


class OpenedDeviceMemory:
    def __init__(self, handle: bytes, size: int, device: torch.device) -> None:
        if len(handle) != driver.CU_IPC_HANDLE_SIZE:
            raise OSError("attention offers no CUDA IPC handle")
        self.handle = handle
        self._device = device
        _enter(device)
        given = driver.CUipcMemHandle()
        ctypes.memmove(given.getPtr(), handle, len(handle))
        peer_access = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        self.address = int(_call(driver.cuIpcOpenMemHandle, given, peer_access))
        self.nixl_address = self.address
        if _call(driver.cuMemGetAddressRange, self.address)[1] < size:
            self.close()
            raise OSError("attention's memory is smaller than it says")

    def close(self) -> None:
        _enter(self._device)
        _call(driver.cuIpcCloseMemHandle, self.address)
