//! Scripts that count a file's lines into an output, one after another.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use dunlin::{ErrorKind, JobState, Peer};

use super::swarm::eventually;
use crate::{
    dice::Dice,
    history::{Content, Ending, Job, Recorder},
};

/// The largest is a dozen extents, and so runs on every node.
const LINES: [usize; 3] = [100, 10_000, 100_000];

/// Runs a job, unless its files cannot be put, and then finds out what became of it.
pub async fn run_one(peer: &Peer, recorder: &Recorder, number: usize, dice: &Dice) {
    let [input, output] = ["in", "out.csv"].map(|name| format!("/jobs/{number}/{name}"));
    let (lines, expected) = lines_and_counts(dice);
    let files = peer.files();
    if let Ok((_, old)) = futures::try_join!(files.put(&input, lines), files.put(&output, "old")) {
        let script = format!(
            "SELECT line, count(*) AS n FROM \"{input}\" USING LineExtractor GROUP BY line ORDER BY line;
             OUTPUT TO \"{output}\";"
        );
        let mut job = Job { began: recorder.now(), expected: Some(expected), ..Job::default() };
        let outcome = submit(peer, &script, dice.chance(0.5), &mut job).await;
        (job.ended, job.error) = (recorder.now(), outcome.err().map(|error| error.to_string()));
        if !job.id.is_empty() {
            let found =
                eventually("it did not end", async || aftermath(peer, &job.id, &output).await)
                    .await;
            let (ending, version, bytes) = found.unwrap_or((Ending::Never, 0, Content::default()));
            let writes = version.saturating_sub(old.version.unwrap_or_default());
            (job.ending, job.writes) = (ending, vec![writes]);
            job.answers.extend((writes > 0).then_some(bytes));
        }
        recorder.history().jobs.push(job);
    }
    _ = futures::join!(files.remove(&input), files.remove(&output));
}

fn lines_and_counts(dice: &Dice) -> (String, Content) {
    let (mut lines, mut counts) = (String::new(), BTreeMap::<_, usize>::new());
    for key in dice.bytes(dice.pick(&LINES)) {
        lines += &format!("key{key:03}\n");
        *counts.entry(key).or_default() += 1;
    }
    let rows =
        String::from_iter(counts.iter().map(|(key, count)| format!("key{key:03},{count}\n")));
    (lines, Content::of(format!("line,n\n{rows}").as_bytes()))
}

#[cfg(not(feature = "query"))]
async fn submit(_: &Peer, _: &str, _: bool, _: &mut Job) -> Result<()> {
    bail!("this build has no scripts")
}

#[cfg(feature = "query")]
async fn submit(
    peer: &Peer,
    script: &str,
    is_detached: bool,
    told: &mut Job,
) -> dunlin::Result<()> {
    let job = if is_detached { peer.run_detached(script).await? } else { peer.run(script).await? };
    (told.id, told.was_accepted) = (job.id().unwrap_or_default(), is_detached);
    job.wait().await?.release().await;
    told.was_told_of_success = true;
    Ok(())
}

/// How the job has ended, and its output's version and bytes at that time.
async fn aftermath(peer: &Peer, id: &str, output: &str) -> Result<(Ending, u64, Content)> {
    let ending = async || match peer.jobs().report(id).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Ending::Forgotten),
        report => match report? {
            report if report.state == JobState::Failed => {
                Ok(Ending::Failed(report.error.unwrap_or_default()))
            }
            report if report.state == JobState::Succeeded => Ok(Ending::Succeeded),
            report if report.state == JobState::Cancelled => Ok(Ending::Cancelled),
            report => bail!("it is {:?}", report.state),
        },
    };
    let before = ending().await?;
    let file = peer.files().open(output).await?;
    let chunks: Vec<_> = futures::TryStreamExt::try_collect(file.bytes(..)).await?;
    // One that has no record may be just about to get it.
    let ending =
        Some(ending().await?).filter(|after| *after == before).context("it has only now begun")?;
    Ok((ending, file.info().version, Content::of(&chunks.concat())))
}
