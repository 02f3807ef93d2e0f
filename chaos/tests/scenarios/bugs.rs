use std::{fs, process::Command};

/// Building each takes too long for a test, but none may go stale unnoticed.
#[test]
fn every_deliberate_bug_still_applies() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/bugs");
    let mut patches =
        Vec::from_iter(fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
    patches.retain(|path| path.extension().is_some_and(|extension| extension == "patch"));
    assert!(patches.len() >= 10);
    for path in patches {
        let mut patch = Command::new("patch");
        patch
            .args(["--dry-run", "--force", "--fuzz=0", "-p1", "--directory", "..", "--input"])
            .arg(&path);
        assert!(patch.output().unwrap().status.success(), "{} does not apply", path.display());
    }
}
