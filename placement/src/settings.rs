use std::{collections::BTreeMap, time::Duration};

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, extent::MAX_EXTENT_BYTES};

const MIN_EXTENT_BYTES: u32 = 4 << 10;
const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_SPAN: Duration = Duration::from_secs(36_525 * DAY.as_secs());

/// What the whole swarm must agree on. Settings are part of the ring, so they are agreed on,
/// stored and spread as it is, and reach clients with it. They go by name, so that a release can
/// add one within a format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Texts", try_from = "Texts")]
pub struct Settings {
    pub extent_bytes: u32,
    pub id_retention: Duration,
    pub repair_after: Duration,
    pub evict_after: Duration,
    pub gc_after: Duration,
    pub scrub_every: Duration,
    pub job_retention: Duration,
    pub upload_retention: Duration,
    pub stream_planning: Planning,
    /// A later release's. They are passed on, since any node may write the next ring.
    unknown: Texts,
}

type Texts = BTreeMap<String, String>;

impl From<Settings> for Texts {
    fn from(settings: Settings) -> Self {
        let known = settings.pairs().into_iter().map(|(key, value)| (key.into(), value));
        known.chain(settings.unknown).collect()
    }
}

impl TryFrom<Texts> for Settings {
    type Error = Error;

    fn try_from(mut texts: Texts) -> Result<Self> {
        let mut settings = Self::default();
        for (key, default) in settings.pairs() {
            settings.set(key, &texts.remove(key).unwrap_or(default))?;
        }
        Ok(Self { unknown: texts, ..settings })
    }
}

/// How continuous queries are moved and shed under overload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Planning {
    Full,
    /// Blind to when loads peak.
    ByMeans,
    /// Nothing moves, and each node sheds for itself.
    Off,
}

const PLANNINGS: [(&str, Planning); 3] =
    [("full", Planning::Full), ("means", Planning::ByMeans), ("off", Planning::Off)];

impl Default for Settings {
    fn default() -> Self {
        Self {
            extent_bytes: MAX_EXTENT_BYTES,
            id_retention: 7 * DAY,
            repair_after: Duration::from_secs(5 * 60),
            evict_after: DAY,
            gc_after: Duration::from_secs(3600),
            scrub_every: 30 * DAY,
            job_retention: DAY,
            upload_retention: 7 * DAY,
            stream_planning: Planning::Full,
            unknown: Texts::new(),
        }
    }
}

/// Time decides when to try, never what is safe. These only keep healthy writers from failing.
impl Settings {
    /// How long an extent is unreferenced before it is deleted.
    pub(crate) fn collection_grace(&self) -> Duration {
        self.gc_after.max(Duration::from_secs(5))
    }

    /// How long an open write or a pin lasts without being renewed.
    pub fn lease(&self) -> Duration {
        self.gc_after.max(Duration::from_secs(15))
    }

    /// How long a receipt waits for retries of its call. A later retry is told "unknown".
    pub(crate) fn retry_window(&self) -> Duration {
        self.gc_after.clamp(Duration::from_secs(30), Duration::from_secs(600))
    }

    /// How long an epoch lasts before the floor may rise to it.
    pub(crate) fn purge_grace(&self) -> Duration {
        self.gc_after.max(self.retry_window())
    }
}

