//! Image registries: their mirrors, their CAs, and the logins for them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::images::{registry_name, server_of};
use super::mirror::web_url;
use super::settings::comma_list;
use crate::util::error::refuse;
use crate::util::text::sha256;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RegistrySetting {
    /// Pull from these instead, in order: https://HOST, or https://HOST/v2/PREFIX
    #[serde(deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("type" = ["array", "string", "null"]))]
    pub mirrors: Vec<String>,
    /// The certificate of the CA that signed this registry's
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<PathBuf>,
    /// A Docker config file with a login for this registry
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<PathBuf>,
}

/// By name. This holds no secret.
pub type Registries = BTreeMap<String, ImageRegistry>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageRegistry {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mirrors: Vec<String>,
    /// As PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    /// The [`Logins::mark`] of its login, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Logins {
    /// Keeps whoever sees a mark from guessing the password.
    pub salt: String,
    pub by_registry: BTreeMap<String, RegistryLogin>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RegistryLogin {
    pub username: String,
    pub password: String,
}

/// One place to pull a registry's images from.
pub struct PullSource {
    pub url: Url,
    /// The name under which its own CA and login are listed.
    pub registry: String,
    /// What comes before an image's repository, with a `/` at its end unless it is empty.
    pub prefix: String,
}

impl Logins {
    /// Changes whenever that login does, and gives none of it away.
    pub fn mark(&self, registry: &str) -> Option<String> {
        let RegistryLogin { username, password } = self.by_registry.get(registry)?;
        Some(sha256(format!("{} {registry} {username}:{password}", self.salt))[..16].into())
    }

    /// Whether these are the very logins that `registries` has marks of.
    pub fn are_of(&self, registries: &Registries) -> bool {
        registries.iter().all(|(name, registry)| registry.login == self.mark(name))
    }
}

impl fmt::Debug for Logins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(logins)")
    }
}

/// Names one set of logins. `None` if no registry has any.
pub fn logins_id(registries: &Registries) -> Option<String> {
    let marks: String = registries.values().flat_map(|registry| registry.login.clone()).collect();
    (!marks.is_empty()).then(|| sha256(marks)[..16].into())
}

/// Its mirrors or, if it has none, the registry itself.
pub fn sources(name: &str, registries: &Registries) -> Result<Vec<PullSource>> {
    match registries.get(name).map(|registry| &registry.mirrors[..]) {
        None | Some([]) => Ok(vec![PullSource::parse(&format!("https://{}", server_of(name)))?]),
        Some(mirrors) => mirrors.iter().map(|url| PullSource::parse(url)).collect(),
    }
}

pub fn check(name: &str, registries: &Registries) -> Result<()> {
    let parsed = Url::parse(&format!("https://{name}")).ok();
    let plain = parsed
        .as_ref()
        .filter(|url| url.path() == "/")
        .map(|url| &url[url::Position::BeforeHost..url::Position::AfterPort]);
    if plain != Some(name) || registry_name(name) != name || name.contains('*') {
        refuse!("a key of `registries` is not a registry's name"; "write HOST or HOST:PORT in lower case, as images name it, such as docker.io");
    }
    for source in sources(name, registries)? {
        let has_login = registries.get(&source.registry).is_some_and(|it| it.login.is_some());
        if has_login && source.url.scheme() == "http" {
            refuse!("the password for {} would be sent over http", source.registry; "use https");
        }
    }
    Ok(())
}

impl PullSource {
    fn parse(text: &str) -> Result<Self> {
        let url = web_url("a mirror", text)?;
        let path = format!("{}/", url.path().trim_end_matches('/'));
        let prefix = if path == "/" { Some("") } else { path.strip_prefix("/v2/") };
        let Some(prefix) = prefix.filter(|_| url.query().is_none() && url.fragment().is_none())
        else {
            refuse!("a mirror has a path that is not a registry's"; "write https://HOST, or https://HOST/v2/PREFIX if its images are under PREFIX");
        };
        let registry =
            registry_name(&url[url::Position::BeforeHost..url::Position::AfterPort]).into();
        Ok(Self { prefix: prefix.into(), registry, url })
    }
}
