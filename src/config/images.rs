//! The name of an image, as a container runtime spells it out.

use std::fmt;

use super::split_image;

const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq)]
pub struct ImageName {
    pub registry: String,
    pub repository: String,
    /// `:TAG` or `@DIGEST`. If a name has both, only the digest counts.
    pub suffix: String,
}

impl ImageName {
    pub fn parse(text: &str) -> Self {
        let (name, tag) = split_image(text);
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, repository) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        let registry = registry_name(registry);
        let library =
            if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        let digest = text.split_once('@').map(|(_, digest)| format!("@{digest}"));
        Self {
            registry: registry.into(),
            repository: format!("{library}{repository}"),
            suffix: digest.unwrap_or(format!(":{}", tag.unwrap_or("latest"))),
        }
    }
}

/// Docker Hub has three names.
pub fn registry_name(host: &str) -> &str {
    if ["index.docker.io", "registry-1.docker.io"].contains(&host) { DOCKER_HUB } else { host }
}

/// The host that serves a registry.
pub fn server_of(registry: &str) -> &str {
    if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}{}", self.registry, self.repository, self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_spelled_out() {
        for (short, whole) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("index.docker.io/team/app:1", "docker.io/team/app:1"),
            ("localhost/app", "localhost/app:latest"),
            ("images.test:5000/a/b:1@sha256:00", "images.test:5000/a/b@sha256:00"),
        ] {
            assert_eq!(ImageName::parse(short).to_string(), whole);
        }
    }
}
