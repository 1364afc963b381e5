//! The `pillion` command, with an allocator that counts. A service keeps the size of its heap in a file, for a benchmark.

use std::alloc::System;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: cap::Cap<System> = cap::Cap::new(System, usize::MAX);

fn main() -> std::process::ExitCode {
    // A task's shim is this program too, and must have only one thread.
    if std::env::args().nth(1).as_deref() == Some("serve") {
        let path = format!("{}.heap-{}", std::env::var("PILLION_STATE_DIR").unwrap(), std::process::id());
        std::thread::spawn(move || {
            while pillion_sys::files::replace(path.as_ref(), ALLOCATOR.allocated().to_string().as_bytes()).is_ok() {
                std::thread::sleep(Duration::from_secs(1));
            }
        });
    }
    pillion::main()
}
