//! SWIM, by foca, which does no I/O of its own: this actor gives it a network and timers.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes};
use foca::{AccumulatingRuntime, Foca, Header, Member, State, Timer};
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort, SpawnErr};
use rand::{SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Call, Contact, Liveness, Mailbox, NodeId, Rpc, Supervisor, codec, seam::Lane};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const GREET_EVERY: Duration = Duration::from_millis(250);
const GREETINGS_AT_ONCE: usize = 2;

/// A node in one of its lives. SWIM never takes back "down", so a node that hears of its own
/// death, or restarts, goes on in a later life.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    contact: Contact,
    life: u64,
}

impl foca::Identity for Identity {
    type Addr = NodeId;

    fn renew(&self) -> Option<Self> {
        Some(Self { contact: self.contact.clone(), life: self.life + 1 })
    }

    fn addr(&self) -> NodeId {
        self.contact.id
    }

    fn win_addr_conflict(&self, rival: &Self) -> bool {
        self.life > rival.life
    }
}

#[derive(Serialize, Deserialize)]
struct Swim(Bytes);

impl Call for Swim {
    const METHOD: &'static str = "swim";
    type Reply = ();

    fn lane(&self) -> Lane {
        Lane::Probe
    }
}

pub enum Event {
    Received(Bytes, RpcReplyPort<()>),
    Timer(Timer<Identity>),
    Greet,
    Review,
}

/// Keeps [`crate::Peers`] told of who is up, suspect or down.
#[derive(Clone)]
pub struct Membership {
    rpc: Rpc,
    me: Contact,
    /// Outlives the actor, so that a restart never reuses a life.
    life: Arc<AtomicU64>,
}

impl Membership {
    /// `boot` counts this node's starts. A wall clock would do, until it was set back.
    pub async fn start(
        rpc: &Rpc,
        supervisor: &Supervisor,
        me: Contact,
        boot: u32,
    ) -> Result<(), SpawnErr> {
        let life = Arc::new(AtomicU64::new(u64::from(boot) << 32));
        let mailbox = supervisor.keep("membership", Self { rpc: rpc.clone(), me, life }).await?;
        rpc.router.on(&mailbox, async |mailbox: Mailbox<Event>, Swim(data)| {
            mailbox.ask(|done| Event::Received(data, done)).await.ok();
        });
        Ok(())
    }

    /// Greets members that SWIM does not count as alive: newcomers, and the far side of a
    /// partition that may have healed.
    fn greet(&self, swim: &mut Protocol) -> Result<(), foca::Error> {
        for _ in 0..swim.silent.len().min(GREETINGS_AT_ONCE) {
            swim.greeted += 1;
            let contact = swim.silent[swim.greeted % swim.silent.len()].clone();
            swim.foca.announce(Identity { contact, life: 0 }, &mut swim.effects)?;
        }
        Ok(())
    }

    /// Ends the suspicions that have not changed since the last review. In foca only their author
    /// would, who may have died, and a node that never heard of one does not refute it. One that is
    /// declared down is told so when it next speaks, and goes on in a new life.
    fn review(swim: &mut Protocol) -> Result<(), foca::Error> {
        let suspects = swim.foca.iter_members().filter(|it| it.state() == State::Suspect);
        let mut overdue = std::mem::replace(&mut swim.suspects, suspects.cloned().collect());
        overdue.retain(|member| swim.suspects.contains(member));
        let down = overdue.into_iter().map(|member| Member::down(member.id().clone()));
        swim.foca.apply_many(down, true, &mut swim.effects)
    }

    fn carry_out(&self, myself: &ActorRef<Event>, swim: &mut Protocol) {
        while let Some((to, data)) = swim.effects.to_send() {
            self.rpc.notify(to.contact, Swim(data), PROBE_TIMEOUT);
        }
        while let Some((after, timer)) = swim.effects.to_schedule() {
            myself.send_after(after, || Event::Timer(timer));
        }
        // Suspicion raises no notification, so the member list is read instead.
        while swim.effects.to_notify().is_some() {}
        self.life.store(swim.foca.identity().life, Ordering::Relaxed);
        let roster = self.rpc.peers.roster();
        let alive = || swim.foca.iter_members().map(|it| (it.id().contact.id, it.state()));
        let sum = alive().fold(0_u64, |sum, (id, state)| {
            sum.wrapping_add(id.0.rotate_left((state == State::Alive).into()))
        });
        let (last_roster, last_sum) = std::mem::replace(&mut swim.told, (roster.clone(), sum));
        if Arc::ptr_eq(&last_roster, &roster) && last_sum == sum {
            return;
        }
        let alive: BTreeMap<_, _> = alive().collect();
        let opinion = |node: &Contact| match alive.get(&node.id) {
            Some(State::Alive) => (node.id, Liveness::Up),
            Some(State::Suspect) => (node.id, Liveness::Suspect),
            Some(State::Down) | None => (node.id, Liveness::Down),
        };
        self.rpc.peers.set_liveness(roster.iter().map(opinion).collect());
        swim.silent = roster.iter().filter(|node| !alive.contains_key(&node.id)).cloned().collect();
        if last_roster.len() != roster.len() {
            swim.foca.set_config(config(roster.len())).ok();
        }
    }
}

