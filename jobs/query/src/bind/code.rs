//! What the name after `USING` stands for: something built in, Lua, Rust or a program.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::{DataType, Field};
use dunlin_gossip::NodeId;
use dunlin_placement::Error as Cause;

use super::Scope;
use crate::{
    Error,
    cell::type_name,
    error::{no_such, position_of},
    extract::Extractor,
    options::{self, Options, choice},
    script::{Location, Name, Using},
    user::{Abilities, Declaration, Program, Resource, Role, UserCode},
};

fn can_be_produced(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => can_be_produced(item.data_type()),
        other => !other.is_nested() && !other.is_binary(),
    }
}

impl Scope<'_> {
    fn place_of(&self, at: Location) -> String {
        format!(
            "{}line {}",
            self.text.file.as_ref().map_or(String::new(), |file| format!("{file}, ")),
            at.line
        )
    }

    pub(super) fn finish_options(&self, options: Options) -> Result<(), Error> {
        options.finish().map_err(|mistake| self.blame(mistake))
    }

    async fn abilities(&mut self) -> &BTreeMap<NodeId, Abilities> {
        if self.binder.abilities.is_none() {
            self.binder.abilities = Some(Abilities::of_all(&self.binder.origin.store).await);
        }
        self.binder.abilities.get_or_insert_default()
    }

    /// Keeps the job to the nodes that `can`. Returns whether any is left.
    async fn require(&mut self, can: impl Fn(&Abilities) -> bool) -> bool {
        let (before, all) = (self.binder.able.clone(), self.abilities().await);
        let is_able = |(id, it): &(&NodeId, &Abilities)| {
            can(it) && before.as_ref().is_none_or(|able| able.contains(id))
        };
        let able: BTreeSet<_> = all.iter().filter(is_able).map(|(id, _)| *id).collect();
        let has_any = !able.is_empty();
        if has_any && able.len() < all.len() {
            self.binder.able = Some(able);
        }
        has_any
    }

    /// Such a function wins over what is built in, so that a later built-in changes no script.
    pub(super) fn is_lua(&self, name: &Name) -> bool {
        position_of(&name.text, self.lua_functions.iter().map(String::as_str)).is_some()
    }

    fn lua_code(&self, role: Role, name: &Name, options: &mut Options) -> Option<UserCode> {
        let position = position_of(&name.text, self.lua_functions.iter().map(String::as_str))?;
        let (lua, place) = (Some(self.lua.limited_by(options)), self.place_of(name.at));
        Some(UserCode { name: self.lua_functions[position].clone(), role, lua, place })
    }

    async fn rust_code(
        &mut self,
        role: Role,
        name: &Name,
        others: Vec<String>,
    ) -> Result<UserCode, Error> {
        let key = (role, name.text.to_lowercase());
        if self.require(|it| it.registered.contains(&key)).await {
            return Ok(UserCode {
                name: name.text.clone(),
                role,
                lua: None,
                place: self.place_of(name.at),
            });
        }
        let registered =
            self.abilities().await.values().flat_map(|it| &it.registered).filter(|it| it.0 == role);
        let known: BTreeSet<_> = registered.map(|(_, name)| name.clone()).chain(others).collect();
        Err(self.mistake(
            name.at,
            match known.contains(&key.1) {
                true => {
                    format!("no one node has `{}` and all else that the script needs", name.text)
                }
                false if known.is_empty() => format!(
                    "{}; a #LUA block defines one, as a function that is not local",
                    no_such(&role.noun(), &name.text, known)
                ),
                false => no_such(&role.noun(), &name.text, known),
            },
        ))
    }

    /// `built_in` are the other names that may have been meant.
    pub(super) async fn code(
        &mut self,
        role: Role,
        name: &Name,
        options: &mut Options,
        built_in: &[&str],
    ) -> Result<UserCode, Error> {
        match self.lua_code(role, name, options) {
            Some(code) => Ok(code),
            None => {
                self.rust_code(
                    role,
                    name,
                    built_in
                        .iter()
                        .map(|it| it.to_string())
                        .chain(self.lua_functions.clone())
                        .collect(),
                )
                .await
            }
        }
    }

    pub(super) async fn extractor(
        &mut self,
        using: Option<Using>,
        has_columns: bool,
    ) -> Result<Extractor, Error> {
        let Some(Using { name, mut options }) = using else { return Ok(Extractor::default()) };
        let built_in =
            if self.is_lua(&name) { None } else { Extractor::built_in(&name.text, &mut options) };
        let extractor = match built_in {
            Some(extractor) => extractor,
            None => {
                let code = self
                    .code(Role::Extractor, &name, &mut options, &Vec::from_iter(Extractor::names()))
                    .await?;
                Extractor::of_code(code, &mut options)
            }
        };
        if extractor.code.is_some() && !has_columns {
            return Err(self.mistake(
                name.at,
                format!(
                    "say which columns it makes: EXTRACT name:string, … FROM \"…\" USING {}",
                    name.text
                ),
            ));
        }
        self.finish_options(options).map(|()| extractor)
    }

    pub(super) fn check_produced(&self, columns: &[(Location, Field)]) -> Result<(), Error> {
        let refused = columns.iter().find(|(_, it)| !can_be_produced(it.data_type()));
        refused.map_or(Ok(()), |(at, it)| {
            let (name, kind) = (it.name(), type_name(it.data_type()));
            Err(self.mistake(*at, format!("Lua and Rust make neither structs nor binary, and `{name}` is {kind}: name the columns or the type without it")))
        })
    }

    pub(super) async fn create_function(
        &mut self,
        name: Name,
        arguments: Vec<DataType>,
        returns: DataType,
        language: Using,
    ) -> Result<(), Error> {
        let Using { name: language, mut options } = language;
        let code = match language.text.to_lowercase().as_str() {
            "lua" => {
                let missing = || {
                    self.mistake(name.at, no_such("Lua function", &name.text, &self.lua_functions))
                };
                self.lua_code(Role::Function, &name, &mut options).ok_or_else(missing)?
            }
            "rust" => self.rust_code(Role::Function, &name, Vec::new()).await?,
            _ => {
                return Err(
                    self.mistake(language.at, no_such("language", &language.text, ["LUA", "RUST"]))
                );
            }
        };
        self.finish_options(options)?;
        self.check_produced(&[(name.at, Field::new(&name.text, returns.clone(), true))])?;
        Ok(self
            .session
            .define_function(Declaration::new(code, arguments, returns)?.function(None)?)?)
    }

    pub(super) async fn program(
        &mut self,
        Using { name, mut options }: Using,
    ) -> Result<Program, Error> {
        let text = |text: &str| Ok(text.to_owned());
        let (command, paths) = (
            options.require("command", text).unwrap_or_default(),
            options.take_all("resource", text),
        );
        let speaks_arrow =
            options.take("format", choice([("json", false), ("arrow", true)])).unwrap_or(false);
        let timeout =
            options.take("timeout", options::duration).unwrap_or(Program::DEFAULT_TIMEOUT);
        self.finish_options(options)?;
        if self.binder.origin.grant.key.is_some() {
            return Err(Cause::Denied("an access key cannot run programs".into()).into());
        } else if !self.require(|it| it.allows_programs).await {
            let advice = "start nodes with --set allow_programs=true, or give `run` or `sql` --allow-programs where they start their own";
            return Err(self.mistake(name.at, format!("no node allows programs: {advice}")));
        }
        let (mut resources, mut names) = (Vec::new(), BTreeSet::new());
        for path in &paths {
            let file = self
                .binder
                .origin
                .file(path)
                .await?
                .ok_or_else(|| self.mistake(name.at, format!("no such file: {path}")))?;
            if !path
                .rsplit('/')
                .next()
                .is_some_and(|it| !matches!(it, "" | "." | "..") && names.insert(it))
            {
                return Err(self.mistake(
                    name.at,
                    format!("{path} cannot lie in one folder with the other resources"),
                ));
            }
            resources
                .push(Resource { path: file.path.clone(), pieces: file.pieces_of(&file.range()) });
        }
        Ok(Program { command, resources, speaks_arrow, timeout, place: self.place_of(name.at) })
    }
}
