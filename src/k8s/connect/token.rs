//! A user's bearer token. The kube crate would send a trailing newline with it, or panic on one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};
use kube::config::AuthInfo;

use crate::util::error::{Hint, refuse};
use crate::util::{files, text};

/// A file whose token may be replaced while we run, as a pod's is.
#[derive(Clone)]
pub struct TokenFile(Option<PathBuf>);

impl TokenFile {
    /// Takes the token file out of `user`, and leaves the trimmed token there instead.
    pub fn take_from(user: &mut AuthInfo) -> Result<Self> {
        let path = user.token_file.take().map(PathBuf::from);
        let inline = serde_json::to_value(&user)?["token"].as_str().map(clean);
        let token = inline.or_else(|| path.as_deref().map(read)).transpose()?;
        user.token = token.map(Into::into);
        // A pipe can be read only once.
        Ok(Self(path.filter(|path| path.is_file())))
    }

    /// While the file cannot be read, the request keeps the first token.
    pub fn sign<B>(&self, mut request: Request<B>) -> Request<B> {
        let token = self.0.as_deref().and_then(|path| read(path).ok());
        if let Some(Ok(mut header)) =
            token.map(|token| HeaderValue::try_from(format!("Bearer {token}")))
        {
            header.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, header);
        }
        request
    }
}

fn read(path: &Path) -> Result<String> {
    let bytes = files::read(path).hint("correct the kubeconfig's tokenFile")?;
    text::decode(&bytes).and_then(|token| clean(&token)).with_context(|| path.display().to_string())
}

fn clean(token: &str) -> Result<String> {
    let token = token.trim();
    if token.is_empty() || token.contains(char::is_control) {
        refuse!("the token is empty, or more than one line"; "give the token alone, on one line");
    }
    Ok(token.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_is_replaced_in_its_file_is_sent_from_then_on() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "first\n").unwrap();
        let token_file = Some(file.path().display().to_string());
        let token = TokenFile::take_from(&mut AuthInfo { token_file, ..<_>::default() }).unwrap();
        std::fs::write(&file, "second\r\n").unwrap();
        assert_eq!(token.sign(Request::new(())).headers()[AUTHORIZATION], "Bearer second");
    }
}
