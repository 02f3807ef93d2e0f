use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use crate::harness::{Background, Swarm, dunlin, eventually, noise, run};

#[test]
fn a_node_stops_cleanly_on_sigterm_and_needs_only_its_folder_to_start_again() {
    let folder = tempfile::tempdir().unwrap();
    let command = |args: &[&str]| dunlin(folder.path(), args);
    let config =
        "dir = 'n'\ninit = true\nlisten = '127.0.0.3:0'\nzone = 'a'\nslots = 3\ngc_after = '5m'";
    fs::write(folder.path().join("node.toml"), config).unwrap();
    let mut node = Background(command(&["node", "--config", "node.toml"]).spawn().unwrap());
    let card = folder.path().join("n/node.json");
    eventually("the node is up", || card.exists());
    let card: serde_json::Value = serde_json::from_slice(&fs::read(card).unwrap()).unwrap();
    let connect = ["--connect", card["listen"].as_str().unwrap(), "--secret-file", "n/secret"];
    let client = |args: &[&str]| run(command(&[args, &connect].concat()), b"kept");
    let secret = fs::metadata(folder.path().join("n/secret")).unwrap();
    assert_eq!(secret.permissions().mode() & 0o077, 0);

    client(&["put", "-", "/a"]).ok();
    node.signal(Signal::TERM);
    assert!(node.0.wait().unwrap().success());
    let _node = Background(command(&["node", "--dir", "n"]).spawn().unwrap());
    eventually("it serves again", || client(&["cat", "/a"]).stdout == b"kept");
    assert_eq!(client(&["settings", "--json"]).json()["gc_after"], "5m");
    assert_eq!(client(&["status", "--json"]).json()["nodes"][0]["zone"], "a");
}

#[test]
fn a_swarm_that_holds_data_grows_and_keeps_its_settings_and_ports() {
    let swarm = Swarm::up(3, &["extent_size=64KiB"]);
    let bytes = noise("data", 500_000);
    swarm.feed(&["put", "-", "/data"], &bytes).ok();
    swarm.run(&["settings", "set", "gc_after=10m"]).ok();
    swarm.run(&["swarm", "add"]).ok();
    swarm.run(&["swarm", "up", "--nodes", "5"]).ok();
    let status = swarm.run(&["status", "--json"]).json();
    assert_eq!([&status["healthy"], &status["settled"]], [true, true]);
    assert_eq!(status["tolerates"], 2);

    let address = swarm.text(1, "addr");
    swarm.run(&["swarm", "stop", "n1"]).ok();
    swarm.run(&["swarm", "stop", "n2"]).ok();
    assert!(swarm.run(&["cat", "/data"]).bytes() == bytes);
    assert_eq!(swarm.run(&["status", "--json"]).json()["nodes"][0]["state"], "down");
    swarm.run(&["swarm", "down"]).ok();
    swarm.restart();
    let settings = swarm.run(&["settings", "--json", "--connect", &address]).json();
    assert_eq!([&settings["gc_after"], &settings["extent_size"]], ["10m", "64KiB"]);
}

#[tokio::test]
async fn a_restart_does_not_undo_a_later_change_of_a_setting() {
    let folder = tempfile::tempdir().unwrap();
    let node = dunlin::Peer::builder().dir(folder.path()).init().set("gc_after", "5m");
    let peer = node.clone().start().await.unwrap();
    peer.set([("gc_after", "10m")]).await.unwrap();
    peer.stop().await;
    let peer = node.start().await.unwrap();
    // A node applies its settings after it has started, and nothing tells when it has not.
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert_eq!(peer.set([("repair_after", "7m")]).await.unwrap()["gc_after"], "10m");
}

#[tokio::test]
async fn a_node_whose_card_is_garbled_does_not_start_at_another_address() {
    let folder = tempfile::tempdir().unwrap();
    let node = dunlin::Peer::builder().dir(folder.path());
    node.clone().init().start().await.unwrap().stop().await;
    fs::write(folder.path().join("node.json"), "{").unwrap();
    let refusal = node.start().await.unwrap_err().to_string();
    assert!(refusal.contains("node.json"), "{refusal}");
}

#[tokio::test]
async fn a_folder_of_a_newer_format_is_refused_and_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let (node, marker) = (dunlin::Peer::builder().dir(folder.path()), folder.path().join("format"));
    let peer = node.clone().init().start().await.unwrap();
    peer.files().put("/a", "kept").await.unwrap();
    peer.stop().await;
    assert_eq!(std::fs::read_to_string(&marker).unwrap(), "1\n");

    std::fs::write(&marker, "2\n").unwrap();
    let contents = || {
        let files = walkdir::WalkDir::new(folder.path()).sort_by_file_name().into_iter();
        let files = files.map(|it| it.unwrap().into_path()).filter(|it| !it.ends_with("lock"));
        Vec::from_iter(files.map(|it| (std::fs::read(&it).ok(), it)))
    };
    let before = contents();
    let refusal = node.clone().start().await.unwrap_err().to_string();
    assert!(refusal.contains("a newer release has written it, in format 2"), "{refusal}");
    assert!(contents() == before);

    std::fs::write(&marker, "1\n").unwrap();
    assert_eq!(node.start().await.unwrap().files().read("/a").await.unwrap(), "kept");
}

#[test]
fn a_config_that_joins_founds_nothing_and_a_slip_in_it_names_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let start = |more: &str, flags: &[&str]| {
        let config = format!("dir = 'n'\nlisten = '127.0.0.6:0'\njoin = '127.0.0.6:1'\n{more}");
        fs::write(folder.path().join("node.toml"), config).unwrap();
        run(dunlin(folder.path(), &[&["node", "--config", "node.toml"], flags].concat()), b"")
    };
    start("", &["--init"]).fails(2, "founds a swarm or joins one, not both");
    start("zoen = 'c'", &[])
        .fails(2, "node.toml: cannot use that setting: there is no setting `zoen`");
    assert!(!folder.path().join("n").exists());
}
