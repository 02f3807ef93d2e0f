//! `dunlin run` and `sql`.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use dunlin::{Files, Peer, Script, arrow::array::AsArray};
use dunlin_query::MAX_SCRIPT_BYTES;
use futures::TryStreamExt;

use crate::{
    cli::Global,
    download,
    exit::{Failure, unless_interrupted, wrong_call},
    jobs, print,
    rows::{self, Format, RowArgs},
    shell,
    throwaway::Throwaway,
    upload,
};

#[derive(Args)]
pub struct ScriptArgs {
    #[command(flatten)]
    rows: RowArgs,
    /// Give the script's variable @NAME a value
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    param: Vec<(String, String)>,
    /// Let a throwaway swarm, or the peer over this folder, run PROGRAM
    #[arg(long)]
    allow_programs: bool,
    /// Print the job's id once it is accepted, and leave it running
    #[arg(long, conflicts_with = "local")]
    detach: bool,
    /// Read and write the current folder's files, even though there is a swarm
    #[arg(long, conflicts_with_all = ["local", "detach"])]
    here: bool,
    /// Use a throwaway swarm of N peers in this process
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=100))]
    local: Option<u16>,
    /// Load a file or folder into that swarm, by default under its own name
    #[arg(long, value_name = "LOCAL[=PATH]", requires = "local")]
    put: Vec<String>,
}

/// Where scripts run.
enum Venue {
    Swarm,
    Throwaway,
    /// A throwaway peer, whose inputs and outputs are the current folder's files.
    CurrentFolder,
}

/// What the shell learns of a script's answer.
#[derive(Default)]
pub struct Shown {
    pub rows: Option<usize>,
    pub names: Vec<String>,
}

pub struct Runner {
    peer: Peer,
    params: Vec<(String, String)>,
    venue: Venue,
    format: Option<Format>,
    detach: bool,
    json: bool,
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.trim().into(), value.into()))
        .ok_or("expected NAME=VALUE")
}

fn read_script(source: impl Read) -> io::Result<String> {
    // One byte more than the limit is enough to be refused by.
    io::read_to_string(source.take(MAX_SCRIPT_BYTES as u64 + 1))
}

pub async fn run(global: &Global, file: &Path, args: ScriptArgs) -> Result<()> {
    let script = match file == "-" {
        true => read_script(io::stdin()),
        false => File::open(file).and_then(read_script),
    };
    let script = script.with_context(|| format!("cannot read the script {}", file.display()))?;
    sql(global, Some(script), args).await
}

pub async fn sql(global: &Global, text: Option<String>, args: ScriptArgs) -> Result<()> {
    let format = args.rows.format(global)?;
    let text = match text {
        None if !io::stdin().is_terminal() => Some(read_script(io::stdin())?),
        text => text,
    };
    let (venue, nodes) = match args.local {
        Some(nodes) => (Venue::Throwaway, Some(nodes.into())),
        None if args.here => (Venue::CurrentFolder, Some(1)),
        None if global.has_no_swarm() && args.detach => {
            return Err(wrong_call(
                "a detached job needs a swarm that outlives this command: see `dunlin swarm up`",
            ));
        }
        None if global.has_no_swarm() => {
            print::note("no swarm is named or set up: using one peer over this folder's files");
            (Venue::CurrentFolder, Some(1))
        }
        None if args.allow_programs => {
            return Err(wrong_call(
                "a swarm's nodes allow programs themselves: start them with --set allow_programs=true",
            ));
        }
        None => (Venue::Swarm, None),
    };
    let mut model = Peer::builder().set("allow_programs", args.allow_programs.to_string());
    if let Venue::CurrentFolder = venue {
        model =
            model.over_folder(std::env::current_dir().context("cannot find the current folder")?);
    }
    let throwaway = match nodes {
        Some(nodes) => Some(unless_interrupted(Throwaway::start(nodes, model)).await?),
        None => None,
    };
    let outcome = async {
        let peer = match &throwaway {
            Some(swarm) => swarm.peers[0].clone(),
            None => global.peer().await?,
        };
        for item in &args.put {
            let (local, path) = local_and_path(item)?;
            unless_interrupted(upload::load(&peer.files(), &local, &path)).await?;
        }
        let runner = Runner {
            peer,
            params: args.param.clone(),
            venue,
            format,
            detach: args.detach,
            json: global.json,
        };
        match text {
            Some(script) => runner.run(runner.script(&script)).await.map(drop),
            None => shell::run(&runner).await,
        }
    };
    let outcome = outcome.await;
    if let Some(swarm) = throwaway {
        swarm.stop().await;
    }
    outcome
}

