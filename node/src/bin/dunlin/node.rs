//! `dunlin node`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use dunlin::{Builder, ErrorKind, Gateway, Peer};
use serde::Deserialize;

use crate::{
    allocator,
    cli::{Global, key_value},
    connect::read_secret,
    exit::{stop_signal, wrong_call},
    gateways::{GatewayArgs, one_or_more},
};

const DEFAULT_LISTEN: &str = "127.0.0.1:7400";
/// So that a disk that keeps failing does not have its node join again and again without rest.
const RESTART_PAUSE: Duration = Duration::from_secs(5);
pub const SET_HELP: &str = "A setting of the swarm (see `dunlin settings`), or of a node: memory, slots, max_jobs, \
    max_queued, stream_cores, stream_bandwidth, allow_programs, allow_folders, max_connections, \
    max_body or client_timeout";

#[derive(Args, Default, Deserialize)]
#[serde(default)]
pub struct NodeArgs {
    /// The folder that holds this node's data and identity
    #[arg(long, required_unless_present = "config")]
    dir: Option<PathBuf>,
    /// On an empty folder: found a new swarm, and write its secret to DIR/secret
    #[arg(long, conflicts_with = "join")]
    init: bool,
    /// On an empty folder: join the swarm of these nodes
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT")]
    #[serde(deserialize_with = "one_or_more")]
    join: Vec<String>,
    /// Join in the place of this member, which is removed
    #[arg(long, value_name = "ID", conflicts_with = "init")]
    replace: Option<String>,
    /// The address to bind [default: the last one, at first 127.0.0.1:7400]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The address at which others reach this node [default: the last one; at first, or with another --listen, that]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Nodes of one zone may fail together, so copies are spread over zones
    #[arg(long)]
    zone: Option<String>,
    /// The most to store, which also weighs this node's share [default: the last one, at first the disk's size]
    #[arg(long, value_name = "SIZE")]
    capacity: Option<String>,
    /// A TOML file with these flags and settings as its keys. Flags win
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value, help = SET_HELP)]
    #[serde(skip)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    #[serde(skip)]
    gateways: GatewayArgs,
}

#[derive(Default, Deserialize)]
struct ConfigFile {
    #[serde(alias = "secret-file")]
    secret_file: Option<PathBuf>,
    #[serde(flatten)]
    flags: NodeArgs,
    #[serde(flatten)]
    gateways: GatewayArgs,
    #[serde(flatten)]
    settings: toml::Table,
}

fn read_config(path: &Path) -> Result<ConfigFile> {
    let text = std::fs::read_to_string(path);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    toml::from_str(&text).map_err(|error| wrong_call(format!("{}: {error}", path.display())))
}

fn builder(global: &Global, args: NodeArgs) -> Result<(Builder, GatewayArgs)> {
    let file = args.config.as_deref().map(read_config).transpose()?.unwrap_or_default();
    let as_text = |(key, value): (String, toml::Value)| match value {
        toml::Value::String(text) => (key, text),
        other => (key, other.to_string()),
    };
    let mut settings = Vec::from_iter(file.settings.into_iter().map(as_text));
    for ((key, value), path) in settings.iter().zip(args.config.iter().cycle()) {
        let checked = Builder::check_setting(key, value);
        checked.map_err(|error| wrong_call(format!("{}: {error}", path.display())))?;
    }
    settings.extend(args.set);
    // A pipe could not be read a second time.
    if args.config.as_deref().is_none_or(Path::is_file)
        && let Some((_, memory)) = settings.iter().rfind(|(key, _)| key == "memory")
    {
        allocator::fit(memory);
    }
    let flags = file.flags;
    let dir = args.dir.or(flags.dir).ok_or_else(|| wrong_call("a node needs --dir"))?;
    let mut builder = Peer::builder().dir(&dir).timeout(global.timeout);

    // `--init` does not overrule a file's `join`: that would found a second swarm with the same secret.
    let (founds, seeds) = match args.join.is_empty() {
        true => (args.init || flags.init, flags.join),
        false => (false, args.join),
    };
    builder = if founds { builder.init() } else { builder }.join(seeds);
    if let Some(file) = global.secret_file.clone().or(file.secret_file) {
        builder = builder.secret(read_secret(&file)?);
    }
    builder = args.replace.or(flags.replace).into_iter().fold(builder, Builder::replace);
    let first_listen = || (!dir.join("node.json").exists()).then(|| DEFAULT_LISTEN.into());
    if let Some(address) = args.listen.or(flags.listen).or_else(first_listen) {
        builder = builder.listen(address);
    }
    if let Some(address) = args.advertise.or(flags.advertise) {
        builder = builder.advertise(address);
    }
    if let Some(zone) = args.zone.or(flags.zone) {
        builder = builder.zone(zone);
    }
    if let Some(text) = args.capacity.or(flags.capacity) {
        let bytes = text.parse::<ByteSize>().ok().filter(|size| size.as_u64() > 0);
        let mistake = || wrong_call(format!("--capacity is a size, such as 500GiB, not `{text}`"));
        builder = builder.capacity(bytes.ok_or_else(mistake)?.as_u64());
    }
    let builder =
        settings.into_iter().fold(builder, |builder, (key, value)| builder.set(key, value));
    Ok((builder, args.gateways.or(file.gateways)))
}

pub async fn serve(global: &Global, args: NodeArgs) -> Result<()> {
    let (builder, ways_in) = builder(global, args)?;
    // So that wrong flags are refused before the node founds or joins a swarm.
    ways_in.options(false).map(drop)?;
    raise_file_limit();
    let mut stop = std::pin::pin!(stop_signal());
    loop {
        let peer = tokio::select! {
            biased;
            signal = &mut stop => return Ok(signal?),
            peer = builder.clone().start() => peer?,
        };
        let has_usual_port = peer.address().is_some_and(|address| has_usual_port(&address));
        let gateways = peer.serve(ways_in.options(has_usual_port)?).await?;
        let [http, s3, flight] =
            [Gateway::Http, Gateway::S3, Gateway::Flight].map(|it| gateways.url(it));
        tracing::info!(
            id = peer.id(),
            address = peer.address(),
            http,
            s3,
            flight,
            "the node is up"
        );
        let ending = tokio::select! {
            signal = &mut stop => signal.map(|()| None)?,
            ending = peer.ended() => Some(ending),
        };
        gateways.stop().await;
        peer.stop().await;
        match ending {
            Some(cause) if cause.kind() == ErrorKind::Damaged => {
                tracing::error!(%cause, "starting again");
                tokio::select! {
                    signal = &mut stop => return Ok(signal?),
                    () = tokio::time::sleep(RESTART_PAUSE) => {}
                }
            }
            Some(cause) if cause.kind() != ErrorKind::Removed => return Err(cause.into()),
            removal => {
                tracing::info!(was_removed = removal.is_some(), "the node has stopped");
                return Ok(());
            }
        }
    }
}

/// Nodes on the other loopback addresses share their machine, whatever their port.
fn has_usual_port(address: &str) -> bool {
    address == DEFAULT_LISTEN || address.ends_with(":7400") && !address.starts_with("127.")
}

/// The usual soft limit of 1,024 would be spent on the connections of a few hundred clients.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
}
