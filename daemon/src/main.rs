fn main() -> std::process::ExitCode {
    rdma_health::main()
}
