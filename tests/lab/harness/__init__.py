"""Two QEMU guests with soft-RoCE devices, Slurm and Grid Engine. See tests/lab/README.md."""