/// A file's own name may hold `=`, as in `day=1/a.log`, so the first part that exists is taken.
fn local_and_path(item: &str) -> Result<(PathBuf, String)> {
    let mut cuts = item.match_indices('=').map(|(at, _)| (&item[..at], &item[at + 1..]));
    let named = cuts.find(|(local, _)| Path::new(local).exists() && !Path::new(item).exists());
    if let Some((local, path)) = named {
        return Ok((local.into(), path.into()));
    }
    let whole = Path::new(item).canonicalize().with_context(|| format!("cannot read {item}"))?;
    let name = Path::new(item).file_name().or(whole.file_name()).unwrap_or_default();
    Ok((item.into(), name.to_string_lossy().into()))
}

impl Runner {
    pub fn script(&self, text: &str) -> Script {
        self.params
            .iter()
            .fold(Script::new(text), |script, (name, value)| script.param(name, value))
    }

    /// `None` if its scripts read the current folder.
    pub fn files(&self) -> Option<Files> {
        (!matches!(self.venue, Venue::CurrentFolder)).then(|| self.peer.files())
    }

    fn advised(&self, error: dunlin::Error) -> anyhow::Error {
        let (message, advice) = (
            error.to_string(),
            "that is in the swarm; `dunlin put` stores files there, and --here reads this folder's",
        );
        let lacks_file = ["no such file", "no file matches"].iter().any(|it| message.contains(it));
        match self.venue {
            Venue::Swarm if lacks_file => {
                dunlin::Error::new(error.kind(), format!("{message}\n  {advice}"))
            }
            _ => error,
        }
        .into()
    }

    pub async fn run(&self, script: Script) -> Result<Shown> {
        if self.detach {
            let id = unless_interrupted(async { Ok(self.peer.run_detached(script).await?.id()) })
                .await?;
            let printed = if self.json {
                print::json(&serde_json::json!({ "id": id }))
            } else {
                print::line(id.unwrap_or_default())
            };
            return printed.map(|()| Shown::default());
        }
        let job = unless_interrupted(async {
            self.peer.run(script).await.map_err(|it| self.advised(it))
        })
        .await?;
        let id = job.id();
        id.iter().for_each(|id| print::note(format!("job {id}")));
        let answer = match unless_interrupted(jobs::wait(job)).await {
            Err(error)
                if let (Some(Failure::Interrupted), Some(id)) = (error.downcast_ref(), id) =>
            {
                return unless_interrupted(jobs::cancel(&self.peer, &id)).await.and(Err(error));
            }
            answer => answer?,
        };
        let shown = unless_interrupted(self.show(&answer)).await;
        answer.release().await;
        shown
    }

    async fn show(&self, answer: &dunlin::Answer) -> Result<Shown> {
        let rowsets = answer.rowsets();
        let outputs = Vec::from_iter(rowsets.iter().flat_map(dunlin::Rowset::outputs));
        if let (Venue::Swarm, [first, more @ ..]) = (&self.venue, &outputs[..]) {
            let more =
                if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
            print::note(format!("wrote {}{more} in the swarm", print::printable(first)));
        } else if let Venue::CurrentFolder = self.venue {
            for path in outputs {
                let local = download::inside(Path::new("."), path[1..].trim_start_matches("./"))?;
                local.parent().map(std::fs::create_dir_all).transpose()?;
                download::save(&self.peer.files().open(&path).await?, &local).await?;
                print::note(format!("wrote {}", local.display()));
            }
        }
        if self.json && (self.format.is_none() || rowsets.is_empty()) {
            let id = answer.report().map(|report| report.id.as_str());
            print::json(&serde_json::json!({ "id": id }))?;
        }
        let mut shown = Shown::default();
        let Some(format) = self.format else { return Ok(shown) };
        // A throwaway swarm's outputs would otherwise never be seen.
        let shows_all = matches!(self.venue, Venue::Throwaway) && !format.is_binary();
        for rowset in &rowsets[if shows_all { 0 } else { rowsets.len().saturating_sub(1) }..] {
            if shows_all && !rowset.outputs().is_empty() {
                print::note(format!("{}:", print::printable(&rowset.outputs().join(", "))));
            }
            shown = Shown {
                rows: Some(rows::print(rowset, format).await?),
                names: column_names(rowset).await?,
            };
        }
        Ok(shown)
    }
}

/// Its own, or those that it lists if it is the answer of `DESCRIBE`.
async fn column_names(rowset: &dunlin::Rowset<'_>) -> Result<Vec<String>> {
    let names: Vec<_> = rowset.schema().fields().iter().map(|field| field.name().clone()).collect();
    let listed =
        if names == ["column", "type"] { rowset.batches().try_next().await? } else { None };
    let listed = listed.as_ref().and_then(|batch| batch.column(0).as_string_opt::<i32>());
    Ok(listed.map_or(names, |listed| listed.iter().flatten().map(String::from).collect()))
}
