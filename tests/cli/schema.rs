//! `bootkube schema`

use serde_json::{Value, json};

use crate::support::Sandbox;

fn schema() -> Value {
    serde_json::from_str(&Sandbox::new().run("schema").ok().stdout).unwrap()
}

#[test]
fn it_describes_each_flag_of_render_as_a_key() {
    let schema = schema();
    let help = Sandbox::new().run("render --help").ok().stdout;
    let flags =
        help.lines().filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next());
    let keys: Vec<_> =
        flags.filter(|&flag| flag != "config").chain(["patches", "charts"]).collect();
    assert!(keys.len() > 30, "{keys:?}");
    for key in keys {
        assert!(schema["properties"][key]["description"].is_string(), "{key}");
    }
    assert_eq!(schema["additionalProperties"], false);
    assert_eq!(schema["definitions"]["Patch"]["required"], json!(["kind", "patch"]));
    assert_eq!(schema["definitions"]["ProxyMode"]["enum"], json!(["iptables", "nftables", "none"]));
}

#[test]
fn it_allows_the_short_forms_that_render_reads() {
    let schema = schema();
    for (key, form) in [
        ("pod-cidr", "string"),
        ("pod-cidr", "array"),
        ("node-cidr-mask-size", "number"),
        ("token-ttl", "number"),
        ("patches", "null"),
    ] {
        let forms = schema["properties"][key]["type"].as_array().unwrap();
        assert!(forms.contains(&form.into()), "{key} may not be {form}");
    }
}
