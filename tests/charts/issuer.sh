#!/usr/bin/env bash
# Serves an OIDC issuer with a private CA from /issuer, and leaves a token for "ada" there.
# It listens on loopback, or at the address given.
set -euo pipefail

address=${1:-127.0.0.1}
url=https://$address:8443
encode() { basenc --base64url -w0 | tr -d =; }

mkdir -p /issuer/.well-known
cd /issuer
openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ca.crt -subj /CN=issuer -addext "subjectAltName=IP:$address"
modulus=$(openssl rsa -in key -noout -modulus | cut -d= -f2 | basenc --base16 -d | encode)
printf '{"issuer": "%s", "jwks_uri": "%s/keys"}' "$url" "$url" >.well-known/openid-configuration
printf '{"keys": [{"kty": "RSA", "alg": "RS256", "n": "%s", "e": "AQAB"}]}' "$modulus" >keys

claims=$(printf '{"iss": "%s", "aud": "kubernetes", "sub": "ada", "exp": %d}' "$url" $(($(date +%s) + 3600)) | encode)
signed=$(printf '{"alg": "RS256"}' | encode).$claims
echo "$signed.$(printf %s "$signed" | openssl dgst -sha256 -sign key | encode)" >token
systemd-run --same-dir openssl s_server -quiet -WWW -accept "$address:8443" -cert ca.crt -key key
