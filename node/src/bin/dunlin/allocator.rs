//! The allocator, and how soon it gives freed memory back.

use std::{env, os::unix::process::CommandExt, process::Command};

use bytesize::ByteSize;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PURGE_DELAY: &str = "MIMALLOC_PURGE_DELAY";
/// In the second for which it keeps freed pages, a busy node frees about 200 MiB.
const TIGHT_MEMORY: ByteSize = ByteSize::mib(512);

/// With little `memory`, pages must go back at once, though that is slower. The allocator reads its
/// options only as the process starts, so this starts it over.
pub fn fit(memory: &str) {
    if memory.parse().is_ok_and(|it: ByteSize| it <= TIGHT_MEMORY)
        && env::var_os(PURGE_DELAY).is_none()
        && let Ok(program) = env::current_exe()
    {
        let error = Command::new(program).args(env::args_os().skip(1)).env(PURGE_DELAY, "0").exec();
        tracing::warn!(%error, "set {PURGE_DELAY}=0, or the node may exceed its `memory`");
    }
}
