//! Who holds the virtual address, as a pure function of what a host hears on its link.
//!
//! The link is the only medium that matters to clients, and needs neither a quorum nor an API.
//! Times are counted in ticks, so that a host which was itself held up blames no other.
//! A switch may shut a port that sends more than 15 ARP packets in a second, which is 3 in a tick.

use crate::host::virtual_address::{Heard, Mac};

/// After this many more unanswered ARP or NDP requests, the address counts as having no holder.
/// With 5% of the packets lost each way, that happens by chance once in months.
const LOST: u32 = 7;
/// The standbys take turns to ask, so that the holder answers once a tick. Each asks at least this often.
const MAX_INTERVAL: u32 = 4;
/// Each host waits this many ticks longer than the host ranked before it.
const STAGGER: u32 = 2;
/// A host that is not eligible waits this many ticks more.
const LAST_RESORT: u32 = 15;
/// A new holder ignores all rivals at first, and then, while it is new, yields only to a lower MAC address.
const IGNORE_RIVALS: u32 = 3;
const NEW_HOLDER: u32 = 10;
/// Ticks of silence on the link after which a host solicits replies, and after which it counts as cut off.
const QUIET: u32 = MAX_INTERVAL + 1;
const CUT_OFF: u32 = QUIET + LOST + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Candidacy {
    pub is_alone: bool,
    /// This host is not joining, leaving or retired.
    pub may_hold: bool,
    /// This host's API server and etcd are up.
    pub is_eligible: bool,
    pub rank: u32,
    pub peers: u32,
}

pub struct Election {
    own: Mac,
    /// For how many ticks this host has held the address.
    pub held: Option<u32>,
    /// The last other holder that was heard, and the ticks since then.
    holder: Option<Mac>,
    unanswered: u32,
    /// How many ticks apart this host asks while it gets answers.
    interval: u32,
    quiet: u32,
}

impl Election {
    pub fn new(own: Mac, holds: bool) -> Self {
        Self { own, held: holds.then_some(0), holder: None, unanswered: 0, interval: 1, quiet: 0 }
    }

    /// `failing` is a holder that does not serve, though this host could.
    pub fn tick(&mut self, candidacy: Candidacy, heard: Heard, failing: Option<Mac>) {
        let since = |is_heard, count: u32| if is_heard { 0 } else { count.saturating_add(1) };
        self.unanswered = since(heard.holder.is_some() || self.held.is_some(), self.unanswered);
        self.quiet = since(heard.anybody, self.quiet);
        self.interval = candidacy.peers.clamp(1, MAX_INTERVAL);
        self.holder = heard.holder.or(self.holder);
        let holds = match self.held {
            _ if candidacy.is_alone => true,
            _ if !candidacy.may_hold => false,
            Some(held) => {
                // A rival that takes the address from an established holder has seen that holder fail.
                let wins = |rival| held > NEW_HOLDER || (held > IGNORE_RIVALS && rival < self.own);
                !heard.holder.is_some_and(wins) && !self.is_cut_off()
            }
            None if failing.is_some() && failing == heard.holder => true,
            None => {
                let penalty = if candidacy.is_eligible { 0 } else { LAST_RESORT };
                self.unanswered >= self.interval + LOST + STAGGER * candidacy.rank + penalty
                    && self.quiet <= QUIET
            }
        };
        self.held = holds.then(|| self.held.map_or(0, |held| held.saturating_add(1)));
    }

    /// The other host that holds the address, if it has answered the last request.
    pub fn holder(&self) -> Option<Mac> {
        self.holder.filter(|_| self.held.is_none() && self.unanswered < self.interval)
    }

    pub fn must_ask(&self) -> bool {
        self.held.is_none() && self.unanswered + 1 >= self.interval
    }

    /// While the link is quiet, one neighbour after another is asked for a sign of life.
    pub fn witness(&self) -> Option<usize> {
        self.quiet.checked_sub(QUIET).map(|number| number as usize)
    }

    pub fn is_cut_off(&self) -> bool {
        self.quiet >= CUT_OFF
    }

