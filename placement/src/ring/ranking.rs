//! Weighted rendezvous hashing over equal arcs.
//!
//! Each arc ranks every member, as a pure function of the member list. Stored data is found by
//! this ranking, so it may never change: it uses integers only, and test vectors pin it.

use std::collections::BTreeMap;

use super::Member;

/// One of 65,536: many, so that bytes spread evenly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExtentArc(pub u16);

/// One of 256: few, so that few sets of nodes can block a register.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RegisterArc(pub u8);

impl RegisterArc {
    pub fn of(key: &[u8]) -> Self {
        Self(blake3::hash(key).as_bytes()[0])
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Self)
    }
}

pub fn for_extent<'a>(
    members: impl IntoIterator<Item = &'a Member>,
    arc: ExtentArc,
) -> Vec<&'a Member> {
    rank(members, u64::from(arc.0), |member| (member.capacity_bytes >> 20).max(1))
}

/// Registers are small, so capacity plays no part, and can change without moving any.
pub fn for_register(members: &[Member], arc: RegisterArc) -> Vec<&Member> {
    rank(members, 1 << 16 | u64::from(arc.0), |_| 1)
}

/// Members race: each draws an exponential time, divided by its weight. Then every zone's first
/// comes before any zone's second, so the first ranks are in as many zones as there are.
fn rank<'a>(
    members: impl IntoIterator<Item = &'a Member>,
    arc: u64,
    weight: impl Fn(&Member) -> u64,
) -> Vec<&'a Member> {
    let salt = mix(arc);
    let time = |member: &Member| {
        (u128::from(negative_log2(mix(salt ^ member.id().0))) << 64) / u128::from(weight(member))
    };
    let mut ranked: Vec<_> = members.into_iter().collect();
    ranked.sort_by_cached_key(|member| (time(member), member.id()));

    let mut seen_in_zone = BTreeMap::<&str, usize>::new();
    ranked.sort_by_cached_key(|member| {
        let seen = seen_in_zone.entry(&member.zone).or_default();
        *seen += 1;
        *seen
    });
    ranked
}

/// SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// −log₂(`draw` / 2⁶⁴) in fixed point. Squaring the mantissa yields one bit of its logarithm.
fn negative_log2(draw: u64) -> u64 {
    const FRACTION_BITS: u32 = 24;
    let draw = draw | 1;
    let mut mantissa = (draw << draw.leading_zeros()) >> 32;
    let mut log = u64::from(draw.ilog2());
    let mut bits = 0;
    while bits < FRACTION_BITS {
        mantissa = (mantissa * mantissa) >> 31;
        let bit = mantissa >> 32;
        mantissa >>= bit;
        log = log << 1 | bit;
        bits += 1;
    }
    (64 << FRACTION_BITS) - log
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::btree_map, prelude::*};

    use super::*;
    use crate::ring::{HOMES, test_member};

    const COPIES: usize = 3;
    const GIB: u64 = 1 << 30;

    fn ids(ranked: &[&Member], count: usize) -> Vec<u64> {
        ranked.iter().take(count).map(|member| member.id().0).collect()
    }

    fn copies_by_node(members: &[Member], copies: usize) -> BTreeMap<u64, f64> {
        let mut held = BTreeMap::new();
        for arc in 0..=u16::MAX {
            for id in ids(&for_extent(members, ExtentArc(arc)), copies) {
                *held.entry(id).or_default() += 1.0;
            }
        }
        held
    }

    fn swarms() -> impl Strategy<Value = Vec<Member>> {
        btree_map(any::<u64>(), ("[a-d]", 1..8_u64), 2..20).prop_map(|nodes| {
            nodes.iter().map(|(id, (zone, gib))| test_member(*id, zone, gib * GIB)).collect()
        })
    }

    #[test]
    fn the_ranking_is_pinned() {
        let members: Vec<_> =
            (1..=7).map(|id| test_member(id, ["a", "b", "c"][id as usize % 3], id * GIB)).collect();
        assert_eq!(ids(&for_extent(&members, ExtentArc(0)), 7), [3, 2, 7, 6, 5, 4, 1]);
        assert_eq!(ids(&for_extent(&members, ExtentArc(54_321)), 7), [6, 7, 2, 4, 3, 5, 1]);
        assert_eq!(ids(&for_register(&members, RegisterArc(200)), 7), [5, 6, 7, 2, 3, 4, 1]);
        assert_eq!(RegisterArc::of(b"/search.log"), RegisterArc(219));
    }

    #[test]
    fn first_copies_follow_capacity() {
        let members = [1, 2, 5].map(|gib| test_member(gib, "", gib * GIB));
        for (gib, held) in copies_by_node(&members, 1) {
            assert!((held / 65_536.0 - gib as f64 / 8.0).abs() < 0.01, "{gib} GiB holds {held}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2, max_shrink_iters: 0, ..Default::default() })]

        #[test]
        fn a_hundred_equal_nodes_hold_equal_copies_within_a_tenth(
            nodes in prop::collection::btree_set(any::<u64>(), 100),
            zones in prop::sample::select(&[1, 2, 4, 5]),
        ) {
            let member = |(n, id): (usize, u64)| test_member(id, &(n % zones).to_string(), GIB);
            let members: Vec<_> = nodes.into_iter().enumerate().map(member).collect();
            let held = copies_by_node(&members, COPIES);
            let fair = 65_536.0 * COPIES as f64 / 100.0;
            prop_assert_eq!(held.len(), 100);
            prop_assert!(held.values().all(|held| (held / fair - 1.0).abs() < 0.1), "{held:?}");
        }
    }

    proptest! {
        #[test]
        fn a_join_moves_only_the_newcomers_share(after in swarms(), newcomer: prop::sample::Index, arc: u16) {
            let mut before = after.clone();
            let newcomer = before.remove(newcomer.index(after.len())).id().0;
            let (extent, register) = (ExtentArc(arc), RegisterArc(arc as u8));
            for (old, new, count) in [
                (for_extent(&before, extent), for_extent(&after, extent), COPIES),
                (for_register(&before, register), for_register(&after, register), HOMES),
            ] {
                let old = ids(&old, count);
                prop_assert!(ids(&new, count).iter().all(|id| *id == newcomer || old.contains(id)));
            }
        }

        #[test]
        fn the_first_ranks_are_in_as_many_zones_as_there_are(members in swarms(), arc: u16) {
            let zones: BTreeSet<_> = members.iter().map(|member| &member.zone).collect();
            let ranked = for_extent(&members, ExtentArc(arc));
            let first: BTreeSet<_> = ranked[..zones.len()].iter().map(|member| &member.zone).collect();
            prop_assert_eq!(first, zones);
        }

        #[test]
        fn the_order_of_the_member_list_does_not_matter(members in swarms(), arc: u16) {
            let reversed: Vec<_> = members.iter().rev().cloned().collect();
            prop_assert_eq!(for_extent(&members, ExtentArc(arc)), for_extent(&reversed, ExtentArc(arc)));
        }

        #[test]
        fn the_integer_logarithm_is_close_to_the_real_one(draw: u64, shift in 0..40_u32) {
            let draw = draw >> shift | 1;
            let exact = 64.0 - (draw as f64).log2();
            prop_assert!((negative_log2(draw) as f64 / f64::from(1 << 24) - exact).abs() < 1e-6);
        }
    }
}
