/* A libefa.so.1 whose SRD runs over soft-RoCE's UD. It needs `efa 1` of faulty-verbs.c.
 *
 * A thread for each QP does what the card would. It sends a request in pieces and awaits the answer
 * to each, and it serves the peer's requests. A QP has one peer, and one request at a time.
 *
 * MOCK_EFA holds words: `read` and `write` for what the device offers, and `unknown-peer` to refuse
 * both as from a peer without an address handle.
 */
#include <errno.h>
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CAN_WRITE (1 << 3)
#define GID_INDEX 1
#define PIECE 2048
#define SLOTS 8
#define TIMEOUT_SECONDS 1.5
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The vendor errors of efa_io_defs.h. */
enum { NO_RECEIVE = 10, FELL_SILENT = 13, UNKNOWN_PEER = 14, NEVER_ANSWERED = 15 };
enum operation { SEND, WRITE, READ, ANSWER };

struct packet {
	enum operation operation;
	uint32_t offset, length, total, error, qkey;
	uint64_t address;
	union ibv_gid source;
	char bytes[PIECE];
};

struct srd {
	/* faulty-verbs.c calls this before it destroys the QP. */
	void (*stop)(struct srd *);
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	pthread_t thread;
	bool is_stopped, is_waiting, was_answered;
	double sent_at;
	struct ibv_ah *to, *back;
	uint32_t to_number;
	uint64_t id, local;
	struct { uint64_t id, address; } receives[16];
	unsigned posted, filled;
	struct packet request, answer;
	struct { struct ibv_grh header; struct packet packet; } slots[SLOTS];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context_ops real;
static struct ibv_wc completions[256];
static unsigned completed, polled;

static bool has(const char *word)
{
	const char *words = getenv("MOCK_EFA");

	return words && strstr(words, word);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* The statuses are those of to_ibv_status in rdma-core's providers/efa/verbs.c. */
static void complete(uint64_t id, uint32_t length, uint32_t error)
{
	struct ibv_wc completion = { .wr_id = id, .byte_len = length, .vendor_err = error };

	if (error)
		completion.status = error == UNKNOWN_PEER ? IBV_WC_REM_OP_ERR :
				    error == NO_RECEIVE	  ? IBV_WC_RNR_RETRY_EXC_ERR :
							    IBV_WC_RESP_TIMEOUT_ERR;
	completions[completed++ % LENGTH(completions)] = completion;
}

static void transmit(struct srd *srd, struct packet *packet, bool with_bytes, struct ibv_ah *to,
		     uint32_t number)
{
	uint32_t length = offsetof(struct packet, bytes) + (with_bytes ? packet->length : 0);
	struct ibv_sge span = { (uintptr_t)packet, length, srd->mr->lkey };
	struct ibv_send_wr *bad, request = { .wr_id = SLOTS, .sg_list = &span, .num_sge = 1,
		.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { to, number, packet->qkey } };

	if (ibv_post_send(srd->qp, &request, &bad))
		abort();
}

static void send_piece(struct srd *srd)
{
	struct packet *request = &srd->request;
	uint32_t left = request->total - request->offset;

	request->length = left < PIECE ? left : PIECE;
	memcpy(request->bytes, (char *)srd->local + request->offset, request->length);
	srd->is_waiting = true;
	srd->sent_at = now();
	transmit(srd, request, request->operation != READ, srd->to, srd->to_number);
}

static void take_answer(struct srd *srd, const struct packet *answer)
{
	struct packet *request = &srd->request;

	if (request->operation == READ && !answer->error)
		memcpy((char *)srd->local + request->offset, answer->bytes, request->length);
	request->offset += request->length;
	srd->was_answered = true;
	srd->is_waiting = false;
	if (answer->error || request->offset == request->total)
		complete(srd->id, request->total, answer->error);
	else
		send_piece(srd);
}

static void serve(struct srd *srd, const struct packet *request, uint32_t sender)
{
	struct ibv_ah_attr route = { .is_global = 1, .port_num = 1,
		.grh = { .dgid = request->source, .sgid_index = GID_INDEX, .hop_limit = 64 } };
	struct packet *answer = &srd->answer;
	unsigned next = srd->filled % LENGTH(srd->receives);
	bool is_send = request->operation == SEND;
	char *place = (char *)(is_send ? srd->receives[next].address : request->address);

	*answer = (struct packet){ ANSWER, .length = request->length, .qkey = request->qkey };
	if (is_send ? srd->filled == srd->posted : has("unknown-peer"))
		answer->error = is_send ? NO_RECEIVE : UNKNOWN_PEER;
	else if (request->operation == READ)
		memcpy(answer->bytes, place + request->offset, request->length);
	else
		memcpy(place + request->offset, request->bytes, request->length);
	if (is_send && !answer->error && request->offset + request->length == request->total)
		srd->filled++, complete(srd->receives[next].id, request->total, 0);
	if (srd->back || (srd->back = ibv_create_ah(srd->qp->pd, &route)))
		transmit(srd, answer, request->operation == READ, srd->back, sender);
}

static void offer_slot(struct srd *srd, uint64_t slot)
{
	struct ibv_sge span = { (uintptr_t)&srd->slots[slot], sizeof *srd->slots, srd->mr->lkey };
	struct ibv_recv_wr *bad, request = { .wr_id = slot, .sg_list = &span, .num_sge = 1 };

	if (real.post_recv(srd->qp, &request, &bad))
		abort();
}

static void *work(void *argument)
{
	struct srd *srd = argument;
	struct ibv_wc arrival;

	for (int offered = 0;; usleep(1000)) {
		pthread_mutex_lock(&lock);
		if (srd->is_stopped)
			return pthread_mutex_unlock(&lock), NULL;
		while (offered < SLOTS && srd->qp->state != IBV_QPS_RESET)
			offer_slot(srd, offered++);
		while (real.poll_cq(srd->cq, 1, &arrival) == 1) {
			if (arrival.wr_id >= SLOTS || arrival.status)
				continue;
			struct packet *packet = &srd->slots[arrival.wr_id].packet;
			if (packet->operation != ANSWER)
				serve(srd, packet, arrival.src_qp);
			else if (srd->is_waiting)
				take_answer(srd, packet);
			offer_slot(srd, arrival.wr_id);
		}
		if (srd->is_waiting && now() - srd->sent_at > TIMEOUT_SECONDS) {
			srd->is_waiting = false;
			complete(srd->id, 0, srd->was_answered ? FELL_SILENT : NEVER_ANSWERED);
		}
		pthread_mutex_unlock(&lock);
	}
}

static void stop(struct srd *srd)
{
	pthread_mutex_lock(&lock);
	srd->is_stopped = true;
	pthread_mutex_unlock(&lock);
	pthread_join(srd->thread, NULL);
}

static int poll_cq(struct ibv_cq *cq __attribute__((unused)), int most, struct ibv_wc *out)
{
	int count = 0;

	pthread_mutex_lock(&lock);
	while (count < most && polled < completed)
		out[count++] = completions[polled++ % LENGTH(completions)];
	pthread_mutex_unlock(&lock);
	return count;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request,
		     struct ibv_recv_wr **bad __attribute__((unused)))
{
	struct srd *srd = qp->qp_context;

	pthread_mutex_lock(&lock);
	unsigned next = srd->posted++ % LENGTH(srd->receives);
	srd->receives[next].id = request->wr_id;
	srd->receives[next].address = request->sg_list->addr;
	pthread_mutex_unlock(&lock);
	return 0;
}

static void wr_start(struct ibv_qp_ex *qp __attribute__((unused)))
{
	pthread_mutex_lock(&lock);
}

static void begin(struct ibv_qp_ex *qp, enum operation operation, uint64_t address)
{
	struct srd *srd = qp->qp_base.qp_context;

	srd->id = qp->wr_id;
	srd->request.operation = operation;
	srd->request.address = address;
	srd->request.offset = 0;
}

static void wr_send(struct ibv_qp_ex *qp)
{
	begin(qp, SEND, 0);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t key __attribute__((unused)), uint64_t at)
{
	begin(qp, WRITE, at);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key __attribute__((unused)), uint64_t at)
{
	begin(qp, READ, at);
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t key __attribute__((unused)), uint64_t at,
		       uint32_t length)
{
	struct srd *srd = qp->qp_base.qp_context;

	srd->local = at;
	srd->request.total = length;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *to, uint32_t number, uint32_t qkey)
{
	struct srd *srd = qp->qp_base.qp_context;

	srd->to = to;
	srd->to_number = number;
	srd->request.qkey = qkey;
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	bool is_valid = qp->qp_base.state == IBV_QPS_RTS && qp->wr_flags == IBV_SEND_SIGNALED;

	if (is_valid)
		send_piece(qp->qp_base.qp_context);
	pthread_mutex_unlock(&lock);
	return is_valid ? 0 : EINVAL;
}

int efadv_query_device(struct ibv_context *context __attribute__((unused)),
		       struct efadv_device_attr *attributes, uint32_t size)
{
	memset(attributes, 0, size);
	attributes->device_caps = (has("read") ? EFADV_DEVICE_ATTR_CAPS_RDMA_READ : 0) |
				  (has("write") ? CAN_WRITE : 0);
	return 0;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *asked,
				  struct efadv_qp_init_attr *of_driver, uint32_t size)
{
	uint64_t offered = IBV_QP_EX_WITH_SEND | (has("read") ? IBV_QP_EX_WITH_RDMA_READ : 0) |
			   (has("write") ? IBV_QP_EX_WITH_RDMA_WRITE : 0);

	if (asked->qp_type != IBV_QPT_DRIVER || size < sizeof *of_driver || of_driver->comp_mask ||
	    of_driver->driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD ||
	    asked->comp_mask != (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		return errno = EINVAL, NULL;
	if (asked->send_ops_flags & ~offered)
		return errno = EOPNOTSUPP, NULL;
	if (!real.poll_cq) {
		real = context->ops;
		context->ops.poll_cq = poll_cq;
		context->ops.post_recv = post_recv;
	}
	struct srd *srd = calloc(1, sizeof *srd);
	if (!srd || !(srd->cq = ibv_create_cq(context, 64, NULL, NULL, 0)) ||
	    !(srd->mr = (ibv_reg_mr)(asked->pd, srd, sizeof *srd, IBV_ACCESS_LOCAL_WRITE)) ||
	    ibv_query_gid(context, 1, GID_INDEX, &srd->request.source))
		abort();
	struct ibv_qp_init_attr plain = { .qp_context = srd, .send_cq = srd->cq, .recv_cq = srd->cq,
					  .cap = asked->cap, .qp_type = IBV_QPT_UD };
	srd->stop = stop;
	if (!(srd->qp = ibv_create_qp(asked->pd, &plain)))
		abort();
	/* Soft-RoCE's provider keeps each QP in an ibv_qp_ex, and leaves these calls unset. */
	struct ibv_qp_ex *qp = (struct ibv_qp_ex *)srd->qp;
	qp->wr_start = wr_start;
	qp->wr_send = wr_send;
	qp->wr_rdma_write = asked->send_ops_flags & IBV_QP_EX_WITH_RDMA_WRITE ? wr_rdma_write : NULL;
	qp->wr_rdma_read = asked->send_ops_flags & IBV_QP_EX_WITH_RDMA_READ ? wr_rdma_read : NULL;
	qp->wr_set_sge = wr_set_sge;
	qp->wr_set_ud_addr = wr_set_ud_addr;
	qp->wr_complete = wr_complete;
	if (pthread_create(&srd->thread, NULL, work, srd))
		abort();
	return srd->qp;
}
