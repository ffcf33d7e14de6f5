/* Stands for one MPI rank at start-up, and shares no code with the product.
 *
 * Prints one line of JSON: its limits, and the step at which it failed, if any.
 * Exits 0 if it got everything, 1 if not, 64 on wrong usage.
 *
 *   --pin BYTES    register a buffer of this size on every device (default 48 MiB)
 *   --device NAME  use only this device
 *   --cqe N        entries of the CQ (default 4096)
 *   --qps N        QPs on each device (default 1)
 *   --mrs N        how many times to register the buffer on each device (default 1)
 *   --fds N        further descriptors to open
 *   --maps N       further mappings to make
 *   --hold         after success, keep everything until killed
 */
#include <errno.h>
#include <getopt.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static size_t pin = 48 << 20;
static long cqe = 4096, qps = 1, mrs = 1, fds, maps;
static const char *only_device;
static int hold, devices_done;

static void print_bound(const char *name, rlim_t value)
{
	if (value == RLIM_INFINITY)
		printf("\"%s\":\"unlimited\"", name);
	else
		printf("\"%s\":%llu", name, (unsigned long long)value);
}

static void print_limits(void)
{
	static const struct {
		const char *name;
		int resource;
	} resources[] = {
		{ "memlock", RLIMIT_MEMLOCK }, { "nofile", RLIMIT_NOFILE }, { "stack", RLIMIT_STACK },
		{ "as", RLIMIT_AS },           { "nproc", RLIMIT_NPROC },
	};

	for (size_t i = 0; i < sizeof resources / sizeof *resources; i++) {
		struct rlimit limit;

		getrlimit(resources[i].resource, &limit);
		printf("%s\"%s\":{", i ? "," : "", resources[i].name);
		print_bound("soft", limit.rlim_cur);
		putchar(',');
		print_bound("hard", limit.rlim_max);
		putchar('}');
	}
}

static void report(const char *step, const char *device, const char *error)
{
	printf("{\"pid\":%d,\"devices\":%d,\"limits\":{", getpid(), devices_done);
	print_limits();
	printf("},\"step\":\"%s\",\"device\":\"%s\",\"errno\":\"%s\"}\n", step, device, error);
	fflush(stdout);
}

/* Debian 11's glibc has no strerrorname_np. */
static const char *errno_name(void)
{
#define NAMED(name) case name: return #name
	switch (errno) {
	NAMED(EACCES); NAMED(EAGAIN); NAMED(EFAULT); NAMED(EINVAL); NAMED(EIO); NAMED(EMFILE);
	NAMED(ENODEV); NAMED(ENOENT); NAMED(ENOMEM); NAMED(ENOSPC); NAMED(ENOSYS); NAMED(EPERM);
	default: return strerror(errno);
	}
}

static void need(int success, const char *step, const char *device)
{
	if (success)
		return;
	report(step, device, errno_name());
	exit(1);
}

static void start_on(struct ibv_device *device)
{
	static void *buffer;
	const char *name = ibv_get_device_name(device);

	struct ibv_context *context = ibv_open_device(device);
	need(context != NULL, "open", name);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	need(pd != NULL, "pd", name);
	struct ibv_cq *cq = ibv_create_cq(context, cqe, NULL, NULL, 0);
	need(cq != NULL, "cq", name);
	for (long i = 0; i < qps; i++) {
		struct ibv_qp_init_attr attributes = {
			.send_cq = cq,
			.recv_cq = cq,
			.qp_type = IBV_QPT_RC,
			.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		};
		need(ibv_create_qp(pd, &attributes) != NULL, "qp", name);
	}
	if (pin) {
		if (!buffer)
			buffer = mmap(NULL, pin, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		need(buffer != MAP_FAILED, "buffer", name);
		for (long i = 0; i < mrs; i++)
			need(ibv_reg_mr(pd, buffer, pin, IBV_ACCESS_LOCAL_WRITE) != NULL, "mr", name);
	}
	devices_done++;
}

static void parse_options(int argc, char **argv)
{
	static const struct option options[] = {
		{ "pin", required_argument, NULL, 'p' }, { "device", required_argument, NULL, 'd' },
		{ "cqe", required_argument, NULL, 'c' }, { "qps", required_argument, NULL, 'q' },
		{ "fds", required_argument, NULL, 'f' }, { "maps", required_argument, NULL, 'm' },
		{ "mrs", required_argument, NULL, 'r' }, { "hold", no_argument, NULL, 'h' },
		{ 0 },
	};

	for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
		switch (option) {
		case 'p': pin = atol(optarg); break;
		case 'd': only_device = optarg; break;
		case 'c': cqe = atol(optarg); break;
		case 'q': qps = atol(optarg); break;
		case 'r': mrs = atol(optarg); break;
		case 'f': fds = atol(optarg); break;
		case 'm': maps = atol(optarg); break;
		case 'h': hold = 1; break;
		default: exit(64);
		}
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv);

	struct ibv_device **devices = ibv_get_device_list(NULL);
	need(devices != NULL, "list", "");
	for (; *devices; devices++)
		if (!only_device || !strcmp(only_device, ibv_get_device_name(*devices)))
			start_on(*devices);
	errno = ENOENT;
	need(devices_done, "list", "");

	for (long i = 0; i < fds; i++)
		need(dup(STDERR_FILENO) >= 0, "fds", "");
	/* Neighbours with different protections do not merge. */
	for (long i = 0; i < maps; i++)
		need(mmap(NULL, 4096, i % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
			     MAP_FAILED,
		     "maps", "");

	report("done", "", "");
	while (hold)
		pause();
	return 0;
}
