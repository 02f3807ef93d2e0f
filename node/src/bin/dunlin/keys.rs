//! `dunlin keys`.

use anyhow::Result;
use clap::Subcommand;
use dunlin::{KeyInfo, KeyOptions};

use crate::{cli::Global, print};

#[derive(Subcommand)]
pub enum KeysCommand {
    /// Make a key, and print it with its secret, which is shown only now
    Create {
        /// What it is listed and revoked by
        name: String,
        /// It changes no file
        #[arg(long)]
        read_only: bool,
        /// It reaches only this folder or file; in S3 that is BUCKET or BUCKET/FOLDER
        #[arg(long, value_name = "PATH")]
        prefix: Option<String>,
    },
    /// List the keys, without their secrets
    Ls,
    /// End a key, on every node within seconds
    Revoke {
        /// Its name
        name: String,
    },
}

pub async fn run(global: &Global, command: KeysCommand) -> Result<()> {
    let keys = global.peer().await?.keys();
    match command {
        KeysCommand::Create { name, read_only, prefix } => {
            let options = prefix.into_iter().fold(KeyOptions::default(), KeyOptions::prefix);
            match keys.create(&name, if read_only { options.read_only() } else { options }).await? {
                key if global.json => print::json(&key),
                key => print::columns([
                    vec!["access key".into(), key.access_key],
                    vec!["secret key".into(), key.secret_key],
                ]),
            }
        }
        KeysCommand::Ls if global.json => print::json(&keys.list().await?),
        KeysCommand::Ls => {
            let row = |key: KeyInfo| {
                let may = if key.read_only { "read" } else { "read,write" };
                let created = humantime::format_rfc3339_seconds(key.created).to_string();
                vec![
                    key.name,
                    key.access_key,
                    may.into(),
                    key.prefix.unwrap_or("/".into()),
                    created,
                ]
            };
            let header =
                ["NAME", "ACCESS_KEY", "MAY", "PREFIX", "CREATED"].map(String::from).into();
            print::columns([header].into_iter().chain(keys.list().await?.into_iter().map(row)))
        }
        KeysCommand::Revoke { name } => {
            keys.revoke(&name).await?;
            if global.json { print::json(&serde_json::json!({ "revoked": name })) } else { Ok(()) }
        }
    }
}
