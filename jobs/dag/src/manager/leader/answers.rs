//! What a leader tells its submitter and onlookers, and when.

use bytes::Bytes;
use dunlin_gossip::{Vigil, codec};
use dunlin_placement::Error;
use ractor::RpcReplyPort;

use super::{Leader, Phase};
use crate::{
    Report, State,
    journal::Submission,
    manager::{
        GROUP,
        protocol::{Bulletin, Milestone, Request},
    },
    schedule::Results,
};

impl Leader {
    pub fn answer(&mut self, request: Request, reply: RpcReplyPort<Bytes>) {
        let milestone = match request {
            Request::Inspect => None,
            Request::Await(milestone) => Some(milestone),
            Request::Replace(node) => {
                self.schedule.lose_channels(node);
                self.decide_soon();
                Some(Milestone::Results)
            }
            Request::Cancel => {
                if matches!(self.phase, Phase::Computing) {
                    self.close(State::Cancelled);
                }
                Some(Milestone::Ended)
            }
            Request::Release(bytes) => {
                self.bytes_returned = bytes;
                self.let_go();
                None
            }
        };
        match milestone {
            Some(milestone) => {
                self.submitter_silence = Vigil::begin();
                self.waiting.push((milestone, reply));
            }
            None => drop(reply.send(codec::encode(&self.bulletin(request == Request::Inspect)))),
        }
        self.tell(false);
    }

    /// Answers those whose milestone has been reached, or else `everyone`.
    pub(super) fn tell(&mut self, everyone: bool) {
        if self.waiting.is_empty() {
            return;
        }
        let has_ended = self.state().has_ended();
        let (is_accepted, has_results) = (self.is_accepted, has_ended && self.results().is_some());
        let is_due = |(milestone, _): &mut (Milestone, _)| match milestone {
            Milestone::Accepted => everyone || is_accepted,
            Milestone::Ended => everyone || has_ended,
            Milestone::Results => everyone || has_results,
        };
        let due: Vec<_> = self.waiting.extract_if(.., is_due).collect();
        if !due.is_empty() {
            let bulletin = codec::encode(&self.bulletin(has_ended));
            due.into_iter().for_each(|(_, reply)| drop(reply.send(bulletin.clone())));
        }
    }

    fn state(&self) -> State {
        match &self.phase {
            Phase::Computing
                if self.turn.is_none() && self.post.managers.turns.available_permits() == 0 =>
            {
                State::Queued
            }
            Phase::Serving(_) => State::Succeeded,
            Phase::Closing { state, is_told: true } => state.clone(),
            Phase::Computing | Phase::Committing | Phase::Closing { .. } => State::Running,
        }
    }

    fn results(&self) -> Option<Result<Results, Error>> {
        let gone = |cause: &str| Some(Err(Error::Failed(format!("its rows {cause}"))));
        match self.phase {
            Phase::Serving(published) => match self.schedule.results()? {
                results if published.is_none_or(|digest| digest == results.digest) => {
                    Some(Ok(results))
                }
                _ => gone(
                    "were lost with a node, and a rerun did not give those that it has published",
                ),
            },
            Phase::Closing { .. } => gone("are no longer kept"),
            Phase::Computing | Phase::Committing => None,
        }
    }

    fn bulletin(&self, with_vertices: bool) -> Bulletin {
        Bulletin {
            report: self.report(self.state(), with_vertices),
            is_accepted: self.is_accepted,
            is_stranded: self.post.managers.is_stranded(self.post.job),
            results: self.results(),
        }
    }

    pub(super) fn report(&self, state: State, with_vertices: bool) -> Report {
        let (me, Submission { graph, time }) = (self.term().leader, &self.submission);
        let others = self.post.managers.group(self.post.job).into_iter().filter(|node| *node != me);
        Report {
            id: self.post.job,
            title: graph.title.clone(),
            owner: graph.owner.clone(),
            state,
            leader: me,
            managers: [me].into_iter().chain(others).take(GROUP).collect(),
            submitted: *time,
            ended: self.ended,
            bytes_returned: self.bytes_returned,
            stages: self.schedule.report(with_vertices),
            memo: graph.memo.clone(),
        }
    }
}
