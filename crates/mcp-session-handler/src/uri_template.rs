//! Reads a URI as an expansion of a template. RFC 6570 defines only the other direction, so this takes the two
//! kinds of expression whose reading is plain. It never backtracks, so its time is linear in the URI's length.

use serde_json::{Map, Value};

#[derive(Clone, Debug)]
pub(crate) struct UriTemplate {
    prefix: String,
    variables: Vec<Variable>,
}

#[derive(Clone, Debug)]
struct Variable {
    name: String,
    /// Whether it is `{+name}`, whose value may hold reserved characters such as `/`.
    allows_reserved: bool,
    /// The text up to the next variable, or to the template's end.
    suffix: String,
}

impl UriTemplate {
    pub(crate) fn parse(template: &str) -> Result<Self, &'static str> {
        let mut pieces = template.split('{');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let mut variables: Vec<Variable> = Vec::new();
        for piece in pieces {
            if variables.last().is_some_and(|last| last.suffix.is_empty()) {
                return Err("two variables have nothing between them");
            }
            let (expression, suffix) = piece.split_once('}').ok_or("a `{` has no `}`")?;
            let name = expression.strip_prefix('+').unwrap_or(expression);
            let is_in_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
            if name.is_empty() || !name.bytes().all(is_in_name) {
                return Err("an expression must be `{name}` or `{+name}`");
            }
            variables.push(Variable {
                name: name.to_owned(),
                allows_reserved: expression.starts_with('+'),
                suffix: suffix.to_owned(),
            });
        }
        Ok(Self { prefix, variables })
    }

    /// `None` if `uri` does not fit.
    pub(crate) fn variables_in(&self, uri: &str) -> Option<Map<String, Value>> {
        let mut rest = uri.strip_prefix(&self.prefix)?;
        let mut values = Map::new();
        for (index, variable) in self.variables.iter().enumerate() {
            let is_last = index + 1 == self.variables.len();
            let (written, after) = if is_last {
                (rest.strip_suffix(&variable.suffix)?, "")
            } else {
                rest.split_once(&variable.suffix)?
            };
            values.insert(variable.name.clone(), variable.read(written)?.into());
            rest = after;
        }
        rest.is_empty().then_some(values)
    }
}

impl Variable {
    fn read(&self, written: &str) -> Option<String> {
        if written.is_empty() || (!self.allows_reserved && written.contains(['/', '?', '#'])) {
            return None;
        }
        let value = percent_decode(written)?;
        // Many handlers join the value to a folder, which `..` would lead out of.
        let climbs = value.split(['/', '\\']).any(|part| part == "..");
        (!climbs).then_some(value)
    }
}

/// A `%` that starts no escape stands for itself. `None` if the bytes are not UTF-8.
fn percent_decode(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        match piece.split_at_checked(2) {
            Some((digits, rest)) if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                bytes.push(u8::from_str_radix(digits, 16).ok()?);
                bytes.extend(rest.bytes());
            }
            _ => {
                bytes.push(b'%');
                bytes.extend(piece.bytes());
            }
        }
    }
    String::from_utf8(bytes).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_uri_gives_its_variables_or_does_not_fit() {
        let no_fit = Value::Null;
        for (template, uri, expected) in [
            ("n://{a}/{b}", "n://x/y", &json!({ "a": "x", "b": "y" })),
            ("n://{a}", "n://caf%C3%a9%2f1", &json!({ "a": "café/1" })),
            ("n://{a}", "n://100%é%+1%", &json!({ "a": "100%é%+1%" })),
            ("n://{a}.md", "n://x.md.md", &json!({ "a": "x.md" })),
            ("n://{+a}", "n://x/y..z?q", &json!({ "a": "x/y..z?q" })),
            ("n://fixed", "n://fixed", &json!({})),
            ("n://fixed", "n://fixed/more", &no_fit),
            ("n://{a}/{b}", "n://x/y/z", &no_fit),
            ("n://{a}/{b}", "n://x/", &no_fit),
            ("n://{a}", "m://x", &no_fit),
            ("n://{a}", "n://%ff", &no_fit),
            ("n://{a}", "n://%2e%2E%2Fx", &no_fit),
            ("n://{+a}", "n://x\\..\\y", &no_fit),
        ] {
            let found = UriTemplate::parse(template).unwrap().variables_in(uri);
            assert_eq!(&json!(found), expected, "{template} {uri}");
        }
    }

    #[test]
    fn a_template_that_cannot_be_read_back_is_refused() {
        for template in ["n://{a", "n://{}", "n://{a}{b}", "n://x{?q}", "n://{a,b}"] {
            assert!(UriTemplate::parse(template).is_err(), "{template}");
        }
    }
}
