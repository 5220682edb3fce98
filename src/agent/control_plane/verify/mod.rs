//! Decides whether a self-hosted component may serve: a changed one must prove itself first.

mod keep;
mod relapse;
mod trial;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::time::Instant;

use self::relapse::Crashes;
use super::lease::Lease;
use super::view::Standing;
use super::{Plane, readiness};
use crate::agent::control::{self, Again, Controller};
use crate::config::{Component, SELF_HOSTED, TEMPORARY};
use crate::fallback::proof::{self, NotProved};
use crate::fallback::report::Mode;
use crate::fallback::rule::Route;
use crate::fallback::{Bar, CopyPod, Health, History, Spec, files};
use crate::host::containers;
use crate::host::process::Process;
use crate::k8s::pod::main_container;
use crate::k8s::{cache, pods};
use crate::util::error::describe;
use crate::util::layout::host::FILES;

/// How long a proof must keep failing before it counts, as a server's caches may lag.
const MIN_FAILING: Duration = Duration::from_secs(4);
/// How long an API server waits for a working copy to be compared with. There may never be one.
const COPY_WAIT: Duration = Duration::from_secs(60);
const RETRY_SOON: Again = Some(Duration::from_millis(500));
const RETRY_LATER: Again = Some(Duration::from_secs(2));

struct Verifier<'a> {
    plane: &'a Plane<'a>,
    component: Component,
    lease: Option<&'a Lease>,
    history: History<'a>,
    copy_pod: CopyPod<'a>,
    candidate: Option<Candidate>,
    crashes: Crashes,
    /// The last barred process that was told to end.
    ended: Option<Process>,
}

/// One run of the self-hosted component.
struct Candidate {
    process: Process,
    started: SystemTime,
    pod: Pod,
    /// The pod's spec, without the content of its Secrets and ConfigMaps.
    spec: Spec,
    stage: CandidateStage,
}

#[derive(Clone, Copy, PartialEq)]
enum CandidateStage {
    /// Since when the candidate has been ready, and since when its proof has been failing.
    OnProof(Option<Instant>, Option<Instant>),
    /// A controller, which can finish its proof only once it leads.
    MustLead,
    Proved,
    Kept,
}

pub async fn run(plane: &Plane<'_>, component: Component, lease: Option<&Lease>) {
    let mut verifier = Verifier {
        history: History { store: &plane.agent.store, component },
        copy_pod: CopyPod { host: &plane.agent.host, component },
        candidate: None,
        crashes: Crashes::default(),
        ended: None,
        plane,
        component,
        lease,
    };
    Controller::new(format!("verify {component}"))
        .on(&plane.pods)
        .on(&plane.view.subscribe())
        .on(&plane.agent.mended.subscribe())
        .taking_at_most(4 * proof::controller::PROOF_TIMEOUT)
        .run(async || verifier.round().await)
        .await;
}

