//! The messages that are known. To add one, add a line here and a sample to the tests.

use crate::model::report::words;

words! {
    #[derive(PartialOrd, Ord)]
    Stack {
        Mvapich = "mvapich",
        Mpich = "mpich",
        OpenMpi = "openmpi",
        IntelMpi = "intelmpi",
        Ucx = "ucx",
        Libfabric = "libfabric",
        Psm = "psm",
        Nccl = "nccl",
        Perftest = "perftest",
        Dapl = "dapl",
        Librdmacm = "librdmacm",
        Libibverbs = "libibverbs",
        _ =>
        /// A program that calls verbs itself.
        Application = "application"
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    Step {
        List = "list",
        Open = "open",
        Pd = "pd",
        Cq = "cq",
        Qp = "qp",
        Mr = "mr",
        Port = "port",
        Connect = "connect",
        _ =>
        /// Start-up, where the message does not say which call failed.
        Init = "init"
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    Cause {
        Memlock = "memlock",
        DeviceCapacity = "device_capacity",
        Provider = "provider",
        Access = "access",
        GpuMemory = "gpu_memory",
        Nofile = "nofile",
        Network = "network",
        NoDevice = "no_device",
        AddressSpace = "address_space",
        _ => Undetermined = "undetermined"
    }
}

/// How much a message means by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    /// The job may have run, but not as it should.
    Warning,
    /// Healthy jobs print it too, so it is shown only beside something graver.
    Context,
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    /// A fixed phrase.
    Phrase,
    /// A function's name, which counts where the line says that it failed.
    Call,
    /// The first line of one of Open MPI's help texts, whose details follow on later lines.
    Help,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub needle: &'static str,
    /// The line must hold this too, where the needle alone is too common.
    pub with: &'static str,
    pub form: Form,
    pub stack: Stack,
    pub step: Step,
    /// What the words themselves prove.
    pub cause: Cause,
    pub level: Level,
}

const fn phrase(stack: Stack, step: Step, needle: &'static str) -> Message {
    let (form, cause, level) = (Form::Phrase, Cause::Undetermined, Level::Error);
    Message { needle, with: "", form, stack, step, cause, level }
}

const fn call(step: Step, name: &'static str) -> Message {
    Message { form: Form::Call, ..phrase(Stack::Application, step, name) }
}

const fn help(step: Step, needle: &'static str) -> Message {
    Message { form: Form::Help, ..phrase(Stack::OpenMpi, step, needle) }
}

impl Message {
    const fn with(self, with: &'static str) -> Self {
        Self { with, ..self }
    }

    const fn proves(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    const fn warning(self) -> Self {
        Self { level: Level::Warning, ..self }
    }

    const fn context(self) -> Self {
        Self { level: Level::Context, ..self }
    }
}

/// Of those that fit a line, the one that starts first wins, and then the longest.
#[rustfmt::skip]
pub const ALL: &[Message] = {
    use {Cause::*, Stack::*, Step::*};
    &[
        // UCX, NCCL, libfabric and plain programs name the call. A name also stands for its
        // variants, such as ibv_reg_mr_iova2 and ibv_create_cq_ex.
        call(List, "ibv_get_device_list"),
        call(List, "rdma_get_devices"),
        call(Open, "ibv_open_device"),
        call(Open, "mlx5dv_open_device"),
        call(Open, "mlx5dv_devx_alloc_uar"),
        call(Open, "ibv_create_comp_channel"),
        call(Open, "rdma_create_event_channel").context(),
        call(Pd, "ibv_alloc_pd"),
        call(Cq, "ibv_create_cq"),
        call(Cq, "mlx5dv_create_cq"),
        call(Cq, "mlx5dv_devx_obj_create(CQ)"),
        call(Qp, "ibv_create_qp"),
        call(Qp, "ibv_exp_create_qp"),
        call(Qp, "ibv_create_srq"),
        call(Qp, "mlx5dv_create_qp"),
        call(Qp, "mlx5dv_devx_obj_create(QP)"),
        call(Qp, "rdma_create_qp"),
        call(Mr, "ibv_reg_mr"),
        call(Mr, "ibv_exp_reg_mr"),
        call(Mr, "ibv_reg_dmabuf_mr").proves(GpuMemory),
        call(Mr, "mlx5dv_devx_umem_reg"),
        call(Connect, "ibv_modify_qp"),
        call(Connect, "ibv_create_ah"),
        call(Connect, "rdma_resolve_addr"),
        call(Connect, "rdma_resolve_route"),
        call(Connect, "rdma_connect"),

        phrase(Mvapich, Cq, "cannot create cq"),
        phrase(Mvapich, Cq, "cannot allocate CQ"),
        phrase(Mvapich, Cq, "Error in creating ZCOPY Rndv CQ"),
        phrase(Mvapich, Mr, "Cannot register vbuf region"),
        phrase(Mvapich, Qp, "Fail to create qp on rank"),
        phrase(Mvapich, Qp, "Failed to create qp for rank"),
        phrase(Mvapich, Qp, "Error in create UD qp"),
        phrase(Mvapich, Qp, "Error in creating ZCOPY Rndv QP"),
        phrase(Mvapich, Qp, "Error creating SRQ"),
        phrase(Mvapich, Pd, "Failed to alloc pd"),
        phrase(Mvapich, Open, "Failed to open HCA"),
        phrase(Mvapich, Open, "Failed to open the HCA context"),
        phrase(Mvapich, Open, "cannot create completion channel"),
        phrase(Mvapich, List, "No IB device found"),
        phrase(Mvapich, Port, "No active HCAs found on the system").proves(Network),

        // Intel MPI 2019 and later, and MVAPICH 3, print these too.
        phrase(Mpich, List, "OFI addrinfo() failed"),
        phrase(Mpich, List, "OFI fi_getinfo() failed"),
        phrase(Mpich, List, "No valid libfabric provider"),
        phrase(Mpich, Open, "OFI fi_fabric failed"),
        phrase(Mpich, Open, "OFI fi_open domain failed"),
        phrase(Mpich, Cq, "OFI event queue create failed"),
        phrase(Mpich, Qp, "OFI endpoint open failed"),
        phrase(Mpich, Qp, "OFI EP enable failed"),
        phrase(Mpich, Mr, "OFI memory registration failed"),
        phrase(Mpich, Init, "OFI call ").with(" failed"),
        phrase(Mpich, Init, "ucx function returned with failed status").context(),

        phrase(IntelMpi, Init, "RLIMIT_MEMLOCK too small").with("startup").proves(Memlock).warning(),
        phrase(IntelMpi, Init, "fabric is not available and fallback fabric is not enabled"),

        help(Init, "The OpenFabrics (openib) BTL failed to initialize"),
        help(Init, "Open MPI failed an OFI Libfabric library call"),
        help(Mr, "OpenFabrics subsystem is configured to only").proves(DeviceCapacity).warning(),
        help(Connect, "The InfiniBand retry count between two MPI processes").proves(Network),
        help(Port, "but there are no active ports detected").proves(Network).warning(),
        help(Open, "There was an error initializing an OpenFabrics device").context(),
        help(Connect, "No OpenFabrics connection schemes reported").context(),

        phrase(Ucx, Qp, " QP TX wr:").with("failed to create"),
        phrase(Ucx, Qp, "failed to create UMR QP").with("UCX"),
        phrase(Ucx, Qp, "failed to create DC target").with("UCX"),
        phrase(Ucx, Qp, "failed to create a dummy ud qp").with("UCX"),
        phrase(Ucx, Cq, "failed to create UMR CQ").with("UCX"),
        phrase(Ucx, Cq, "failed to create cq ").with("UCX"),
        phrase(Ucx, Connect, "unhandled timeout error").with("UD endpoint"),
        phrase(Ucx, Mr, "failed to register address").with("(cuda").proves(GpuMemory),
        phrase(Ucx, Mr, "failed to register address").with("(rocm").proves(GpuMemory),
        phrase(Ucx, Init, "max open files limit (ulimit -n)").proves(Nofile),
        phrase(Ucx, List, "not available, please use one or more of").with("network device").warning(),
        phrase(Ucx, Connect, "Transport retry count exceeded").proves(Network),

        phrase(Nccl, List, "NET/IB : No device found").warning(),
        phrase(Nccl, List, "Failed to open libibverbs.so").with("NCCL").proves(Provider).warning(),
        phrase(Nccl, Open, "NET/IB : Unable to open device"),
        // Status 12 is IBV_WC_RETRY_EXC_ERR.
        phrase(Nccl, Connect, "Got completion").with("with error 12,").proves(Network),
        phrase(Nccl, Connect, "Got completion").with("status=12 ").proves(Network),
        phrase(Nccl, Connect, "Got completion").with("status=IBV_WC_RETRY_EXC_ERR").proves(Network),

        phrase(Libfabric, Cq, "Unable to create verbs CQ"),
        phrase(Libfabric, Cq, "Unable to create extended CQ"),
        phrase(Libfabric, Mr, "Unable to register MR"),
        // libfabric's psm3 provider.
        phrase(Libfabric, Pd, "Unable to alloc PD on"),
        phrase(Libfabric, Cq, "Unable to create send CQ of size"),
        phrase(Libfabric, Cq, "Unable to create recv CQ of size"),
        phrase(Libfabric, Qp, "Unable to create UD QP on"),
        phrase(Libfabric, Qp, "Unable to create RC QP on"),
        phrase(Libfabric, Qp, "Unable to create SRQ on"),
        phrase(Libfabric, Mr, "Unable to alloc send buffer MR on"),
        phrase(Libfabric, Mr, "Unable to alloc recv buffer MR on"),
        phrase(Libfabric, Init, "PSM3 can't open nic unit").warning(),
        phrase(Psm, Init, "can't open hfi unit"),

        phrase(Perftest, List, "Did not detect devices"),
        phrase(Perftest, List, "No IB devices found"),
        phrase(Perftest, List, "IB device ").with(" not found"),
        phrase(Perftest, Open, "Couldn't get context for the device"),
        phrase(Perftest, Pd, "Couldn't allocate PD"),
        phrase(Perftest, Cq, "Couldn't create CQ"),
        phrase(Perftest, Cq, "Couldn't create a receiver CQ"),
        phrase(Perftest, Qp, "Unable to create QP"),
        phrase(Perftest, Qp, "Couldn't create rdma new QP"),
        phrase(Perftest, Qp, "Couldn't create rdma old QP"),
        phrase(Perftest, Qp, "Couldn't create SRQ"),
        phrase(Perftest, Mr, "Couldn't allocate MR"),
        phrase(Perftest, Mr, "Couldn't register MR"),
        phrase(Perftest, Port, "Port number ").with(" state is ").proves(Network),
        phrase(Perftest, Connect, "Failed to modify QP ").with("to RTR"),

        phrase(Dapl, Cq, "DAPL ERR create_cq"),
        phrase(Dapl, Qp, "DAPL ERR create_qp"),
        phrase(Dapl, Mr, "DAPL ERR reg_mr"),
        phrase(Dapl, Init, "DAPL ERR "),
        // DAPL tries every line of dat.conf in turn.
        phrase(Dapl, List, "open_hca: device ").with("not found").context(),
        phrase(Dapl, List, "open_hca: ibv_get_device_list() failed"),
        phrase(Dapl, Connect, "open_hca: rdma_bind ERR").context(),
        phrase(Dapl, Connect, "open_hca: getaddr_netdev ERROR").context(),
        phrase(Dapl, List, "DAT: library load failure").proves(Provider).context(),

        phrase(Librdmacm, List, "unable to get RDMA device list").warning(),
        phrase(Librdmacm, List, "no RDMA devices found").warning(),
        phrase(Librdmacm, Open, "unable to open /dev/infiniband/rdma_cm").proves(Access),
        phrase(Librdmacm, Open, "unable to open RDMA device"),

        phrase(Libibverbs, Mr, "Warning: RLIMIT_MEMLOCK is ").proves(Memlock).warning(),
        phrase(Libibverbs, List, "no userspace device-specific driver found").proves(Provider).warning(),
        phrase(Libibverbs, List, "does not support the kernel ABI").proves(Provider).warning(),
        phrase(Libibverbs, List, "Warning: couldn't open config directory").proves(Provider).warning(),
        // The driver may well be for a device that the host does not have.
        phrase(Libibverbs, List, "Warning: couldn't load driver").proves(Provider).context(),
        phrase(Libibverbs, List, "libibverbs.so.1: cannot open shared object").proves(Provider).warning(),
        phrase(Libibverbs, List, "Fatal: kernel ABI version").proves(Provider),
        phrase(Libibverbs, List, "Fatal: couldn't read uverbs ABI version").proves(Access),
    ]
};
