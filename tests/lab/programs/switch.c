/* An Ethernet switch between guests, which runs on the host and has no address.
 *
 * usage: switch NAME DESCRIPTOR...
 *
 * Each descriptor is a port: one end of a pair of datagram sockets, whose other end a QEMU has.
 * The guest on the Nth port has a MAC that ends in N, so there is nothing to learn.
 * NAME is there to tell the process by.
 */
#include <net/ethernet.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#define MAX_PORTS 255

static struct pollfd ports[MAX_PORTS];
static int count;

/* A guest whose link is down takes no frames. They are dropped, or it would stall the others. */
static void relay(int from)
{
	static unsigned char frame[65536];
	ssize_t size = recv(ports[from].fd, frame, sizeof frame, MSG_DONTWAIT);

	if (size < ETHER_HDR_LEN)
		return;
	int is_for_all = frame[0] & 1;

	for (int to = 0; to < count; to++)
		if (to != from && (is_for_all || frame[ETHER_ADDR_LEN - 1] == to + 1))
			send(ports[to].fd, frame, size, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int main(int argc, char **argv)
{
	count = argc - 2;
	if (count < 2 || count > MAX_PORTS)
		return 64;
	for (int i = 0; i < count; i++)
		ports[i] = (struct pollfd){ .fd = atoi(argv[i + 2]), .events = POLLIN };
	while (poll(ports, count, -1) > 0)
		for (int i = 0; i < count; i++)
			if (ports[i].revents & POLLIN)
				relay(i);
			else if (ports[i].revents)
				ports[i].fd = -1;
	return 1;
}
