//! Writing a history down while it happens.

use std::cell::{Cell, RefCell, RefMut};

use tokio::time::Instant;

use super::{Fault, Heading, History, Time};

/// A history while it is made. Its callers share one thread, and so one order of events.
pub(crate) struct Recorder {
    history: RefCell<History>,
    began: Cell<Option<Instant>>,
    last: Cell<Time>,
}

impl Recorder {
    pub fn new(heading: Heading) -> Self {
        let history = History { heading, ..History::default() }.into();
        Self { history, began: Cell::default(), last: Cell::default() }
    }

    /// Later than every time before it, though in the simulator much happens in one instant.
    pub fn now(&self) -> Time {
        let began = self.began.get().unwrap_or_else(Instant::now);
        let now = Time(0).plus(began.elapsed()).max(Time(self.last.get().0 + 1));
        self.began.set(Some(began));
        self.last.set(now);
        now
    }

    pub fn history(&self) -> RefMut<'_, History> {
        self.history.borrow_mut()
    }

    /// Records a fault that lasts until the guard is dropped.
    pub fn fault(&self, kind: &str, detail: String, nodes: &[usize]) -> Lasting<'_> {
        let (began, kind, nodes) = (self.now(), kind.into(), nodes.to_vec());
        let fault = Fault { began, ended: began, kind, detail, nodes, ..Fault::default() };
        Lasting { recorder: self, fault }
    }

    pub fn finish(self) -> History {
        let mut history = self.history.into_inner();
        history.faults.sort_by_key(|fault| fault.began);
        history
    }
}

/// A fault that goes on. Dropping it ends the fault, and records it.
pub(crate) struct Lasting<'a> {
    recorder: &'a Recorder,
    pub fault: Fault,
}

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        let fault = Fault { ended: self.recorder.now(), ..self.fault.clone() };
        self.recorder.history().faults.push(fault);
    }
}
