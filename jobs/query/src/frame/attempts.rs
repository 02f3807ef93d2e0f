//! Running a transaction again after a conflict.

use tokio::time::Instant;

use super::protocol::{Claim, ClaimId, Subject};
use crate::{
    Error,
    catalog::{Catalog, ObjectId, Table},
};

/// After so many conflicts, a transaction asks for the right of way.
const CLAIM_AFTER: u32 = 3;

/// Paces the attempts at one transaction, and bounds them.
#[derive(Default)]
pub struct Attempts {
    conflicts: u32,
    /// Set by the first conflict.
    deadline: Option<Instant>,
    pub claim: RightOfWay,
}

/// A [`Claim`] that has been made on one dataframe, or none.
#[derive(Clone, Copy, Default)]
pub struct RightOfWay(Option<(ObjectId, ClaimId)>);

impl RightOfWay {
    pub(super) fn on(self, table: ObjectId) -> Option<ClaimId> {
        self.0.filter(|(id, _)| *id == table).map(|(_, claim)| claim)
    }
}

impl Attempts {
    /// Returns when it is time for the next attempt. `written` is the dataframe that the last one
    /// meant to change.
    pub async fn after(
        &mut self,
        error: Error,
        catalog: &Catalog,
        written: Option<&Table>,
    ) -> Result<(), Error> {
        let (files, env) = (catalog.store.files(), &catalog.store.rpc().env);
        match error {
            Error::Conflict(cause)
                if Instant::now() > *self.deadline.get_or_insert(files.deadline()) =>
            {
                let tries = self.conflicts + 1;
                return Err(Error::Conflict(format!(
                    "{cause}, in each of {tries} tries, and the transaction has changed nothing"
                )));
            }
            Error::Conflict(_) => self.conflicts += 1,
            other => return Err(other),
        }
        match written.filter(|_| self.conflicts >= CLAIM_AFTER) {
            Some(table) => {
                let claim = ClaimId(env.random());
                files
                    .ask(table.file.path.as_str(), |epoch| Claim(epoch, Subject::of(table), claim))
                    .await?;
                self.claim = RightOfWay(Some((table.id, claim)));
            }
            None if self.conflicts > 1 => env.back_off(self.conflicts - 2).await,
            None => {}
        }
        Ok(())
    }
}
