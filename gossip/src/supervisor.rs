//! One supervision tree a peer: a crashed actor is started again, and its peer lives on.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use ractor::{
    Actor, ActorCell, ActorProcessingErr, ActorRef, ActorStatus, Message, RpcReplyPort, SpawnErr,
    SupervisionEvent, rpc::CallResult,
};
use tokio::sync::Semaphore;

use crate::Env;

const RESTART_DELAY: Duration = Duration::from_millis(100);
const MAILBOX_MESSAGES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the node is stopping, or restarting one of its parts")]
pub struct ActorGone;

impl From<ActorGone> for std::io::Error {
    fn from(gone: ActorGone) -> Self {
        Self::other(gone)
    }
}

/// A bounded way into an actor that stays valid when the actor is restarted.
pub struct Mailbox<M> {
    current: Arc<Mutex<ActorRef<M>>>,
    room: Arc<Semaphore>,
}

impl<M> Clone for Mailbox<M> {
    fn clone(&self) -> Self {
        Self { current: self.current.clone(), room: self.room.clone() }
    }
}

impl<M: Message> Mailbox<M> {
    fn new(actor: ActorRef<M>) -> Self {
        Self {
            current: Arc::new(Mutex::new(actor)),
            room: Arc::new(Semaphore::new(MAILBOX_MESSAGES)),
        }
    }

    /// Sends a message and waits for its answer. Waiting is what bounds ractor's mailbox.
    pub async fn ask<R: Send + 'static>(
        &self,
        message: impl FnOnce(RpcReplyPort<R>) -> M,
    ) -> Result<R, ActorGone> {
        let _room = self.room.acquire().await.map_err(|_| ActorGone)?;
        let actor = self.current.lock().clone();
        match actor.call(message, None).await {
            Ok(CallResult::Success(answer)) => Ok(answer),
            _ => Err(ActorGone),
        }
    }
}

type Restart =
    Arc<dyn Fn(ActorCell) -> BoxFuture<'static, Result<ActorCell, SpawnErr>> + Send + Sync>;

struct Child {
    name: &'static str,
    cell: ActorCell,
    restart: Option<Restart>,
}

/// In spawn order, and `None` once the peer has stopped.
type Children = Arc<Mutex<Option<Vec<Child>>>>;

#[derive(Clone)]
pub struct Supervisor {
    env: Env,
    root: ActorCell,
    children: Children,
}

impl Supervisor {
    pub async fn start(env: Env) -> Result<Self, SpawnErr> {
        let children = Arc::new(Mutex::new(Some(Vec::new())));
        let (root, _) =
            Actor::spawn(None, Root { env: env.clone(), children: children.clone() }, ()).await?;
        Ok(Self { env, root: root.get_cell(), children })
    }

    /// Runs `actor` for as long as the peer lives, from a fresh state after each crash.
    pub async fn keep<A>(&self, name: &'static str, actor: A) -> Result<Mailbox<A::Msg>, SpawnErr>
    where
        A: Actor<Arguments = ()> + Clone,
    {
        let (first, _) = Actor::spawn_linked(None, actor.clone(), (), self.root.clone()).await?;
        let mailbox = Mailbox::new(first.clone());
        let current = mailbox.current.clone();
        let restart: Restart = Arc::new(move |root| {
            let (actor, current) = (actor.clone(), current.clone());
            async move {
                let (next, _) = Actor::spawn_linked(None, actor, (), root).await?;
                *current.lock() = next.clone();
                Ok(next.get_cell())
            }
            .boxed()
        });
        self.adopt(Child { name, cell: first.get_cell(), restart: Some(restart) });
        Ok(mailbox)
    }

    /// Runs an actor that ends when its work does.
    pub async fn run_once<A: Actor>(
        &self,
        name: &'static str,
        actor: A,
        arguments: A::Arguments,
    ) -> Result<Mailbox<A::Msg>, SpawnErr> {
        let (actor, _) = Actor::spawn_linked(None, actor, arguments, self.root.clone()).await?;
        self.adopt(Child { name, cell: actor.get_cell(), restart: None });
        Ok(Mailbox::new(actor))
    }

    fn adopt(&self, child: Child) {
        let cell = child.cell.clone();
        match self.children.lock().as_mut() {
            Some(children) => children.push(child),
            None => cell.kill(),
        }
        // The root may have heard of its end already. Ractor sets the status before it tells.
        if cell.get_status() >= ActorStatus::Stopping {
            self.note_end(&cell);
        }
    }

    /// Forgets a child, and starts it again if it is kept. Only the first call finds it.
    fn note_end(&self, cell: &ActorCell) -> Option<&'static str> {
        let Child { name, restart, .. } = self.children.lock().as_mut().and_then(|children| {
            let position = children.iter().position(|child| child.cell == *cell)?;
            Some(children.remove(position))
        })?;
        if let Some(restart) = restart {
            self.env.spawn(self.clone().restart(name, restart));
        }
        Some(name)
    }

