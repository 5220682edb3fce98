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
    if let Some(it) = &volume.secret {
        uses.push(Use::new(
            Source::Secret,
            it.secret_name.as_deref().unwrap_or_default(),
            it.optional,
            it.items.clone(),
        ));
    }
    uses.extend(
        volume
            .config_map
            .iter()
            .map(|it| Use::new(Source::ConfigMap, &it.name, it.optional, it.items.clone())),
    );
    for part in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
        uses.extend(
            part.secret
                .iter()
                .map(|it| Use::new(Source::Secret, &it.name, it.optional, it.items.clone())),
        );
        uses.extend(
            part.config_map
                .iter()
                .map(|it| Use::new(Source::ConfigMap, &it.name, it.optional, it.items.clone())),
        );
    }
    uses
}

/// In the order in which a kubelet sets them: later ones win.
pub fn variables(container: &Container) -> Vec<Use> {
    let mut uses = Vec::new();
    for from in container.env_from.iter().flatten() {
        let secret =
            from.secret_ref.iter().map(|it| Use::new(Source::Secret, &it.name, it.optional, None));
        let config_map = from
            .config_map_ref
            .iter()
            .map(|it| Use::new(Source::ConfigMap, &it.name, it.optional, None));
        uses.extend(
            secret
                .chain(config_map)
                .map(|it| Use { prefix: from.prefix.clone().unwrap_or_default(), ..it }),
        );
    }
    for (variable, from) in
        container.env.iter().flatten().filter_map(|it| Some((&it.name, it.value_from.as_ref()?)))
    {
        let item = |key: &String| {
            Some(vec![KeyToPath { key: key.clone(), path: variable.clone(), mode: None }])
        };
        uses.extend(
            from.secret_key_ref
                .iter()
                .map(|it| Use::new(Source::Secret, &it.name, it.optional, item(&it.key))),
        );
        uses.extend(
            from.config_map_key_ref
                .iter()
                .map(|it| Use::new(Source::ConfigMap, &it.name, it.optional, item(&it.key))),
        );
    }
    uses
}
