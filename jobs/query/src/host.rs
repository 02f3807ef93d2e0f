//! What a node allows scripts, and what one vertex's extractors and user code may reach.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;

use crate::{
    extract::{FileName, Reader, findings::Findings},
    outside::Site,
    stream::Streams,
    user::Registry,
};

#[derive(Clone, Default)]
pub struct Facilities {
    /// Each vertex has this much to itself, so none fails for what another has taken.
    pub vertex_memory_bytes: usize,
    /// For what outgrows that, and for the files of programs.
    pub scratch: PathBuf,
    pub allows_programs: bool,
    /// Those that datasets may lie in.
    pub allowed_folders: Vec<PathBuf>,
    /// If given, scripts read this machine's files in place of the swarm's, from here.
    pub folder: Option<PathBuf>,
    pub registry: Registry,
    pub streams: Option<&'static dyn Streams>,
}

pub struct Host {
    pub facilities: Arc<Facilities>,
    reader: Reader,
    pub findings: Mutex<Findings>,
    /// User code runs on threads of its own, which dropping a future does not stop.
    pub is_cancelled: AtomicBool,
    /// Whether a function has passed a limit.
    pub is_spent: AtomicBool,
}

impl Host {
    pub fn new(facilities: Arc<Facilities>, reader: Reader) -> Arc<Self> {
        Arc::new(Self {
            facilities,
            reader,
            findings: Mutex::default(),
            is_cancelled: false.into(),
            is_spent: false.into(),
        })
    }

    pub fn reader(&self, path: &FileName, site: &Site) -> Reader {
        let context = if let Reader::Vertex(it) = &self.reader { Some(it.clone()) } else { None };
        match (site, context) {
            (Site::Script, context) if self.facilities.folder.is_some() => {
                Reader::Disk(path.clone(), None, context)
            }
            (Site::Local(mark), context) if self.facilities.folder.is_some() => {
                Reader::Disk(path.clone(), Some(*mark), context)
            }
            (_, Some(context)) if site.is_outside() => Reader::Outside(
                (context.store().clone(), site.clone(), path.clone()).into(),
                Some(context),
            ),
            _ => self.reader.clone(),
        }
    }

    /// Its position in its stage.
    pub fn vertex(&self) -> usize {
        if let Reader::Vertex(context) = &self.reader { context.number() } else { 0 }
    }

    pub fn remark(&self, remark: String) {
        self.findings.lock().remark(remark);
    }
}
