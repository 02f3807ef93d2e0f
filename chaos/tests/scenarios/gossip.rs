use dunlin_chaos::simulate;
use dunlin_gossip::Liveness;

use crate::SECOND;

#[test]
fn digests_mend_a_catalog_that_missed_every_push() {
    simulate(5, async |swarm| {
        swarm.isolate(&[4]);
        for number in 0..30 {
            swarm.put(&format!("/{number}"), b"").await?;
        }
        swarm.wait(10 * SECOND).await;
        assert_eq!((swarm.catalog(0).len(), swarm.catalog(4).len()), (30, 0));
        swarm.heal();
        swarm.wait(20 * SECOND).await;
        assert_eq!(swarm.catalog(4), swarm.catalog(0));
        Ok(())
    });
}

#[test]
fn swim_finds_a_silent_node_and_takes_it_back_without_changing_the_ring() {
    simulate(5, async |swarm| {
        let (id, ring) = (swarm.via(4).store.rpc().router.id().unwrap(), swarm.via(0).store.ring());
        let opinions = || [0, 1, 2, 3].map(|node| swarm.via(node).store.rpc().peers.liveness(id));
        swarm.isolate(&[4]);
        swarm.wait(30 * SECOND).await;
        assert_eq!(opinions(), [Liveness::Down; 4]);
        swarm.heal();
        swarm.wait(30 * SECOND).await;
        assert_eq!(opinions(), [Liveness::Up; 4]);
        assert_eq!(swarm.via(0).store.ring(), ring);
        Ok(())
    });
}

#[test]
fn in_a_large_swarm_a_write_is_passed_on_to_everyone_before_any_digest_is_compared() {
    simulate(30, async |swarm| {
        swarm.wait(5 * SECOND).await;
        swarm.put("/a", b"").await?;
        swarm.wait(SECOND / 10).await;
        assert!((0..30).all(|node| swarm.catalog(node).len() == 1));
        Ok(())
    });
}

#[test]
fn a_suspicion_ends_even_if_its_node_never_heard_it_and_its_author_died() {
    simulate(9, async |swarm| {
        let opinion = |node, of| swarm.via(node).store.rpc().peers.liveness(swarm.id(of));
        for _ in 0..3 {
            swarm.wait(5 * SECOND).await;
            swarm.isolate(&[0]);
            let author = loop {
                swarm.wait(SECOND / 1000).await;
                if let Some(node) = (1..9).find(|node| opinion(*node, 0) == Liveness::Suspect) {
                    break node;
                }
            };
            swarm.wait(SECOND).await;
            swarm.kill(author);
            swarm.heal();
            swarm.start(author);
            swarm.wait(20 * SECOND).await;
            assert_eq!(Vec::from_iter((1..9).map(|node| opinion(node, 0))), [Liveness::Up; 8]);
        }
        Ok(())
    });
}
