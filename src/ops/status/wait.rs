//! `status --wait`

use anyhow::{Result, bail, ensure};

use super::Overview;
use crate::cluster::NEEDS_READER;
use crate::cluster::roll_call::RollCall;
use crate::k8s::{self, Access};
use crate::util::error::hint_of;
use crate::util::span::Span;
use crate::util::wait::{Deadline, failed};

impl Overview {
    /// Returns the last overview, and whether all was well in time.
    ///
    /// A host that has just lost its power looks well for a while. So once all do, each must say so again.
    pub async fn await_well(access: &Access, timeout: Span) -> Result<(Self, Result<()>)> {
        let client = &k8s::client(access.config().await?)?;
        let (mut last, mut roll_call) = (None, None::<RollCall>);
        let is_well = async || {
            let called = roll_call.take();
            let silent = match &called {
                Some(called) => Some(called.silent(client).await?),
                None => None,
            };
            let overview = match Self::gather(access).await {
                Err(error) if hint_of(&error) == Some(NEEDS_READER) => return Err(failed(error)),
                overview => last.insert(overview?),
            };
            overview.check_is_well()?;
            let Some(silent) = silent else {
                roll_call = Some(RollCall::begin(client).await?);
                bail!("the hosts have yet to report again");
            };
            roll_call = called;
            let late = overview.all_hosts().find(|host| silent.contains(&host.node));
            late.map_or(Ok(()), |host| bail!("{} has yet to report again", host.node))
        };
        let waited = Deadline::after(timeout).gently("the cluster", is_well).await;
        match last {
            Some(overview) => Ok((overview, waited)),
            None => waited.and_then(|()| bail!("the API does not answer")),
        }
    }

    fn check_is_well(&self) -> Result<()> {
        if let Some(problem) = self.problems.first() {
            bail!("{}", problem.lines().next().unwrap_or_default());
        }
        for host in self.all_hosts() {
            host.trouble.as_ref().map_or(Ok(()), |trouble| bail!("{}: {trouble}", host.node))?;
        }
        ensure!(self.rollout.is_none(), "a change is under way");
        Ok(())
    }
}
