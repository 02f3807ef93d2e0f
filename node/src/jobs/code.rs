//! Rust code for scripts to name after `USING`.

use dunlin_query::{Emit, Outcome, Row, Value};

use crate::Builder;

/// Register the same code on every node: a script runs only on those that have all that it names.
/// Names match in any letter case. The code may be called again for the same input, and is given
/// no limits of time or memory.
///
/// ```
/// let builder = dunlin::Peer::builder().processor("words", |row, emit| {
///     for word in row["line"].as_str().unwrap_or_default().split_whitespace() {
///         emit(dunlin::Row::default().with("word", word));
///     }
///     Ok(())
/// });
/// // PROCESS "book.txt" USING words PRODUCE word:string;
/// ```
impl Builder {
    /// For `EXTRACT … USING name`. It is called with each line.
    pub fn extractor(
        mut self,
        name: &str,
        code: impl Fn(&str, Emit) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        self.facilities.registry.extractor(name, code);
        self
    }

    /// For `PROCESS … USING name`. It is called with each row.
    pub fn processor(
        mut self,
        name: &str,
        code: impl Fn(&Row, Emit) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        self.facilities.registry.processor(name, code);
        self
    }

    /// For `REDUCE … USING name`. It is called with each key and its rows.
    pub fn reducer(
        mut self,
        name: &str,
        code: impl Fn(&Row, &mut dyn Iterator<Item = Row>, Emit) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        self.facilities.registry.reducer(name, code);
        self
    }

    /// For `COMBINE … USING name`. It is called with each key and its rows of either side.
    pub fn combiner(
        mut self,
        name: &str,
        code: impl Fn(
            &Row,
            &mut dyn Iterator<Item = Row>,
            &mut dyn Iterator<Item = Row>,
            Emit,
        ) -> Outcome
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.facilities.registry.combiner(name, code);
        self
    }

    /// For `OUTPUT … USING name`. It returns each row's line.
    pub fn outputter(
        mut self,
        name: &str,
        code: impl Fn(&Row) -> Outcome<String> + Send + Sync + 'static,
    ) -> Self {
        self.facilities.registry.outputter(name, code);
        self
    }

    /// For `CREATE FUNCTION name(…) RETURNS … USING RUST`.
    pub fn function(
        mut self,
        name: &str,
        code: impl Fn(&[Value]) -> Outcome<Value> + Send + Sync + 'static,
    ) -> Self {
        self.facilities.registry.function(name, code);
        self
    }

    /// For `dunlin run` with no swarm: this node's scripts read the files of `folder` in place.
    #[doc(hidden)]
    pub fn over_folder(mut self, folder: std::path::PathBuf) -> Self {
        self.facilities.folder = Some(folder);
        self
    }
}
