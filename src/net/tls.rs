//! TLS client settings with the three strengths of check that Go clients offer.

use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::env::Secret;
use crate::error::{Context, Result, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Nothing,
    Chain,
    ChainAndName,
}

pub struct Tls {
    pub check: Check,
    /// Trusted certificates as PEM. Without them, the system's.
    pub roots: Option<String>,
    /// A client certificate and its key, as PEM.
    pub identity: Option<(String, Secret)>,
    /// The name that the certificate must have, where it is not the host's.
    pub server_name: Option<String>,
}

impl Tls {
    pub fn config(&self) -> Result<ClientConfig> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let name = self.server_name.clone().map(ServerName::try_from);
        let read = |pem| certificates(pem, "the root certificate");
        let verifier = Verifier {
            check: self.check,
            given: self.roots.as_deref().map(read).transpose()?,
            store: OnceLock::new(),
            name: name.transpose().context("the TLS server name")?,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .context("TLS")?;
        let builder = builder.dangerous();
        let builder = builder.with_custom_certificate_verifier(Arc::new(verifier));
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())
            .map_err(|_| error!("the client key is not an unencrypted PEM private key"))?;
        builder
            .with_client_auth_cert(certificates(certificate, "the client certificate")?, key)
            .context("the client key")
    }
}

fn certificates(pem: &str, what: &str) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(error!("{what} file holds no PEM certificate")),
    }
}

#[derive(Debug)]
struct Verifier {
    check: Check,
    given: Option<Vec<CertificateDer<'static>>>,
    /// Built at the first handshake, since reading the system's roots takes milliseconds.
    store: OnceLock<RootCertStore>,
    name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verdict<T> = std::result::Result<T, rustls::Error>;

impl Verifier {
    /// A signature under a certificate that nobody checks proves nothing, and old certificates cannot be parsed.
    fn signature(
        &self,
        verify: impl FnOnce() -> Verdict<HandshakeSignatureValid>,
    ) -> Verdict<HandshakeSignatureValid> {
        if self.check == Check::Nothing {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            verify()
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if self.check != Check::Nothing {
            let parsed = ParsedCertificate::try_from(leaf)?;
            let store = self.store.get_or_init(|| {
                let mut store = RootCertStore::empty();
                let system = || rustls_native_certs::load_native_certs().certs;
                store.add_parsable_certificates(self.given.clone().unwrap_or_else(system));
                store
            });
            let all = self.algorithms.all;
            match verify_server_cert_signed_by_trust_anchor(&parsed, store, intermediates, now, all)
            {
                // A self-signed server certificate is usually marked as a CA. Given as the root, it is trusted.
                Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                    if self.given.iter().flatten().any(|root| root == leaf) => {}
                chain => chain?,
            }
            if self.check == Check::ChainAndName {
                verify_server_name(&parsed, self.name.as_ref().unwrap_or(host))?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.signature(|| verify_tls12_signature(message, leaf, signed, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.signature(|| verify_tls13_signature(message, leaf, signed, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
