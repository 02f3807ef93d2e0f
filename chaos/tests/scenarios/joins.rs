use dunlin_chaos::simulate;

use crate::SECOND;

#[test]
fn nodes_join_a_swarm_that_is_being_written_to_and_nothing_is_missed() {
    simulate(3, async |swarm| {
        for number in 0..120 {
            if number % 10 == 5 && swarm.size() < 10 {
                swarm.add_node();
            }
            swarm.put(&format!("/{number}"), &[number]).await?;
            assert_eq!(swarm.list("/").await?.len(), usize::from(number) + 1);
        }
        swarm.settle().await?;
        assert_eq!(swarm.via(9).store.ring().members.len(), 10);
        swarm.kill(0);
        swarm.kill(1);
        for number in 0..120 {
            assert_eq!(swarm.via(9).read(&format!("/{number}")).await?, [number]);
        }
        Ok(())
    });
}

#[test]
fn a_join_whose_node_dies_is_abandoned_and_the_others_get_in() {
    for (nodes, joiners) in [(1, 1), (5, 1), (3, 3)] {
        simulate(nodes, async |swarm| {
            for number in 0..20 {
                swarm.put(&format!("/{number}"), b"before").await?;
            }
            (0..joiners).for_each(|_| _ = swarm.add_node());
            let victim = format!("node{nodes}:7400");
            while swarm.via(0).store.ring().joiners().all(|n| n.contact.address.as_str() != victim)
            {
                swarm.wait(SECOND / 1000).await;
            }
            swarm.kill(nodes);
            swarm.put("/during", b"during").await?;
            swarm.wait(30 * SECOND).await;
            swarm.settle().await?;
            assert_eq!(swarm.via(0).store.ring().members.len(), nodes + joiners - 1);
            for (path, _) in swarm.list("/").await? {
                assert_eq!(swarm.read(path.as_str()).await?.len(), 6);
            }
            assert_eq!(swarm.list("/").await?.len(), 21);
            Ok(())
        });
    }
}
