use std::time::Duration;

use dunlin_chaos::{DiskFaults, Swarm, simulate_with};
use dunlin_placement::{Attributes, Condition, Cut, Error};
use futures::TryStreamExt;

use crate::{SECOND, brisk};

/// Long enough for a tombstone to be purged, if it can be.
const LONG: Duration = Duration::from_secs(120);
const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;

#[test]
fn a_deleted_file_stays_deleted_when_an_old_holder_returns() {
    simulate_with(&brisk(5), async |swarm| {
        let bytes = swarm.noise(90_000);
        let old = swarm.put("/a", &bytes).await?;
        let sleeper = swarm.durable_holders(&bytes[..32])[0];
        swarm.wait(SECOND).await;
        swarm.kill(sleeper);
        swarm.remove("/a").await?;
        swarm.wait(LONG).await;
        assert_eq!(swarm.durable_holders(&bytes[..32]), [sleeper]);
        swarm.start(sleeper);
        swarm.settle().await?;
        for _ in 0..2 {
            assert_eq!(swarm.via(sleeper).read("/a").await, Err(Error::NotFound));
            assert_eq!(swarm.via(sleeper).list("/").await?, []);
            swarm.come_to_rest().await?;
        }
        assert!(swarm.durable_holders(&bytes[..32]).is_empty() && swarm.used_bytes() < 5 * 40_000);
        assert!(swarm.put("/a", b"new").await?.version > old.version);
        Ok(())
    });
}

#[test]
fn a_path_that_is_created_again_survives_a_home_that_missed_its_deletion() {
    simulate_with(&brisk(5), async |swarm| {
        swarm.put("/a", b"old").await?;
        swarm.isolate(&[0]);
        swarm.remove("/a").await?;
        swarm.wait(LONG).await;
        swarm.put("/a", b"new").await?;
        swarm.heal();
        swarm.come_to_rest().await?;
        assert_eq!(swarm.via(0).read("/a").await?, b"new");
        Ok(())
    });
}

#[test]
fn a_joiner_that_slept_through_its_abandonment_and_a_purge_brings_nothing_back() {
    simulate_with(&brisk(3), async |swarm| {
        for number in 0..200 {
            swarm.put(&format!("/{number}"), b"").await?;
        }
        // With a member silent, every key needs the joiner for its new majority.
        swarm.kill(2);
        let joiner = swarm.add_node();
        while swarm.heads(joiner) == 0 {
            swarm.wait(SECOND / 1000).await;
        }
        swarm.kill(joiner);
        swarm.start(2);
        swarm.settle().await?;
        assert_eq!(swarm.via(0).store.ring().members.len(), 3);
        for number in 0..200 {
            swarm.remove(&format!("/{number}")).await?;
        }
        swarm.come_to_rest().await?;
        swarm.start(joiner);
        swarm.settle().await?;
        assert_eq!((swarm.via(joiner).list("/").await?, swarm.heads(joiner)), (vec![], 0));
        Ok(())
    });
}

async fn put_for(swarm: &Swarm, node: usize, path: &str, ttl: Duration) -> anyhow::Result<()> {
    let (peer, path) = (swarm.via(node), path.parse()?);
    let attributes = Attributes { ttl: Some(ttl), ..Attributes::default() };
    let payload = peer.files().upload(&path, Cut::Anywhere).creating(attributes).finish().await?;
    peer.files().put(&path, payload, Condition::Always).await?;
    Ok(())
}

#[test]
fn a_wrong_clock_wins_no_write_and_expires_nothing_early_or_late() {
    for skew in [YEAR_MS, -YEAR_MS] {
        simulate_with(&brisk(3), async |swarm| {
            swarm.skew_clock(0, skew);
            swarm.via(0).put("/a", b"first").await?;
            swarm.via(1).put("/a", b"second").await?;
            assert_eq!(swarm.via(0).read("/a").await?, b"second");
            for node in 0..3 {
                put_for(swarm, node, &format!("/ttl/{node}"), 30 * SECOND).await?;
            }
            swarm.wait(29 * SECOND).await;
            assert_eq!(swarm.list("/ttl/").await?.len(), 3);
            swarm.wait(10 * SECOND).await;
            assert_eq!(swarm.list("/ttl/").await?, []);
            Ok(())
        });
    }
}

#[test]
fn what_a_fast_clock_dated_while_nobody_could_outvote_it_ends_once_somebody_can() {
    simulate_with(&brisk(3), async |swarm| {
        swarm.skew_clock(0, YEAR_MS);
        swarm.cut_power(2);
        put_for(swarm, 0, "/expiring", 300 * SECOND).await?;
        // Enough for a page of receipts, which the tombstone keeps.
        for _ in 0..20 {
            swarm.via(0).put("/removed", b"again").await?;
        }
        swarm.via(0).remove("/removed").await?;
        swarm.start(2);
        swarm.wait(290 * SECOND).await;
        assert_eq!(swarm.list("/").await?.len(), 1);
        swarm.wait(60 * SECOND).await;
        assert_eq!(swarm.list("/").await?, []);
        Ok(swarm.come_to_rest().await?)
    });
}