    /// Kills every actor, in spawn order: ractor's own order differs from run to run.
    pub fn kill(&self) {
        let children = self.children.lock().take();
        children.iter().flatten().for_each(|child| child.cell.kill());
        self.root.kill();
    }

    /// Waits until the actors that [`Supervisor::kill`] ended have dropped their state.
    pub async fn kill_and_wait(&self) {
        let mut cells: Vec<_> =
            self.children.lock().iter().flatten().map(|c| c.cell.clone()).collect();
        cells.push(self.root.clone());
        self.kill();
        for cell in cells {
            cell.wait(None).await.ok();
        }
    }

    async fn restart(self, name: &'static str, restart: Restart) {
        loop {
            tokio::time::sleep(RESTART_DELAY).await;
            match restart(self.root.clone()).await {
                Ok(cell) => return self.adopt(Child { name, cell, restart: Some(restart) }),
                Err(error) => tracing::error!(actor = name, %error, "an actor cannot restart"),
            }
            tokio::time::sleep(RESTART_DELAY * 10).await;
        }
    }
}

struct Root {
    env: Env,
    children: Children,
}

impl Actor for Root {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<()>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let (cell, failure) = match event {
            SupervisionEvent::ActorFailed(cell, error) => (cell, Some(error)),
            SupervisionEvent::ActorTerminated(cell, ..) => (cell, None),
            _ => return Ok(()),
        };
        let (env, children) = (self.env.clone(), self.children.clone());
        let supervisor = Supervisor { env, root: myself.get_cell(), children };
        let name = supervisor.note_end(&cell).unwrap_or("one that had just started");
        if let Some(error) = failure {
            tracing::error!(actor = name, %error, "an actor crashed");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone)]
    struct Counter;

    enum Count {
        Next(RpcReplyPort<u32>),
        Crash(#[expect(dead_code, reason = "dropped unanswered")] RpcReplyPort<()>),
    }

    impl Actor for Counter {
        type Msg = Count;
        type State = u32;
        type Arguments = ();

        async fn pre_start(&self, _: ActorRef<Count>, (): ()) -> Result<u32, ActorProcessingErr> {
            Ok(0)
        }

        async fn handle(
            &self,
            _: ActorRef<Count>,
            message: Count,
            count: &mut u32,
        ) -> Result<(), ActorProcessingErr> {
            let Count::Next(reply) = message else { panic!("asked to crash") };
            *count += 1;
            Ok(reply.send(*count)?)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_actor_that_dies_before_it_is_adopted_starts_afresh() {
        let supervisor = Supervisor::start(Env::system()).await.unwrap();
        let crasher = supervisor.keep("crasher", Counter).await.unwrap();
        let child = supervisor.children.lock().as_mut().unwrap().pop().unwrap();
        assert_eq!(crasher.ask(Count::Crash).await, Err(ActorGone));
        tokio::time::sleep(RESTART_DELAY * 2).await;
        supervisor.adopt(child);
        tokio::time::sleep(RESTART_DELAY * 2).await;
        assert_eq!(crasher.ask(Count::Next).await, Ok(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_crashed_actor_starts_afresh_and_its_sibling_lives_on() {
        let supervisor = Supervisor::start(Env::system()).await.unwrap();
        let crasher = supervisor.keep("crasher", Counter).await.unwrap();
        let sibling = supervisor.keep("sibling", Counter).await.unwrap();
        for round in 1..=3 {
            assert_eq!(crasher.ask(Count::Next).await, Ok(1));
            assert_eq!(sibling.ask(Count::Next).await, Ok(round));
            assert_eq!(crasher.ask(Count::Crash).await, Err(ActorGone));
            tokio::time::sleep(RESTART_DELAY * 2).await;
        }
        supervisor.kill_and_wait().await;
        assert_eq!(sibling.ask(Count::Next).await, Err(ActorGone));
    }
}
