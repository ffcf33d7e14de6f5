/* What the mocks of CUDA's and ROCm's drivers share: two GPUs whose memory is a memfd, so that real
 * soft-RoCE writes reach it. The descriptor of that memfd stands in for a dma-buf.
 *
 * A GPU is always in exclusive mode: its context is a lock on /run/lock/mock-gpu-N.
 * Loading a mock creates /run/lock/mock-gpu-loaded.
 *
 * MOCK_GPU holds words that change every GPU, or only GPU number MOCK_GPU_ONLY:
 *   no-dma-buf      The driver does not offer dma-buf.
 *   no-peer-memory  The CPU cannot reach the GPU's addresses, so ibv_reg_mr fails with EFAULT.
 *   lost            A copy to the host does not show what the card wrote.
 *   coherent        The GPU has a link such as C2C, and exports only mappings over PCIe.
 *   full, hang, crash  An allocation fails, never returns, or kills its caller.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#define GPUS 2

static int visible[GPUS], visible_count, current = -1, context = -1, memfd = -1;
/* The GPU's address of its one allocation, and the mapping through which the driver reads it. */
static char *memory, *backing;

__attribute__((constructor)) static void note_loading(void)
{
	close(open("/run/lock/mock-gpu-loaded", O_CREAT | O_RDONLY, 0644));
}

static bool has(int gpu, const char *word)
{
	const char *words = getenv("MOCK_GPU"), *only = getenv("MOCK_GPU_ONLY");

	return words && strstr(words, word) && (!only || atoi(only) == gpu);
}

/* As in the real drivers, the list ends at its first entry that names no GPU. */
static int find_visible(const char *variable)
{
	const char *list = getenv(variable);

	list = list ? list : "0,1";
	for (visible_count = 0; visible_count < GPUS && *list >= '0' && *list < '0' + GPUS;) {
		visible[visible_count++] = *list++ - '0';
		list += *list == ',';
	}
	return visible_count;
}

/* CUDA writes hexadecimal digits in upper case, and sysfs does not. */
static void write_address(char *text, int length, int gpu)
{
	snprintf(text, length, "0000:A%d:00.0", gpu);
}

static bool take(int gpu)
{
	char name[64];

	snprintf(name, sizeof name, "/run/lock/mock-gpu-%d", gpu);
	current = gpu;
	context = open(name, O_CREAT | O_RDONLY, 0644);
	return context >= 0 && !flock(context, LOCK_EX | LOCK_NB);
}

static char *allocate(size_t size)
{
	int access = has(current, "no-peer-memory") ? PROT_NONE : PROT_READ | PROT_WRITE;

	if (has(current, "crash"))
		raise(SIGSEGV), abort();
	while (has(current, "hang"))
		pause();
	if (has(current, "full") || (memfd = memfd_create("gpu", 0)) < 0 || ftruncate(memfd, size))
		return NULL;
	backing = mmap(NULL, size, PROT_READ, MAP_SHARED, memfd, 0);
	return memory = mmap(NULL, size, access, MAP_SHARED, memfd, 0);
}

static void copy_to_host(void *host, const char *start, size_t size)
{
	if (has(current, "lost"))
		memset(host, 0, size);
	else
		memcpy(host, backing + (start - memory), size);
}
