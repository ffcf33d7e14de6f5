//! `rdma-health manual`: writes the man pages and shell completions. They are generated from the
//! definition of the command line, so they are never out of date.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Command;
use clap_complete::Shell;

use crate::error::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to write, in the layout of /usr/share; for one user, give ~/.local/share
    #[arg(value_name = "DIRECTORY")]
    share: PathBuf,
}

pub fn run(args: Args, command: Command) -> Result<ExitCode, Failure> {
    write(&args, command)
        .map_err(|error| Failure::Other(format!("{}: {error}", args.share.display())))?;
    Ok(ExitCode::SUCCESS)
}

fn write(args: &Args, command: Command) -> std::io::Result<()> {
    let folder = |name: &str| {
        let path = args.share.join(name);
        std::fs::create_dir_all(&path).map(|()| path)
    };
    clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "rdma-health"),
        (Shell::Zsh, "zsh/site-functions", "_rdma-health"),
        (Shell::Fish, "fish/vendor_completions.d", "rdma-health.fish"),
    ] {
        // clap_complete's bash script fails if the program's name has a hyphen, so `_` stands in.
        let program = if shell == Shell::Bash { "rdma_health" } else { "rdma-health" };
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), program, &mut script);
        let script = String::from_utf8_lossy(&script).replace(" rdma_health\n", " rdma-health\n");
        std::fs::write(folder(directory)?.join(name), script)?;
    }
    Ok(())
}
