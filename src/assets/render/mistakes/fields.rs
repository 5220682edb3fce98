//! Compares an object, or a part of one, with the shape that the table gives its kind.
//!
//! A shape is `[]SHAPE` for a list, `{}SHAPE` for a mapping with any keys, the name of a section, `any`,
//! or scalars such as `text|integer`.

use serde_json::Value;

use super::table::Known;
use crate::assets::render::merge;
use crate::k8s::manifest::Manifest;
use crate::util::text::{self, leading_name};

/// An unknown field, or a value of the wrong type. The texts never quote a value, which may be a secret.
pub struct Misfit {
    /// Keys and item numbers, from the object's root.
    pub path: Vec<String>,
    pub is_unknown: bool,
    pub cause: String,
    pub hint: String,
}

/// The misfits of `value`, if it stood at `path` in an object like `object`. None for a kind that the table lacks.
pub fn misfits(known: &Known, object: &Manifest, path: &[String], value: &Value) -> Vec<Misfit> {
    let group = object.group().split('.').next().filter(|label| !label.is_empty());
    let version = object.api_version().rsplit('/').next().unwrap_or_default();
    let section = format!("{}/{version}.{}", group.unwrap_or("core"), object.kind());
    let mut walk = FieldWalk { known, kind: object.kind(), path: Vec::new(), misfits: Vec::new() };
    if object.is_built_in()
        && known.has_section(&section)
        && let Some(shape) =
            path.iter().try_fold(section.as_str(), |shape, step| walk.enter(shape, step))
    {
        walk.check(shape, value);
    }
    walk.misfits
}

struct FieldWalk<'a> {
    known: &'a Known,
    kind: &'a str,
    path: Vec<String>,
    misfits: Vec<Misfit>,
}

impl FieldWalk<'_> {
    fn check(&mut self, shape: &str, value: &Value) {
        // Null removes a field, and a directive of a strategic merge may stand for a value of any shape.
        if shape == "any" || value.is_null() || merge::deletes(value) || merge::is_marker(value) {
            return;
        }
        if !fits(shape, value) {
            return self.wrong_type(shape, value);
        }
        for (step, part) in parts(value).filter(|(step, _)| step != merge::DIRECTIVE) {
            if let Some(shape) = self.enter(shape, &step) {
                self.check(shape, part);
            }
            self.path.pop();
        }
    }

    /// Adds `step` to the path, and returns the shape of what is there.
    fn enter<'s>(&mut self, shape: &'s str, step: &str) -> Option<&'s str> {
        self.path.push(step.to_owned());
        if let Some(inner) = shape.strip_prefix("[]").or(shape.strip_prefix("{}")) {
            return Some(inner);
        }
        let section = Some(shape).filter(|shape| shape.contains('/'))?;
        let inner = self.known.shape(section, step);
        if inner.is_none() {
            self.unknown_field(section, step);
        }
        inner
    }

    fn unknown_field(&mut self, section: &str, key: &str) {
        let release = text::join(self.known.release, ".");
        let cause =
            format!("{} has no field `{}` in Kubernetes {release}", self.kind, self.field());
        let hint = match leading_name(key) {
            name if name != key => "put a colon and a space between a key and its value".into(),
            name => self
                .known
                .advice(section, name)
                .unwrap_or("remove it, or check its indentation".into()),
        };
        self.misfits.push(Misfit { path: self.path.clone(), is_unknown: true, cause, hint });
    }

    fn wrong_type(&mut self, shape: &str, value: &Value) {
        let wanted = in_words(shape);
        let given = match value {
            Value::String(_) => "text",
            Value::Number(_) => "number",
            Value::Bool(_) => "boolean",
            Value::Array(_) => "[]",
            _ => "{}",
        };
        let cause = format!(
            "`{}` of {} must be {wanted}, not {}",
            self.field(),
            self.kind,
            in_words(given)
        );
        let unquoted = value.as_str().and_then(|text| serde_json::from_str(text).ok());
        let hint = match value {
            _ if shape.starts_with("[]") => {
                "start each item with `- `, or put the items in [ ]".into()
            }
            _ if shape.starts_with("duration") => "write it like 30s or 1h15m".into(),
            Value::Number(_) | Value::Bool(_) if shape == "text" => "put it in quotes".into(),
            _ if unquoted.is_some_and(|bare| fits(shape, &bare)) => "remove the quotes".into(),
            _ => format!("give {wanted}"),
        };
        self.misfits.push(Misfit { path: self.path.clone(), is_unknown: false, cause, hint });
    }

    /// The path, as in `spec.containers[0].image`.
    fn field(&self) -> String {
        let steps =
            self.path.iter().map(|step| match step == "-" || step.parse::<usize>().is_ok() {
                true => format!("[{step}]"),
                false => format!(".{}", leading_name(step)),
            });
        steps.collect::<String>().trim_start_matches('.').to_owned()
    }
}

/// A mapping's values with their keys, or a list's items with their numbers.
pub fn parts(value: &Value) -> impl Iterator<Item = (String, &Value)> {
    let fields = value.as_object().into_iter().flatten().map(|(key, part)| (key.clone(), part));
    let items = value.as_array().into_iter().flatten().enumerate();
    fields.chain(items.map(|(number, item)| (number.to_string(), item)))
}

fn fits(shape: &str, value: &Value) -> bool {
    match shape {
        "text" | "duration" => value.is_string(),
        "boolean" => value.is_boolean(),
        "number" => value.is_number(),
        // Kubernetes reads 200.0 as 200.
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        _ if shape.starts_with("[]") => value.is_array(),
        _ if shape.starts_with("{}") || shape.contains('/') => value.is_object(),
        _ => {
            shape.split_once('|').is_some_and(|(one, other)| fits(one, value) || fits(other, value))
        }
    }
}

fn in_words(shape: &str) -> &'static str {
    match shape {
        "text" => "text",
        "duration" | "duration|integer" => "a duration",
        "boolean" => "true or false",
        "number" => "a number",
        "integer" => "a whole number",
        "text|number" => "a quantity",
        "text|integer" => "text or a whole number",
        _ if shape.starts_with("[]") => "a list",
        _ => "a mapping",
    }
}
