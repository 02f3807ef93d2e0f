//! The commands, and the flags that they all take. Each command's own flags are beside its code.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::{
    browse, download, fsck, jobs, keys, logging::LogFormat, members, node, script, status, stream,
    swarm, tail, upload,
};

const EXIT_CODES: &str = "Exit codes: 0 success, 2 a wrong call, 3 a condition failed, 4 too few \
    nodes answered and nothing was changed, 5 a write's outcome is unknown, 1 any other error.";

/// Append-only storage and distributed queries on equal peers, with no master.
#[derive(Parser)]
#[command(name = "dunlin", version, after_help = EXIT_CODES)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// The folder of a local swarm [default: the one in your data folder]
    #[arg(long, global = true, env = "DUNLIN_SWARM", value_name = "DIR")]
    pub swarm: Option<PathBuf>,
    /// Nodes to enter the swarm through
    #[arg(long, global = true, env = "DUNLIN_CONNECT", value_delimiter = ',')]
    #[arg(value_name = "HOST:PORT")]
    pub connect: Vec<String>,
    /// The file that holds the swarm secret
    #[arg(long, global = true, env = "DUNLIN_SECRET_FILE", value_name = "FILE")]
    pub secret_file: Option<PathBuf>,
    /// How long to wait for a majority
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s")]
    #[arg(value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// What to do where a majority cannot be reached
    #[arg(long, global = true, value_enum, ignore_case = true, default_value_t)]
    pub consistency: Consistency,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// How to write the log. DUNLIN_LOG says how much of it
    #[arg(
        long,
        global = true,
        env = "DUNLIN_LOG_FORMAT",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Consistency {
    /// Refuse
    #[default]
    Strict,
    /// Read what the nodes in reach know, and defer appends
    Available,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a node until it is stopped
    Node(Box<node::NodeArgs>),
    /// Manage a swarm of processes on this machine
    #[command(subcommand)]
    Swarm(swarm::SwarmCommand),
    /// Show or change the swarm's settings
    Settings {
        #[command(subcommand)]
        change: Option<status::Change>,
    },
    /// Show the nodes, and how many failures the swarm tolerates now
    Status,
    /// Change who is in the swarm
    #[command(subcommand)]
    Nodes(members::NodesCommand),
    /// Check that every file's bytes are there; exits 1 if any are lost or corrupt
    Fsck(fsck::FsckArgs),
    /// Manage the access keys of S3, Flight SQL and HTTP clients
    #[command(subcommand)]
    Keys(keys::KeysCommand),
    /// Create or replace a file, in one step
    Put(upload::PutArgs),
    /// Add to a file, whole and once; creates it if absent
    Append(upload::AppendArgs),
    /// Print a file
    Cat(download::CatArgs),
    /// Copy a file to this machine
    Get(download::GetArgs),
    /// Print the last lines of a file
    Tail(tail::TailArgs),
    /// List files
    Ls(browse::ListArgs),
    /// Show a file's size, version and extents
    Stat {
        /// The file in the swarm
        path: String,
    },
    /// Copy a file within the swarm
    Cp(upload::CopyArgs),
    /// Delete a file
    Rm(browse::RemoveArgs),
    /// Make a file refuse further appends
    Seal {
        /// The file in the swarm
        path: String,
    },
    /// Drop the front of a file; the rest keeps its offsets
    Trim {
        /// The file in the swarm
        path: String,
        /// The first byte to keep
        #[arg(long, value_name = "OFFSET", value_parser = download::byte_count)]
        before: u64,
    },
    /// Run a script where its data lies
    Run {
        /// The script's file, or - for standard input
        script: PathBuf,
        #[command(flatten)]
        args: script::ScriptArgs,
    },
    /// Run a script given as text, or open a shell
    Sql {
        /// The script
        #[arg(allow_hyphen_values = true)]
        text: Option<String>,
        #[command(flatten)]
        args: script::ScriptArgs,
    },
    /// List, inspect, wait for and cancel jobs
    #[command(subcommand)]
    Jobs(jobs::JobsCommand),
    /// Push events into a stream, or watch them
    #[command(subcommand)]
    Stream(stream::StreamCommand),
    /// Print the completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the man page, or write one for every command
    Man {
        /// The folder to write them to, such as /usr/local/share/man/man1
        dir: Option<PathBuf>,
    },
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.trim().into()))
}
