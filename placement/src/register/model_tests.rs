//! One register through a change of the ring, in every order of its messages.
//!
//! The acceptor, the ring's changes, its quorums and the test for a one-round read are the shipped
//! ones. Two writers each add their own bit to the value, while node 4 replaces node 1. The first
//! goes on to add another, without a new promise.

use std::collections::BTreeMap;

use dunlin_gossip::{NodeId, Revision};
use stateright::{Checker, Model, Property};

use super::{
    Accepted, Ballot, Value,
    acceptor::{Acceptor, Ask, Effect},
    proposer::agreed,
};
use crate::{
    Epoch, Ring, Settings,
    ring::{Application, Quorum, RegisterArc, test_member},
};

const NODES: usize = 4;
/// The proposer that moves the register, and adds nothing to it.
const STEWARD: usize = 2;
const BEFORE: usize = 0;
const CHANGING: usize = 1;
const SETTLED: usize = 2;
const ABANDONED: usize = 3;

/// The first writer's second bit.
const SEQUEL: Bits = 0b100;

/// A ballot's epoch, and twice its round plus its step.
type Rank = (u8, u8);
/// Sets of nodes and of writers.
type Bits = u8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Node {
    epoch: u8,
    promised: Rank,
    accepted: (Rank, Bits),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Proposer {
    Idle,
    Preparing { ring: usize, answered: Bits, latest: (Rank, Bits) },
    Accepting { ring: usize, answered: Bits, value: Bits },
    Done,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct World {
    ring: usize,
    nodes: [Node; NODES],
    proposers: [Proposer; 3],
    /// The writes that anyone has been told of.
    acknowledged: Bits,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Step {
    Decide(usize),
    Begin(usize),
    Deliver {
        proposer: usize,
        node: usize,
    },
    /// The steward asks these nodes what they have, and is done if a quorum of them agrees.
    Survey(Bits),
}

struct Register {
    rings: Vec<(u8, Quorum)>,
    hands_over: bool,
}

fn ballot((epoch, round): Rank) -> Ballot {
    Ballot {
        epoch: Epoch(epoch.into()),
        round: (round / 2).into(),
        nonce: 0,
        step: (round % 2).into(),
    }
}

fn has(nodes: Bits) -> impl Fn(NodeId) -> bool {
    move |id| nodes & 1 << (id.0 - 1) != 0
}

impl Register {
    fn new(hands_over: bool) -> Self {
        let member = |id| test_member(id, "", 1);
        let members = [1, 2, 3].map(member).into();
        let before = Ring { members, ..Ring::found(member(1), Settings::default()) };
        let joiner =
            Application { member: member(4), replaces: Some(NodeId(1)), replaced_is_up: false };
        let changing = before.changing(&[joiner]).unwrap();
        let rings = [&before, &changing, &changing.settling(), &changing.abandoning()];
        Self {
            rings: rings.map(|ring| (ring.epoch.0 as u8, ring.homes(RegisterArc(0)))).into(),
            hands_over,
        }
    }

    /// What a home does. `None` if it refuses.
    fn ask(&self, node: &mut Node, rank: Rank, value: Option<Bits>) -> Option<(Rank, Bits)> {
        node.epoch = Some(rank.0).filter(|epoch| *epoch >= node.epoch)?;
        let acceptor =
            Acceptor { promised: ballot(node.promised), accepted: ballot(node.accepted.0) };
        let accept = |bits: Bits| {
            let value = Value { revision: Revision(bits.into()), ..Value::default() };
            Ask::Accept(Accepted { ballot: ballot(rank), value })
        };
        match acceptor.step(value.map_or(Ask::Prepare(ballot(rank)), accept)) {
            Effect::PromiseAndReport(_) => node.promised = rank,
            Effect::Accept(accepted) => {
                (node.promised, node.accepted) =
                    (Rank::default(), (rank, accepted.value.revision.0 as Bits));
            }
            Effect::Report | Effect::Refuse { .. } => return None,
        }
        Some(node.accepted)
    }

    fn deliver(&self, world: &mut World, proposer: usize, node: usize) -> Option<()> {
        let (Proposer::Preparing { ring, answered, .. }
        | Proposer::Accepting { ring, answered, .. }) = world.proposers[proposer]
        else {
            return None;
        };
        let ((epoch, quorum), id) = (&self.rings[ring], NodeId(node as u64 + 1));
        quorum.nodes.iter().find(|home| home.id() == id && !has(answered)(id))?;
        // The steward's round is between the writers', so that it can both outbid and be outbid.
        let (rank, answered) = ((*epoch, [2, 6, 4][proposer]), answered | 1 << node);
        let is_met = quorum.is_met(has(answered));
        world.proposers[proposer] = match world.proposers[proposer] {
            Proposer::Preparing { latest, .. } => {
                let latest = latest.max(self.ask(&mut world.nodes[node], rank, None)?);
                let own = if proposer == STEWARD { 0 } else { 1 << proposer };
                match is_met {
                    true => Proposer::Accepting { ring, answered: 0, value: latest.1 | own },
                    false => Proposer::Preparing { ring, answered, latest },
                }
            }
            Proposer::Accepting { value, .. } => {
                let is_sequel = proposer == 0 && value & SEQUEL != 0;
                self.ask(
                    &mut world.nodes[node],
                    (rank.0, rank.1 + u8::from(is_sequel)),
                    Some(value),
                )?;
                world.acknowledged |= if is_met { value } else { 0 };
                match is_met {
                    false => Proposer::Accepting { ring, answered, value },
                    true if proposer > 0 || is_sequel => Proposer::Done,
                    true => Proposer::Accepting { ring, answered: 0, value: value | SEQUEL },
                }
            }
            other => other,
        };
        Some(())
    }

    fn survey(&self, world: &mut World, asked: Bits) -> Option<()> {
        let ((epoch, quorum), mut answers) = (&self.rings[CHANGING], BTreeMap::new());
        for (node, id) in
            world.nodes.iter_mut().zip((1..).map(NodeId)).filter(|(_, id)| has(asked)(*id))
        {
            node.epoch = *epoch;
            answers.insert(id, node.accepted);
        }
        let witness = agreed(quorum, &answers, |(rank, _)| Some(ballot(*rank)))?;
        world.acknowledged |= answers[&witness].1;
        world.proposers[STEWARD] = Proposer::Done;
        Some(())
    }

    /// Whichever quorum the next proposer hears from, it builds on every acknowledged write.
    fn loses_nothing(&self, world: &World) -> bool {
        let mut quorums =
            (0..1 << NODES).filter(|nodes| self.rings[world.ring].1.is_met(has(*nodes)));
        quorums.all(|nodes| {
            let heard = (0..NODES)
                .filter(|node| nodes & 1 << node != 0)
                .map(|node| world.nodes[node].accepted);
            heard.max().is_some_and(|(_, value)| value & world.acknowledged == world.acknowledged)
        })
    }
}

impl Model for Register {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World {
            ring: BEFORE,
            nodes: Default::default(),
            proposers: [Proposer::Idle; 3],
            acknowledged: 0,
        }]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        match (world.ring, world.proposers[STEWARD]) {
            (BEFORE, _) => steps.push(Step::Decide(CHANGING)),
            (CHANGING, steward) => {
                steps.push(Step::Decide(ABANDONED));
                steps.extend(
                    (steward == Proposer::Done || !self.hands_over)
                        .then_some(Step::Decide(SETTLED)),
                );
                steps.extend(
                    (0..1 << NODES).map(Step::Survey).filter(|_| steward == Proposer::Idle),
                );
            }
            _ => {}
        }
        for (proposer, state) in world.proposers.iter().enumerate() {
            match state {
                Proposer::Idle if proposer != STEWARD || world.ring == CHANGING => {
                    steps.push(Step::Begin(proposer))
                }
                _ => steps.extend((0..NODES).map(|node| Step::Deliver { proposer, node })),
            }
        }
    }

    fn next_state(&self, world: &World, step: Step) -> Option<World> {
        let mut world = world.clone();
        match step {
            Step::Decide(ring) => world.ring = ring,
            Step::Begin(proposer) => {
                world.proposers[proposer] = Proposer::Preparing {
                    ring: world.ring,
                    answered: 0,
                    latest: Default::default(),
                };
            }
            Step::Deliver { proposer, node } => self.deliver(&mut world, proposer, node)?,
            Step::Survey(asked) => self.survey(&mut world, asked)?,
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no acknowledged write is lost", Self::loses_nothing),
            Property::sometimes("all writes land and the change settles", |_, world: &World| {
                world.acknowledged == 0b111 && world.ring == SETTLED
            }),
        ]
    }
}

#[test]
fn no_order_of_messages_loses_a_write_during_a_change_of_the_ring() {
    let checker = Register::new(true).checker().threads(2).spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn settling_without_the_handover_would_lose_one() {
    Register::new(false)
        .checker()
        .spawn_bfs()
        .join()
        .assert_any_discovery("no acknowledged write is lost");
}
