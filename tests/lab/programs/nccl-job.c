/* One of two ranks that pass messages through the RDMA transport of NVIDIA's own libnccl, from host
 * memory and with no GPU.
 *
 * usage: nccl-job LIBNCCL OFFSET SECONDS [DEVICE...]
 *
 * The standard output of each rank must lead to the standard input of the other. They meet that way,
 * so all that they send on the network is NCCL's. The log goes to standard error.
 *
 * A message goes each way on each DEVICE, which is a number in NCCL's list. The default is every
 * number that both ranks have. A rank gives up after SECONDS on one device, or when the other ends.
 *
 * OFFSET is the address of the hidden symbol `ncclNetIb` in LIBNCCL, in hex. That is a table in the
 * form of NCCL's API for network plug-ins.
 *
 * JOB_SOCKET_OFFSET, which is that of `ncclNetSocket`, makes a rank behave more like that of a real
 * job: without an RDMA device it chooses the TCP transport, and it outlives the other rank.
 */
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "midway.h"

/* Places in the table, which are the same in versions 10 to 12 of the API. */
enum { INIT = 1, DEVICES, PROPERTIES, LISTEN, CONNECT, ACCEPT, REGISTER, SEND = 10, RECEIVE, TEST = 13 };
enum { HOST_MEMORY = 1, HANDLE_BYTES = 128, PAUSE_MICROSECONDS = 10000 };
/* Several packets at the largest MTU. */
enum { MESSAGE_BYTES = 16384, PATTERN = 7 };
/* From NCCL 2.28, some calls take a context. */
enum { FIRST_WITH_CONTEXT = 22800 };

static int (**table)(), (**fallback)();
static int has_context;
static void *context;
/* The communicator's configuration starts with its traffic class, and -1 sets none. */
static int configuration[16] = { -1 };
static int to_peer;

static _Noreturn void fail(const char *what)
{
	printf("job: failed: %s\n", what);
	_exit(1);
}

#define CALL(entry, ...) (table[entry](__VA_ARGS__) ? fail(#entry) : (void)0)

static void on_alarm(int number)
{
	static const char line[] = "job: failed: no progress\n";

	(void)number;
	_exit(write(STDOUT_FILENO, line, sizeof line - 1) < 0 ? 2 : 1);
}

/* Runs in a thread, because NCCL can block for minutes while it waits for a rank that has ended. */
static void *watch_peer(void *unused)
{
	struct pollfd input = { .fd = STDIN_FILENO, .events = POLLRDHUP };

	while (poll(&input, 1, -1) < 1)
		continue;
	_exit(1);
	return unused;
}

/* Gives `data` to the other rank, and replaces it with what that rank gives. */
static void exchange(void *data, size_t size)
{
	if (write(to_peer, data, size) != (ssize_t)size || fread(data, size, 1, stdin) != 1)
		fail("the other rank has ended");
}

static void load(const char *path, const char *offset)
{
	void *library = dlopen(path, RTLD_LAZY);

	if (!library) {
		fprintf(stderr, "%s\n", dlerror());
		_exit(64);
	}
	int (*get_version)(int *) = dlsym(library, "ncclGetVersion");
	int (*get_unique_id)(void *) = dlsym(library, "ncclGetUniqueId");
	char id[HANDLE_BYTES];
	Dl_info mapping;
	int version;

	get_version(&version);
	printf("job: version %d\n", version);
	has_context = version >= FIRST_WITH_CONTEXT;
	dladdr(get_version, &mapping);
	table = (void *)((char *)mapping.dli_fbase + strtoul(offset, NULL, 16));
	if ((offset = getenv("JOB_SOCKET_OFFSET")))
		fallback = (void *)((char *)mapping.dli_fbase + strtoul(offset, NULL, 16));
	/* This reads nccl.conf and chooses the interface for sockets, as at the start of a job. */
	if (get_unique_id(id))
		fail("ncclGetUniqueId");
}

