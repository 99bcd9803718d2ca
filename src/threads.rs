//! Parallel work, shared caches and waiting.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::Builder;
use std::time::{Duration, Instant};

use crate::error::{Context, Kind, Result, error};
use crate::notice::note;

/// Stacks in flight, and so the most connections to one database. More than the cores, since each waits on fsync.
pub const WORKERS: usize = 8;

/// The last signal that asked this process to stop, where a command catches them.
pub static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

thread_local! {
    /// Whether this thread works on one item of many, which keep the cores busy already.
    static AMONG_OTHERS: Cell<bool> = const { Cell::new(false) };
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Maps `items` on up to `width` threads, the caller's among them, and keeps their order.
pub fn map<'a, T: Sync, R: Send>(
    items: &'a [T],
    width: usize,
    work: impl Fn(&'a T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    let drain = || {
        let outer = AMONG_OTHERS.replace(AMONG_OTHERS.get() || items.len() > 1);
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { break };
            let result = work(item);
            lock(&results).push((index, result));
        }
        AMONG_OTHERS.set(outer);
    };
    std::thread::scope(|scope| {
        for _ in 1..width.min(items.len()) {
            // A thread that cannot start leaves its share to the others.
            let _ = Builder::new()
                .stack_size(8 << 20)
                .spawn_scoped(scope, drain);
        }
        drain();
    });
    let mut results = results.into_inner().unwrap_or_else(PoisonError::into_inner);
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The same for work that only computes, with a thread for each core.
pub fn compute<'a, T: Sync, R: Send>(items: &'a [T], work: impl Fn(&'a T) -> R + Sync) -> Vec<R> {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    map(items, if items.len() > 1 { *CORES } else { 1 }, work)
}

/// Does two things at once, so that one state keeps two cores or two disk waits going.
pub fn both<A, B: Send>(
    here: impl FnOnce() -> Result<A>,
    beside: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    if AMONG_OTHERS.get() {
        return Ok((here()?, beside()?));
    }
    std::thread::scope(|scope| {
        let other = Builder::new().spawn_scoped(scope, beside);
        let other = other.context("cannot start a thread")?;
        let result = here();
        let other = other.join().unwrap_or_else(|panic| resume_unwind(panic));
        Ok((result?, other?))
    })
}

/// Computes each key's value once, failures included, without holding up other keys.
pub struct Memo<K, V>(Mutex<HashMap<K, Arc<OnceLock<V>>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone> Memo<K, V> {
    pub fn get(&self, key: K, compute: impl FnOnce() -> V) -> V {
        let cell = lock(&self.0).entry(key).or_default().clone();
        cell.get_or_init(compute).clone()
    }

    /// Those that are computed so far.
    pub fn values(&self) -> Vec<V> {
        let cells = lock(&self.0);
        Vec::from_iter(cells.values().filter_map(|cell| cell.get().cloned()))
    }
}

/// The lock timeout. Waits share one deadline, so a lock that blocks a hundred stacks is waited out once.
pub struct LockTimeout {
    pub timeout: Duration,
    waiting_since: Mutex<Option<Instant>>,
}

impl LockTimeout {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            waiting_since: Mutex::default(),
        }
    }

    /// Repeats `attempt` while it fails as locked and time remains.
    pub fn wait<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let signal = SIGNAL.load(Ordering::Relaxed);
        let start = Instant::now();
        let (mut waited, mut announced) = (false, false);
        loop {
            let locked = match attempt() {
                Err(error) if error.kind == Kind::Locked => error,
                result => {
                    if waited {
                        *lock(&self.waiting_since) = None;
                    }
                    return result;
                }
            };
            waited = true;
            let since = *lock(&self.waiting_since).get_or_insert_with(Instant::now);
            let left = self.timeout.saturating_sub(since.elapsed());
            if left.is_zero() {
                return Err(locked);
            }
            if SIGNAL.load(Ordering::Relaxed) != signal {
                return Err(error!("interrupted while waiting for a lock"));
            }
            if !announced && start.elapsed() > Duration::from_secs(1) {
                announced = true;
                // A pipeline that saw the lock phrase would skip a job that may yet succeed.
                let holder = locked.message.replace("is locked by", "is in use by");
                let timeout = humantime::format_duration(self.timeout);
                note!("waiting up to {timeout}: {holder}");
            }
            let pause =
                (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(500));
            std::thread::sleep(pause.min(left));
        }
    }
}
