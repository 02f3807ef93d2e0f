//! Any executable as a step of a vertex. It reads rows on its standard input, and writes rows.

mod pipes;

use std::{
    os::unix::process::ExitStatusExt,
    path::Path,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use datafusion::{
    error::{DataFusionError, Result},
    execution::SendableRecordBatchStream,
    physical_plan::stream::RecordBatchReceiverStreamBuilder,
};
use futures::TryStreamExt;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Command,
    sync::mpsc::Sender,
};

use self::pipes::{RowReader, RowWriter};
use crate::{
    Error,
    extract::{FileName, Pieces},
    host::Host,
    outside::Site,
};

const PIPE_BYTES: usize = 64 << 10;
/// Of what it has written to its standard error, so much of the end is shown.
const COMPLAINT_BYTES: usize = 2 << 10;
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    /// For `sh -c`.
    pub command: String,
    pub resources: Vec<Resource>,
    pub speaks_arrow: bool,
    /// How long it may go without reading or writing.
    pub timeout: Duration,
    /// Where the script uses it.
    pub place: String,
}

/// A file that it finds in its folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Resource {
    pub path: FileName,
    pub pieces: Pieces,
}

/// Ends the program, and whatever that has started, however the vertex ends.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.map(|leader| kill_process_group(leader, Signal::KILL));
    }
}

/// Tells a program that hangs from one that waits for its vertex.
#[derive(Default)]
struct Watch {
    has_moved: AtomicBool,
    excuses: AtomicUsize,
}

impl Watch {
    async fn excusing<T>(&self, wait: impl Future<Output = T>) -> T {
        self.excuses.fetch_add(1, Relaxed);
        let outcome = wait.await;
        self.excuses.fetch_sub(1, Relaxed);
        self.has_moved.store(true, Relaxed);
        outcome
    }

    async fn hangs_for(&self, timeout: Duration) {
        let mut idle = Duration::ZERO;
        while idle < timeout {
            tokio::time::sleep(TICK).await;
            let is_alive = self.has_moved.swap(false, Relaxed) || self.excuses.load(Relaxed) > 0;
            idle = if is_alive { Duration::ZERO } else { idle + TICK };
        }
    }
}

async fn keep_the_end(mut pipe: impl AsyncRead + Unpin, end: &mut Vec<u8>) -> Result<()> {
    while pipe.read_buf(end).await? > 0 {
        end.drain(..end.len().saturating_sub(COMPLAINT_BYTES));
    }
    Ok(())
}

impl Program {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    pub fn stream(
        self,
        input: SendableRecordBatchStream,
        schema: SchemaRef,
        host: Arc<Host>,
    ) -> SendableRecordBatchStream {
        let mut builder = RecordBatchReceiverStreamBuilder::new(schema.clone(), 1);
        let sender = builder.tx();
        builder.spawn(async move { self.run(input, schema, &host, sender).await });
        builder.build()
    }

    fn subject(&self) -> String {
        format!("the program `{}` of {}", crate::error::excerpt(&self.command), self.place)
    }

    fn failure(&self, cause: impl std::fmt::Display) -> DataFusionError {
        Error::Failed(format!("{} {cause}", self.subject())).into()
    }

    async fn furnish(&self, folder: &Path, host: &Host) -> Result<()> {
        for Resource { path, pieces } in &self.resources {
            let name = path.as_str().rsplit('/').next().unwrap_or_default();
            let mut file = tokio::fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o700)
                .open(folder.join(name))
                .await?;
            let mut chunks = host.reader(path, &Site::Script).read(pieces.clone(), 0..u64::MAX);
            while let Some(chunk) = chunks.try_next().await? {
                file.write_all(&chunk).await?;
            }
            file.flush().await?;
        }
        Ok(())
    }

    async fn run(
        &self,
        mut input: SendableRecordBatchStream,
        schema: SchemaRef,
        host: &Host,
        sender: Sender<Result<RecordBatch>>,
    ) -> Result<()> {
        if !host.facilities.allows_programs {
            return Err(self.failure(
                "cannot run on this node, which was not started with allow_programs=true",
            ));
        }
        let folder = tempfile::tempdir_in(&host.facilities.scratch)?;
        self.furnish(folder.path(), host).await?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &self.command]).current_dir(folder.path()).process_group(0);
        // A node's environment may hold secrets.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", folder.path()).env("TMPDIR", folder.path()).env("LANG", "C.UTF-8");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().map_err(|error| self.failure(format_args!("cannot start: {error}")))?;
        let _group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (Some(mut stdin), Some(mut stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(self.failure("has no pipes"));
        };

        let (watch, mut complaint) = (&Watch::default(), Vec::new());
        let (mut writer, mut reader) = (
            RowWriter::new(self.speaks_arrow, input.schema())?,
            RowReader::new(self.speaks_arrow, schema),
        );
        let feed = async move {
            loop {
                let batch = watch.excusing(input.try_next()).await?;
                for bytes in writer.write(batch.as_ref())?.chunks(PIPE_BYTES / 16) {
                    // It need not read all, and its exit code will tell whether it meant to stop.
                    if stdin.write_all(bytes).await.is_err() {
                        return Ok(());
                    }
                    watch.has_moved.store(true, Relaxed);
                }
                if batch.is_none() {
                    return Ok(());
                }
            }
        };
        // A program that crashes leaves half a row, and its exit code says more than that does.
        let mut ending = Ok(());
        let drain = async {
            loop {
                let mut bytes = Vec::with_capacity(PIPE_BYTES);
                let has_ended = stdout.read_buf(&mut bytes).await? == 0;
                watch.has_moved.store(true, Relaxed);
                match reader.read(bytes).map_err(|cause| {
                    self.failure(format_args!("wrote something that is no row: {cause}"))
                }) {
                    Ok(batches) => {
                        for batch in batches {
                            watch.excusing(sender.send(Ok(batch))).await.ok();
                        }
                    }
                    Err(error) if has_ended => ending = Err(error),
                    Err(error) => return Err(error),
                }
                if has_ended {
                    return Ok(());
                }
            }
        };
        let talk = async {
            futures::try_join!(feed, drain, keep_the_end(stderr, &mut complaint))?;
            Result::<_>::Ok(child.wait().await?)
        };
        let cause = tokio::select! {
            status = talk => match status? {
                status if status.success() => {
                    reader.unfilled().for_each(|name| host.remark(format!("{} wrote rows without `{name}`, in that letter case, or with only null for it", self.subject())));
                    return ending;
                }
                status => status.code().map_or(format!("was ended by signal {}", status.signal().unwrap_or(0)), |code| format!("failed with exit code {code}")),
            },
            () = watch.hangs_for(self.timeout) => {
                format!("has neither read nor written for {:?}; if it is only slow, give it (timeout = '10m')", self.timeout)
            }
        };
        let complaint = String::from_utf8_lossy(&complaint);
        let lines: String = complaint
            .lines()
            .map(|line| format!("\n  {}", line.replace(char::is_control, " ")))
            .collect();
        Err(self.failure(format_args!("{cause}{lines}")))
    }
}
