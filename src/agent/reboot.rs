//! Reboots this host when its Host object asks for that.

use std::time::Duration;

use anyhow::Result;

use super::Agent;
use super::control::Controller;
use crate::host::power;
use crate::k8s::cache;
use crate::util::error::describe;

const SUBJECT: &str = "reboot";

/// `prepare` fails while the host cannot be spared.
pub async fn run(agent: &Agent, prepare: impl AsyncFn() -> Result<()>) {
    let mut has_tried = false;
    let say = |text: String| agent.fault(SUBJECT, Some(text));
    let round = async || {
        let ordered = cache::only(&agent.record).flatten().and_then(|host| host.spec.reboot);
        if ordered.as_ref() != Some(&agent.status.borrow().boot) {
            has_tried = false;
            agent.fault(SUBJECT, None);
        } else if !has_tried {
            prepare()
                .await
                .inspect_err(|why| say(format!("it waits to reboot: {}", describe(why))))?;
            has_tried = true;
            say("it is rebooting".into());
            power::reboot()
                .await
                .inspect_err(|why| say(format!("it cannot reboot: {}", describe(why))))?;
        }
        Ok(None)
    };
    Controller::new("reboot").on(&agent.record).taking_at_most(Duration::MAX).run(round).await;
}
