//! How much processor time Lua has spent on its current row. A busy machine must not fail a job,
//! so waiting does not count.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use cpu_time::ThreadTime;
use parking_lot::Mutex;

/// Lua asks at every call and every turn of a loop, and the thread's clock costs a system call.
const ASKS_PER_GLANCE: u64 = 16;
const READ_EVERY: Duration = Duration::from_millis(20);

pub struct Clock {
    limit: Duration,
    asks: AtomicU64,
    has_progressed: AtomicBool,
    is_stopped: AtomicBool,
    /// When the thread's clock was last read, and what it showed first after the last progress.
    readings: Mutex<(Instant, Duration)>,
}

impl Clock {
    pub fn new(limit: Duration) -> Self {
        let readings = Mutex::new((Instant::now(), Duration::ZERO));
        Self {
            limit,
            asks: 0.into(),
            has_progressed: true.into(),
            is_stopped: false.into(),
            readings,
        }
    }

    pub fn note_progress(&self) {
        self.has_progressed.store(true, Relaxed);
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    /// Once it has, it stays so, or `pcall` would let a loop go on.
    pub fn has_run_out(&self) -> bool {
        if self.asks.fetch_add(1, Relaxed).is_multiple_of(ASKS_PER_GLANCE) {
            let (read_at, began) = &mut *self.readings.lock();
            if read_at.elapsed() >= READ_EVERY {
                let now = ThreadTime::try_now().map(|it| it.as_duration()).unwrap_or_default();
                *read_at = Instant::now();
                if self.has_progressed.swap(false, Relaxed) {
                    *began = now;
                } else if now.saturating_sub(*began) > self.limit {
                    self.stop();
                }
            }
        }
        self.is_stopped()
    }
}
