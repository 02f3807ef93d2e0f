//! A Bloom filter of one side of a join, with which scans of the other side drop rows that would
//! be shuffled only to find no match. It may keep any row, so it changes no answer.

use std::sync::Arc;

use arrow::{
    array::{BooleanArray, RecordBatch},
    buffer::BooleanBuffer,
    compute::filter_record_batch,
};
use datafusion::{
    common::hash_utils::with_hashes, physical_plan::repartition::REPARTITION_RANDOM_STATE,
};
use dunlin_dag::{Context, Pick};
use futures::{Stream, TryFutureExt, TryStreamExt, future::ready};
use serde::{Deserialize, Serialize};

use crate::{Error, ipc};

const KEYS_PER_WORD: usize = 4;
/// A scan gives up a sieve that has kept over three quarters of this many rows.
const TRIAL_ROWS: usize = 32 << 10;

/// Which edge of a stage brings a scan a sieve, and which of the scan's columns are its keys.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sieve {
    pub input: usize,
    pub keys: Vec<usize>,
}

/// A key's bits lie in one word. There are a power of two of those, so it can be folded in half.
struct Bloom(Vec<u64>);

impl Bloom {
    fn words_for(keys: usize) -> usize {
        keys.div_ceil(KEYS_PER_WORD).next_power_of_two()
    }

    fn place(&self, hash: u64) -> (usize, u64) {
        // The shuffle's hash is quick, and too regular on keys that count up.
        let mixed = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bit = |shift: u32| 1 << (mixed >> shift & 63);
        ((mixed >> 20) as usize & (self.0.len() - 1), bit(58) | bit(52) | bit(46))
    }

    fn insert(&mut self, hash: u64) {
        let (word, bits) = self.place(hash);
        self.0[word] |= bits;
    }

    fn may_hold(&self, hash: u64) -> bool {
        let (word, bits) = self.place(hash);
        self.0[word] & bits == bits
    }

    fn shrink_to(&mut self, keys: usize) {
        while self.0.len() > Self::words_for(keys) {
            let upper = self.0.split_off(self.0.len() / 2);
            self.0.iter_mut().zip(upper).for_each(|(word, more)| *word |= more);
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        words.len().is_power_of_two().then_some(Self(words))
    }
}

/// As the shuffle hashes them, so keys that it would bring together are the same here.
fn with_keys<T>(
    batch: &RecordBatch,
    keys: &[usize],
    each: impl FnOnce(&[u64]) -> T,
) -> Result<T, Error> {
    let (keys, state) = (batch.project(keys)?, REPARTITION_RANDOM_STATE);
    Ok(with_hashes(keys.columns(), state.random_state(), |hashes| Ok(each(hashes)))?)
}

/// Sends a sieve of the vertex's input, or nothing if that has over `most_rows`.
pub async fn make(context: &Arc<Context>, keys: &[usize], most_rows: usize) -> Result<(), Error> {
    let mut bloom = Bloom(vec![0; Bloom::words_for(most_rows)]);
    let (mut messages, mut rows, mut bytes) = (context.receive(0, Pick::All), 0, 0);
    while let Some(message) = messages.try_next().await? {
        bytes += message.len();
        let batch = ipc::decode(message)?;
        rows += batch.num_rows();
        if rows as f64 / bytes as f64 * context.input_bytes(0) as f64 > most_rows as f64 {
            return Ok(());
        }
        with_keys(&batch, keys, |hashes| hashes.iter().for_each(|hash| bloom.insert(*hash)))?;
    }
    bloom.shrink_to(rows);
    Ok(context.send(0, &bloom.to_bytes()).await?)
}

impl Sieve {
    pub fn sift(
        self,
        batches: impl Stream<Item = Result<RecordBatch, Error>>,
        context: Arc<Context>,
    ) -> impl Stream<Item = Result<RecordBatch, Error>> {
        let open = async move {
            let message = context.receive(self.input, Pick::All).try_next().await?;
            let bloom = message.and_then(|message| Bloom::from_bytes(&message));
            let (mut seen, mut kept) = (0, 0);
            Ok(batches.try_filter_map(move |batch| {
                let is_useful = seen < TRIAL_ROWS || 4 * kept <= 3 * seen;
                let Some(bloom) = bloom.as_ref().filter(|_| is_useful) else {
                    return ready(Ok(Some(batch)));
                };
                let rest = self.matches(bloom, &batch);
                seen += batch.num_rows();
                kept += rest.as_ref().map_or(0, RecordBatch::num_rows);
                ready(rest.map(|rest| (rest.num_rows() > 0).then_some(rest)))
            }))
        };
        open.try_flatten_stream()
    }

    fn matches(&self, bloom: &Bloom, batch: &RecordBatch) -> Result<RecordBatch, Error> {
        let mask = with_keys(batch, &self.keys, |hashes| {
            BooleanBuffer::collect_bool(hashes.len(), |row| bloom.may_hold(hashes[row]))
        })?;
        Ok(filter_record_batch(batch, &BooleanArray::new(mask, None))?)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn a_folded_sieve_keeps_every_key_and_few_others() {
        let batch = |step: usize| {
            let keys = Int64Array::from_iter_values((0..1_000_000).step_by(step));
            RecordBatch::try_from_iter([("key", Arc::new(keys) as _)]).unwrap()
        };
        let (sieve, mut bloom) = (Sieve { input: 0, keys: vec![0] }, Bloom(vec![0; 1 << 18]));
        with_keys(&batch(64), &[0], |all| all.iter().for_each(|hash| bloom.insert(*hash))).unwrap();
        bloom.shrink_to(15_625);
        let bloom = Bloom::from_bytes(&bloom.to_bytes()).unwrap();
        assert_eq!(bloom.0.len(), 4096);
        assert_eq!(sieve.matches(&bloom, &batch(64)).unwrap().num_rows(), 15_625);
        assert!(sieve.matches(&bloom, &batch(1)).unwrap().num_rows() < 15_625 + 20_000);
    }
}
