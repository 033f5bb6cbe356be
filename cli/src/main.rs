//! The full `phdfs` binary: the client's commands from `phdfs-cli`, and the servers.

mod cluster;
mod commands;

use std::process::ExitCode;

/// Nodes make several small allocations for each file, and free them on other threads. With
/// glibc's allocator, that is a quarter of the time that a namenode takes to commit.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // mimalloc keeps out of huge pages by denying them to the whole process. Disk buffers need them.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    phdfs_cli::main::<commands::ServerCommand>(std::env::args_os()).into()
}
