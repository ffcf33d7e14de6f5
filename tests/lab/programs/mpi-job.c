/* A job of Open MPI that passes a message round a ring twice.
 *
 * The guests have no mpi.h, so this declares the part of Open MPI's ABI that it needs.
 */
#include <stdio.h>

#include "midway.h"

extern char ompi_mpi_comm_world[], ompi_mpi_byte[];
int MPI_Init(int *, char ***), MPI_Finalize(void), MPI_Barrier(void *);
int MPI_Comm_rank(void *, int *), MPI_Comm_size(void *, int *);
int MPI_Sendrecv(const void *, int, void *, int, int, void *, int, void *, int, int, void *, void *);

enum { MESSAGE_BYTES = 1 << 20 };

static int pass_message(int rank, int size)
{
	static char outgoing[MESSAGE_BYTES], incoming[MESSAGE_BYTES];
	int next = (rank + 1) % size, previous = (rank + size - 1) % size;

	memset(outgoing, rank + 1, MESSAGE_BYTES);
	memset(incoming, 0, MESSAGE_BYTES);
	MPI_Sendrecv(outgoing, MESSAGE_BYTES, ompi_mpi_byte, next, 0, incoming, MESSAGE_BYTES,
		     ompi_mpi_byte, previous, 0, ompi_mpi_comm_world, NULL);
	MPI_Barrier(ompi_mpi_comm_world);
	return incoming[MESSAGE_BYTES - 1] == previous + 1;
}

int main(int argc, char **argv)
{
	int rank, size, is_intact;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(ompi_mpi_comm_world, &rank);
	MPI_Comm_size(ompi_mpi_comm_world, &size);
	is_intact = pass_message(rank, size);
	midway();
	is_intact &= pass_message(rank, size);
	MPI_Finalize();
	puts(is_intact ? "job: passed" : "job: failed: wrong bytes");
	return !is_intact;
}
