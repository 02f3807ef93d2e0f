use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::harness::{Swarm, eventually};

#[test]
fn six_clients_append_while_two_of_five_nodes_die_and_each_append_is_there_once() {
    let swarm = Swarm::up(5, &[]);
    let (acknowledged, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = |client: usize| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let (files, mut appends) = (runtime.block_on(swarm.client()).files(), Vec::new());
        while !is_over.load(Relaxed) {
            let line = format!("client {client}, append {}\n", appends.len());
            let written = runtime.block_on(files.append("/log", &line)).unwrap();
            appends.push((written.offset.unwrap() as usize, line));
            acknowledged.fetch_add(1, Relaxed);
        }
        appends
    };
    let mut appends: Vec<_> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..6).map(|number| scope.spawn(move || client(number))).collect();
        for victims in [&[0][..], &[3], &[]] {
            let goal = acknowledged.load(Relaxed) + 100;
            let has_failed = || clients.iter().any(|client| client.is_finished());
            eventually("appends go on", || acknowledged.load(Relaxed) >= goal || has_failed());
            swarm.kill(victims.iter().copied());
        }
        is_over.store(true, Relaxed);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });

    swarm.kill([1, 2, 4]);
    swarm.restart();
    let log = swarm.run(&["cat", "/log"]).ok();
    appends.sort();
    assert!(appends.iter().all(|(offset, line)| log[*offset..].starts_with(line)));
    assert_eq!(log, appends.into_iter().map(|(_, line)| line).collect::<String>());
}

#[test]
fn of_six_racing_conditional_puts_exactly_one_wins() {
    let swarm = &Swarm::up(5, &[]);
    for path in ["/a", "/b", "/c"] {
        let put = move |n: usize| swarm.feed(&["put", "-", path, "--if-absent"], n.to_string());
        let codes: Vec<_> = std::thread::scope(|scope| {
            let racers: Vec<_> = (0..6).map(|n| scope.spawn(move || put(n).code)).collect();
            racers.into_iter().map(|racer| racer.join().unwrap().unwrap()).collect()
        });
        assert_eq!(codes.iter().filter(|code| **code == 3).count(), 5, "{codes:?}");
        let winner = codes.iter().position(|code| *code == 0).unwrap();
        assert_eq!(swarm.run(&["cat", path]).ok(), winner.to_string());
    }
}

#[test]
fn without_a_majority_a_write_is_refused_and_the_missing_nodes_are_named() {
    let swarm = Swarm::up(3, &[]);
    swarm.feed(&["put", "-", "/a"], "before").ok();
    swarm.kill([0, 2]);
    let missing = swarm.text(2, "addr");
    swarm.feed(&["put", "-", "/a", "--timeout", "2s"], "during").fails(4, &missing);
    let status = swarm.run(&["status", "--json"]).json();
    assert_eq!([&status["healthy"], &status["available"]], [false, false]);
    swarm.restart();
    assert_eq!(swarm.run(&["cat", "/a"]).ok(), "before");
}
