//! Helm's hooks: what their annotations say, and when one is done.

use serde_json::Value;

use crate::k8s::manifest::Manifest;

pub const PRE_INSTALL: &str = "pre-install";
pub const POST_INSTALL: &str = "post-install";
pub const PRE_UPGRADE: &str = "pre-upgrade";
pub const POST_UPGRADE: &str = "post-upgrade";

#[derive(Clone, Copy)]
pub struct Hook<'a>(pub &'a Manifest);

#[derive(Debug, PartialEq)]
pub enum HookState {
    Running,
    Succeeded,
    Failed,
}

impl<'a> Hook<'a> {
    pub fn is_hook(object: &Value) -> bool {
        object["metadata"]["annotations"]["helm.sh/hook"].is_string()
    }

    /// The hooks of one event, in Helm's order: by weight, then by name, then as rendered.
    pub fn of_event(hooks: &'a [Manifest], event: &str) -> Vec<Self> {
        let mut hooks: Vec<_> = hooks.iter().map(Self).collect();
        hooks.retain(|hook| hook.events().iter().any(|name| name == event));
        hooks.sort_by_key(|hook| (hook.weight(), hook.0.name()));
        hooks
    }

    pub fn events(self) -> Vec<String> {
        // Helm 2's name for `test` is still honoured.
        self.words("helm.sh/hook").iter().map(|word| word.replace("test-success", "test")).collect()
    }

    pub fn weight(self) -> i64 {
        self.words("helm.sh/hook-weight").concat().parse().unwrap_or(0)
    }

    pub fn delete_policies(self) -> Vec<String> {
        self.words("helm.sh/hook-delete-policy")
    }

    /// Whether Helm waits for this hook to finish. Any other hook is done once it exists.
    pub fn runs(self) -> bool {
        matches!((self.0.group(), self.0.kind()), ("batch", "Job") | ("", "Pod"))
    }

    fn words(self, annotation: &str) -> Vec<String> {
        let text = self.0.object["metadata"]["annotations"][annotation].as_str();
        let words = text.into_iter().flat_map(|list| list.split(','));
        words.map(|word| word.trim().to_lowercase()).collect()
    }
}

impl HookState {
    /// The state of a Job or a Pod in the cluster.
    pub fn of(live: &Value) -> Self {
        let status = &live["status"];
        let holds = |condition: &str| {
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            conditions.any(|found| found["type"] == condition && found["status"] == "True")
        };
        if status["phase"] == "Succeeded" || holds("Complete") {
            Self::Succeeded
        } else if status["phase"] == "Failed" || holds("Failed") {
            Self::Failed
        } else {
            Self::Running
        }
    }
}
