//! Takes the cluster's revision as this host's, if that asks for no change here. Otherwise it says so.

use std::time::Duration;

use anyhow::Result;

use super::Agent;
use super::control::{self, Again, Controller};
use crate::k8s::feed;
use crate::revision::Revision;

pub async fn run(agent: &Agent) {
    Controller::new("follow the cluster's revision")
        .on(&agent.published)
        .run(async || round(agent))
        .await;
}

fn round(agent: &Agent) -> Result<Again> {
    let mut own = Revision::load(&agent.store, &agent.host)?;
    let is_set_up = agent.is_set_up()?;
    if let Some(Some(published)) = feed::only(&agent.published).filter(|_| is_set_up) {
        let current = published.spec.revision;
        let on_control_plane = agent.host.control_plane.is_some();
        let installed = on_control_plane.then(|| Revision::installed(&agent.store, &agent.host));
        let installed = installed.transpose()?;
        let is_taken = is_in_place(&current, own.as_ref(), installed.as_ref());
        let warning = || {
            let number = own.as_ref().map_or(0, |own| own.number);
            format!(
                "it stays at revision {number}, as the cluster's revision {} differs; reset it and join again to take that",
                current.number
            )
        };
        agent.warn("revision", (!is_taken).then(warning));
        if is_taken && own.as_ref().map(Revision::public).as_ref() != Some(&current) {
            let taken = Revision { private: installed.and_then(|it| it.private), ..current };
            taken.save(&agent.store)?;
            tracing::info!("this host is at revision {}", taken.number);
            own = Some(taken);
        }
    }
    control::update(&agent.status, |status| status.revision = own.map_or(0, |own| own.number));
    Ok((!is_set_up).then_some(Duration::from_millis(500)))
}

/// `installed` is `None` on a worker. A host that has had no revision keeps what differs, as hand edits.
fn is_in_place(current: &Revision, own: Option<&Revision>, installed: Option<&Revision>) -> bool {
    let Some(own) = own.filter(|own| own.number > 0) else { return true };
    own.is_alike(current, installed.is_some())
        || installed.is_some_and(|it| it.is_alike(current, true))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::revision::tests::sample;

    #[test]
    fn a_revision_is_taken_only_if_the_host_has_all_that_it_asks() {
        let with = |number, files: &str| Revision {
            number,
            private_digest: Some(files.into()),
            ..sample()
        };
        let (first, second) = (with(1, "old"), with(2, "new"));
        assert!(is_in_place(&second, Some(&first), None), "a worker has no files");
        assert!(!is_in_place(&second, Some(&first), Some(&first)));
        assert!(is_in_place(&second, Some(&first), Some(&with(1, "new"))), "it was edited alike");
        assert!(is_in_place(&with(2, "old"), Some(&first), Some(&with(1, "edited"))));
        assert!(is_in_place(&second, Some(&with(0, "old")), Some(&first)), "it is of format 1");
    }
}
