"""Every call into cuda-bindings: virtual memory, pinned memory, and memory that two processes share."""

import ctypes
import weakref
from typing import Any

import torch
from cuda.bindings import driver

from rollout.errors import RolloutError
from rollout.memory.host import HostRegion

# The driver wipes freed memory in the background. One large request waits for all of that to end,
# where smaller ones take the pages that are already clean.
CHUNK_BYTES = 2**30
IPC_HANDLE_BYTES = 64  # the driver's CU_IPC_HANDLE_SIZE


class CudaDriverError(RolloutError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """Unpack the (status, value) of a driver call."""
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaDriverError(f"The CUDA driver reported {status.name}.")
    return values[0] if values else None


def driver_version() -> tuple[int, int]:
    return divmod(checked(driver.cuDriverGetVersion()) // 10, 100)


def has_virtual_memory(device: torch.device) -> bool:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return bool(checked(driver.cuDeviceGetAttribute(attribute, device.index)))


class DeviceBytes:
    """Raw device memory in the form that `torch.as_tensor` adopts. Tensors keep this object alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 2,
        }


class CudaRegion:
    """Virtual memory: the address stays while the physical memory comes and goes."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._mapping = _Mapping(size, device)
        owner = DeviceBytes(self._mapping.address, size)
        # The addresses are given up with the last tensor, so none can dangle.
        weakref.finalize(owner, self._mapping.free).atexit = False
        try:
            self._mapping.map()
        except MemoryError:
            self._mapping.unmap()
            raise
        self.bytes = torch.as_tensor(owner, device=device)

    def map(self) -> None:
        self._mapping.map()

    def unmap(self) -> None:
        """The caller must first wait for every kernel that uses the region."""
        self._mapping.unmap()


class _Mapping:
    def __init__(self, size: int, device: torch.device) -> None:
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index
        self._access = driver.CUmemAccessDesc()
        self._access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._access.location.id = device.index
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granule = checked(driver.cuMemGetAllocationGranularity(self._properties, minimum))
        self._size = -(-size // granule) * granule
        self._mapped = 0
        self.address = int(checked(driver.cuMemAddressReserve(self._size, 0, 0, 0)))

    def map(self) -> None:
        while self._mapped < self._size:
            address, size = self.address + self._mapped, min(CHUNK_BYTES, self._size - self._mapped)
            handle = checked(driver.cuMemCreate(size, self._properties, 0))
            try:
                checked(driver.cuMemMap(address, size, 0, handle, 0))
                self._mapped += size
            finally:
                # The mapping now holds the only reference, so unmapping frees the memory.
                checked(driver.cuMemRelease(handle))
            checked(driver.cuMemSetAccess(address, size, [self._access], 1))

    def unmap(self) -> None:
        while self._mapped:
            start = (self._mapped - 1) // CHUNK_BYTES * CHUNK_BYTES
            checked(driver.cuMemUnmap(self.address + start, self._mapped - start))
            self._mapped = start

    def free(self) -> None:
        self.unmap()
        checked(driver.cuMemAddressFree(self.address, self._size))


class PinnedBytes:
    """Page-locked host memory of an exact size. PyTorch's own rounds up to a power of two."""

    def __init__(self, size: int) -> None:
        self.bytes = HostRegion(size, huge_pages=True).bytes  # far fewer pages to lock
        self.bytes.zero_()  # on all of our threads, where the driver would fault the pages in on one
        checked(driver.cuMemHostRegister(self.bytes.data_ptr(), size, 0))
        weakref.finalize(self, _unpin, self.bytes).atexit = False


def _unpin(pinned: torch.Tensor) -> None:
    driver.cuMemHostUnregister(pinned.data_ptr())


def allocate_shared(size: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
    """Bytes on the device, and the handle by which another process can open them."""
    torch.cuda.synchronize(device)
    # Not PyTorch's allocator: with expandable segments its memory has no IPC handle.
    address = checked(driver.cuMemAlloc(size))
    owner = DeviceBytes(int(address), size)
    weakref.finalize(owner, driver.cuMemFree, address).atexit = False
    handle = checked(driver.cuIpcGetMemHandle(address))
    # By its address, as later releases of cuda-bindings do not show the handle's one field.
    return torch.as_tensor(owner, device=device), ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)


def open_shared(handle_bytes: bytes, size: int, device: torch.device) -> torch.Tensor:
    torch.cuda.synchronize(device)
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), handle_bytes, IPC_HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    address = checked(driver.cuIpcOpenMemHandle(handle, flags))
    owner = DeviceBytes(int(address), size)
    weakref.finalize(owner, driver.cuIpcCloseMemHandle, address).atexit = False
    return torch.as_tensor(owner, device=device)
