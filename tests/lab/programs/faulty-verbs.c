/* A libibverbs.so.1 with one faulty call. Every other call goes to the real library.
 *
 * /run/faulty-verbs, read at each call, holds lines of `CALL ACTION`: CALL is a name without
 * `ibv_`, ACTION is `hang`, `crash` or an errno's number. Without the file, nothing is faulty.
 * `max_mr N` instead makes a device that reports this cap, and holds each process to it.
 * `create_rc_qp ERRNO` refuses reliable connections alone, and `efa 1` does so with EFA's vendor id.
 * `relaxed_only 1` refuses every memory region without relaxed ordering.
 * `dma_buf 1` takes a memfd as a dma-buf, and `dma_buf 2` does so without letting peers write to it.
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REAL_LIBRARY "/usr/lib/x86_64-linux-gnu/libibverbs.so.1"
#define AMAZON 0x1d0f

/* All arguments below are integers or pointers. Only reg_dmabuf_mr has a sixth, which soft-RoCE
 * never gets to. */
typedef long (*verb)(long, long, long, long, long);

/* Hangs or crashes if the file says so of this name. Otherwise returns its number, or 0. */
static int injected(const char *name)
{
	char faulty[32], action[32];
	FILE *file = fopen("/run/faulty-verbs", "r");

	if (!file)
		return 0;
	int fields;
	do
		fields = fscanf(file, "%31s %31s", faulty, action);
	while (fields == 2 && strcmp(faulty, name));
	fclose(file);
	if (fields != 2)
		return 0;
	if (!strcmp(action, "crash"))
		raise(SIGSEGV), abort();
	while (!strcmp(action, "hang"))
		pause();
	return atoi(action);
}

/* Providers link to libibverbs.so.1 and must find the real one, so it gets a linker namespace
 * of its own. That comes with a second libc, whose errno is carried over. */
static long forward(const char *symbol, long a, long b, long c, long d, long e)
{
	static void *library;

	if (!library && !(library = dlmopen(LM_ID_NEWLM, REAL_LIBRARY, RTLD_NOW)))
		abort();
	int *its_errno = ((int *(*)(void))dlsym(library, "__errno_location"))();
	long result = ((verb)dlsym(library, symbol))(a, b, c, d, e);
	errno = *its_errno;
	return result;
}

static long query_within_cap(const char *symbol, long a, long attributes, long c, long d, long e)
{
	int cap = injected("max_mr");
	long error = forward(symbol, a, attributes, c, d, e);

	if (cap && !error)
		((struct ibv_device_attr *)attributes)->max_mr = cap;
	if (injected("efa") && !error)
		((struct ibv_device_attr *)attributes)->vendor_id = AMAZON;
	return error;
}

static long register_within_cap(const char *symbol, long a, long b, long c, long d, long e)
{
	static int registered;
	int cap = injected("max_mr");

	if (injected("relaxed_only") && !(d & IBV_ACCESS_RELAXED_ORDERING))
		return errno = EOPNOTSUPP, 0;
	if (cap && ++registered > cap)
		return errno = ENOMEM, 0;
	return forward(symbol, a, b, c, d, e);
}

/* Soft-RoCE takes the flag and ignores it. */
static long register_at(const char *symbol, long a, long b, long c, long d, long access)
{
	if (!(access & IBV_ACCESS_RELAXED_ORDERING) && injected("relaxed_only"))
		return errno = EOPNOTSUPP, 0;
	return forward(symbol, a, b, c, d, access);
}

static long create_unless_rc(const char *symbol, long a, long attributes, long c, long d, long e)
{
	int error = injected("efa") ? EOPNOTSUPP : injected("create_rc_qp");

	if (error && ((struct ibv_qp_init_attr *)attributes)->qp_type == IBV_QPT_RC)
		return errno = error, 0;
	return forward(symbol, a, attributes, c, d, e);
}

/* mock-efa.c has a thread for each of its QPs, and gives the call that stops it as their context. */
static long stop_and_destroy(const char *symbol, long qp, long b, long c, long d, long e)
{
	void (**stop)(void *) = ((struct ibv_qp *)qp)->qp_context;

	if (stop)
		(*stop)(stop);
	return forward(symbol, qp, b, c, d, e);
}

long faulty_reg_dmabuf_mr(long, long, long, long, int, int) asm("ibv_reg_dmabuf_mr");
long faulty_reg_dmabuf_mr(long pd, long offset, long length, long iova, int descriptor, int access)
{
	int error = injected("reg_dmabuf_mr"), kind = injected("dma_buf");

	if (error)
		return errno = error, 0;
	if (!kind)
		return forward("ibv_reg_dmabuf_mr", pd, offset, length, iova, descriptor);
	if (descriptor < 0)
		return errno = EBADF, 0;
	void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
	access &= kind == 2 ? ~IBV_ACCESS_REMOTE_WRITE : ~0;
	return forward("ibv_reg_mr_iova2", pd, (long)start, length, iova, access);
}

/* The asm label exports each under the real name, which verbs.h declares with other types. */
#define VERB(call, on_failure, proceed)                                       \
	long faulty_##call(long, long, long, long, long) asm("ibv_" #call);   \
	long faulty_##call(long a, long b, long c, long d, long e)            \
	{                                                                     \
		int error = injected(#call);                                  \
		if (!error)                                                   \
			return proceed("ibv_" #call, a, b, c, d, e);          \
		errno = error;                                                \
		return on_failure;                                            \
	}

VERB(get_device_list, 0, forward)
VERB(get_device_name, 0, forward)
VERB(open_device, 0, forward)
VERB(query_device, error, query_within_cap)
VERB(alloc_pd, 0, forward)
VERB(create_cq, 0, forward)
VERB(create_qp, 0, create_unless_rc)
VERB(query_port, error, forward)
VERB(query_gid, -1, forward)
VERB(modify_qp, error, forward)
VERB(create_ah, 0, forward)
VERB(destroy_ah, error, forward)
VERB(destroy_qp, error, stop_and_destroy)
VERB(wc_status_str, 0, forward)
VERB(reg_mr, 0, register_within_cap)
VERB(reg_mr_iova2, 0, register_at)
