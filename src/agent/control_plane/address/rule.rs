//! Who holds the virtual address, as a pure function of what a host hears on its link.
//!
//! The link is the only medium that matters to clients, and needs neither a quorum nor an API.
//! Times are counted in ticks, so that a host which was itself held up blames no other.

use crate::host::virtual_address::{Heard, Mac};

/// After this many unanswered ARP or NDP requests, the address counts as having no holder.
const LOST: u32 = 4;
/// Each host waits this many ticks longer than the host ranked before it.
const STAGGER: u32 = 2;
/// A host that is not eligible waits this many ticks more.
const LAST_RESORT: u32 = 15;
/// A new holder ignores all rivals at first, and then, while it is new, yields only to a lower MAC address.
const IGNORE_RIVALS: u32 = 3;
const NEW_HOLDER: u32 = 10;
/// Ticks of silence on the link after which a host solicits replies, and after which it counts as cut off.
const QUIET: u32 = 2;
const CUT_OFF: u32 = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Candidacy {
    pub is_alone: bool,
    /// This host is not joining, leaving or retired.
    pub may_hold: bool,
    /// This host's API server and etcd are up.
    pub is_eligible: bool,
    pub rank: u32,
}

pub struct Election {
    own: Mac,
    /// For how many ticks this host has held the address.
    pub held: Option<u32>,
    /// The last other holder that was heard, and the ticks since then.
    holder: Option<Mac>,
    unanswered: u32,
    quiet: u32,
}

impl Election {
    pub fn new(own: Mac, holds: bool) -> Self {
        Self { own, held: holds.then_some(0), holder: None, unanswered: 0, quiet: 0 }
    }

    /// `failing` is a holder that does not serve, though this host could.
    pub fn tick(&mut self, candidacy: Candidacy, heard: Heard, failing: Option<Mac>) {
        let since = |is_heard, count: u32| if is_heard { 0 } else { count.saturating_add(1) };
        self.unanswered = since(heard.holder.is_some() || self.held.is_some(), self.unanswered);
        self.quiet = since(heard.anybody, self.quiet);
        self.holder = heard.holder.or(self.holder);
        let holds = match self.held {
            _ if candidacy.is_alone => true,
            _ if !candidacy.may_hold => false,
            Some(held) => {
                // A rival that takes the address from an established holder has seen that holder fail.
                let wins = |rival| held > NEW_HOLDER || (held > IGNORE_RIVALS && rival < self.own);
                !heard.holder.is_some_and(wins) && self.quiet < CUT_OFF
            }
            None if failing.is_some() && failing == heard.holder => true,
            None => {
                let penalty = if candidacy.is_eligible { 0 } else { LAST_RESORT };
                self.unanswered >= LOST + STAGGER * candidacy.rank + penalty && self.quiet <= QUIET
            }
        };
        self.held = holds.then(|| self.held.map_or(0, |held| held.saturating_add(1)));
    }

    /// The other host that holds the address, if it answered in the last tick.
    pub fn holder(&self) -> Option<Mac> {
        self.holder.filter(|_| self.held.is_none() && self.unanswered == 0)
    }

    pub fn needs_witnesses(&self) -> bool {
        self.quiet >= QUIET
    }

    pub fn must_announce(&self) -> bool {
        self.held.is_some_and(|held| held <= NEW_HOLDER || held % (2 * NEW_HOLDER) == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three hosts, and a router that hears all who are on the link.
    struct Segment {
        hosts: Vec<(Election, Candidacy)>,
        is_on: [bool; 3],
        failing: Option<Mac>,
    }

    impl Segment {
        fn new(is_eligible: [bool; 3]) -> Self {
            let host = |(rank, is_eligible): (u8, bool)| {
                let candidacy =
                    Candidacy { is_alone: false, may_hold: true, is_eligible, rank: rank.into() };
                (Election::new(Mac([rank; 6]), false), candidacy)
            };
            Self {
                hosts: (0..).zip(is_eligible).map(host).collect(),
                is_on: [true; 3],
                failing: None,
            }
        }

        fn holders(&self) -> Vec<usize> {
            (0..3).filter(|&it| self.hosts[it].0.held.is_some()).collect()
        }

        fn after(&mut self, ticks: u32) -> Vec<usize> {
            for _ in 0..ticks {
                let holders = self.holders();
                for (this, (election, candidacy)) in self.hosts.iter_mut().enumerate() {
                    let anybody = self.is_on[this];
                    let holder =
                        holders.iter().find(|&&it| it != this && anybody && self.is_on[it]);
                    let heard = Heard { anybody, holder: holder.map(|&it| Mac([it as u8; 6])) };
                    election.tick(
                        *candidacy,
                        heard,
                        self.failing.filter(|_| candidacy.is_eligible),
                    );
                }
            }
            self.holders()
        }
    }

    #[test]
    fn a_fit_host_comes_first_and_with_no_quorum_there_is_still_a_holder() {
        assert_eq!(Segment::new([false, false, true]).after(100), [2]);
        assert_eq!(Segment::new([false; 3]).after(100), [0]);
    }

    #[test]
    fn one_that_is_cut_off_is_replaced_lets_go_and_does_not_take_it_back() {
        let mut link = Segment::new([true; 3]);
        assert_eq!(link.after(50), [0]);
        link.is_on[0] = false;
        assert_eq!(link.after(CUT_OFF), [1]);
        assert_eq!(link.after(100), [1]);
        link.is_on[0] = true;
        assert_eq!(link.after(100), [1]);
    }

    #[test]
    fn a_holder_that_does_not_serve_gives_way_to_one_of_two_that_take_it_at_once() {
        let mut link = Segment::new([true; 3]);
        link.after(50);
        (link.hosts[0].1.is_eligible, link.failing) = (false, Some(Mac([0; 6])));
        assert_eq!(link.after(2), [1, 2]);
        assert_eq!(link.after(IGNORE_RIVALS + 1), [1]);
        assert_eq!(link.after(100), [1]);
    }

    #[test]
    fn a_sole_host_keeps_it_whatever_happens_and_one_that_leaves_hands_it_on() {
        let mut link = Segment::new([true; 3]);
        link.after(50);
        link.hosts[0].1.may_hold = false;
        assert_eq!(link.after(2 * LOST), [1]);

        let mut sole = Election::new(Mac([9; 6]), false);
        for heard in [Heard::default(), Heard { anybody: true, holder: Some(Mac([0; 6])) }] {
            (0..50).for_each(|_| {
                sole.tick(Candidacy { is_alone: true, ..Candidacy::default() }, heard, None)
            });
            assert!(sole.held.is_some());
        }
    }
}
