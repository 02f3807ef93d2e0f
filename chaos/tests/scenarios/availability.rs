use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use dunlin_chaos::{Weather, simulate, simulate_with};
use dunlin_gossip::{Call, Revision};
use dunlin_placement::{Appended, Attributes, Condition, Copies, Cut, Error, FilePath};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{SECOND, brisk};

#[test]
fn a_minority_reads_stale_and_its_appends_join_the_file_once_and_in_order() {
    simulate_with(&brisk(5), async |swarm| {
        let mut upload = swarm
            .files()
            .upload(&"/log".parse()?, Cut::Anywhere)
            .creating(Attributes { copies: Copies::new(5)?, ttl: None });
        upload.write(b"before,").await?;
        swarm.files().put(&"/log".parse()?, upload.finish().await?, Condition::Always).await?;
        swarm.wait(SECOND).await;
        swarm.isolate(&[0, 1]);
        swarm.append("/log", b"majority,").await?;
        // By its own clock, its appends have waited for longer than they may.
        swarm.skew_clock(0, -365 * 24 * 3600 * 1000);
        let cut_off = swarm.via(0);
        assert!(matches!(cut_off.read("/log").await, Err(Error::Unavailable(_))));
        assert_eq!(cut_off.read_stale("/log").await?, b"before,");
        for text in [b"a,", b"b,", b"c,"] {
            assert_eq!(
                cut_off.append_or_defer("/log", text).await?,
                Appended::Deferred { copies: 2 }
            );
        }
        [0, 1].into_iter().for_each(|node| swarm.cut_power(node));
        swarm.heal();
        swarm.start_all();
        swarm.come_to_rest().await?;
        assert_eq!(swarm.read("/log").await?, b"before,majority,a,b,c,");
        Ok(())
    });
}

#[test]
fn a_deferred_append_whose_file_is_gone_is_set_aside_and_a_late_copy_brings_nothing_back() {
    simulate_with(&brisk(5), async |swarm| {
        swarm.append("/sealed", b"old").await?;
        swarm.wait(SECOND).await;
        swarm.isolate(&[0, 1]);
        swarm.via(0).append_or_defer("/sealed", b"too late").await?;
        swarm.via(0).append_or_defer("/new", b"once").await?;
        swarm.files().seal(&"/sealed".parse()?).await?;
        swarm.kill(1);
        swarm.heal();
        swarm.wait(20 * SECOND).await;
        assert_eq!(swarm.read("/new").await?, b"once");
        swarm.remove("/new").await?;
        swarm.start(1);
        swarm.wait(20 * SECOND).await;

        assert_eq!(swarm.read("/new").await, Err(Error::NotFound));
        let aside = swarm.list("/.dunlin/undelivered/").await?;
        assert_eq!((aside.len(), swarm.read(aside[0].0.as_str()).await?), (1, b"too late".into()));
        let status = swarm.store.status().await?;
        assert!(
            status
                .nodes
                .iter()
                .all(|node| (node.work.undelivered, node.work.backlog.deferred) == (1, 0))
        );
        Ok(())
    });
}

/// The simulated network has no lanes, so this counts the calls that would fill one.
#[test]
fn many_followers_leave_room_for_other_calls_to_a_home_and_all_hear_of_a_change() {
    #[derive(Serialize, Deserialize)]
    struct Watch(FilePath, Revision);

    impl Call for Watch {
        const METHOD: &'static str = "file.watch";
        type Reply = bool;
    }

    simulate(3, async |swarm| {
        swarm.append("/log", b"old").await?;
        let (old, held) = (swarm.snapshot("/log").await?, Arc::new(AtomicUsize::new(0)));
        let home = swarm.via(swarm.node_with(swarm.files().first_home(&old.path).unwrap().id));
        home.store.rpc().router.on(&held, async |held: Arc<AtomicUsize>, _: Watch| {
            held.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(4 * SECOND).await;
            true
        });
        let following = try_join_all((0..200).map(|_| swarm.files().next_snapshot(&old)));
        let writing = async {
            swarm.wait(3 * SECOND).await;
            assert!((1..100).contains(&held.load(Ordering::Relaxed)), "{held:?}");
            swarm.append("/log", b"new").await
        };
        let (news, written) = futures::try_join!(following, writing)?;
        assert!(news.iter().all(|new| new.summary.version == written.version));
        Ok(())
    });
}

#[test]
fn writers_of_a_hot_file_do_not_set_its_homes_against_each_other_when_all_are_slow() {
    simulate(5, async |swarm| {
        swarm.set_weather(Weather { jitter_ms: 100, ..Weather::default() });
        let write = async |_| {
            let (client, mut slowest) = (swarm.new_client().await?, Duration::ZERO);
            for _ in 0..15 {
                let began = Instant::now();
                client.append("/hot", b"line\n").await?;
                slowest = slowest.max(began.elapsed());
            }
            anyhow::Ok(slowest)
        };
        let slowest = try_join_all((0..6).map(write)).await?;
        assert!(slowest.iter().all(|time| *time < 2 * SECOND), "{slowest:?}");
        Ok(())
    });
}

#[test]
fn readers_and_a_joiner_do_not_duel_with_the_writers_of_hot_files_when_all_are_slow() {
    simulate(5, async |swarm| {
        let (mut clients, began) = (Vec::new(), Instant::now());
        for number in 0..18 {
            swarm.put(&format!("/hot/{}", number % 6), b"").await?;
            clients.push(swarm.new_client().await?);
        }
        swarm.set_weather(Weather { jitter_ms: 200, ..Weather::default() });
        let joiner = swarm.add_node();
        let work = async |number: usize| {
            let path = format!("/hot/{}", number % 6);
            while began.elapsed() < 40 * SECOND {
                match number / 6 {
                    0 => drop(clients[number].snapshot(&path).await?),
                    _ => drop(clients[number].append(&path, b"line\n").await?),
                }
            }
            anyhow::Ok(())
        };
        try_join_all((0..18).map(work)).await?;
        assert!(swarm.peer(joiner).is_some(), "it has not joined");
        Ok(())
    });
}
