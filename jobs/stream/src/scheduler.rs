//! A node's cores, lent to its fragments in turns.
//!
//! A turn lasts until the work must wait for something, or is done, so no fragment keeps a core while it
//! waits for a disk or a dead node. What a fragment costs is the time of its turns.

use std::{ops::Range, pin::pin, sync::Arc, task::Poll, time::Duration};

use dunlin_query::stream::Priority;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

use crate::policy::turns::{Claim, Earnings, Title};

/// Time that has not been used is saved up for so long.
const SAVED_FOR: Duration = Duration::from_millis(100);
/// Seconds in which what a fragment has had comes to count half.
const HALF_LIFE: f64 = 0.5;

pub struct Scheduler {
    pub cores: f64,
    queue: Mutex<Queue>,
}

struct Queue {
    free: usize,
    waiting: Vec<(Priority, Served, oneshot::Sender<Turn>)>,
    earnings: Earnings,
    /// When the turns so far will have been paid for. It is ahead only if `cores` has a fraction.
    paid: Instant,
    /// Of the last turn.
    last: Priority,
}

fn paid_after(paid: Instant, turn: Range<Instant>, cores: f64) -> Instant {
    let (span, saved) = (turn.end - turn.start, turn.start.checked_sub(SAVED_FOR));
    // Turns on other cores have moved `paid` meanwhile, so a long one must not count from there.
    let at_most = paid.max(turn.end) + span.mul_f64(cores.ceil() / cores - 1.0);
    at_most.min(paid.max(saved.unwrap_or(paid)) + span.div_f64(cores))
}

#[derive(Clone, Copy)]
struct Served(f64, Instant);

struct Turn(Arc<Scheduler>, Title);

/// One fragment's.
pub struct Seat {
    scheduler: Arc<Scheduler>,
    turn: Option<Turn>,
    served: Served,
    pub priority: Priority,
    /// So far.
    pub spent: Duration,
}

impl Served {
    fn at(self, now: Instant) -> f64 {
        self.0 * (-(now - self.1).as_secs_f64() / HALF_LIFE).exp2()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (mut queue, now) = (self.0.queue.lock(), Instant::now());
        queue.waiting.retain(|(.., waiter)| !waiter.is_closed());
        let claims = queue.waiting.iter().map(|it| Claim { priority: it.0, served: it.1.at(now) });
        let Some((next, title)) = queue.earnings.next(&Vec::from_iter(claims)) else {
            queue.free += 1;
            return;
        };
        let (.., waiter) = queue.waiting.swap_remove(next);
        drop(queue);
        // If that has just gone, the turn is dropped, and so handed on.
        waiter.send(Self(self.0.clone(), title)).ok();
    }
}

impl Scheduler {
    pub fn new(cores: f64) -> Arc<Self> {
        let (waiting, earnings) = Default::default();
        let queue = Queue {
            free: cores.ceil() as usize,
            waiting,
            earnings,
            paid: Instant::now(),
            last: Priority(0),
        };
        Arc::new(Self { cores, queue: queue.into() })
    }

    pub fn seat(self: &Arc<Self>, priority: Priority) -> Seat {
        let served = Served(0.0, Instant::now());
        Seat { scheduler: self.clone(), turn: None, served, priority, spent: Duration::ZERO }
    }
}

impl Seat {
    /// It joins the queue before it gives up its turn, or it could never have two in a row.
    async fn queue_up(&mut self) {
        let granted = match (&mut *self.scheduler.queue.lock(), &mut self.turn) {
            (queue, Some(turn)) if queue.waiting.is_empty() => {
                turn.1 = Title::Uncontested;
                None
            }
            (queue, turn @ None) if queue.free > 0 => {
                queue.free -= 1;
                *turn = Some(Turn(self.scheduler.clone(), Title::Uncontested));
                None
            }
            (queue, _) => {
                let (waiter, granted) = oneshot::channel();
                queue.waiting.push((self.priority, self.served, waiter));
                Some(granted)
            }
        };
        if let Some(granted) = granted {
            self.leave();
            self.turn = granted.await.ok();
        }
    }

    /// A turn that nobody else wanted is given up if a higher priority has come before it can begin.
    async fn claim(&mut self) {
        loop {
            self.queue_up().await;
            let paid = self.scheduler.queue.lock().paid;
            if paid <= Instant::now() {
                return;
            }
            sleep_until(paid).await;
            let is_outranked =
                self.scheduler.queue.lock().waiting.iter().any(|it| it.0 > self.priority);
            if !is_outranked || self.turn.as_ref().is_none_or(|it| it.1 == Title::Earned) {
                return;
            }
        }
    }

    fn charge(&mut self, began: Instant) {
        let (mut queue, now) = (self.scheduler.queue.lock(), Instant::now());
        let span = now - began;
        (queue.paid, queue.last) =
            (paid_after(queue.paid, began..now, self.scheduler.cores), self.priority);
        self.turn.iter().for_each(|it| queue.earnings.charge(it.1, span.as_secs_f64()));
        self.served = Served(self.served.at(now) + span.as_secs_f64(), now);
        self.spent += span;
    }

    /// Afterwards it still has its turn, and must go on or [`Seat::leave`].
    pub async fn run<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            self.claim().await;
            let (began, poll) = (Instant::now(), futures::poll!(work.as_mut()));
            self.charge(began);
            if let Poll::Ready(outcome) = poll {
                return outcome;
            }
            self.leave();
            futures::pending!();
        }
    }

    pub fn leave(&mut self) {
        self.turn = None;
    }

    /// Whether work that can wait would now take time from nobody of its priority or above.
    pub fn has_time_to_spare(&self) -> bool {
        let queue = self.scheduler.queue.lock();
        let is_idle = (queue.free > 0 || self.turn.is_some()) && queue.paid <= Instant::now();
        queue.waiting.iter().all(|it| it.0 < self.priority)
            && (is_idle || queue.last < self.priority)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn only_a_fraction_of_a_core_makes_anybody_rest() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let end = start + 4 * second;
        assert_eq!(paid_after(end - SAVED_FOR, start..end, 2.0), end);
        assert_eq!(paid_after(start, start..end, 0.5), end + 4 * second);
    }

    #[tokio::test]
    async fn a_higher_priority_that_comes_while_the_node_rests_goes_first() {
        let (scheduler, order) = (Scheduler::new(0.5), Mutex::new(String::new()));
        let work = async |priority, name| {
            scheduler.seat(Priority(priority)).run(async { order.lock().push(name) }).await;
        };
        scheduler.queue.lock().paid = Instant::now() + Duration::from_secs(1);
        futures::join!(work(1, 'l'), work(2, 'h'));
        assert_eq!(*order.lock(), "hl");
    }

    #[tokio::test]
    async fn a_core_goes_by_priority_past_those_who_have_given_up_or_wait_for_something_else() {
        let scheduler = Scheduler::new(1.0);
        let [mut holder, mut low, mut high, mut gone] =
            [1, 1, 2, 3].map(|it| scheduler.seat(Priority(it)));
        holder.run(async {}).await;
        assert!(gone.run(async {}).now_or_never().is_none());

        let order = Mutex::new(String::new());
        let work = async |seat: &mut Seat, name| {
            seat.run(async { order.lock().push(name) }).await;
            seat.leave();
        };
        futures::join!(work(&mut low, 'l'), work(&mut high, 'h'), async { holder.leave() });
        assert_eq!(*order.lock(), "hl");

        let mut stuck = pin!(holder.run(std::future::pending::<()>()));
        assert!(futures::poll!(stuck.as_mut()).is_pending());
        work(&mut low, '.').await;
    }
}