/// A rumour is repeated, and a suspect waited for, by the logarithm of the swarm's size.
fn config(others: usize) -> foca::Config {
    const SMALL_SWARM: NonZeroU32 = NonZeroU32::new(10).unwrap();
    let size = NonZeroU32::MIN.saturating_add(others as u32).max(SMALL_SWARM);
    // `greet` announces, from the roster and much sooner.
    foca::Config {
        periodic_announce: None,
        periodic_announce_to_down_members: None,
        ..foca::Config::new_lan(size)
    }
}

pub struct Protocol {
    foca: Foca<Identity, Bincode, StdRng, foca::NoCustomBroadcast>,
    effects: AccumulatingRuntime<Identity>,
    /// The roster, and a checksum of the member list, that the last opinions came from.
    told: (Arc<[Contact]>, u64),
    /// Those of the roster that SWIM does not count as alive.
    silent: Vec<Contact>,
    greeted: usize,
    /// As of the last review.
    suspects: Vec<Member<Identity>>,
}

impl Actor for Membership {
    type Msg = Event;
    type State = Protocol;
    type Arguments = ();

    async fn pre_start(
        &self,
        myself: ActorRef<Event>,
        (): (),
    ) -> Result<Protocol, ActorProcessingErr> {
        let life = self.life.fetch_add(1, Ordering::Relaxed) + 1;
        let identity = Identity { contact: self.me.clone(), life };
        let random = StdRng::seed_from_u64(self.rpc.env.random());
        myself.send_message(Event::Greet)?;
        myself.send_message(Event::Review)?;
        let foca = Foca::new(identity, config(0), random, Bincode);
        // From a random place, or a new swarm would all greet the same node.
        let (told, silent, greeted) =
            (Default::default(), Vec::new(), self.rpc.env.random::<u16>().into());
        Ok(Protocol {
            foca,
            effects: AccumulatingRuntime::new(),
            told,
            silent,
            greeted,
            suspects: Vec::new(),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Event>,
        event: Event,
        swim: &mut Protocol,
    ) -> Result<(), ActorProcessingErr> {
        let outcome = match event {
            Event::Received(data, done) => {
                done.send(()).ok();
                swim.foca.handle_data(&data, &mut swim.effects)
            }
            Event::Timer(timer) => swim.foca.handle_timer(timer, &mut swim.effects),
            Event::Greet => {
                myself.send_after(GREET_EVERY, || Event::Greet);
                self.greet(swim)
            }
            Event::Review => {
                myself
                    .send_after(config(swim.told.0.len()).suspect_to_down_after, || Event::Review);
                Self::review(swim)
            }
        };
        if let Err(error) = outcome {
            tracing::debug!(%error, "SWIM dropped an event");
        }
        self.carry_out(&myself, swim);
        Ok(())
    }
}

struct Bincode;

impl Bincode {
    /// foca fills a packet until a member does not fit, so a failure must write nothing.
    fn put(value: &impl Serialize, mut packet: impl BufMut) -> std::io::Result<()> {
        let bytes = codec::encode(value);
        if bytes.len() > packet.remaining_mut() {
            return Err(std::io::ErrorKind::WriteZero.into());
        }
        packet.put(bytes);
        Ok(())
    }

    fn take<T: DeserializeOwned>(mut packet: impl Buf) -> std::io::Result<T> {
        let (value, rest) = codec::decode_front(packet.chunk())?;
        packet.advance(packet.chunk().len() - rest.len());
        Ok(value)
    }
}

impl foca::Codec<Identity> for Bincode {
    type Error = std::io::Error;

    fn encode_header(&mut self, header: &Header<Identity>, to: impl BufMut) -> std::io::Result<()> {
        Self::put(header, to)
    }

    fn decode_header(&mut self, from: impl Buf) -> std::io::Result<Header<Identity>> {
        Self::take(from)
    }

    fn encode_member(&mut self, member: &Member<Identity>, to: impl BufMut) -> std::io::Result<()> {
        Self::put(member, to)
    }

    fn decode_member(&mut self, from: impl Buf) -> std::io::Result<Member<Identity>> {
        Self::take(from)
    }
}
