//! Installs machines, with the `start` and `join` that an operator would run on them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};

use super::{Provisions, members};
use crate::assets::{self, Assets};
use crate::cluster::invitation::Invitation;
use crate::cluster::pools;
use crate::cluster::published::{Revision, RevisionSpec};
use crate::config::programs::Supply;
use crate::etcd;
use crate::fallback::Specs;
use crate::host::LocalNode;
use crate::host::prepare::Sources;
use crate::k8s::node;
use crate::remote::{Errand, HostCheck, Machines, Readying};
use crate::revision::RevisionData;
use crate::rollout::membership::{Delivery, Enrolment, Newcomer};
use crate::util::error::{Problems, problem};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::Deadline;
use crate::util::{progress, say};

/// The names of the files in an errand's folder.
const CHECK_FILE: &str = "check.json";
const KUBECONFIG_FILE: &str = "kubeconfig";

pub struct HostInstaller<'a> {
    pub machines: &'a Machines,
    pub assets: &'a Assets,
    asset_dir: &'a Path,
    pub provisions: &'a Provisions,
    /// Bounds each host's `start` or `join`.
    pub timeout: Span,
    /// The SSH targets of the machines that this run has prepared.
    prepared: RefCell<BTreeSet<String>>,
    /// The mirror and the checksums that the cluster has from earlier runs.
    pub remembered: RefCell<Supply>,
}

impl<'a> HostInstaller<'a> {
    pub fn new(
        machines: &'a Machines,
        assets: &'a Assets,
        asset_dir: &'a Path,
        provisions: &'a Provisions,
        timeout: Span,
    ) -> Self {
        Self {
            machines,
            assets,
            asset_dir,
            provisions,
            timeout,
            prepared: RefCell::default(),
            remembered: RefCell::default(),
        }
    }

    /// Runs every machine's preflight checks at once, and changes none.
    pub async fn check(&self, newcomers: &[Newcomer], founder: Option<&Newcomer>) -> Result<()> {
        let architectures: BTreeSet<_> = newcomers.iter().map(|new| &new.architecture).collect();
        Problems::all(architectures.iter().map(|it| self.machines.binary_for(it)))?;
        for architecture in architectures {
            self.provisions.verify(self.assets, architecture).await?;
        }
        let check = async |new: &Newcomer| {
            let node = self.ready(new, Some(new) == founder, Readying::Nothing).await;
            say::step_of(
                &new.listed.ssh,
                if node.is_ok() { "its checks have passed" } else { "its checks have failed" },
            );
            node
        };
        let nodes = Problems::all(join_all(newcomers.iter().map(check)).await);
        progress::end();
        let mut owners = BTreeMap::new();
        let own_address = |(new, node): (&Newcomer, LocalNode)| match owners
            .insert(node.address, new.listed.ssh.clone())
        {
            Some(other) => Err(
                problem!("{other} and {} both have the address {}", new.listed.ssh, node.address; "give each a `node-ip` of its own"),
            ),
            None => Ok(()),
        };
        Problems::all(newcomers.iter().zip(nodes?).map(own_address)).map(drop)
    }

    /// Checks a machine, goes on as `then` says, and returns its name and addresses.
    pub async fn ready(
        &self,
        new: &Newcomer,
        is_founder: bool,
        then: Readying,
    ) -> Result<LocalNode> {
        let Self { machines, assets, .. } = self;
        let ssh = &new.listed.ssh;
        machines.send_binary(ssh, &new.architecture).await?;
        let etcd = assets.etcd()?.filter(|_| new.listed.on_control_plane());
        let check = HostCheck {
            revision: RevisionData {
                supply: self.remembered.borrow().clone().overlaid(&assets.downloads.supply),
                ..RevisionData::from_assets(assets, &Specs::from_assets(assets)?)?.public()
            },
            version: assets.facts.version.clone(),
            pool: new.listed.pool().into(),
            etcd_data: etcd.as_ref().map(etcd::pod::data_dir),
            is_founder,
            then,
        };
        let files = Tree::from([(CHECK_FILE.into(), serde_json::to_vec(&check)?)]);
        let mut node = Vec::new();
        machines
            .run(ssh, &Errand { files, ..self.errand(new, &["check-host", CHECK_FILE]) }, &mut node)
            .await?;
        Ok(serde_json::from_slice(&node)?)
    }

    async fn prepare(&self, new: &Newcomer, is_founder: bool) -> Result<()> {
        if !self.prepared.borrow().contains(&new.listed.ssh) {
            if let Some(site) = &self.provisions.site {
                self.machines
                    .send_site(&new.listed.ssh, site, &self.provisions.releases(self.assets))
                    .await?;
            }
            self.ready(new, is_founder, Readying::Prepare).await?;
            self.prepared.borrow_mut().insert(new.listed.ssh.clone());
            say::step_of(&new.listed.ssh, "it is prepared");
        }
        Ok(())
    }

    pub async fn prepare_all(&self, newcomers: impl IntoIterator<Item = &Newcomer>) -> Result<()> {
        let each = newcomers.into_iter().map(|new| self.prepare(new, false));
        Problems::all(join_all(each).await).map(drop)
    }

