//! Every decoder of stored or received bytes, against bytes that it was not made for.

use bytes::Bytes;
use dunlin_gossip::{CatalogEntry, codec};
use proptest::{collection::vec, prelude::*, sample::Index};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    ExtentId, FilePath, Ring, Settings,
    extent::{Owner, format},
    file::{
        deferral::Stash,
        head::{Head, Synopsis},
        ledger::Receipt,
        manifest::Manifest,
        operation::Operation,
    },
    log::{self, Position, Record, Space},
    register::{Round, Verdict},
    ring::test_member,
};

/// Mostly small numbers after a valid version byte, which get furthest into a decoder.
fn plausible_bytes() -> impl Strategy<Value = Vec<u8>> {
    let body = vec(prop_oneof![6 => 0..3_u8, 1 => any::<u8>()], 0..120);
    prop_oneof![9 => body.prop_map(|body| [vec![1], body].concat()), 1 => vec(any::<u8>(), 0..120)]
}

/// Whatever decodes is a value like any other: it encodes, and reads back the same.
fn is_refused_or_sound<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> bool {
    codec::decode_front::<T>(bytes).ok().is_none_or(|(value, _)| {
        let encoded = codec::encode(&value);
        codec::decode::<T>(&encoded).is_ok_and(|again| codec::encode(&again) == encoded)
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn arbitrary_bytes_never_panic_a_decoder_of_values(bytes in plausible_bytes()) {
        let decoders: &[fn(&[u8]) -> bool] = &[
            is_refused_or_sound::<Head>,
            is_refused_or_sound::<Manifest>,
            is_refused_or_sound::<Vec<Receipt>>,
            is_refused_or_sound::<Synopsis>,
            is_refused_or_sound::<Stash>,
            is_refused_or_sound::<log::Row>,
            is_refused_or_sound::<Operation>,
            is_refused_or_sound::<Ring>,
            is_refused_or_sound::<Round>,
            is_refused_or_sound::<Verdict<()>>,
            is_refused_or_sound::<Record>,
            is_refused_or_sound::<format::Header>,
            is_refused_or_sound::<Vec<CatalogEntry>>,
            is_refused_or_sound::<FilePath>,
        ];
        for (number, decoder) in decoders.iter().enumerate() {
            prop_assert!(decoder(&bytes), "decoder {number}");
        }
    }

    #[test]
    fn arbitrary_bytes_are_no_extent_and_no_log_group(bytes in plausible_bytes()) {
        let id = ExtentId([0; 16]);
        prop_assert!(log::decode_record(&bytes).is_none());
        prop_assert!(log::decode_group(AT, &bytes).1.is_none());
        prop_assert!(format::verify(id, &bytes).is_err());
        prop_assert!(format::decode(id, &bytes.into(), 0..1).is_err());
    }

    #[test]
    fn a_header_that_lies_under_a_good_checksum_yields_the_asked_length_or_an_error(
        place: Index,
        byte: u8,
        end in 1..2000_u32,
    ) {
        let id = ExtentId([0; 16]);
        let owner = Owner { path: "/a".parse().unwrap(), write: Default::default(), stamp: Default::default() };
        let mut stored = format::encode(id, owner, &[7; 1000]).to_vec();
        let (_, header_end) = format::Header::parse(id, &stored).unwrap();
        stored[36 + place.index(header_end - 36)] = byte;
        let hash = blake3::hash(&stored[36..header_end]);
        stored[4..36].copy_from_slice(hash.as_bytes());
        let read = format::decode(id, &stored.into(), 0..end);
        prop_assert!(read.ok().is_none_or(|data| data == vec![7; end as usize]));
    }

    #[test]
    fn a_ring_cut_short_never_decodes(cut: Index) {
        let whole = codec::encode(&Ring::found(test_member(1, "a", 1), Settings::default()));
        prop_assert!(codec::decode::<Ring>(&whole[..cut.index(whole.len())]).is_err());
    }
}

const AT: Position = Position { segment: 1, offset: 0 };

#[test]
fn a_log_group_is_recognized_only_where_it_was_written() {
    let (group, _) =
        log::encode_group(AT, &[Record::new(Space::Extent, b"x").body(Bytes::from("y"))]);
    assert!(log::decode_group(AT, &group).1.is_some());
    assert!(log::decode_group(Position { offset: 64, ..AT }, &group).1.is_none());
}
