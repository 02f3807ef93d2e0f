//! One question, put to several homes at once.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_gossip::{Call, Contact, NodeId, Rpc};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;

use super::{Ballot, home::Verdict};
use crate::{
    Error, Member,
    ring::{Tell, View},
};

/// Generous, since a disk under load can take seconds to sync. Nothing waits for it while a
/// majority answers.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an answer that is not strictly needed is awaited from nodes that seem to be down.
const GRACE_WHEN_DOUBTED: Duration = Duration::from_millis(30);

/// Why an attempt must start again.
#[derive(Debug)]
pub enum Setback {
    Outbid(Ballot),
    /// Outbid after a promise, so by a rival who is in the middle of its own attempt.
    Overtaken(Ballot),
    NewerRing,
    TooFew(Error),
}

type Reply<T> = (Contact, Result<Result<T, Setback>, String>);

pub struct Canvass<T> {
    rpc: Rpc,
    began: Instant,
    replies: FuturesUnordered<BoxFuture<'static, Reply<T>>>,
    awaited: BTreeMap<NodeId, Contact>,
    missing: Vec<(Contact, String)>,
    pub answers: BTreeMap<NodeId, T>,
}

impl<T: Send + 'static> Canvass<T> {
    /// Slow homes still get their calls after the canvass ends.
    pub fn begin<C: Call<Reply = Verdict<T>>>(
        rpc: &Rpc,
        view: &View,
        nodes: &[Member],
        call: C,
    ) -> Self {
        let mut canvass = Self {
            rpc: rpc.clone(),
            began: Instant::now(),
            replies: FuturesUnordered::new(),
            awaited: BTreeMap::new(),
            missing: Vec::new(),
            answers: BTreeMap::new(),
        };
        canvass.widen(view, nodes, call);
        canvass
    }

    /// Asks these as well.
    pub fn widen<C: Call<Reply = Verdict<T>>>(&mut self, view: &View, nodes: &[Member], call: C) {
        let call = Arc::new(call);
        for contact in nodes.iter().map(|node| node.contact.clone()) {
            let asking = ask(self.rpc.clone(), view.clone(), contact.clone(), call.clone());
            self.awaited.insert(contact.id, contact.clone());
            self.replies
                .push(self.rpc.env.see_through(asking).map(|reply| (contact, reply)).boxed());
        }
    }

    /// Collects answers until they `suffice`, or can no longer.
    pub async fn until(
        &mut self,
        suffice: impl Fn(&dyn Fn(NodeId) -> bool) -> bool,
    ) -> Result<(), Setback> {
        while !suffice(&|id| self.answers.contains_key(&id)) {
            if !suffice(&|id| self.answers.contains_key(&id) || self.awaited.contains_key(&id)) {
                // A moment more, so that the error counts those that are about to answer.
                self.linger(GRACE_WHEN_DOUBTED, |_| false).await?;
                return Err(Setback::TooFew(self.shortfall()));
            }
            self.receive().await?;
        }
        Ok(())
    }

    /// Collects further answers for up to `patience`, until they are `ideal`.
    /// Returns whether it ran out of patience.
    pub async fn linger(
        &mut self,
        patience: Duration,
        ideal: impl Fn(&BTreeMap<NodeId, T>) -> bool,
    ) -> Result<bool, Setback> {
        let since = Instant::now();
        while !self.awaited.is_empty() && !ideal(&self.answers) {
            let hopeless = self.awaited.keys().all(|id| self.rpc.peers.doubts(*id));
            let patience = if hopeless { GRACE_WHEN_DOUBTED.min(patience) } else { patience };
            match tokio::time::timeout_at(since + patience, self.receive()).await {
                Ok(received) => received?,
                Err(_) => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Lets the calls that are left go on by themselves.
    pub fn into_answers(self) -> BTreeMap<NodeId, T> {
        self.answers
    }

    /// Spares the next canvass the wait for those that have not answered this one.
    pub fn doubt_the_silent(&self) {
        self.awaited.keys().for_each(|id| self.rpc.peers.missed(*id, self.began));
    }

    async fn receive(&mut self) -> Result<(), Setback> {
        if let Some((node, reply)) = self.replies.next().await {
            self.awaited.remove(&node.id);
            match reply {
                Ok(answer) => drop(self.answers.insert(node.id, answer?)),
                Err(cause) => self.missing.push((node, cause)),
            }
        }
        Ok(())
    }

    fn shortfall(&self) -> Error {
        let silent = self.awaited.values().map(|node| (node.clone(), "no answer yet".into()));
        let missing: Vec<_> = self.missing.iter().cloned().chain(silent).collect();
        let (answered, asked) = (self.answers.len(), self.answers.len() + missing.len());
        Error::too_few(format!("only {answered} of its {asked} home nodes answered"), &missing)
    }
}

/// Asks one home, and mends any difference of epochs. The outer error is the home's silence.
async fn ask<T, C: Call<Reply = Verdict<T>>>(
    rpc: Rpc,
    view: View,
    node: Contact,
    call: Arc<C>,
) -> Result<Result<T, Setback>, String> {
    for _ in 0..2 {
        match rpc.call(&node, &*call, CALL_TIMEOUT).await.map_err(|error| error.to_string())? {
            Verdict::Answer(answer) => return Ok(Ok(answer)),
            Verdict::Outbid(ballot) => return Ok(Err(Setback::Outbid(ballot))),
            Verdict::Failed(cause) => return Err(cause),
            Verdict::NewerRing(ring) => {
                view.adopt(ring).await.map_err(|error| error.to_string())?;
                return Ok(Err(Setback::NewerRing));
            }
            Verdict::OlderRing => drop(rpc.call(&node, &Tell(view.ring()), CALL_TIMEOUT).await),
        }
    }
    Err("it cannot store the current ring".into())
}