    /// Nothing is sent unless every member can be logged in to, and the file is whole for each.
    pub async fn deliver(&self, deliveries: &[Delivery]) -> Result<()> {
        let Some(site) = &self.provisions.site else { return Ok(()) };
        let surveys =
            self.machines.survey_all(deliveries.iter().map(|it| &*it.ssh).collect()).await;
        for survey in Problems::all(surveys.into_values())? {
            self.provisions.verify(self.assets, &survey.architecture).await?;
        }
        let sent = join_all(
            deliveries.iter().map(|it| self.machines.send_site(&it.ssh, site, &it.releases)),
        )
        .await;
        progress::end();
        Problems::all(sent).map(drop)
    }

    pub async fn start(&self, founder: &Newcomer) -> Result<()> {
        self.prepare(founder, true).await?;
        let start = self.errand(founder, &["start", "--timeout", &self.timeout.to_string()]);
        self.machines
            .run(
                &founder.listed.ssh,
                &Errand { files: self.assets_for_host()?, ..start },
                &mut io::sink(),
            )
            .await?;
        say::step_of(&founder.listed.ssh, "the cluster is up");
        Ok(())
    }

    /// All join at once, and a failure stops no other. Control-plane hosts take turns only at etcd.
    pub async fn join(
        &self,
        client: &Client,
        newcomers: &[&Newcomer],
        lock_holder: Option<&str>,
    ) -> Result<()> {
        let spec = &Revision::require(client).await?.spec;
        let (planes, workers): (Vec<&Newcomer>, Vec<_>) =
            newcomers.iter().partition(|new| new.listed.on_control_plane());
        let one = async |new: &Newcomer| {
            match new.listed.on_control_plane() {
                true => self.join_control_plane(client, new, lock_holder).await?,
                false => self.join_worker(client, new, spec).await?,
            }
            self.welcome(client, new, spec).await
        };
        let each = async |hosts: &[&Newcomer]| {
            Problems::all(join_all(hosts.iter().map(|new| one(new))).await).map(drop)
        };
        // Unless all are prepared, etcd could be left with an even number of voters.
        let planes = async {
            self.prepare_all(planes.iter().copied()).await?;
            each(&planes).await
        };
        let (planes, workers) = tokio::join!(planes, each(&workers));
        Problems::all([planes, workers]).map(drop)
    }

    async fn join_control_plane(
        &self,
        client: &Client,
        new: &Newcomer,
        lock_holder: Option<&str>,
    ) -> Result<()> {
        let servers = join(Revision::require(client).await?.spec.join_servers()?, ",");
        let join = self.errand(
            new,
            &[
                "join",
                "--control-plane",
                "--server",
                &servers,
                "--timeout",
                &self.timeout.to_string(),
            ],
        );
        let errand = Errand {
            files: self.assets_for_host()?,
            lock_holder: lock_holder.map(String::from),
            ..join
        };
        self.machines.run(&new.listed.ssh, &errand, &mut io::sink()).await
    }

    /// Each worker gets a token of its own, which is deleted once it is used.
    async fn join_worker(
        &self,
        client: &Client,
        new: &Newcomer,
        spec: &RevisionSpec,
    ) -> Result<()> {
        self.prepare(new, false).await?;
        let description = format!("Made by bootkube apply, for {}", new.name);
        let ttl = Span(2 * self.timeout.0);
        let invitation =
            Invitation::create(client, spec, new.listed.pool(), ttl, &description).await?;
        let join = self.errand(
            new,
            &["join", "--kubeconfig", KUBECONFIG_FILE, "--timeout", &self.timeout.to_string()],
        );
        let files = Tree::from([(KUBECONFIG_FILE.into(), invitation.kubeconfig.into())]);
        let joined =
            self.machines.run(&new.listed.ssh, &Errand { files, ..join }, &mut io::sink()).await;
        // If this fails, the token expires.
        let _ = Invitation::delete(client, &invitation.id).await;
        joined
    }

    /// Records a new host, and waits until pods can run on it. Only our own network is sure to be there yet.
    async fn welcome(&self, client: &Client, new: &Newcomer, spec: &RevisionSpec) -> Result<()> {
        let Newcomer { listed, name, .. } = new;
        let enrolment = Enrolment {
            name: name.clone(),
            ssh: Some(listed.ssh.clone()),
            pool: listed.pool().into(),
        };
        let is_ready = async || {
            members::enrol(client, &enrolment).await?;
            pools::settle(client, name, &spec.revision).await?;
            let node = Api::<Node>::all(client.clone()).get(name).await?;
            ensure!(node::is_ready(&node) || !spec.revision.network.cni_plugins, "it is not Ready");
            Ok(())
        };
        Deadline::after(self.timeout).gently(&format!("node {name}"), is_ready).await?;
        say::step_of(&listed.ssh, format_args!("it has joined as {name}"));
        Ok(())
    }

    /// `command`, with the flags that say what the machine is and where it finds its programs.
    fn errand(&self, new: &Newcomer, command: &[&str]) -> Errand {
        let flags = [("node-name", &new.name)]
            .into_iter()
            .chain(new.listed.node_ip.iter().map(|address| ("node-ip", address)));
        let mut errand = Errand::of(command.iter().chain(&["--prepare-host"]));
        errand.arguments.extend(flags.map(|(flag, value)| format!("--{flag}={value}")));
        errand.arguments.extend(Sources::flags(&self.provisions.supply));
        errand
    }

    /// Read anew, as thousands of manifests would otherwise be kept in memory twice.
    fn assets_for_host(&self) -> Result<Tree> {
        let mut tree = assets::read_files(self.asset_dir)?;
        tree.retain(|path, _| path != asset::HOSTS);
        Ok(files::nested(asset::USUAL_DIR, tree).collect())
    }
}
