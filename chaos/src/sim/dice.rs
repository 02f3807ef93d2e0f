use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// The one source of chance in a simulated world.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<StdRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(seed))))
    }

    pub fn seed(&self) -> u64 {
        self.0.lock().random()
    }

    pub fn chance(&self, probability: f64) -> bool {
        probability > 0.0 && self.0.lock().random_bool(probability)
    }

    pub fn within(&self, range: Range<usize>) -> usize {
        self.0.lock().random_range(range)
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.within(0..items.len())].clone()
    }

    pub fn millis(&self, range: Range<usize>) -> Duration {
        Duration::from_millis(self.within(range) as u64)
    }

    pub fn bytes(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        blake3::Hasher::new().update(&self.seed().to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes
    }
}
