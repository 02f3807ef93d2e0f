//! A leader's line to one worker. One call is under way at a time, so its rolls come in order.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Contact, codec};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{
    leader::News,
    member::{Post, Spawned},
};
use crate::{
    task::{Attempt, Task, Term},
    worker::protocol::{Heard, Order, Refusal, Roll},
};

/// Also how a worker knows that the job lives, and the leader that the worker does.
const ORDER_EVERY: Duration = Duration::from_millis(500);
const ORDER_TIMEOUT: Duration = Duration::from_millis(2500);
const TASKS_IN_AN_ORDER: usize = 8;
/// A task that is larger goes alone.
const ORDER_BYTES: usize = 4 << 20;
/// Encoded, with the longest address.
const SOURCE_BYTES: usize = 320;

#[derive(Default)]
struct Outbox {
    orders: Mutex<(VecDeque<Task>, Vec<Attempt>)>,
    wake: Notify,
}

pub struct Liaison {
    pub node: Contact,
    outbox: Arc<Outbox>,
    _task: Spawned,
}

impl Liaison {
    pub fn new(post: &Post, node: Contact) -> Self {
        let outbox = Arc::<Outbox>::default();
        Self { _task: post.spawn(liaise(post.clone(), node.clone(), outbox.clone())), node, outbox }
    }

    pub fn start(&self, task: Task) {
        self.outbox.orders.lock().0.push_back(task);
        self.wake();
    }

    pub fn stop(&self, attempt: Attempt) {
        let (start, stop) = &mut *self.outbox.orders.lock();
        start.retain(|task| task.ticket.attempt != attempt);
        stop.push(attempt);
        self.wake();
    }

    pub fn wake(&self) {
        self.outbox.wake.notify_one();
    }
}

fn weight(task: &Task) -> usize {
    let sources: usize = task.inputs.iter().map(Vec::len).sum();
    task.code.len() + task.argument.len() + sources * SOURCE_BYTES
}

/// How many of the tasks with these weights go into the next order.
fn fitting(weights: impl Iterator<Item = usize>) -> usize {
    let (mut count, mut bytes) = (0, 0);
    for weight in weights.take(TASKS_IN_AN_ORDER) {
        bytes += weight;
        if count > 0 && bytes > ORDER_BYTES {
            break;
        }
        count += 1;
    }
    count
}

async fn liaise(post: Post, node: Contact, outbox: Arc<Outbox>) {
    let mut heard: Option<Heard> = None;
    loop {
        timeout(ORDER_EVERY, outbox.wake.notified()).await.ok();
        let (tasks, stop) = {
            let (start, stop) = &mut *outbox.orders.lock();
            let count = fitting(start.iter().map(weight));
            let tasks: Vec<_> = start.drain(..count).collect();
            if !start.is_empty() {
                outbox.wake.notify_one();
            }
            (codec::encode(&tasks), std::mem::take(stop))
        };
        let order = Order {
            job: post.job,
            term: post.term.number,
            leader: post.managers.me.clone(),
            stop,
            heard,
        };
        match send(&post, &node, &order, tasks).await {
            Ok(Ok(roll)) => {
                if heard.replace(roll.heard).is_some_and(|before| before.stay != roll.heard.stay) {
                    post.report(News::Lost(node.id, format!("{node} has restarted"))).await;
                }
                if roll.has_more {
                    outbox.wake.notify_one();
                }
                post.report(News::Roll(node.id, roll)).await;
            }
            Ok(Err(later)) => return post.report(News::Deposed(later)).await,
            Err(cause) => {
                // If it answers again, all that it holds is news.
                heard = None;
                post.report(News::Lost(node.id, format!("{node}: {cause}"))).await;
            }
        }
    }
}

async fn send(
    post: &Post,
    node: &Contact,
    order: &Order,
    tasks: Bytes,
) -> Result<Result<Roll, Term>, String> {
    let send = || post.managers.rpc().transfer(node, order, tasks.clone(), ORDER_TIMEOUT);
    // A broken connection is not worth a rerun, unless the next one breaks too.
    let reply = match send().await {
        Err(_) => send().await,
        reply => reply,
    };
    match reply.map_err(|error| error.to_string())? {
        (Ok(()), roll) => codec::decode(&roll).map(Ok).map_err(|error| error.to_string()),
        (Err(Refusal::Superseded(later)), _) => Ok(Err(later)),
        (Err(Refusal::Failed(cause)), _) => Err(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_bounded_in_tasks_and_bytes_and_a_large_task_goes_alone() {
        let of_weight = |bytes: usize| fitting([bytes; 20].into_iter());
        assert_eq!([1, ORDER_BYTES / 3, 5 * ORDER_BYTES].map(of_weight), [TASKS_IN_AN_ORDER, 3, 1]);
    }
}
