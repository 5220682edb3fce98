//! Renders the config file's charts to the files of `charts/`.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::apis::Apis;
use super::archive::Archive;
use super::helm::Helm;
use super::hook::Hook;
use super::{ARCHIVE, CRDS, ChartOrigin, HOOKS, OBJECTS, ORIGIN, Release, overrides, path, values};
use crate::config::{ChartSetting, Cluster};
use crate::k8s::manifest::Manifest;
use crate::util::error::Hint;
use crate::util::files::Tree;
use crate::util::text::sha256;
use crate::util::{say, yaml};

/// `present` holds the origins of an earlier render.
pub fn render(cluster: &Cluster, present: &Tree) -> Result<Tree> {
    let charts = &cluster.settings.charts;
    ChartSetting::check_all(charts)?;
    let mut tree = Tree::new();
    let mut apis = Apis::built_in();
    for (order, chart) in charts.iter().enumerate() {
        let earlier = ChartOrigin::read(present, &chart.name).ok();
        let mut release = template(chart, cluster, &mut apis, earlier)
            .with_context(|| format!("release {}", chart.name))?;
        release.origin.order = order;
        apis.define(release.manifests());
        override_pods(chart, &mut release);
        tree.extend(files(&release)?);
    }
    Ok(tree)
}

fn template(
    chart: &ChartSetting,
    cluster: &Cluster,
    apis: &mut Apis,
    earlier: Option<ChartOrigin>,
) -> Result<Release> {
    let helm = Helm::new(chart)?;
    let values = values::of(chart, cluster)?;
    let packed = helm.fetch()?;
    let metadata = helm.metadata(&packed)?;
    let archive = Archive::read(&packed).hint("pack the chart again with `helm package`")?;
    apis.define(&archive.crds()?);
    let mut flags: Vec<_> = apis.flags().collect();
    flags.push(format!("--kube-version={}", cluster.version));

    // Charts generate passwords and certificates, which must not change unless an input does.
    let inputs = json!([archive.digest(), chart.namespace, values, flags]);
    let digest = |output: &str| sha256(format!("{inputs}{output}"));
    let output = match earlier.filter(|origin| origin.digest == digest(&origin.output)) {
        Some(earlier) => earlier.output,
        None => helm.template(&packed, &values, &flags)?,
    };
    let documents = documents(&output)?;

    // Only Helm knows which subcharts are enabled. It prints their `crds/` first, with no end marker.
    flags.push("--include-crds".into());
    let mut crds = self::documents(&helm.template(&packed, &values, &flags)?)?;
    crds.truncate(crds.len().saturating_sub(documents.len()));

    let (hooks, objects) = documents.into_iter().partition(Hook::is_hook);
    let manifests = |file, documents| {
        let mut manifests = Manifest::of(&path(&chart.name, file), documents)?;
        manifests.iter_mut().for_each(|manifest| manifest.default_namespace(&chart.namespace));
        anyhow::Ok(manifests)
    };
    Ok(Release {
        name: chart.name.clone(),
        crds: manifests(CRDS, crds)?,
        objects: manifests(OBJECTS, objects)?,
        hooks: manifests(HOOKS, hooks)?,
        archive: Some(archive.pack()?),
        origin: ChartOrigin {
            order: 0,
            namespace: chart.namespace.clone(),
            digest: digest(&output),
            chart: archive.record(metadata)?,
            values,
            output,
        },
    })
}

fn documents(output: &str) -> Result<Vec<Value>> {
    yaml::generated_documents(output.as_bytes()).context("in the output of `helm template`")
}

fn override_pods(chart: &ChartSetting, release: &mut Release) {
    for hook in &mut release.hooks {
        overrides::apply(chart, hook);
    }
    for object in &mut release.objects {
        for key in overrides::apply(chart, object) {
            say::warning(format_args!(
                "`helm upgrade` will undo `{key}` on {object}, as the chart sets that field too; set it in the values to keep it"
            ));
        }
    }
}

fn files(release: &Release) -> Result<Tree> {
    let origin = serde_json::to_string_pretty(&release.origin)? + "\n";
    let mut tree = Tree::from([(path(&release.name, ORIGIN), origin.into())]);
    tree.insert(path(&release.name, ARCHIVE), release.archive()?.into());
    for (file, manifests) in
        [(CRDS, &release.crds), (OBJECTS, &release.objects), (HOOKS, &release.hooks)]
    {
        let text = yaml::to_documents(manifests.iter().map(|manifest| &manifest.object))?;
        tree.insert(path(&release.name, file), text.into());
    }
    Ok(tree)
}
