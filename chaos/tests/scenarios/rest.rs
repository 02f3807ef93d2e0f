//! What `come_to_rest` tells a program's own scenario.

use dunlin_chaos::{Guarantee, simulate};

#[test]
fn what_the_default_gc_after_still_keeps_is_no_violation() {
    simulate(3, async |swarm| {
        for path in ["/replaced", "/replaced", "/removed"] {
            swarm.put(path, &swarm.noise(90_000)).await?;
        }
        swarm.remove("/removed").await?;
        Ok(swarm.come_to_rest().await?)
    });
}

#[test]
fn a_swarm_whose_nodes_are_all_down_is_not_at_rest() {
    simulate(1, async |swarm| {
        swarm.kill(0);
        assert_eq!(swarm.come_to_rest().await.unwrap_err().guarantee, Guarantee::G5);
        Ok(())
    });
}
