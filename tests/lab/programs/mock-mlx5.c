/* A libmlx5.so.1 by which the device rxeN has a Data Direct function at 0000:dN:00.0.
 * It needs the dma-buf of faulty-verbs.c.
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define ACCESS_DATA_DIRECT 1

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t length)
{
	snprintf(path, length, "/devices/pci0000:00/0000:d%c:00.0", context->device->name[3]);
	return 0;
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
				    uint64_t iova, int descriptor, int access, int mlx5_access)
{
	struct ibv_mr *(*plain)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int) =
		dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_dmabuf_mr");

	if (mlx5_access != ACCESS_DATA_DIRECT)
		return errno = EINVAL, NULL;
	return plain(pd, offset, length, iova, descriptor, access);
}
