use proptest::{collection::vec, option, prelude::*};

use super::*;
use crate::seam::MemoryIndex;

fn key(number: u16) -> Bytes {
    format!("{number:03}").into()
}

fn changes(batch: &[(u16, Option<u8>)]) -> Vec<IndexChange> {
    let value = |byte: u8| vec![byte; 1 + usize::from(byte)].into();
    batch.iter().map(|(number, byte)| (key(*number), byte.map(value))).collect()
}

fn everything(index: &dyn Index) -> io::Result<Vec<Row>> {
    index.scan(&KeyRange::default(), usize::MAX)
}

#[test]
fn a_sled_is_left_before_it_has_segments_to_give_back() {
    let folder = tempfile::tempdir().unwrap();
    let index = SledIndex::open(folder.path().into());
    for round in 1..PRESS_AFTER_CHANGES as u8 {
        let value = Bytes::from(vec![round; SEGMENT_BYTES / 8]);
        index.apply(vec![(key(0), Some(value.clone()))]).unwrap();
        assert_eq!(index.get(&key(0)).unwrap(), Some(value));
        let Recent::Sled(rows) = &index.layers.read().recent else { panic!("it has failed") };
        rows.flush().unwrap();
        assert!(rows.size_on_disk().unwrap() < 2 * SEGMENT_BYTES as u64, "in round {round}");
    }
}

#[test]
fn rows_that_cannot_be_pressed_leave_their_sled_and_are_pressed_later() {
    let folder = tempfile::tempdir().unwrap();
    let (index, obstacle) = (SledIndex::open(folder.path().into()), folder.path().join("0-0.new"));
    let batch: Vec<_> = (0..100).map(|number| (number, Some(1))).collect();
    fs::create_dir(&obstacle).unwrap();
    index.apply(changes(&batch)).unwrap();
    assert!(matches!(index.layers.read().recent, Recent::Memory(_)));
    fs::remove_dir(obstacle).unwrap();
    index.apply(changes(&batch[..70])).unwrap();
    assert_eq!((index.layers.read().runs.len(), everything(&index).unwrap().len()), (1, 100));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn it_answers_like_an_ordered_map_across_pressing_merging_and_reopening(
        steps in vec((vec((0..400_u16, option::weighted(0.7, any::<u8>())), 0..60), 0..8_u8, 0..400_u16), 1..40),
    ) {
        let (folder, plain) = (tempfile::tempdir().unwrap(), MemoryIndex::default());
        let mut index = SledIndex::open(folder.path().into());
        for (batch, then, from) in steps {
            plain.apply(changes(&batch)).unwrap();
            index.apply(changes(&batch)).unwrap();
            match then {
                0 => {
                    drop(index);
                    index = SledIndex::open(folder.path().into());
                }
                1..3 => index.tidy(true).unwrap(),
                _ => {}
            }
            let range = KeyRange { start: key(from), end: Some(key(from + 50)) };
            prop_assert_eq!(index.scan(&range, 9).unwrap(), plain.scan(&range, 9).unwrap());
            prop_assert_eq!(everything(&index).unwrap(), everything(&plain).unwrap());
            for key in (from..from + 50).map(key) {
                prop_assert_eq!(index.get(&key).unwrap(), plain.get(&key).unwrap());
                prop_assert!(index.may_hold(&key) || !plain.may_hold(&key));
            }
        }
    }

    #[test]
    fn a_bad_byte_in_a_run_gives_an_error_or_an_empty_index(place: prop::sample::Index, flip in 1..=u8::MAX) {
        let folder = tempfile::tempdir().unwrap();
        let batch: Vec<_> = (0..100).map(|number| (number, Some(number as u8))).collect();
        SledIndex::open(folder.path().into()).apply(changes(&batch)).unwrap();
        let mut bytes = fs::read(folder.path().join("0-0")).unwrap();
        *place.get_mut(&mut bytes) ^= flip;
        fs::write(folder.path().join("0-0"), bytes).unwrap();
        prop_assert_eq!(everything(&SledIndex::open(folder.path().into())).unwrap_or_default(), []);
    }
}