static int list_devices(void)
{
	int count = 0;
	int error = has_context ? table[INIT](&context, 0UL, configuration, NULL, NULL)
				: table[INIT](NULL, NULL);

	if (!error)
		CALL(DEVICES, &count);
	if (!count && fallback && table != fallback) {
		table = fallback;
		return list_devices();
	}
	if (error)
		fail("INIT");
	for (int device = 0; device < count; device++) {
		/* The properties start with the name, and their size differs between versions. */
		char *properties[64] = { 0 };

		CALL(PROPERTIES, device, properties);
		printf("job: device %s\n", properties[0]);
	}
	return count;
}

static void connect_both_ways(int device, void **sender, void **receiver)
{
	char handle[HANDLE_BYTES] = { 0 };
	void *listener, *offload = NULL;

	if (has_context)
		CALL(LISTEN, context, device, handle, &listener);
	else
		CALL(LISTEN, device, handle, &listener);
	exchange(handle, sizeof handle);
	for (; !*sender || !*receiver; usleep(PAUSE_MICROSECONDS)) {
		if (!*sender && has_context)
			CALL(CONNECT, context, device, handle, sender, &offload);
		else if (!*sender)
			CALL(CONNECT, device, configuration, handle, sender, &offload);
		if (!*receiver)
			CALL(ACCEPT, listener, receiver, &offload);
	}
}

static void pass_messages(int device)
{
	static _Alignas(4096) char outgoing[MESSAGE_BYTES], incoming[MESSAGE_BYTES];
	void *sender = NULL, *receiver = NULL, *sending = NULL, *receiving = NULL;
	void *outgoing_region, *incoming_region, *buffer = incoming, *profile = NULL;
	size_t size = MESSAGE_BYTES;
	int tag = 0, sent = 0, received = 0, length;

	memset(outgoing, PATTERN, size);
	memset(incoming, 0, size);
	connect_both_ways(device, &sender, &receiver);
	CALL(REGISTER, sender, outgoing, size, HOST_MEMORY, &outgoing_region);
	CALL(REGISTER, receiver, incoming, size, HOST_MEMORY, &incoming_region);
	midway();
	for (; !sent || !received; usleep(PAUSE_MICROSECONDS)) {
		if (!receiving)
			CALL(RECEIVE, receiver, 1, &buffer, &size, &tag, &incoming_region, &profile, &receiving);
		else if (!received)
			CALL(TEST, receiving, &received, &length);
		if (!sending)
			CALL(SEND, sender, outgoing, size, tag, outgoing_region, profile, &sending);
		else if (!sent)
			CALL(TEST, sending, &sent, &length);
	}
	if (memcmp(outgoing, incoming, size))
		fail("wrong bytes");
}

int main(int argc, char **argv)
{
	if (argc < 4) {
		fputs("usage: nccl-job LIBNCCL OFFSET SECONDS [DEVICE...]\n", stderr);
		return 64;
	}
	/* NCCL logs to standard output. */
	to_peer = dup(STDOUT_FILENO);
	dup2(STDERR_FILENO, STDOUT_FILENO);
	setvbuf(stdout, NULL, _IOLBF, 0);
	signal(SIGALRM, on_alarm);
	signal(SIGPIPE, SIG_IGN);

	load(argv[1], argv[2]);
	int count = list_devices(), peer_count = count, named = argc - 4;
	pthread_t watcher;

	if (!count)
		fail("no device");
	exchange(&peer_count, sizeof peer_count);
	/* The TCP transport cannot connect without CUDA, so a job that has chosen it ends here. */
	if (table == fallback)
		_exit(0);
	if (!fallback)
		pthread_create(&watcher, NULL, watch_peer, NULL);
	for (int turn = 0; named ? turn < named : turn < count && turn < peer_count; turn++) {
		alarm(atoi(argv[3]));
		pass_messages(named ? atoi(argv[4 + turn]) : turn);
	}
	puts("job: passed");
	/* The other rank may still need this one's acknowledgements. */
	exchange(&count, sizeof count);
	_exit(0);
}
