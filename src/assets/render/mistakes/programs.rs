//! What the rendered files run as each program, and how well the tables know that build.

use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::table::{Known, NameTable};
use crate::config::flags::{API_SERVER, ETCD, KUBELET};
use crate::config::releases::REGISTRY;
use crate::config::{Cluster, image_numbers};
use crate::k8s::manifest::Manifest;
use crate::k8s::pod::main_container;
use crate::util::files::Tree;
use crate::util::layout::asset;

pub struct ProgramBuild<'a> {
    cluster: &'a Cluster,
    /// The program whose image says which build this is.
    program: &'static str,
    /// `None` if that program is not rendered, or its pod is malformed.
    container: Option<Container>,
}

impl<'a> ProgramBuild<'a> {
    /// The kubelet has no image, so it is taken to be of the API server's build.
    pub fn of(cluster: &'a Cluster, tree: &Tree, program: &'static str) -> Self {
        let program = if program == KUBELET { API_SERVER } else { program };
        Self { cluster, program, container: container(tree, program) }
    }

    pub fn known_by(&self, table: &'static NameTable) -> Known {
        let Self { cluster, program, .. } = self;
        let version = &cluster.version;
        let rendered = match *program {
            ETCD => cluster.image(REGISTRY, version.release().etcd),
            _ => cluster.image(REGISTRY, &format!("{program}:{}", version.tag())),
        };
        let image = self.container.as_ref().and_then(|container| container.image.as_ref());
        let image = image.unwrap_or(&rendered);
        // A vendor's tag may have numbers of its own.
        let [major, minor, _] = image_numbers(&rendered).unwrap_or_default();
        let tagged = image_numbers(image).filter(|numbers| numbers[0] == major);
        let mut known = table.of([major, tagged.map_or(minor, |numbers| numbers[1])]);
        if *image != rendered {
            known.doubt = Some(format!("a patch changes the image of {program}"));
        } else if *program != ETCD && version.has_suffix() {
            known.doubt = Some(format!("{version} is not an upstream release"));
        }
        known
    }

    /// The words after the program's name, so not those of a wrapper or inside a script.
    pub fn arguments(&self) -> impl Iterator<Item = &str> {
        let lists = self.container.iter().flat_map(|main| main.command.iter().chain(&main.args));
        let words = lists.flatten().map(String::as_str);
        words.skip_while(|word| word.rsplit('/').next() != Some(self.program)).skip(1)
    }
}

pub fn file_of(program: &str) -> String {
    let folder = if program == ETCD { asset::STATIC_MANIFESTS } else { asset::MANIFESTS };
    format!("{folder}/{program}.yaml")
}

fn container(tree: &Tree, program: &str) -> Option<Container> {
    let file = file_of(program);
    let manifests = Manifest::parse(&file, tree.get(&file)?).ok()?;
    let pod = manifests.iter().find_map(Manifest::pod_spec)?;
    main_container(&serde_json::from_value::<PodSpec>(pod.clone()).ok()?, program).cloned()
}
