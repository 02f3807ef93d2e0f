use std::collections::BTreeSet;

use dunlin_chaos::{Moment, Setup, simulate, simulate_with};
use dunlin_placement::Error;
use futures::future::try_join_all;

use crate::SECOND;

#[test]
fn every_acknowledged_write_outlives_a_power_cut_on_all_nodes() {
    simulate(5, async |swarm| {
        let mut log = Vec::<u8>::new();
        for size in [20, 70_000, 300, 400_000] {
            let bytes = swarm.noise(size);
            swarm.put(&format!("/{size}"), &bytes).await?;
            swarm.append("/log", &bytes).await?;
            log.extend(&bytes);
            (0..5).for_each(|node| swarm.cut_power(node));
            swarm.start_all();
            swarm.settle().await?;
            assert!(swarm.read(&format!("/{size}")).await? == bytes);
            assert!(swarm.read("/log").await? == log);
        }
        Ok(())
    });
}

#[test]
fn a_holder_that_died_mid_append_returns_the_same_bytes_as_all_others() {
    simulate(5, async |swarm| {
        let (first, second) = (swarm.noise(100), swarm.noise(200_000));
        swarm.append("/log", &first).await?;
        let holder = swarm.trap("extent.keep", Moment::Arrival);
        let kill = async { holder.await.map(|node| swarm.cut_power(node)) };
        let (appended, killed) = futures::join!(swarm.append("/log", &second), kill);
        assert_eq!(killed.and(Ok(appended?))?.copies, 3);
        swarm.files().seal(&"/log".parse()?).await?;
        swarm.start_all();
        swarm.settle().await?;
        for node in 0..5 {
            assert!(swarm.via(node).read("/log").await? == [&first[..], &second].concat());
            assert_eq!(swarm.via(node).append("/log", b"late").await, Err(Error::Sealed));
        }
        Ok(())
    });
}

#[test]
fn an_append_whose_node_died_before_answering_lands_once_and_reports_its_offset() {
    simulate(5, async |swarm| {
        swarm.append("/hot", b"first,").await?;
        let committer = swarm.trap("file.submit", Moment::Reply);
        let kill_and_bury = async {
            let dead = committer.await?;
            swarm.kill(dead);
            // So many that its receipt has left the head by the time of the retry.
            let other = swarm.via((dead + 1) % 5);
            try_join_all((0..300).map(|_| other.append("/hot", b"x"))).await?;
            anyhow::Ok(())
        };
        let (mine, buried) = futures::join!(swarm.append("/hot", b"mine,"), kill_and_bury);
        buried?;
        assert_eq!(mine?.offset, 6);
        assert_eq!(swarm.read("/hot").await?, [&b"first,mine,"[..], &[b'x'; 300]].concat());
        Ok(())
    });
}

#[test]
fn a_put_that_is_sent_again_after_many_overwrites_is_not_applied_again() {
    simulate(5, async |swarm| {
        let path = "/a".parse()?;
        let (intent, old) = (
            (swarm.files().intend(&path).await?.0, dunlin_placement::Condition::Always),
            swarm.upload(&path, b"old").await?,
        );
        let landed = swarm.files().put_as(intent, &path, old.clone()).await??;
        for pause in [0, 3600] {
            swarm.wait(pause * SECOND / 4).await;
            for _ in 0..40 {
                swarm.put("/a", b"new").await?;
            }
            match swarm.files().put_as(intent, &path, old.clone()).await? {
                Ok(receipt) => assert_eq!(receipt, landed),
                Err(error) => assert!(pause > 0 && matches!(error, Error::Unknown(_)), "{error}"),
            }
            assert_eq!(swarm.read("/a").await?, b"new");
        }
        Ok(())
    });
}

#[test]
fn a_write_is_on_three_nodes_in_two_zones_even_with_two_nodes_cut_off() {
    let mut setup = Setup::new(6);
    setup.zones = 2;
    simulate_with(&setup, async |swarm| {
        swarm.isolate(&[1, 3]);
        for (number, size) in [50, 100_000].into_iter().cycle().take(10).enumerate() {
            let bytes = swarm.noise(size);
            swarm.put(&format!("/{number}"), &bytes).await?;
            let holders = swarm.durable_holders(&bytes[..32]);
            let zones: BTreeSet<_> = holders.iter().map(|node| node % 2).collect();
            assert!(holders.len() >= 3 && zones.len() == 2, "it is on {holders:?}");
        }
        Ok(())
    });
}

#[test]
fn a_bad_block_is_read_from_another_copy_and_never_returned() {
    simulate(3, async |swarm| {
        for size in [500, 300_000] {
            let bytes = swarm.noise(size);
            swarm.put("/a", &bytes).await?;
            assert!(swarm.rot(0, &bytes[400..432]) && swarm.rot(1, &bytes[400..432]));
            assert!(swarm.via(0).read("/a").await? == bytes);
            (0..3).for_each(|node| _ = swarm.rot(node, &bytes[400..432]));
            assert!(matches!(swarm.read("/a").await, Err(Error::Damaged(_))));
        }
        Ok(())
    });
}

#[test]
fn small_appends_that_come_together_share_extents() {
    simulate(5, async |swarm| {
        try_join_all((0..200).map(|_| swarm.append("/log", b"line\n"))).await?;
        let snapshot = swarm.snapshot("/log").await?;
        assert_eq!(snapshot.summary.size, 1000);
        assert!(swarm.files().locate(&snapshot).await?.len() <= 10);
        Ok(())
    });
}
