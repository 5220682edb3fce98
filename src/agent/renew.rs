//! Renews this host's certificates at two thirds of their life.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::{Agent, Log};
use crate::host::{self, certificates};
use crate::pki::{self, Plan, Renew};
use crate::util::say;

/// The clock may jump, so the agent never sleeps through to the day.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(super) async fn run(agent: &Agent) {
    let mut log = Log::new("renew certificates");
    loop {
        let due = round(agent).await;
        let sleep = due
            .as_ref()
            .map_or(LONGEST_SLEEP, |due| due.duration_since(SystemTime::now()).unwrap_or_default());
        log.outcome(due.map(drop));
        tokio::time::sleep(sleep.clamp(Duration::from_secs(1), LONGEST_SLEEP)).await;
    }
}

/// Returns when the next one is due.
pub(super) async fn round(agent: &Agent) -> Result<SystemTime> {
    let (mut tls, now) = (host::read_tls()?, SystemTime::now());
    let issued = certificates::renew(&agent.host, &Plan::of(&tls)?, &mut tls, Renew::Due).await?;
    if !issued.is_empty() {
        say::note(format_args!("renewed {}", issued.join(", ")));
    }
    let dues = pki::certificates(&tls)?.into_iter().map(|(_, certificate)| certificate.due());
    Ok(dues.filter(|&due| due > now).min().unwrap_or(now + LONGEST_SLEEP))
}
