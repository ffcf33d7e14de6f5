/* A libamdhip64.so for the GPUs of mock-gpu.h, with the one call that is needed of the HSA runtime.
 * To check its signatures, add `-include hip/hip_runtime_api.h -include hsa/hsa_ext_amd.h`.
 */
#include "mock-gpu.h"

#ifndef HIP_VERSION
typedef int hipError_t, hsa_status_t;
enum {
	hipSuccess = 0,
	hipErrorInvalidValue = 1,
	hipErrorOutOfMemory = 2,
	hipErrorNoDevice = 100,
	hipDeviceMallocFinegrained = 1,
	HSA_STATUS_SUCCESS = 0,
	HSA_STATUS_ERROR = 0x1000,
};
#endif

/* ROCm exports a whole block, so an allocation begins at some offset in its dma-buf. */
#define OFFSET (1 << 20)

const char *hipGetErrorName(hipError_t error)
{
	return error == hipErrorNoDevice ? "hipErrorNoDevice" : "hipErrorUnknown";
}

hipError_t hipGetDeviceCount(int *count)
{
	return (*count = find_visible("ROCR_VISIBLE_DEVICES")) ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipDeviceGetPCIBusId(char *text, int length, int device)
{
	return write_address(text, length, visible[device]), hipSuccess;
}

hipError_t hipSetDevice(int device)
{
	return take(visible[device]) ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipMalloc(void **start, size_t size)
{
	if (!allocate(OFFSET + size))
		return hipErrorOutOfMemory;
	return *start = memory + OFFSET, hipSuccess;
}

hipError_t hipExtMallocWithFlags(void **start, size_t size, unsigned int flags)
{
	return flags == hipDeviceMallocFinegrained ? hipMalloc(start, size) : hipErrorInvalidValue;
}

hipError_t hipMemcpyDtoH(void *host, void *start, size_t size)
{
	return copy_to_host(host, start, size), hipSuccess;
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void *start, size_t size, int *descriptor,
					    uint64_t *offset)
{
	if (!size || has(current, "no-dma-buf"))
		return HSA_STATUS_ERROR;
	*offset = (const char *)start - memory;
	return *descriptor = dup(memfd), HSA_STATUS_SUCCESS;
}