    pub fn must_announce(&self) -> bool {
        let every = |held| if held <= NEW_HOLDER { 2 } else { 2 * NEW_HOLDER };
        self.held.is_some_and(|held| held <= 1 || held % every(held) == 0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::RngExt;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    const TICKS_A_SECOND: usize = 5;

    /// Hosts, and a router that answers all who are on the link.
    struct Segment {
        hosts: Vec<Host>,
        failing: Option<Mac>,
        loss: f64,
        rng: TestRng,
    }

    struct Host {
        election: Election,
        candidacy: Candidacy,
        is_on: bool,
        heard: Heard,
        /// How many packets it has sent in each tick.
        sent: Vec<u32>,
    }

    impl Segment {
        fn new(is_eligible: &[bool]) -> Self {
            let peers = is_eligible.len() as u32 - 1;
            let host = |(rank, &is_eligible): (u8, &bool)| Host {
                election: Election::new(Mac([rank; 6]), false),
                candidacy: Candidacy {
                    is_alone: false,
                    may_hold: true,
                    is_eligible,
                    rank: rank.into(),
                    peers,
                },
                is_on: true,
                heard: Heard::default(),
                sent: Vec::new(),
            };
            let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
            Self {
                hosts: (0..).zip(is_eligible).map(host).collect(),
                failing: None,
                loss: 0.0,
                rng,
            }
        }

        fn holders(&self) -> Vec<usize> {
            (0..self.hosts.len()).filter(|&it| self.hosts[it].election.held.is_some()).collect()
        }

        fn arrives(&mut self, from: usize, to: usize) -> bool {
            self.hosts[from].is_on && self.hosts[to].is_on && !self.rng.random_bool(self.loss)
        }

        /// Sends one packet, and returns who has got it. A holder's packet shows who it is.
        fn send(&mut self, from: usize, to: Option<usize>, is_claim: bool) -> Vec<usize> {
            *self.hosts[from].sent.last_mut().unwrap() += 1;
            let meant =
                (0..self.hosts.len()).filter(|&it| it != from && to.is_none_or(|to| to == it));
            let reached: Vec<_> = meant.filter(|&it| self.arrives(from, it)).collect();
            for &it in &reached {
                let heard = &mut self.hosts[it].heard;
                *heard = Heard {
                    anybody: true,
                    holder: is_claim.then_some(Mac([from as u8; 6])).or(heard.holder),
                };
            }
            reached
        }

        fn speak(&mut self, this: usize) {
            if self.hosts[this].election.must_announce() {
                self.send(this, None, true);
            }
            if self.hosts[this].election.must_ask() {
                let expected = self.hosts[this].election.holder().map(|mac| mac.0[0].into());
                let (asked, holders) = (self.send(this, expected, false), self.holders());
                asked
                    .into_iter()
                    .filter(|it| holders.contains(it))
                    .for_each(|holder| drop(self.send(holder, Some(this), true)));
            }
            if self.hosts[this].election.witness().is_some() {
                self.send(this, None, false);
                self.hosts[this].heard.anybody |=
                    self.arrives(this, this) && self.arrives(this, this);
            }
        }

        fn after(&mut self, ticks: u32) -> Vec<usize> {
            for _ in 0..ticks {
                for host in &mut self.hosts {
                    let failing = self.failing.filter(|_| host.candidacy.is_eligible);
                    host.election.tick(host.candidacy, std::mem::take(&mut host.heard), failing);
                    host.sent.push(0);
                }
                (0..self.hosts.len()).for_each(|this| self.speak(this));
            }
            self.holders()
        }
    }

    #[test]
    fn a_fit_host_comes_first_and_with_no_quorum_there_is_still_a_holder() {
        assert_eq!(Segment::new(&[false, false, true]).after(100), [2]);
        assert_eq!(Segment::new(&[false; 3]).after(100), [0]);
    }

    #[test]
    fn one_that_is_cut_off_is_replaced_lets_go_and_does_not_take_it_back() {
        let mut link = Segment::new(&[true; 3]);
        assert_eq!(link.after(50), [0]);
        link.hosts[0].is_on = false;
        assert_eq!(link.after(CUT_OFF + 1), [1]);
        assert_eq!(link.after(100), [1]);
        link.hosts[0].is_on = true;
        assert_eq!(link.after(100), [1]);
    }

    #[test]
    fn a_holder_that_does_not_serve_gives_way_to_one_of_two_that_take_it_at_once() {
        let mut link = Segment::new(&[true; 3]);
        link.after(50);
        (link.hosts[0].candidacy.is_eligible, link.failing) = (false, Some(Mac([0; 6])));
        let holders: Vec<_> = (0..NEW_HOLDER).map(|_| link.after(1)).collect();
        assert!(holders.iter().any(|it| it.ends_with(&[1, 2])), "{holders:?}");
        assert_eq!([link.holders(), link.after(100)], [[1], [1]]);
    }

    #[test]
    fn a_sole_host_keeps_it_whatever_happens_and_one_that_leaves_hands_it_on() {
        let mut link = Segment::new(&[true; 3]);
        link.after(50);
        link.hosts[0].candidacy.may_hold = false;
        assert_eq!(link.after(2 * LOST), [1]);

        let mut sole = Election::new(Mac([9; 6]), false);
        for heard in [Heard::default(), Heard { anybody: true, holder: Some(Mac([0; 6])) }] {
            (0..50).for_each(|_| {
                sole.tick(Candidacy { is_alone: true, ..Candidacy::default() }, heard, None)
            });
            assert!(sole.held.is_some());
        }
    }

    #[test]
    fn an_hour_of_lost_packets_moves_nothing_and_no_port_passes_a_switchs_limit() {
        for size in [2, 3, 5] {
            let mut link = Segment::new(&vec![true; size]);
            link.after(50);
            link.loss = 0.05;
            assert!((0..3600 * TICKS_A_SECOND).all(|_| link.after(1) == [0]), "{size} hosts");
            link.hosts[0].is_on = false;
            assert_eq!(link.after(4 * TICKS_A_SECOND as u32), [1]);
            link.after(50);
            let seconds = link.hosts.iter().flat_map(|host| host.sent.windows(TICKS_A_SECOND));
            let most: u32 = seconds.map(|second| second.iter().sum()).max().unwrap();
            assert!(most < 15, "one of {size} hosts has sent {most} packets in a second");
        }
    }
}
