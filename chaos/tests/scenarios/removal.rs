use dunlin_chaos::{Swarm, simulate_with};
use dunlin_placement::{Depth, Error};

use crate::{SECOND, brisk};

async fn put_files(swarm: &Swarm, numbers: std::ops::Range<u8>) -> anyhow::Result<()> {
    for number in numbers {
        swarm.put(&format!("/{number}"), &[number]).await?;
    }
    Ok(())
}

async fn check_files(swarm: &Swarm, count: u8) -> anyhow::Result<()> {
    assert_eq!(swarm.list("/").await?.len(), usize::from(count));
    for number in 0..count {
        assert_eq!(swarm.read(&format!("/{number}")).await?, [number]);
    }
    Ok(())
}

/// A copy of a live node's folder is tested on real processes.
#[test]
fn a_wiped_node_is_refused_until_it_is_told_whom_it_replaces() {
    simulate_with(&brisk(3), async |swarm| {
        put_files(swarm, 0..10).await?;
        let old = swarm.id(0);
        swarm.wipe(0, None);
        swarm.start(0);
        swarm.wait(SECOND).await;
        assert!(swarm.failure(0).unwrap().to_string().contains("not mounted"));
        swarm.wipe(0, Some(old));
        swarm.start(0);
        swarm.come_to_rest().await?;
        assert_ne!(swarm.id(0), old);
        swarm.kill(1);
        check_files(swarm, 10).await
    });
}

#[test]
fn the_first_three_nodes_leave_under_load_and_every_write_stays_readable_and_listed() {
    simulate_with(&brisk(3), async |swarm| {
        let founders = [0, 1, 2].map(|node| swarm.id(node));
        for number in 0..40 {
            match number {
                2 | 4 | 6 => _ = swarm.add_node(),
                12 | 14 | 24 => swarm.store.drain(founders[usize::from(number) / 7 - 1]).await?,
                _ => swarm.wait(SECOND / 3).await,
            }
            put_files(swarm, number..number + 1).await?;
            check_files(swarm, number + 1).await?;
        }
        swarm.come_to_rest().await?;
        assert_eq!(swarm.members(), [3, 4, 5]);
        swarm.start(0);
        swarm.wait(SECOND).await;
        assert!(matches!(swarm.failure(0), Some(Error::Removed(_))));
        check_files(swarm, 40).await
    });
}

/// A draining node leaves as soon as it counts none.
#[test]
fn a_restarted_node_counts_its_deferred_appends_before_it_has_tried_to_deliver_them() {
    simulate_with(&brisk(5), async |swarm| {
        swarm.isolate(&[0, 1]);
        swarm.via(0).append_or_defer("/log", b"kept").await?;
        swarm.kill(0);
        swarm.start(0);
        while swarm.peer(0).is_none() {
            swarm.wait(SECOND / 1000).await;
        }
        let (_, work) = swarm.via(0).store.outlook().await.own.unwrap();
        assert_eq!(work.backlog.deferred, 1);
        swarm.heal();
        swarm.come_to_rest().await?;
        assert_eq!(swarm.read("/log").await?, b"kept");
        Ok(())
    });
}

#[test]
fn a_node_that_stays_down_is_evicted_but_not_below_five_and_may_return() {
    let mut setup = brisk(6);
    setup.settings.evict_after = 60 * SECOND;
    simulate_with(&setup, async |swarm| {
        put_files(swarm, 0..10).await?;
        for node in [0, 1] {
            swarm.kill(node);
            swarm.wait(100 * SECOND).await;
            assert_eq!(swarm.via(5).store.ring().members.len(), 5);
        }
        swarm.start_all();
        swarm.come_to_rest().await?;
        assert_eq!(swarm.via(0).store.ring().members.len(), 6);
        check_files(swarm, 10).await
    });
}

#[test]
fn fsck_names_the_lost_heads_of_system_files() {
    simulate_with(&brisk(8), async |swarm| {
        let paths = Vec::from_iter((0..80).map(|n| format!("/.dunlin/undelivered/{n}")));
        for path in &paths {
            swarm.put(path, b"").await?;
        }
        swarm.wait(5 * SECOND).await;
        let ids = [0, 1, 2, 3, 4, 5].map(|node| swarm.id(node));
        (0..6).for_each(|node| swarm.kill(node));
        for id in ids {
            swarm.store.write_off(id).await?;
        }
        swarm.settle().await?;

        let survivor = swarm.via(7);
        let mut audit = survivor.store.audit(Depth::Listed, None).await?;
        survivor.store.name_lost_heads(&mut audit).await?;
        assert!(audit.lost > 0);
        for path in &paths {
            let is_named = audit.problems.iter().any(|it| it.path.as_str() == path.as_str());
            assert_eq!(survivor.read(path).await.is_err(), is_named, "{path}");
        }
        Ok(())
    });
}

#[test]
fn when_a_majority_is_gone_for_good_the_rest_go_on_with_what_they_know() {
    simulate_with(&brisk(5), async |swarm| {
        put_files(swarm, 0..30).await?;
        let ids = [0, 1, 2].map(|node| swarm.id(node));
        (0..3).for_each(|node| swarm.kill(node));
        assert!(matches!(swarm.put("/x", b"x").await, Err(Error::Unavailable(_))));
        for id in ids {
            swarm.store.write_off(id).await?;
        }
        swarm.settle().await?;
        swarm.wait(20 * SECOND).await;
        assert!(swarm.store.status().await?.awaits_fsck);

        let mut audit = swarm.store.audit(Depth::Verified, None).await?;
        swarm.store.name_lost_heads(&mut audit).await?;
        assert_eq!(
            (audit.files, audit.under_replicated, swarm.store.ring().awaits_fsck),
            (30, 0, false)
        );
        for number in 0..30 {
            let path = format!("/{number}");
            let is_named = audit.problems.iter().any(|problem| problem.path.as_str() == path);
            assert_eq!(swarm.read(&path).await.ok(), (!is_named).then(|| vec![number]));
        }
        swarm.put("/x", b"x").await?;
        Ok(())
    });
}