impl Settings {
    fn durations(&mut self) -> [(&'static str, &mut Duration); 7] {
        [
            ("id_retention", &mut self.id_retention),
            ("repair_after", &mut self.repair_after),
            ("evict_after", &mut self.evict_after),
            ("gc_after", &mut self.gc_after),
            ("scrub_every", &mut self.scrub_every),
            ("job_retention", &mut self.job_retention),
            ("upload_retention", &mut self.upload_retention),
        ]
    }

    /// Changes one setting, from text as people type it.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let invalid =
            |wanted: &str| Error::Invalid(format!("`{key}` must be {wanted}, not `{value}`"));
        if key == "extent_size" {
            let bytes =
                value.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
            self.extent_bytes = bytes
                .filter(|bytes| (MIN_EXTENT_BYTES..=MAX_EXTENT_BYTES).contains(bytes))
                .ok_or_else(|| invalid("a size from 4KiB to 16MiB"))?;
        } else if key == "stream_planning" {
            let known = PLANNINGS.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
            self.stream_planning = known.ok_or_else(|| invalid("full, means or off"))?.1;
        } else if let Some((_, span)) = self.durations().into_iter().find(|(name, _)| *name == key)
        {
            let typed = humantime::parse_duration(value).ok().filter(|span| *span <= MAX_SPAN);
            *span = typed.ok_or_else(|| invalid("a duration of up to 100 years, such as 10m"))?;
        } else {
            let known: Vec<_> = self.pairs().into_iter().map(|(name, _)| name).collect();
            let known = known.join(", ");
            return Err(Error::Invalid(format!(
                "there is no setting `{key}`; a swarm has {known}, and `dunlin node --help` names a node's settings and flags"
            )));
        }
        Ok(())
    }

    /// Every setting, in text that [`Settings::set`] reads back exactly.
    pub fn pairs(&self) -> Vec<(&'static str, String)> {
        let size = match self.extent_bytes {
            bytes if bytes % (1 << 20) == 0 => format!("{}MiB", bytes >> 20),
            bytes if bytes % (1 << 10) == 0 => format!("{}KiB", bytes >> 10),
            bytes => format!("{bytes}B"),
        };
        let mut copy = self.clone();
        let durations = copy.durations().map(|(name, span)| (name, duration_text(*span)));
        let planning = PLANNINGS.iter().filter(|(_, it)| *it == self.stream_planning);
        let planning = planning.map(|(name, _)| ("stream_planning", name.to_string()));
        [("extent_size", size)].into_iter().chain(durations).chain(planning).collect()
    }
}

/// In the largest unit that is exact. Days start at two, since a day is typed `24h`.
fn duration_text(span: Duration) -> String {
    match (span.as_secs(), span.subsec_nanos()) {
        (seconds, 0) if seconds % DAY.as_secs() == 0 && span > DAY => {
            format!("{}d", seconds / DAY.as_secs())
        }
        (seconds, 0) if seconds % 3600 == 0 && seconds > 0 => format!("{}h", seconds / 3600),
        _ => humantime::format_duration(span).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use dunlin_gossip::codec;

    use super::*;

    #[test]
    fn a_later_release_s_setting_is_passed_on_and_a_missing_one_has_its_default() {
        let stored = codec::encode(&BTreeMap::from([("gc_after", "5s"), ("later", "yes")]));
        let settings: Settings = codec::decode(&stored).unwrap();
        assert_eq!((settings.gc_after.as_secs(), settings.evict_after), (5, DAY));
        let passed_on: Texts = codec::decode(&codec::encode(&settings)).unwrap();
        assert_eq!((&*passed_on["gc_after"], &*passed_on["later"]), ("5s", "yes"));
    }

    #[test]
    fn what_is_shown_can_be_typed_back() {
        let mut changed = Settings::default();
        for (key, value) in [
            ("extent_size", "100kb"),
            ("gc_after", "1h 30m"),
            ("evict_after", "1500ms"),
            ("stream_planning", "Off"),
        ] {
            changed.set(key, value).unwrap();
        }
        let mut typed = Settings::default();
        changed.pairs().iter().for_each(|(key, value)| typed.set(key, value).unwrap());
        assert_eq!(typed, changed);
        assert_eq!(typed.extent_bytes, 100_000);
    }

    #[test]
    fn a_bad_value_or_key_changes_nothing() {
        let mut settings = Settings::default();
        for (key, value) in
            [("extent_size", "17MiB"), ("extent_size", "1"), ("gc_after", "soon"), ("x", "1")]
        {
            assert!(settings.set(key, value).unwrap_err().to_string().contains(key));
        }
        assert_eq!(settings, Settings::default());
    }
}
