/* CUDA's virtual memory calls over the host's memory, against the real cuda.h. It refuses what
 * that header forbids, and to touch an address with no memory behind it ends the process. */

#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define GRANULE (1 << 21)
#define REQUIRE(condition) \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE

static struct { CUdeviceptr address; size_t size; } mappings[256];
size_t free_bytes, pinned_blocks, handles;

static int is_valid(const CUmemAllocationProp *p) {
  return p->type == CU_MEM_ALLOCATION_TYPE_PINNED && p->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
         !p->location.id && !p->requestedHandleTypes && !p->win32HandleMetaData &&
         !p->allocFlags.compressionType && !p->allocFlags.usage;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *p,
                                       CUmemAllocationGranularity_flags option) {
  REQUIRE(is_valid(p) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  *size = GRANULE;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  REQUIRE(size % GRANULE == 0 && alignment == GRANULE && !hint && !flags);
  void *start = mmap(0, size + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *address = ((CUdeviceptr)start + GRANULE - 1) / GRANULE * GRANULE;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  for (int i = 0; i < 256; i++) REQUIRE(mappings[i].address - address >= size);
  munmap((void *)address, size);
  return CUDA_SUCCESS;
}

/* A handle is its size. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *p, unsigned long long flags) {
  REQUIRE(is_valid(p) && size && size % GRANULE == 0 && !flags);
  if (size > free_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  free_bytes -= *handle = size;
  handles++;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE(handle && handles--);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  REQUIRE(address % GRANULE == 0 && size == handle && !offset && !flags);
  int slot = 0;
  for (int i = 0; i < 256; i++) {
    REQUIRE(address + size <= mappings[i].address || mappings[i].address + mappings[i].size <= address);
    if (!mappings[i].size) slot = i;
  }
  mappings[slot].address = address, mappings[slot].size = size;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
  REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
          !access->location.id && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  mprotect((void *)address, size, PROT_READ | PROT_WRITE);
  memset((void *)address, 0xAB, size);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  for (int i = 0; i < 256; i++)
    if (mappings[i].address == address && mappings[i].size == size) {
      mappings[i].address = mappings[i].size = 0;
      mprotect((void *)address, size, PROT_NONE);
      free_bytes += size;
      return CUDA_SUCCESS;
    }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  REQUIRE(size && !flags);
  *address = malloc(size);
  pinned_blocks++;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  free(address);
  pinned_blocks--;
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemHostUnregister(void *address) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t size) {
  memcpy(target, (void *)source, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t size) {
  memcpy((void *)target, source, size);
  return CUDA_SUCCESS;
}
