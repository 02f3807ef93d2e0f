//! Names from other scripts: those that are imported, and a shell's earlier ones.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};

use super::{Scope, variables::Variables};
use crate::{
    Error,
    plan::rowset::Rowset,
    script::{self, Name, Outline, Role, Text},
};

const MAX_IMPORT_DEPTH: usize = 16;
const MAX_IMPORTS: usize = 256;

impl Scope<'_> {
    async fn read(
        &mut self,
        text: Text,
        Outline { lua, statements, .. }: Outline,
    ) -> Result<(), Error> {
        self.text = text;
        self.add_lua(lua)?;
        for tokens in statements {
            if Role::of(&tokens).has_effect() {
                return Err(self
                    .mistake(tokens[0].span.start, "a script that is imported changes no table"));
            }
            self.bind(tokens).await?;
        }
        Ok(())
    }

    /// Takes the definitions of a script that has been run, as far as they still hold.
    pub(super) async fn recall(&mut self, text: &str, with_queries: bool) {
        let text = Text::new(text, None);
        let Ok(Outline { mut lua, statements, placeholders }) = text.outline() else { return };
        let is_wanted = |it: &Vec<_>| script::is_definition(it) || with_queries;
        // Its Lua first, and then each statement by itself, so that one which fails spoils no other.
        for statements in [Vec::new()]
            .into_iter()
            .chain(statements.into_iter().filter(is_wanted).map(|it| vec![it]))
        {
            self.read(
                text.clone(),
                Outline { lua: std::mem::take(&mut lua), statements, placeholders },
            )
            .await
            .ok();
        }
        (self.binder.deliveries, self.exported) = Default::default();
    }

    /// The rowset that the script at `path` exports. It is boxed because imports recurse.
    pub(super) fn import(
        &mut self,
        path: Name,
        variables: Variables,
    ) -> BoxFuture<'_, Result<Arc<Rowset>, Error>> {
        async move {
            self.binder.imports += 1;
            if self.import_depth == MAX_IMPORT_DEPTH {
                let message = format!(
                    "imports are nested too deeply, over {MAX_IMPORT_DEPTH}: \
                     does a script import itself?"
                );
                return Err(self.mistake(path.at, message));
            } else if self.binder.imports > MAX_IMPORTS {
                return Err(
                    self.mistake(path.at, format!("a script makes at most {MAX_IMPORTS} imports"))
                );
            }
            let bytes = self
                .binder
                .origin
                .whole_file(&path.text, script::MAX_SCRIPT_BYTES as u64 + 1)
                .await;
            let bytes = bytes.map_err(|error| self.place(path.at, error))?;
            let source = str::from_utf8(&bytes)
                .map_err(|_| self.mistake(path.at, "that script is not UTF-8"))?;
            let text = Text::new(source, Some(path.text.clone()));
            let outline = text.outline().map_err(|mistake| text.blame(mistake))?;
            self.binder.imported.push((path.text.clone(), text.text.clone()));
            let mut scope = Scope::new(self.binder, variables, self.import_depth + 1)?;
            scope.read(text, outline).await?;
            let exported =
                scope.variables.check_given().and(scope.exported.ok_or("it has no EXPORT".into()));
            exported.map_err(|cause| {
                self.mistake(path.at, format!("cannot import {}: {cause}", path.text))
            })
        }
        .boxed()
    }
}
