//! Authorizes a scrape: the caller must be allowed to get the API server's own `/metrics`.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde_json::json;
use tokio::time::Instant;

use crate::config::LOCAL;
use crate::host;
use crate::pki::https::Https;
use crate::pki::table::CA;
use crate::util::text;
use crate::util::wait::within;

const CACHE_TTL: Duration = Duration::from_secs(60);
/// How long an allowed token stays so while the API gives no answer, which is when metrics matter most.
const OUTAGE_CACHE_TTL: Duration = Duration::from_secs(3600);
const API_CALL_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Authorizer {
    api_port: u16,
    /// When each token, by its hash, was last allowed.
    allowed: Mutex<HashMap<String, Instant>>,
}

impl Authorizer {
    pub fn new(api_port: u16) -> Self {
        Self { api_port, allowed: Mutex::default() }
    }

    pub async fn judge(&self, headers: &HeaderMap) -> StatusCode {
        match headers.get(AUTHORIZATION) {
            Some(token) => self.recall(token, within(API_CALL_TIMEOUT, self.ask(token))).await,
            None => StatusCode::UNAUTHORIZED,
        }
    }

    async fn recall(
        &self,
        token: &HeaderValue,
        ask: impl Future<Output = Result<StatusCode>>,
    ) -> StatusCode {
        let key = text::sha256(token);
        let allowed = || self.allowed.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        allowed().retain(|_, at| at.elapsed() < OUTAGE_CACHE_TTL);
        let age = allowed().get(&key).map(Instant::elapsed);
        if age.is_some_and(|age| age < CACHE_TTL) {
            return StatusCode::OK;
        }
        match ask.await {
            Ok(verdict) => {
                allowed().remove(&key);
                if verdict.is_success() {
                    allowed().insert(key, Instant::now());
                }
                verdict
            }
            Err(_) if age.is_some() => StatusCode::OK,
            Err(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// Uses the caller's token and no certificate, so that one call both authenticates and authorizes.
    async fn ask(&self, token: &HeaderValue) -> Result<StatusCode> {
        let review =
            json!({"spec": {"nonResourceAttributes": {"verb": "get", "path": "/metrics"}}});
        let request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .header(AUTHORIZATION, token)
            .header(CONTENT_TYPE, "application/json")
            .body(review.to_string())?;
        let https = Https::new(&host::read_tls()?, CA, None)?;
        let answer = https.send((LOCAL, self.api_port).into(), "kubernetes", request).await?;
        match answer.status() {
            StatusCode::CREATED => {}
            refusal @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => return Ok(refusal),
            other => bail!("the API answers {other}"),
        }
        let review: SelfSubjectAccessReview =
            serde_json::from_slice(&answer.collect().await?.to_bytes())?;
        let is_allowed = review.status.is_some_and(|status| status.allowed);
        Ok(if is_allowed { StatusCode::OK } else { StatusCode::FORBIDDEN })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_right_ends_within_a_minute_and_outlasts_the_api_by_an_hour() {
        let gate = Authorizer::new(0);
        #[rustfmt::skip]
        let table = [
            // Seconds later, the token, what the API would say, and the verdict.
            (0,    "a", Some(200), 200),
            (0,    "b", None,      503),
            (0,    "b", Some(403), 403),
            (59,   "a", Some(403), 200),
            (2,    "a", Some(403), 403),
            (0,    "a", None,      503),
            (0,    "a", Some(200), 200),
            (3599, "a", None,      200),
            (2,    "a", None,      503),
        ];
        for (later, token, answer, expected) in table {
            tokio::time::advance(Duration::from_secs(later)).await;
            let ask = async { Ok(StatusCode::from_u16(answer.context("it is down")?)?) };
            assert_eq!(gate.recall(&HeaderValue::from_static(token), ask).await, expected);
        }
    }
}
