//! Where a pod uses Secrets and ConfigMaps.

use k8s_openapi::api::core::v1::{Container, KeyToPath, Volume};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Secret,
    ConfigMap,
}

/// One use of an object: some of its keys, as files or as variables.
pub struct Use {
    pub source: Source,
    pub name: String,
    pub optional: bool,
    /// Each key with the path or the variable that it becomes. If there are none, all are used.
    pub items: Vec<KeyToPath>,
    /// What goes before each key when all are used.
    pub prefix: String,
}

impl Use {
    fn new(
        source: Source,
        name: &str,
        optional: Option<bool>,
        items: Option<Vec<KeyToPath>>,
    ) -> Self {
        let optional = optional.unwrap_or_default();
        let items = items.unwrap_or_default();
        Self { source, name: name.to_owned(), optional, items, prefix: String::new() }
    }
}

pub fn projections(volume: &Volume) -> Vec<Use> {
    let mut uses = Vec::new();
    if let Some(secret) = &volume.secret {
        let name = secret.secret_name.as_deref().unwrap_or_default();
        uses.push(Use::new(Source::Secret, name, secret.optional, secret.items.clone()));
    }
    if let Some(map) = &volume.config_map {
        uses.push(Use::new(Source::ConfigMap, &map.name, map.optional, map.items.clone()));
    }
    for part in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
        if let Some(secret) = &part.secret {
            let items = secret.items.clone();
            uses.push(Use::new(Source::Secret, &secret.name, secret.optional, items));
        }
        if let Some(map) = &part.config_map {
            uses.push(Use::new(Source::ConfigMap, &map.name, map.optional, map.items.clone()));
        }
    }
    uses
}

/// In the order in which a kubelet sets them: later ones win.
pub fn variables(container: &Container) -> Vec<Use> {
    let mut uses = Vec::new();
    for from in container.env_from.iter().flatten() {
        let prefixed = |used| Use { prefix: from.prefix.clone().unwrap_or_default(), ..used };
        if let Some(secret) = &from.secret_ref {
            uses.push(prefixed(Use::new(Source::Secret, &secret.name, secret.optional, None)));
        }
        if let Some(map) = &from.config_map_ref {
            uses.push(prefixed(Use::new(Source::ConfigMap, &map.name, map.optional, None)));
        }
    }
    for variable in container.env.iter().flatten() {
        let Some(from) = &variable.value_from else { continue };
        let item = |key: &String| {
            Some(vec![KeyToPath { key: key.clone(), path: variable.name.clone(), mode: None }])
        };
        if let Some(secret) = &from.secret_key_ref {
            uses.push(Use::new(Source::Secret, &secret.name, secret.optional, item(&secret.key)));
        }
        if let Some(map) = &from.config_map_key_ref {
            uses.push(Use::new(Source::ConfigMap, &map.name, map.optional, item(&map.key)));
        }
    }
    uses
}
