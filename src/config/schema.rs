//! The config file's JSON Schema, which editors use to complete and check it.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};

use super::Settings;

pub fn of_config() -> Value {
    // Draft 7 is the newest that most editors support in full.
    let generator =
        SchemaSettings::draft07().with_transform(RecursiveTransform(allow_what_is_read));
    let mut schema = generator.into_generator().into_root_schema_for::<Settings>().to_value();
    schema["title"] = "The config file of `bootkube render`".into();
    let keys = schema["properties"].as_object_mut().into_iter().flat_map(|keys| keys.values_mut());
    for list_of_texts in keys.filter(|key| key["items"]["type"].is_array()) {
        list_of_texts["type"] = json!(["array", "string", "number", "null"]);
    }
    schema
}

/// A number is read as text, as in `token-ttl: 0`, and a list whose items are commented out is null.
fn allow_what_is_read(schema: &mut Schema) {
    let is_choice = schema.get("enum").is_some();
    let is_struct = schema.get("properties").is_some();
    let Some(types) = schema.get_mut("type").filter(|_| !is_choice && !is_struct) else { return };
    match types.as_str() {
        Some("string") => *types = json!(["string", "number"]),
        Some(container @ ("array" | "object")) => *types = json!([container, "null"]),
        None if *types == json!(["string", "null"]) => *types = json!(["string", "number", "null"]),
        _ => {}
    }
}
