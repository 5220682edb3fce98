//! The revision of each phase.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;
use clap::ValueEnum;

use crate::pki::rotation::{Maker, Phase, Subject};
use crate::pki::table::CA;
use crate::pki::{self, Pair};
use crate::revision::{Revision, Rotation};
use crate::util::error::refuse;
use crate::util::text::sha256;

pub struct Wish {
    /// `None` for all.
    pub subject: Option<Subject>,
    pub own_ca: Option<Pair>,
}

impl Wish {
    /// What is rotated, and the phase to go on with.
    pub fn place(&self, current: &Revision) -> Result<(BTreeSet<Subject>, Phase)> {
        let has_etcd = current.private()?.etcd.is_some();
        let mut subjects: BTreeSet<_> = Subject::value_variants().iter().copied().collect();
        subjects.retain(|&it| self.subject.is_none_or(|named| named == it));
        subjects.retain(|&it| has_etcd || it != Subject::EtcdCa);
        if subjects.is_empty() {
            refuse!("etcd is external, and bootkube does not hold its CA's key"; "rotate it there, and then replace the etcd-client files in the assets and on the hosts");
        }
        // The first phase changes no key, and so binds nobody.
        match current.keys.underway.as_ref().filter(|it| it.phase > Phase::Begin) {
            None => Ok((subjects, Phase::Begin)),
            Some(it) if it.subjects == subjects => {
                Ok((subjects, it.phase.next().unwrap_or(Phase::End)))
            }
            Some(it) => {
                let named = it.subjects.first().filter(|_| it.subjects.len() == 1);
                refuse!("{it}"; "finish that first: bootkube rotate {}", named.map_or("all".into(), Subject::to_string))
            }
        }
    }

    /// The same, after going through every phase here, so that none fails for what is known now.
    pub fn rehearse(&self, current: &Revision) -> Result<(BTreeSet<Subject>, Phase)> {
        let (subjects, first) = self.place(current)?;
        if let Some(own) = self.own_ca.as_ref() {
            let trusted = pki::chain(&current.private()?.tls, CA)?;
            match (first, trusted.iter().any(|it| it.belongs_to(&own.key))) {
                (Phase::Begin, true) => {
                    refuse!("the cluster has that CA's key already"; "give a CA with a new key")
                }
                (Phase::Begin, false) | (_, true) => {}
                _ => {
                    refuse!("the rotation that is under way has another new CA"; "finish it first, without --ca-certificate-path")
                }
            }
        }
        let mut phases = std::iter::successors(Some(first), |it| it.next());
        phases.try_fold(current.clone(), |from, phase| {
            self.advance(&from, phase, SystemTime::now())
        })?;
        Ok((subjects, first))
    }

    /// `now` is by the API's clock.
    pub fn advance(&self, from: &Revision, phase: Phase, now: SystemTime) -> Result<Revision> {
        let subjects = self.place(from)?.0;
        let mut private = from.private()?.clone();
        let maker = Maker { policy: &private.policy()?, own_ca: self.own_ca.as_ref(), now };
        maker.advance(&mut private.tls, &subjects, phase)?;
        private.tls = private.current_tls()?;

        let mut to = from.public();
        let has = |subject| subjects.contains(&subject);
        let keys = &mut to.keys;
        to.trust = pki::trust(&private.tls, CA)?;
        keys.rotations += u32::from(phase == Phase::Begin);
        let renews = phase == Phase::Renew && (has(Subject::Ca) || has(Subject::ServiceAccount));
        if renews || to.trust != from.trust {
            keys.kubelets = Some(sha256(format!("{} {phase:?} {}", keys.rotations, to.trust)));
        }
        if renews && has(Subject::Ca) {
            keys.signer = Some(pki::certificate(&private.tls, CA)?.pem());
        }
        let spread = keys.underway.as_ref().and_then(|it| it.spread);
        let spread = spread.or((phase == Phase::Spread).then_some(now));
        keys.underway = (phase != Phase::End).then_some(Rotation { subjects, phase, spread });
        to.with(private.shared()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::rotation::PHASES;
    use crate::revision::tests::sample;

    fn wish(subject: Option<Subject>) -> Wish {
        Wish { subject, own_ca: None }
    }

    fn revisions(subject: Option<Subject>) -> Vec<Revision> {
        let mut all = vec![sample()];
        for (phase, _) in PHASES {
            all.push(wish(subject).advance(all.last().unwrap(), phase, SystemTime::now()).unwrap());
        }
        all
    }

    #[test]
    fn workers_change_only_for_the_keys_that_they_use() {
        let changes = |subject| {
            let all = revisions(subject);
            let changed =
                all.windows(2).filter(|it| it[0].fingerprint(false) != it[1].fingerprint(false));
            changed.filter_map(|it| it[1].keys.phase()).collect::<Vec<_>>()
        };
        assert_eq!(changes(None), [Phase::Trust, Phase::Renew, Phase::Revoke]);
        assert_eq!(changes(Some(Subject::ServiceAccount)), [Phase::Renew]);
        assert_eq!(changes(Some(Subject::Encryption)), []);
    }

    #[test]
    fn a_rotation_goes_on_where_it_was_and_no_other_begins_meanwhile() {
        let all = revisions(Some(Subject::Encryption));
        let next = |subject| {
            all.iter().map(|it| Some(wish(subject).rehearse(it).ok()?.1 as u8)).collect::<Vec<_>>()
        };
        assert_eq!(next(Some(Subject::Encryption)), [0, 0, 2, 3, 4, 5, 6, 0].map(Some));
        assert_eq!(next(None), [Some(0), Some(0), None, None, None, None, None, Some(0)]);
    }

    #[test]
    fn an_external_etcds_ca_is_refused_and_is_no_part_of_all() {
        let mut external = sample();
        external.private.as_mut().unwrap().etcd = None;
        assert!(wish(Some(Subject::EtcdCa)).place(&external).is_err());
        assert_eq!(wish(None).place(&external).unwrap().0.len(), 4);
    }
}
