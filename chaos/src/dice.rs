use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

/// A seeded source of chance. Clones share it.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<StdRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(seed))))
    }

    /// For one purpose within a seed, so that what others draw does not change what it gets.
    pub fn of(seed: u64, purpose: &str) -> Self {
        let hash =
            blake3::Hasher::new().update(&seed.to_le_bytes()).update(purpose.as_bytes()).finalize();
        Self(Arc::new(Mutex::new(StdRng::from_seed(hash.into()))))
    }

    /// Any number, such as the seed of other dice.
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

    /// Each item as often as its weight says. Some weight must be above zero.
    pub fn weighted<T: Clone>(&self, items: &[(T, usize)]) -> T {
        let mut left = self.within(0..items.iter().map(|(_, weight)| weight).sum());
        let passed = |(_, weight): &&(T, usize)| {
            left.checked_sub(*weight).inspect(|rest| left = *rest).is_some()
        };
        items[items.iter().take_while(passed).count()].0.clone()
    }

    pub fn shuffled<T>(&self, mut items: Vec<T>) -> Vec<T> {
        items.shuffle(&mut *self.0.lock());
        items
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
