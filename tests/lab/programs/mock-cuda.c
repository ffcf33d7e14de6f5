/* A libcuda.so.1 for the GPUs of mock-gpu.h. To check its signatures, add `-include cuda.h`. */
#include "mock-gpu.h"

#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute, CUmemRangeHandleType;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext;
enum {
	CUDA_SUCCESS = 0,
	CUDA_ERROR_INVALID_VALUE = 1,
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
	CUDA_ERROR_NO_DEVICE = 100,
	CUDA_ERROR_INVALID_CONTEXT = 201,
	CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES = 100,
	CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
	CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
	CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
	CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE = 1,
};
#endif

static bool has_context;

#define NAMED(error) \
	case error:  \
		return *name = #error, CUDA_SUCCESS

CUresult cuGetErrorName(CUresult error, const char **name)
{
	switch (error) {
		NAMED(CUDA_ERROR_INVALID_VALUE);
		NAMED(CUDA_ERROR_OUT_OF_MEMORY);
		NAMED(CUDA_ERROR_DEVICE_UNAVAILABLE);
		NAMED(CUDA_ERROR_NO_DEVICE);
	default:
		return *name = NULL, CUDA_ERROR_INVALID_VALUE;
	}
}

CUresult cuInit(unsigned int flags)
{
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	return find_visible("CUDA_VISIBLE_DEVICES") ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version)
{
	return *version = 12080, CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
	return *count = visible_count, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	return *device = ordinal, ordinal < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	switch (attribute) {
	case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
		return *value = has(visible[device], "coherent"), CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
		return *value = 1, CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
		return *value = !has(visible[device], "no-dma-buf"), CUDA_SUCCESS;
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
}

CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device)
{
	return write_address(text, length, visible[device]), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device)
{
	*handle = (CUcontext)&context;
	return take(visible[device]) ? CUDA_SUCCESS : CUDA_ERROR_DEVICE_UNAVAILABLE;
}

CUresult cuCtxSetCurrent(CUcontext handle)
{
	return has_context = handle == (CUcontext)&context, CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *start, size_t size)
{
	if (!has_context)
		return CUDA_ERROR_INVALID_CONTEXT;
	return (*start = (uintptr_t)allocate(size)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemcpyDtoH_v2(void *host, CUdeviceptr start, size_t size)
{
	return copy_to_host(host, (char *)start, size), CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr start, size_t size,
				       CUmemRangeHandleType type, unsigned long long flags)
{
	unsigned needed = has(current, "coherent") ? CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE : 0;

	if ((char *)start != memory || size % getpagesize() || flags != needed ||
	    type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
		return CUDA_ERROR_INVALID_VALUE;
	return *(int *)handle = dup(memfd), CUDA_SUCCESS;
}
