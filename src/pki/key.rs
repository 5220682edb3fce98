//! Private keys.

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{KeyPair, PublicKeyData, RsaKeySize};
use rustls::pki_types::PrivateKeyDer;

use super::blocks;
use crate::config::KeyAlgorithm;
use crate::util::error::{problem, refuse};

pub struct Key {
    pub(super) pair: KeyPair,
    /// The key's PEM block alone, in its original encoding.
    pub pem: String,
}

impl Key {
    pub fn generate(algorithm: KeyAlgorithm) -> Result<Self> {
        let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        let pair = match algorithm {
            KeyAlgorithm::EcdsaP256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            KeyAlgorithm::Rsa2048 => rsa(RsaKeySize::_2048),
            KeyAlgorithm::Rsa4096 => rsa(RsaKeySize::_4096),
        }?;
        Ok(Self { pem: pair.serialize_pem(), pair })
    }

    /// Reads the first key of a PEM file: PKCS#8, PKCS#1 or SEC1.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Some(block) =
            blocks(bytes)?.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"))
        else {
            refuse!("it holds no private key"; "give a PEM file with a PRIVATE KEY block");
        };
        if block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some() {
            refuse!("the key is encrypted"; "decrypt it: openssl pkey -in FILE -out PLAIN");
        }
        let pair = KeyPair::try_from(block.contents()).map_err(|_| {
            problem!("the key is damaged, or of a kind that bootkube cannot use"; "use ECDSA P-256 or P-384, or RSA of 2048 bits or more")
        })?;
        Ok(Self { pair, pem: super::encode(&block) })
    }

    pub fn der(&self) -> Result<PrivateKeyDer<'static>> {
        Ok(rustls::pki_types::pem::PemObject::from_pem_slice(self.pem.as_bytes())?)
    }

    pub fn public_pem(&self) -> String {
        self.pair.public_key_pem()
    }

    /// The `kid` in the header of a token that this key has signed.
    pub fn id(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, &self.pair.subject_public_key_info()))
    }

    pub(super) fn public_bytes(&self) -> &[u8] {
        self.pair.der_bytes()
    }
}
