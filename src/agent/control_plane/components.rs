//! Restarts each component that names a changed file, and all of them for new keys. Its verifier then
//! runs the proof.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};

use super::Plane;
use super::view::{ComponentState, Standing, View};
use crate::agent::follow::Goal;
use crate::agent::follow::attempt::Writes;
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd::scan;
use crate::fallback::proof::NotProved;
use crate::fallback::report::Mode;
use crate::fallback::rule::Route;
use crate::fallback::{CopyPod, Health, History, crash, files};
use crate::host::process::Process;
use crate::host::{self, containers, keys_apart, logs};
use crate::k8s::gone;
use crate::k8s::pod::main_container;
use crate::pki::Encryption;
use crate::util::files::{read_tree, subtree};
use crate::util::layout::host::{FILES, TLS};
use crate::util::layout::{ENCRYPTION, asset};
use crate::util::wait::{off_thread, within};

/// As long as the API server's preStop hook may wait for the copy.
const COPY_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Components<'a>(pub &'a Plane<'a>);

/// The components that read a changed file, each with whether it was serving.
type Affected = [(Component, bool)];

impl Components<'_> {
    pub async fn affected(
        &self,
        goal: &Goal,
        writes: &Writes,
    ) -> Result<Vec<(Component, bool)>, NotProved> {
        let trees = [read_tree(FILES, |_| true)?, subtree(&goal.parts, asset::FILES)];
        let has_keys = writes.keys().any(|path| path.starts_with(TLS));
        let mut affected = Vec::new();
        for component in Component::ALL {
            let kept = self.history(component).current()?.unwrap_or_default().pod;
            let pod = self.0.pod(component).and_then(|pod| pod.spec).unwrap_or(kept);
            if component == Component::ApiServer
                && let Some(main) = main_container(&pod, component.name())
            {
                check_no_secret_is_lost(main, writes).await?;
            }
            let mentions = serde_json::to_string(&pod.containers).context("its pod")?;
            let mut named = trees.iter().flat_map(|tree| files::named_in(tree, mentions.clone()));
            if has_keys || named.any(|file| writes.contains_key(&Path::new(FILES).join(file))) {
                affected.push((component, self.serves(component)));
            }
        }
        Ok(affected)
    }

    /// Starts the copy before any file changes: a kept spec has no key files, so the copy reads the host's.
    pub async fn make_way(&self, affected: &Affected) -> Result<()> {
        if affected.contains(&(Component::ApiServer, true)) && self.serves(Component::ApiServer) {
            self.delete_pod(Component::ApiServer).await?;
            let mut view = self.0.view.subscribe();
            let served = view.wait_for(|view: &View| view.api_route() == Some(Route::Copy));
            within(COPY_TIMEOUT, served).await.context("the API server's copy has not started")?;
        }
        Ok(())
    }

    pub async fn restart(&self, affected: &Affected, since: SystemTime) -> Result<()> {
        off_thread(keys_apart::refresh).await?;
        for &(component, _) in affected {
            let copy_pod = CopyPod { host: &self.0.agent.host, component };
            let process = copy_pod.self_hosted(&self.0.containers).await?.pop();
            let own = self.state(component).map(|state| state.own);
            match self.0.pod(component).and_then(|pod| pod.uid()) {
                _ if process.and_then(Process::started) >= Some(since) => {}
                _ if matches!(own, Some(Health::Ready | Health::Stopping | Health::Slow)) => {
                    self.delete_pod(component).await?;
                }
                Some(pod) => containers::restart(&pod).await?,
                None => {}
            }
            // The failed proof was made with other files.
            let history = self.history(component);
            if history.bar()?.is_some_and(|bar| bar.is_open_to_appeal) {
                history.change(|history| history.set_bar(None)).await?;
            }
        }
        Ok(())
    }

    pub async fn prove(&self, affected: &Affected, since: SystemTime) -> Result<(), NotProved> {
        let mut not_proved = None;
        for &(component, _) in affected.iter().filter(|(_, served)| *served) {
            if let Some(bar) = self.history(component).bar()? {
                return Err(NotProved::Failed(format!("{component} has failed: {}", bar.cause)));
            }
            if let Some(last_line) = self.gave_up(component, since).await? {
                let cause = format!("{component} exits; last line: {last_line}");
                return Err(NotProved::Failed(cause));
            }
            let standing = self.0.view.borrow().standings.get(&component).cloned();
            not_proved = not_proved.or(match standing {
                Some(Standing::Cleared(process)) if process.started() >= Some(since) => {
                    (!self.serves(component)).then(|| format!("{component} is taking over"))
                }
                Some(Standing::OnProof(why)) => Some(format!("{component} is on proof: {why}")),
                _ => Some(format!("{component} is starting again")),
            });
        }
        not_proved.map(NotProved::Pending).map_or(Ok(()), Err)
    }

    /// The component's last log line, if it exited right after starting, as it does for a bad file.
    async fn gave_up(&self, component: Component, since: SystemTime) -> Result<Option<String>> {
        let Some(pod) = self.0.pod(component) else { return Ok(None) };
        let run = containers::last_run(&pod.uid().unwrap_or_default(), component.name()).await?;
        let last_line = || logs::last_words(&pod.name_any(), component.name())?.lines.pop();
        let failed = run.filter(|run| run.started() >= since && crash::gave_up_at_once(run));
        Ok(failed.map(|_| last_line().unwrap_or_default()))
    }

    /// Unlike a restart of the container, a deletion lets the API server serve until its copy does.
    async fn delete_pod(&self, component: Component) -> Result<()> {
        let pod = self.0.pod(component).with_context(|| format!("{component} has no pod"))?;
        let pods = Api::<Pod>::namespaced(self.0.admin.clone(), KUBE_SYSTEM);
        gone(pods.delete(&pod.name_any(), &DeleteParams::default()).await)
    }

    fn state(&self, component: Component) -> Option<ComponentState> {
        self.0.view.borrow().components.get(&component).cloned()
    }

    fn serves(&self, component: Component) -> bool {
        self.state(component).is_some_and(|state| state.mode == Mode::SelfHosted)
    }

    fn history(&self, component: Component) -> History<'_> {
        History { store: &self.0.agent.store, component }
    }
}

/// An encryption key is dropped only once a scan of etcd finds no Secret that needs it.
async fn check_no_secret_is_lost(api_server: &Container, writes: &Writes) -> Result<(), NotProved> {
    let Some(next) = writes.get(&Path::new(TLS).join(ENCRYPTION)) else { return Ok(()) };
    let next = next.iter().map(|file| (ENCRYPTION.into(), file.0.clone())).collect();
    let tls = host::read_tls()?;
    let marks = Encryption::of(&tls)?.lost_with(Encryption::of(&next)?)?;
    if !marks.is_empty()
        && let Some(key) = scan::find_secret(&tls, api_server, &marks).await?
    {
        let cause = format!("{key} in etcd still needs a key that would be dropped");
        return Err(NotProved::Failed(cause));
    }
    Ok(())
}
