use expect_test::expect_file;

use crate::harness::{Ran, dunlin, run};

fn ask(args: &[&str]) -> Ran {
    let mut command = dunlin(&std::env::temp_dir(), args);
    command.env("COLUMNS", "100").env_remove("DUNLIN_LOG_FORMAT");
    run(command, b"")
}

/// That of a command, and those of the commands under it.
fn help_of(words: &[&str]) -> String {
    let help = ask(&[words, &["--help"]].concat()).ok();
    let listed =
        help.lines().skip_while(|it| *it != "Commands:").skip(1).take_while(|it| !it.is_empty());
    let names =
        listed.filter_map(|it| it[2..].split(' ').next()).filter(|it| !["", "help"].contains(it));
    let under = String::from_iter(names.map(|name| help_of(&[words, &[name]].concat())));
    let own = help.split("Options of every command").next().filter(|_| !words.is_empty());
    let own = own.unwrap_or(&help).lines().map(str::trim_end).filter(|it| !it.is_empty());
    format!("== dunlin {}\n{}\n\n{under}", words.join(" "), Vec::from_iter(own).join("\n"))
}

#[test]
fn the_commands_and_their_flags_are_what_they_were() {
    expect_file!["help.txt"].assert_eq(&help_of(&[]));
}

#[test]
fn bash_completes_a_command_and_every_command_has_a_man_page() {
    assert_eq!(ask(&["--version"]).ok(), concat!("dunlin ", env!("CARGO_PKG_VERSION"), "\n"));

    let typed =
        "COMP_WORDS=(dunlin stream w) COMP_CWORD=2; _dunlin dunlin w stream; echo $COMPREPLY";
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("typed"), ask(&["completions", "bash"]).ok() + typed)
        .unwrap();
    let bash = std::process::Command::new("bash").arg(folder.path().join("typed")).output();
    assert_eq!(bash.unwrap().stdout, b"watch\n");

    assert!(ask(&["man"]).ok().contains(".TH dunlin 1"));
    ask(&["man", folder.path().to_str().unwrap()]).ok();
    let page = std::fs::read_to_string(folder.path().join("dunlin-stream-watch.1")).unwrap();
    assert!(page.contains(r"\-\-corrections"));
}