#[test]
fn a_slow_read_follows_a_merge_and_fails_after_an_overwrite_unless_it_is_pinned() {
    simulate_with(&brisk(3), async |swarm| {
        let bytes = swarm.noise(3000);
        for some in bytes.chunks(100) {
            swarm.append("/merged", some).await?;
        }
        let merged = swarm.snapshot("/merged").await?;
        swarm.put("/lost", &bytes).await?;
        swarm.put("/pinned", &bytes).await?;
        let (lost, pinned) = (swarm.snapshot("/lost").await?, swarm.snapshot("/pinned").await?);
        swarm.files().pin("reader", &[pinned.pin()], 100 * LONG).await?;
        swarm.put("/lost", b"newer").await?;
        swarm.put("/pinned", b"newer").await?;
        swarm.wait(LONG).await;

        assert!(swarm.files().locate(&merged).await?.iter().all(|piece| piece.holders.is_empty()));
        assert!(swarm.files().locate(&swarm.snapshot("/merged").await?).await?.len() < 8);
        assert!(swarm.read_range(&merged, 0..u64::MAX).await? == bytes);
        assert!(swarm.read_range(&pinned, 0..u64::MAX).await? == bytes);
        assert!(
            swarm
                .read_range(&lost, 0..u64::MAX)
                .await
                .unwrap_err()
                .to_string()
                .contains("replaced")
        );
        swarm.files().unpin("reader").await?;
        Ok(swarm.come_to_rest().await?)
    });
}

#[test]
fn a_pin_keeps_extents_that_were_linked_and_replaced_between_two_looks() {
    simulate_with(&brisk(3), async |swarm| {
        let (path, bytes) = ("/a".parse()?, swarm.noise(350_000));
        let payload = swarm.upload(&path, &bytes).await?;
        // Long enough for the holders to find them unreferenced, and too short for a fence.
        swarm.wait(4 * SECOND).await;
        swarm.files().put(&path, payload, Condition::Always).await?;
        let pinned = swarm.snapshot("/a").await?;
        swarm.files().pin("reader", &[pinned.pin()], 100 * LONG).await?;
        swarm.put("/a", b"newer").await?;
        swarm.wait(30 * SECOND).await;
        assert!(swarm.read_range(&pinned, 0..u64::MAX).await? == bytes);
        swarm.files().unpin("reader").await?;
        Ok(swarm.come_to_rest().await?)
    });
}

#[test]
fn a_long_put_lands_whole_and_one_that_fell_silent_fails() {
    simulate_with(&brisk(3), async |swarm| {
        let (path, bytes) = ("/a".parse()?, swarm.noise(350_000));
        let silent = swarm.upload(&path, &swarm.noise(350_000)).await?;
        let mut long = swarm.files().upload(&path, Cut::Anywhere);
        long.write(&bytes).await?;
        swarm.wait(LONG).await;
        swarm.files().put(&path, long.finish().await?, Condition::Always).await?;
        let late = swarm.files().put(&path, silent, Condition::Always).await;
        assert!(matches!(late, Err(Error::Unavailable(_))));
        swarm.come_to_rest().await?;
        assert!(swarm.read("/a").await? == bytes);
        Ok(())
    });
}

#[test]
fn trimming_frees_the_front_and_moves_no_byte() {
    simulate_with(&brisk(3), async |swarm| {
        let (path, bytes) = ("/log".parse()?, swarm.noise(4_500_000));
        swarm.append("/log", &bytes).await?;
        swarm.files().trim(&path, 1_250_000).await?;
        assert_eq!(swarm.append("/log", b"more").await?.offset, 4_500_000);
        swarm.come_to_rest().await?;
        assert!(swarm.read("/log").await? == [&bytes[1_250_000..], b"more"].concat());
        assert_eq!(swarm.durable_holders(&bytes[1_100_000..][..32]), [0; 0]);
        let before = swarm.files().read(&swarm.snapshot("/log").await?, 0..10).try_next().await;
        assert!(before.unwrap_err().to_string().contains("trimmed"));
        Ok(())
    });
}

#[test]
fn garbage_that_is_collected_on_a_failing_disk_is_not_left_counted_as_damaged() {
    let mut setup = brisk(3);
    setup.settings.extent_bytes = 4096;
    simulate_with(&setup, async |swarm| {
        swarm.put("/a", &swarm.noise(1_000_000)).await?;
        swarm.remove("/a").await?;
        swarm.set_disk_faults(0, DiskFaults { failed_writes: 0.3, ..DiskFaults::default() });
        swarm.wait(LONG).await;
        swarm.set_disk_faults(0, DiskFaults::default());
        Ok(swarm.come_to_rest().await?)
    });
}
