use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use serde_json::json;

use crate::harness::{Background, Swarm, eventually, noise};

fn bytes_in(folder: &Path) -> u64 {
    let files = walkdir::WalkDir::new(folder).into_iter().flatten();
    files.filter_map(|file| Some(file.metadata().ok().filter(|m| m.is_file())?.len())).sum()
}

fn is_clean(swarm: &Swarm) -> bool {
    let report = swarm.run(&["fsck", "--deep", "--json"]);
    let report: serde_json::Value = serde_json::from_slice(&report.stdout).unwrap_or_default();
    report["problems"] == json!([])
}

#[test]
fn three_founders_are_replaced_one_by_one_while_a_client_writes_and_lists() {
    let (swarm, is_over) = (Swarm::up(3, &[]), AtomicBool::new(false));
    let founders = [0, 1, 2].map(|node| swarm.text(node, "id"));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let files = runtime.block_on(swarm.client()).files();
    let write_and_list = async || {
        for count in 1.. {
            files.put(&format!("/f/{count}"), count.to_string()).await.unwrap();
            let listed: Vec<_> =
                futures::TryStreamExt::try_collect(files.walk("/f")).await.unwrap();
            assert_eq!(listed.len(), count);
            if is_over.load(Relaxed) {
                return count;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        0
    };
    let count = std::thread::scope(|scope| {
        let client = scope.spawn(|| runtime.block_on(write_and_list()));
        let replacing = scope.spawn(|| {
            for (number, id) in founders.iter().enumerate() {
                swarm.run(&["swarm", "add"]).ok();
                if number == 1 {
                    swarm.run(&["swarm", "stop", id]).ok();
                }
                swarm.run(&["nodes", "remove", id]).fails(0, "waiting for");
            }
        });
        let replaced = replacing.join();
        is_over.store(true, Relaxed);
        replaced.and(client.join()).unwrap()
    });
    swarm.restart();
    let nodes = swarm.run(&["swarm", "ls", "--json"]).json();
    assert!(nodes.as_array().unwrap().iter().map(|node| &node["name"]).eq(["n4", "n5", "n6"]));
    eventually("all copies are back", || is_clean(&swarm));
    assert_eq!(swarm.run(&["fsck", "--json"]).json()["files"], count);
    assert_eq!(swarm.run(&["cat", "/f/1"]).ok(), "1");
}

#[test]
fn damaged_extents_and_a_garbled_index_are_mended_unaided() {
    let swarm = Swarm::up(3, &["extent_size=256KiB", "scrub_every=3s"]);
    let bytes = noise("data", 2_000_000);
    swarm.feed(&["put", "-", "/data"], &bytes).ok();
    swarm.kill([0]);
    let mut extents = Vec::new();
    for folder in ["swarm/n1/index", "swarm/n1/extents"] {
        let files = walkdir::WalkDir::new(swarm.path(folder)).into_iter().flatten();
        extents.clear();
        for file in files.filter(|file| file.file_type().is_file()) {
            let good = fs::read(file.path()).unwrap();
            let mut bad = good.clone();
            bad.iter_mut().skip(50).step_by(997).for_each(|byte| *byte ^= 1);
            fs::write(file.path(), bad).unwrap();
            extents.push((file.into_path(), good));
        }
    }
    assert!(extents.len() >= 7);
    swarm.restart();
    let is_mended = |(path, good): &(_, Vec<u8>)| {
        fs::read::<&std::path::PathBuf>(path).is_ok_and(|now| now == *good)
    };
    eventually("the scrub has mended them", || extents.iter().all(is_mended));
    eventually("fsck is clean", || is_clean(&swarm));
    assert!(swarm.run(&["cat", "/data"]).bytes() == bytes);
}

#[test]
fn a_file_deleted_while_a_holder_is_off_stays_deleted_and_its_space_comes_back() {
    let swarm = Swarm::up(3, &["gc_after=1s", "extent_size=1MiB"]);
    let before = bytes_in(&swarm.path("swarm"));
    swarm.feed(&["put", "-", "/a"], noise("a", 8 << 20)).ok();
    swarm.feed(&["put", "-", "/brief", "--ttl", "1s"], noise("b", 1 << 20)).ok();
    swarm.kill([1]);
    swarm.run(&["rm", "/a"]).ok();
    eventually("the others have collected it", || bytes_in(&swarm.path("swarm/n1/extents")) == 0);
    swarm.restart();
    swarm.run(&["cat", "/a", "--connect", &swarm.text(1, "addr")]).fails(1, "no such file");
    eventually("the space is back", || bytes_in(&swarm.path("swarm")) < before + (2 << 20));
    assert_eq!(swarm.run(&["ls"]).ok(), "");
}

#[test]
fn a_copy_of_a_live_folder_and_an_empty_folder_at_a_members_address_are_refused() {
    let swarm = Swarm::up(3, &[]);
    swarm.feed(&["put", "-", "/a"], "kept").ok();
    let (id, address, other) = (swarm.text(0, "id"), swarm.text(0, "addr"), swarm.text(1, "addr"));
    swarm.run(&["swarm", "stop", "n1"]).ok();
    let copy = std::process::Command::new("cp")
        .arg("-r")
        .args([swarm.path("swarm/n1"), swarm.path("copy")])
        .status();
    assert!(copy.unwrap().success());
    swarm.restart();
    swarm
        .run(&["node", "--dir", "copy", "--listen", "127.0.0.1:0"])
        .fails(1, "a copy of its folder");

    swarm.kill([0]);
    let empty = [
        "node",
        "--dir",
        "empty",
        "--listen",
        &address,
        "--join",
        &other,
        "--secret-file",
        "swarm/secret",
    ];
    swarm.run(&empty).fails(1, "not mounted");
    let _new =
        Background(swarm.command(&[&empty[..], &["--replace", &id]].concat()).spawn().unwrap());
    eventually("it has its copy", || is_clean(&swarm));
    assert!(!swarm.run(&["status"]).ok().contains(&id));
}

#[test]
fn without_a_majority_available_reads_are_stale_and_appends_are_deferred() {
    let swarm = Swarm::up(3, &[]);
    let available = |args: &[&str], input| {
        swarm.feed(&[args, &["--consistency", "available", "--json"]].concat(), input)
    };
    assert_eq!(available(&["append", "/log"], "a\n").json()["deferred"], false);
    assert_eq!(available(&["stat", "/log"], "").json().get("stale"), None);
    swarm.kill([0, 1]);
    let deferred = available(&["append", "/log"], "b\n").json();
    assert_eq!(
        [&deferred["offset"], &deferred["deferred"], &deferred["copies"]],
        [&json!(null), &json!(true), &json!(1)]
    );
    assert_eq!(available(&["stat", "/log"], "").json()["stale"], true);
    assert_eq!(available(&["ls"], "").json()[0]["stale"], true);
    available(&["ls", "/empty/"], "").fails(0, "stale");
    let read = available(&["cat", "/log"], "");
    assert!(read.stderr.contains("stale") && read.ok() == "a\n");
    swarm.restart();
    eventually("it is delivered", || swarm.run(&["status", "--json"]).json()["deferred"] == 0);
    assert_eq!(swarm.run(&["cat", "/log"]).ok(), "a\nb\n");
}

#[test]
fn a_lost_range_is_named_and_skipped_and_only_force_removes_its_node() {
    let swarm = Swarm::up(3, &["extent_size=128KiB"]);
    let bytes = noise("cheap", 3_000_000);
    swarm.feed(&["put", "-", "/cheap", "--copies", "1"], &bytes).ok();
    swarm.run(&["trim", "/cheap", "--before", "1000"]).ok();
    let extents = swarm.run(&["stat", "/cheap", "--json"]).json()["extents"].clone();
    let id = extents[0]["nodes"][0].as_str().unwrap();
    let range = |extent: &serde_json::Value| {
        let [offset, length] =
            ["offset", "length"].map(|field| extent[field].as_u64().unwrap() as usize);
        offset..offset + length
    };
    let kept: Vec<_> = extents
        .as_array()
        .unwrap()
        .iter()
        .filter(|extent| extent["nodes"][0] != id)
        .map(range)
        .collect();
    let first_loss = format!("bytes 1000..{}", kept[0].start);

    swarm.run(&["swarm", "stop", id]).ok();
    swarm.run(&["nodes", "remove", id]).fails(1, &first_loss);
    swarm.feed(&["nodes", "remove", id, "--force"], "n\n").fails(1, "nothing was removed");
    swarm.feed(&["nodes", "remove", id, "--force"], "y\n").ok();
    swarm.run(&["cat", "/cheap"]).fails(1, &first_loss);
    let fsck = swarm.run(&["fsck"]);
    assert!(
        fsck.code == Some(1)
            && String::from_utf8_lossy(&fsck.stdout)
                .contains(&format!("/cheap, {first_loss}: lost"))
    );
    let mut unread = Background(swarm.command(&["fsck"]).spawn().unwrap());
    drop(unread.0.stdout.take());
    eventually("fsck has ended", || unread.0.try_wait().unwrap().is_some());
    assert_eq!(unread.0.wait().unwrap().code(), Some(1), "a closed pipe hides no damage");
    let rest: Vec<_> = kept.into_iter().flat_map(|range| bytes[range].to_vec()).collect();
    assert!(swarm.run(&["cat", "/cheap", "--skip-lost"]).bytes() == rest);
}
