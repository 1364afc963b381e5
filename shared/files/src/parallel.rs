//! Sharing a large file's work among the cores.

/// How many shares to make of `size` units of work, when `least` of them are worth a thread.
pub(crate) fn shares(size: usize, least: usize) -> usize {
    match size / least {
        ..2 => 1,
        most => std::thread::available_parallelism().map_or(1, usize::from).min(most),
    }
}

/// Runs `work` on each share at once, and gives the results in order.
pub(crate) fn each<T: Sync, R: Send>(shares: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let Some((first, rest)) = shares.split_first() else { return Vec::new() };
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |share| (share, std::thread::Builder::new().spawn_scoped(scope, move || work(share)));
        let threads: Vec<_> = rest.iter().map(spawn).collect();
        let mut results = vec![work(first)];
        // A container may allow no more threads.
        results.extend(threads.into_iter().map(|(share, thread)| {
            thread.map_or_else(|_| work(share), |thread| thread.join().unwrap_or_else(|e| std::panic::resume_unwind(e)))
        }));
        results
    })
}
