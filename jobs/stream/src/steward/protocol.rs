//! What the steward asks of workers, and tells them.

use std::time::Duration;

use dunlin_gossip::{Call, seam::Lane};
use dunlin_query::stream::ObjectId;
use serde::{Deserialize, Serialize};

use crate::{
    fragment::{Advice, Usage},
    plan::FragmentId,
};

#[derive(Serialize, Deserialize)]
pub struct Survey;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub cores: f64,
    pub bandwidth: Option<u64>,
    pub samples: Vec<(ObjectId, FragmentId, Sample)>,
}

/// Of one fragment, since the last survey.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    pub usage: Usage,
    pub span: Duration,
    /// How long its oldest event had waited, before and after.
    pub waited: [Duration; 2],
}

impl Call for Survey {
    const METHOD: &'static str = "stream.survey";
    type Reply = Report;

    fn lane(&self) -> Lane {
        Lane::Probe
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Advise {
    pub fragments: Vec<(ObjectId, FragmentId, Advice)>,
    /// The streams whose proxies are to send only a share of their events.
    pub sampling: Vec<(ObjectId, f64)>,
}

impl Call for Advise {
    const METHOD: &'static str = "stream.advise";
    type Reply = ();

    fn lane(&self) -> Lane {
        Lane::Probe
    }
}
