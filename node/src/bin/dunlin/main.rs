//! The `dunlin` command. It is a user of the library like any other.

mod allocator;
mod browse;
mod changes;
mod cli;
mod connect;
mod download;
mod exit;
mod fsck;
mod gateways;
mod jobs;
mod keys;
mod local_swarm;
mod logging;
mod manual;
mod members;
mod node;
mod ports;
mod print;
mod progress;
mod rows;
mod script;
mod shell;
mod ship;
mod status;
mod stream;
mod swarm;
mod tail;
mod throwaway;
mod upload;

use anyhow::Result;
use clap::Parser;

use crate::cli::{Cli, Command, Global};

fn main() {
    let Cli { global, command } = Cli::parse();
    let level = if matches!(command, Command::Node(_)) { "warn,dunlin=info" } else { "error" };
    logging::start(global.log_format, level);
    // Commands run on this thread, where they may block on pipes. The peer's tasks do not.
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(&global, command));
        runtime.shutdown_background();
        outcome
    });
    std::process::exit(exit::report(outcome));
}

async fn run(global: &Global, command: Command) -> Result<()> {
    match command {
        Command::Node(args) => node::serve(global, *args).await,
        Command::Swarm(command) => swarm::run(global, command).await,
        Command::Settings { change } => status::settings(global, change).await,
        Command::Status => status::status(global).await,
        Command::Nodes(command) => members::run(global, command).await,
        Command::Fsck(args) => fsck::fsck(global, args).await,
        Command::Keys(command) => keys::run(global, command).await,
        Command::Put(args) => upload::put(global, args).await,
        Command::Append(args) => upload::append(global, args).await,
        Command::Cp(args) => upload::copy(global, args).await,
        Command::Cat(args) => download::cat(global, args).await,
        Command::Get(args) => download::get(global, args).await,
        Command::Tail(args) => tail::tail(global, args).await,
        Command::Ls(args) => browse::list(global, args).await,
        Command::Stat { path } => browse::stat(global, &path).await,
        Command::Rm(args) => browse::remove(global, args).await,
        Command::Seal { path } => browse::seal(global, &path).await,
        Command::Trim { path, before } => browse::trim(global, &path, before).await,
        Command::Run { script, args } => script::run(global, &script, args).await,
        Command::Sql { text, args } => script::sql(global, text, args).await,
        Command::Stream(command) => stream::run(global, command).await,
        Command::Jobs(command) => jobs::run(global, command).await,
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { dir } => manual::man(dir.as_deref()),
    }
}
