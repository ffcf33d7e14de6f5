//! `rdma-health bundle`: writes an archive for a bug report.

use std::path::PathBuf;
use std::process::ExitCode;

use super::paths::PathArgs;
use crate::config::Config;
use crate::error::Failure;
use crate::node::bundle::{self, CONTENTS};
use crate::text::wrap::paragraph;
use crate::text::{count, printable, stdout};

#[derive(Debug, clap::Args)]
#[command(after_help = CONTENTS)]
pub struct Args {
    /// The archive to write, which must not exist yet
    #[arg(value_name = "FILE", default_value = "rdma-health-bundle.tar.gz")]
    file: PathBuf,
    #[command(flatten)]
    paths: PathArgs,
}

pub fn run(args: &Args, config: Config) -> Result<ExitCode, Failure> {
    let roots = args.paths.roots()?;
    let is_live = roots.sysfs_is_live();
    let packed = bundle::create(&args.file, roots, config)?;
    let name = args.file.to_string_lossy();
    let what = format!("{} of {}", count(packed.files, "file"), count(packed.devices, "device"));
    let mut said = format!("Wrote {}: {what}, and the report.\n", printable(&name));
    said += &paragraph("", "", CONTENTS);
    if is_live && !rustix::process::geteuid().is_root() {
        said += "Run it as root to add the cards' product data and PCI configuration.\n";
    }
    stdout::print(&said)?;
    Ok(ExitCode::SUCCESS)
}
