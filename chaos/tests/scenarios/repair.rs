use dunlin_chaos::{DiskFaults, simulate_with};
use dunlin_placement::{Attributes, Condition, Copies, Cut, Depth, Error, Part};
use futures::TryStreamExt;

use crate::{SECOND, brisk};

#[test]
fn a_lost_index_is_rebuilt_and_rot_is_mended_unaided() {
    simulate_with(&brisk(3), async |swarm| {
        let (small, large) = (swarm.noise(500), swarm.noise(90_000));
        swarm.put("/small", &small).await?;
        swarm.put("/large", &large).await?;
        let id = swarm.id(0);
        swarm.lose_indexes(0);
        swarm.start(0);
        swarm.settle().await?;
        assert!(swarm.rot(0, &small[..32]) && swarm.rot(0, &large[..32]));
        swarm.wait(40 * SECOND).await;
        assert_eq!([&small, &large].map(|bytes| swarm.durable_holders(&bytes[..32]).len()), [3, 3]);
        assert_eq!(swarm.id(0), id);
        Ok(swarm.come_to_rest().await?)
    });
}

#[test]
fn a_reader_that_meets_a_bad_block_has_it_mended() {
    let mut setup = brisk(3);
    setup.settings.scrub_every = 1_000_000 * SECOND;
    simulate_with(&setup, async |swarm| {
        let bytes = swarm.noise(90_000);
        swarm.put("/a", &bytes).await?;
        assert!(swarm.rot(0, &bytes[..32]) && swarm.via(0).read("/a").await? == bytes);
        swarm.wait(3 * SECOND).await;
        assert_eq!(swarm.durable_holders(&bytes[..32]), [0, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_node_whose_log_has_lost_records_comes_back_as_a_new_member() {
    simulate_with(&brisk(3), async |swarm| {
        let (bytes, old) = (swarm.noise(500), swarm.id(1));
        swarm.put("/a", &bytes).await?;
        swarm.lose_indexes(1);
        assert!(swarm.rot(1, &bytes[..32]));
        swarm.start(1);
        swarm.come_to_rest().await?;
        assert!(swarm.id(1) != old && swarm.via(0).store.ring().members.len() == 3);
        assert_eq!(swarm.durable_holders(&bytes[..32]), [0, 1, 2]);
        Ok(())
    });
}

#[test]
fn writes_go_around_a_full_disk_and_its_node_still_reads_and_removes() {
    for (failed_writes, is_nearly_full) in [(0.0, true), (0.3, false), (1.0, true)] {
        simulate_with(&brisk(4), async |swarm| {
            swarm.put("/old", &swarm.noise(250_000)).await?;
            swarm.set_disk_faults(
                0,
                DiskFaults { failed_writes, is_nearly_full, ..DiskFaults::default() },
            );
            for size in [100, 90_000].repeat(5) {
                let bytes = swarm.noise(size);
                assert_eq!(swarm.via(0).put("/new", &bytes).await?.copies, 3);
                assert!(swarm.via(0).read("/new").await? == bytes);
            }
            swarm.via(0).remove("/old").await?;
            swarm.kill(0);
            swarm.start(0);
            swarm.set_disk_faults(0, DiskFaults { is_nearly_full, ..DiskFaults::default() });
            swarm.settle().await?;
            assert_eq!(swarm.via(0).read("/old").await, Err(Error::NotFound));
            swarm.set_disk_faults(0, DiskFaults::default());
            swarm.come_to_rest().await?;
            assert!(swarm.file_names(0).iter().all(|name| !name.starts_with("incoming/")));
            Ok(())
        });
    }
}

#[test]
fn a_flapping_node_moves_no_data_and_a_dead_ones_copies_come_back_and_go_home() {
    simulate_with(&brisk(5), async |swarm| {
        let bytes = swarm.noise(1_000_000);
        swarm.put("/a", &bytes).await?;
        let holders = || {
            bytes
                .chunks(100_000)
                .map(|extent| swarm.durable_holders(&extent[..32]))
                .collect::<Vec<_>>()
        };
        let (at_first, victim) = (holders(), holders()[0][0]);
        for _ in 0..4 {
            swarm.kill(victim);
            swarm.wait(20 * SECOND).await;
            assert_eq!(holders(), at_first);
            swarm.start(victim);
            swarm.wait(5 * SECOND).await;
        }
        swarm.kill(victim);
        swarm.wait(50 * SECOND).await;
        assert!(
            holders().iter().all(|nodes| nodes.iter().filter(|node| **node != victim).count() == 3)
        );
        swarm.start(victim);
        swarm.come_to_rest().await?;
        assert_eq!(holders(), at_first);
        Ok(())
    });
}

#[test]
fn a_file_of_one_copy_names_exactly_what_a_lost_node_took() {
    simulate_with(&brisk(5), async |swarm| {
        let (path, bytes) = ("/cheap".parse()?, swarm.noise(1_000_000));
        let one = Attributes { copies: Copies::new(1)?, ttl: None };
        let empty = swarm.files().upload(&path, Cut::Anywhere).creating(one).finish().await?;
        swarm.files().put(&path, empty, Condition::Always).await?;
        assert_eq!(swarm.append("/cheap", &bytes).await?.copies, 1);
        let holder = |offset: u64| swarm.durable_holders(&bytes[offset as usize..][..32]);
        let victim = holder(300_000)[0];
        swarm.kill(victim);

        let mut parts =
            swarm.files().read_around_gaps(&swarm.snapshot("/cheap").await?, 0..u64::MAX);
        for offset in (0..1_000_000).step_by(100_000) {
            match parts.try_next().await?.unwrap() {
                Part::Gap(lost, _) => {
                    assert_eq!((lost, holder(offset)), (offset..offset + 100_000, vec![victim]))
                }
                Part::Bytes(read, _) => assert!(read == bytes[offset as usize..][..100_000]),
            }
        }
        assert!(
            swarm.read("/cheap").await.is_err()
                && swarm.store.audit(Depth::Listed, None).await?.lost > 0
        );
        Ok(())
    });
}

#[test]
fn what_a_disk_only_misreads_is_not_given_up_for_rotten() {
    simulate_with(&brisk(1), async |swarm| {
        let paths = || (0..20).map(|number| format!("/{number}"));
        for path in paths() {
            swarm.put(&path, path.as_bytes()).await?;
        }
        swarm.set_disk_faults(0, DiskFaults { garbled_reads: 0.5, ..DiskFaults::default() });
        swarm.wait(120 * SECOND).await;
        swarm.set_disk_faults(0, DiskFaults::default());
        for path in paths() {
            assert_eq!(swarm.read(&path).await?, path.as_bytes());
        }
        Ok(swarm.come_to_rest().await?)
    });
}
