//! Which proxy leads to a server, by kubectl's rules.

use anyhow::Result;
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

use crate::util::error::problem;
use crate::util::text;

/// Loopback is never proxied: the proxy would reach its own.
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// The kubeconfig's `proxy-url` wins over the environment.
pub fn choose(own: Option<&str>, server: &Uri) -> Result<Option<Uri>> {
    let name = if server.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let (source, proxy) = match (own, variable(name)) {
        (Some(own), _) => ("the kubeconfig's proxy-url", own.to_owned()),
        (None, Some(proxy)) if !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()) => {
            (name, proxy)
        }
        _ => return Ok(None),
    };
    // The URL may hold a password, so the error does not quote it.
    let proxy = proxy.trim().parse().map_err(
        |_| problem!("{source} is not a URL"; "write it as http://HOST:PORT or socks5://HOST:PORT"),
    )?;
    Ok(Some(proxy))
}

fn variable(name: &str) -> Option<String> {
    let read = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    read(name).or_else(|| read(&name.to_lowercase()))
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let usual_port = if server.scheme_str() == Some("https") { 443 } else { 80 };
    let port = format!(":{}", server.port_u16().unwrap_or(usual_port));
    // The matcher knows neither ports nor `*.`, and its `*` leaves addresses out.
    let entries = no_proxy.split(',').map(|entry| match entry.trim() {
        "*" => "*,0.0.0.0/0,::/0",
        entry => entry.trim_end_matches(&port).trim_matches(['*', '[', ']']),
    });
    let exempt = text::join(entries.chain([LOOPBACK]), ",");
    Matcher::builder().all("proxy").no(exempt).build().intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_and_what_no_proxy_lists_are_reached_directly() {
        for (server, no_proxy, expected) in [
            ("127.0.0.1:6443", "", true),
            ("[::1]:6443", "", true),
            ("localhost:6443", "", true),
            ("192.0.2.1:6443", "", false),
            ("192.0.2.1:6443", "*", true),
            ("192.0.2.1:6443", ",a b,<local>, 192.0.2.0/24,", true),
            ("192.0.2.1:6443", "192.0.2.1:6443", true),
            ("192.0.2.1:6443", "192.0.2.1:443", false),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("[2001:db8::1]:6443", "2001:db8::/32", true),
            ("api.example.test", "example.test", true),
            ("api.example.test", "*.EXAMPLE.test:443", true),
            ("api.example.test", "ample.test", false),
        ] {
            let url = format!("https://{server}").parse().unwrap();
            assert_eq!(is_exempt(&url, no_proxy), expected, "{server} with {no_proxy}");
        }
    }
}
