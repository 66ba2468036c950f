//! The picker's certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rcgen::{CertificateParams, KeyPair, PKCS_ECDSA_P256_SHA256};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::system::files::read_text;

#[derive(Clone)]
pub struct Tls(pub(super) TlsAcceptor);

impl Tls {
    /// Gateways do not verify a picker's certificate by default.
    pub fn self_signed() -> Result<Self> {
        // Envoy takes no other curve by default.
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = CertificateParams::new(["warmpath".to_owned()])?.self_signed(&key)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        Self::new(vec![certificate.into()], key)
    }

    /// Reads PEM files.
    pub fn read(chain_path: &Path, key_path: &Path) -> Result<Self> {
        let (chain, key) = (read_text(chain_path)?, read_text(key_path)?);
        let (chain_path, key_path) = (chain_path.display(), key_path.display());
        let chain =
            Result::<Vec<_>, _>::from_iter(CertificateDer::pem_slice_iter(chain.as_bytes()))
                .with_context(|| format!("--tls-cert {chain_path} is damaged"))?;
        ensure!(
            !chain.is_empty(),
            "--tls-cert {chain_path} holds no PEM certificate"
        );
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
        let key = key.with_context(|| {
            format!("--tls-key {key_path} holds no PEM private key without a passphrase")
        })?;
        Self::new(chain, key)
            .with_context(|| format!("--tls-key {key_path} does not fit --tls-cert {chain_path}"))
    }

    #[expect(
        deprecated,
        reason = "ring is the one provider, as for every other connection"
    )]
    fn new(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<Self> {
        let mut config = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        // A client that offers no protocol, such as Envoy AI Gateway, gets HTTP/2 too.
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Self(Arc::new(config).into()))
    }
}
