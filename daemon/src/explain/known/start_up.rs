//! How the launch of a job fails, before any rank opens a device.

use crate::explain::meanings::NO_DESCRIPTORS;
use crate::explain::messages::Cause::{Application, Provider, Socket, Undetermined};
use crate::explain::messages::{Meaning, Message, Stack, Step, means, phrase};

const NO_PMI: Meaning = means(
    &[Application],
    "MPI could not talk to the program that launched its ranks. No RDMA is involved in that.",
)
.next(
    "Start the job with MPI's own mpirun, or with a PMI that both sides were built with, such as \
     PMIx.",
);
const NO_SLOTS: Meaning =
    means(&[Application], "mpirun was asked for more ranks than its hosts have slots.")
        .next("Ask for fewer ranks, or give the job more slots. No rank was started.");
const NO_DAEMONS: Meaning = means(
    &[Socket, Application, Undetermined],
    "The launcher could not start its helper on another host. No RDMA is involved in that.",
)
.next("Check that the job's user can log in to that host, and finds the same MPI there.");

pub const NOT_LAUNCHED: Meaning =
    means(&[Application], "The launcher could not start a rank. No RDMA is involved in that.")
        .next(
            "The line gives the reason. Check that the job's program and user exist on that node.",
        );
const LIBRARY_MISSING: Meaning = means(
    &[Provider],
    "The program did not start, because its library for communication is missing.",
)
.next("Give the job's ranks the same modules and LD_LIBRARY_PATH on every node.");

const fn says(stack: Stack, needle: &'static str, meaning: Meaning) -> Message {
    phrase(stack, Step::Init, needle).says(meaning)
}

#[rustfmt::skip]
pub const ALL: &[Message] = {
    use Stack::{Mpich, OpenMpi};
    &[
        says(OpenMpi, "appears to have been direct launched", NO_PMI),
        says(OpenMpi, "PMI2_Init failed to in", NO_PMI),
        says(Mpich, "PMI2_Job_GetId returned", NO_PMI),
        says(Mpich, "PMI_Init returned", NO_PMI).with("MPIR_pmi_init"),
        says(OpenMpi, "There are not enough slots available", NO_SLOTS),
        says(OpenMpi, "unable to reliably start one or more daemons", NO_DAEMONS),
        says(OpenMpi, "unable to launch the specified application", NOT_LAUNCHED),
        says(OpenMpi, "limit on number of pipes a process can open", NO_DESCRIPTORS),
        says(Stack::Application, "loading shared libraries: libmpi", LIBRARY_MISSING),
        says(Stack::Application, "loading shared libraries: libnccl", LIBRARY_MISSING),
        says(Stack::Application, "loading shared libraries: libfabric.so", LIBRARY_MISSING),
        says(Stack::Application, "loading shared libraries: libucp", LIBRARY_MISSING),
        says(Mpich, "unable to run bstrap_proxy", NO_DAEMONS),
    ]
};
