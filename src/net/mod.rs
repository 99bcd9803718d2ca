//! What the two network clients share: one runtime, started on first use, and TLS.

mod tls;

use std::sync::LazyLock;
use std::time::Duration;

pub use tls::{Check, Tls};
use tokio::runtime::{Builder, Runtime};

/// How long a server may stay silent, unless its own settings say otherwise.
pub const TIMEOUT: Duration = Duration::from_secs(10);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build();
    runtime.expect("the system has descriptors left for an event loop")
});

/// Runs a future to its end. Threads that call this at once share the event loop.
pub fn block_on<F: Future>(future: F) -> F::Output {
    RUNTIME.block_on(future)
}
