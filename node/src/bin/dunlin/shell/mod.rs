//! The shell of `dunlin sql`.

mod completion;

use std::{collections::BTreeSet, fs::DirBuilder, os::unix::fs::DirBuilderExt, time::Instant};

use anyhow::Result;
use rustyline::{CompletionType, Config, Editor, error::ReadlineError, history::FileHistory};

use self::completion::Helper;
use crate::{exit, print, script::Runner};

const HISTORY_ENTRIES: usize = 1000;
const HELP: &str = "SHOW TABLES; lists the tables, and DESCRIBE 'path'; a file's columns. FROM 'path' LIMIT 5; \
    shows its first rows, and OUTPUT TO 'a.csv'; saves the last answer.";

pub async fn run(runner: &Runner) -> Result<()> {
    print::note("End with `;` and Enter. Tab completes, Ctrl-C cancels, and Ctrl-D leaves.");
    let config =
        Config::builder().max_history_size(HISTORY_ENTRIES)?.completion_type(CompletionType::List);
    let mut editor = Editor::<Helper, FileHistory>::with_config(config.build())?;
    editor.set_helper(Some(Helper { files: runner.files(), names: BTreeSet::new() }));
    // Without a place for it, history lasts as long as the shell.
    let folder = dirs::state_dir().or(dirs::data_dir()).map(|it| it.join("dunlin"));
    let folder =
        folder.filter(|it| DirBuilder::new().recursive(true).mode(0o700).create(it).is_ok());
    let history = folder.map(|it| it.join("history"));
    if let Some(file) = &history {
        editor.load_history(file).ok();
    }

    // The scripts that have defined something, and the last, which an OUTPUT may follow.
    let mut earlier = Vec::<String>::new();
    loop {
        let text = match editor.readline("dunlin> ") {
            Ok(text) if is_farewell(&text) => return Ok(()),
            Ok(text) if asks_for_help(&text) => {
                print::note(HELP);
                continue;
            }
            Ok(text) if !text.trim().is_empty() => text,
            Ok(_) | Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        // History is saved, and a dataset's credentials must not be.
        if !["secret_key", "secret_access_key"].iter().any(|it| text.to_lowercase().contains(it)) {
            editor.add_history_entry(text.trim_end())?;
            if let Some(file) = &history {
                editor.append_history(file).ok();
            }
        }
        let began = Instant::now();
        match runner.run(runner.script(&text).after(earlier.clone())).await {
            Ok(shown) => {
                let rows = shown.rows.map_or(String::new(), |rows| {
                    format!("{rows} row{} in ", if rows == 1 { "" } else { "s" })
                });
                print::note(format!("{rows}{:.3} s", began.elapsed().as_secs_f64()));
                if let Some(helper) = editor.helper_mut() {
                    helper.learn(&text, shown.names);
                }
                earlier.pop_if(|last| !dunlin_query::defines_anything(last));
                earlier.push(text);
            }
            Err(error) => drop(exit::report(Err(error))),
        }
    }
}

fn asks_for_help(text: &str) -> bool {
    text.trim().trim_end_matches(';').eq_ignore_ascii_case("help")
        || text.trim_start().starts_with(['.', '\\', '?'])
}

fn is_farewell(text: &str) -> bool {
    ["exit", "quit", "\\q"].contains(&text.trim().trim_end_matches(';').to_lowercase().as_str())
}