impl Verifier<'_> {
    async fn round(&mut self) -> Result<Again> {
        self.stage_copy()?;
        if let Some(serving) = self.candidate.as_mut().filter(|it| it.stage == CandidateStage::Kept)
            && self.history.current()?.is_none()
        {
            serving.stage = CandidateStage::Proved;
        }
        if let Some(ended) = self.candidate.take_if(|run| !run.process.is_running()) {
            self.announce(None);
            self.note_exit(&ended).await?;
        }
        if let Some(bar) = self.history.bar()? {
            if self.uphold(bar).await? {
                return Ok(RETRY_LATER);
            }
            self.history.change(|history| history.set_bar(None)).await?;
            self.announce(None);
        }
        let Some(mut candidate) = self.take_candidate().await? else {
            self.announce(None);
            return Ok(if self.own() == Some(Health::Unproved) { RETRY_SOON } else { None });
        };
        let outcome = self.advance(&mut candidate).await;
        self.candidate = Some(candidate);
        outcome
    }

    fn stage_copy(&self) -> Result<()> {
        let spec = self.history.fallback_specs().map(|specs| specs.into_iter().next());
        let fault = format!(
            "it has lost its spec of {}, and keeps it again once that is self-hosted",
            self.component
        );
        self.plane.agent.fault(
            &format!("spec of {}", self.component),
            (!matches!(spec, Ok(Some(_)))).then_some(fault),
        );
        let Some(spec) = spec? else { return Ok(()) };
        let failure = self.copy_pod.stage(&spec).err();
        let warning = failure.map(|error| format!("no copy lies ready: {}", describe(&error)));
        self.plane.agent.warn(&format!("copy of {}", self.component), warning);
        Ok(())
    }

    /// Returns whether the bar still holds. If so, the barred process is ended as soon as the copy serves.
    async fn uphold(&mut self, bar: Bar) -> Result<bool> {
        self.announce(Some(Standing::Barred(bar.clone())));
        self.candidate = None;
        let pod = self.plane.pod(self.component);
        if pod.as_ref().is_some_and(|pod| pods::revision(pod) != Some(&bar.revision)) {
            return Ok(false);
        }
        let state = self.plane.view.borrow().components.get(&self.component).cloned();
        let is_covered = |route| self.lease.is_some() || route == Route::Copy;
        if state.is_some_and(|state| state.mode == Mode::Temporary && is_covered(state.route)) {
            // A barred process must not lead, keep its clients, or let the rollout go on to the next host.
            let running = self.copy_pod.self_hosted(&self.plane.containers).await?.pop();
            // A second signal would cut its requests short.
            if let Some(process) = running
                && self.ended.replace(process) != Some(process)
            {
                process.terminate();
            }
        }
        if let Some(pod) = pod.filter(|_| bar.is_open_to_appeal)
            && self.is_approved(&bar.revision).await?
        {
            containers::restart(&pod.uid().unwrap_or_default()).await?;
            return Ok(false);
        }
        Ok(true)
    }

    async fn take_candidate(&mut self) -> Result<Option<Candidate>> {
        if let Some(known) = self.candidate.take() {
            return Ok(Some(known));
        }
        // With two processes, there is no telling which one answers.
        let [process] = self.copy_pod.self_hosted(&self.plane.containers).await?[..] else {
            return Ok(None);
        };
        let uid = self.plane.containers.pod_of(process).await;
        let pods = cache::all(&self.plane.pods).unwrap_or_default();
        let Some((pod, started)) =
            pods.into_iter().find(|pod| pod.uid() == uid).zip(process.started())
        else {
            return Ok(None);
        };
        let kept = self.history.current()?;
        let served_before_loss = kept.is_none() && readiness::is_open(&pod);
        let kept = kept.unwrap_or_default();
        let mut spec = Spec::new(pod.spec.clone().unwrap_or_default());
        spec.revision = pods::revision(&pod).cloned();
        if let Some(main) = main_container(&spec.pod, self.component.name()) {
            spec.files = files::read_by(main, Path::new(FILES), started, &kept.files)?;
        }
        let agent = self.plane.agent;
        let served_under_last_agent = agent.is_on_trial() && spec.revision == kept.revision;
        // At the first boot there is nothing else to fall back on.
        let needs_no_proof = spec.is_known_as(&kept)
            || served_under_last_agent
            || served_before_loss
            || !agent.is_set_up()?;
        let stage = if needs_no_proof {
            CandidateStage::Proved
        } else {
            CandidateStage::OnProof(None, None)
        };
        Ok(Some(Candidate { process, started, pod, spec, stage }))
    }

    async fn advance(&self, candidate: &mut Candidate) -> Result<Again> {
        let outcome = match candidate.stage {
            CandidateStage::OnProof(..) if !self.is_ready() => return Ok(None),
            CandidateStage::OnProof(..) => self.prove(candidate).await,
            _ => Ok(()),
        };
        if outcome.is_ok() {
            self.announce(Some(Standing::Cleared(candidate.process)));
        }
        let outcome = match (outcome, candidate.stage) {
            (Ok(()), CandidateStage::MustLead) => self.try_as_leader(candidate).await,
            (outcome, _) => outcome,
        };
        match outcome {
            Err(NotProved::Failed(cause)) if candidate.process.is_running() => {
                let revision = candidate.revision().to_owned();
                tracing::warn!("revision {revision} of {} has failed: {cause}", self.component);
                let bar = Bar { revision, cause, is_open_to_appeal: true };
                self.history.change(|history| history.set_bar(Some(bar))).await?;
                Ok(Some(Duration::ZERO))
            }
            Err(_) if candidate.stage == CandidateStage::MustLead => Ok(RETRY_LATER),
            Err(
                NotProved::Pending(cause)
                | NotProved::Inconclusive(cause)
                | NotProved::Failed(cause),
            ) => {
                self.announce(Some(Standing::OnProof(cause)));
                Ok(RETRY_SOON)
            }
            Ok(()) if self.plane.agent.is_on_trial() => Ok(RETRY_SOON),
            Ok(()) if candidate.stage == CandidateStage::Proved => {
                self.keep_once_alone(candidate).await
            }
            Ok(()) => Ok(None),
        }
    }

    /// Runs the part of the proof that is possible while the copy serves.
    async fn prove(&self, candidate: &mut Candidate) -> Result<(), NotProved> {
        let revision = candidate.revision().to_owned();
        let CandidateStage::OnProof(ready, failing) = &mut candidate.stage else { return Ok(()) };
        let waited = ready.get_or_insert_with(Instant::now).elapsed();
        let is_approved = self.is_approved(&revision).await.unwrap_or_default();
        let outcome = if is_approved { Ok(()) } else { self.checks(&candidate.spec, waited).await };
        match outcome {
            Err(NotProved::Failed(cause)) => {
                if failing.get_or_insert_with(Instant::now).elapsed() < MIN_FAILING {
                    return Err(NotProved::Pending(cause));
                }
                return Err(NotProved::Failed(cause));
            }
            Err(not_proved) => {
                *failing = None;
                return Err(not_proved);
            }
            Ok(()) => {}
        }
        // A full disk must not fail the proof. Without this note, `revert` only picks its spec less exactly.
        let _ = self.history.change(|history| history.admit(Some(revision))).await;
        let must_lead = self.lease.is_some() && !is_approved;
        candidate.stage = if must_lead { CandidateStage::MustLead } else { CandidateStage::Proved };
        Ok(())
    }

    async fn checks(&self, spec: &Spec, waited: Duration) -> Result<(), NotProved> {
        let node = &self.plane.agent.host.node;
        if let Some(main) = main_container(&spec.pod, self.component.name()) {
            proof::probes::prove(main, node.address).await?;
        }
        if self.lease.is_some() {
            return Ok(());
        }
        let at = |address| (address, self.plane.settings.port).into();
        let copy_serves = self.plane.view.borrow().api_route() == Some(Route::Copy);
        let compared = if copy_serves {
            proof::api_server::prove(&node.name, at(SELF_HOSTED), Some(at(TEMPORARY))).await
        } else {
            Err(NotProved::Inconclusive("it waits for its copy, to be compared with".into()))
        };
        match compared {
            Err(NotProved::Inconclusive(_)) if waited >= COPY_WAIT => {
                proof::api_server::prove(&node.name, at(SELF_HOSTED), None).await
            }
            outcome => outcome,
        }
    }

    async fn is_approved(&self, revision: &str) -> Result<bool> {
        proof::is_approved(&self.plane.admin, self.component, revision).await
    }

    fn own(&self) -> Option<Health> {
        self.plane.view.borrow().components.get(&self.component).map(|state| state.own.clone())
    }

    fn is_ready(&self) -> bool {
        matches!(self.own(), Some(Health::Ready | Health::Unproved))
    }

    fn announce(&self, standing: Option<Standing>) {
        control::update(&self.plane.view, |view| match standing {
            Some(standing) => drop(view.standings.insert(self.component, standing)),
            None => drop(view.standings.remove(&self.component)),
        });
    }
}

impl Candidate {
    fn revision(&self) -> &str {
        self.spec.revision.as_deref().unwrap_or_default()
    }
}
