//! End-to-end tests of the real binary. They are one test binary, to save link time.

mod check;
mod cluster;
mod explain;
mod host;
mod layers;
mod serve;
