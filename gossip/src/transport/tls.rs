//! libp2p's TLS, with AES in place of its first choice, ChaCha20, which is a third as fast.
//!
//! Each side shows a certificate that names its identity. Any identity will do here: it is
//! admission that ties both to the swarm's secret.

use std::{io, net::Ipv4Addr, sync::Arc};

use libp2p::{
    PeerId,
    identity::Keypair,
    tls::{certificate, make_server_config},
};
use tokio::{io::BufReader, net::TcpStream};
use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::{
        CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
        client::{
            Resumption,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        },
        crypto::{CryptoProvider, aws_lc_rs},
        pki_types::{CertificateDer, ServerName, UnixTime},
        sign::{CertifiedKey, SingleCertAndKey},
        version::TLS13,
    },
};

/// rustls reads 4 KiB at a time, which would otherwise be one system call each.
const READ_BUFFER_BYTES: usize = 64 << 10;
const WRITE_BUFFER_BYTES: usize = 256 << 10;

pub type Secured = TlsStream<BufReader<TcpStream>>;

pub struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    /// New at each start. It ties proofs to a connection; a node's lasting name is its `NodeId`.
    pub me: PeerId,
}

impl Tls {
    pub fn new() -> io::Result<Self> {
        let keypair = Keypair::generate_ed25519();
        let mut server = make_server_config(&keypair).map_err(io::Error::other)?;
        server.send_tls13_tickets = 0;

        // The dialler chooses, and libp2p lets no other cipher be put into its configuration.
        let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
        let provider = CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() };
        let (own, key) = certificate::generate(&keypair).map_err(io::Error::other)?;
        let signer = provider.key_provider.load_private_key(key).map_err(io::Error::other)?;
        let own = CertifiedKey::new(vec![own], signer);
        let mut client = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyIdentity))
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        (client.alpn_protocols, client.resumption) =
            (server.alpn_protocols.clone(), Resumption::disabled());
        Ok(Self {
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
            me: keypair.public().to_peer_id(),
        })
    }

    pub async fn dial(&self, socket: TcpStream) -> io::Result<(PeerId, Secured)> {
        let nameless = ServerName::from(Ipv4Addr::UNSPECIFIED);
        identified(self.connector.connect(nameless, buffered(socket)?).await?.into())
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(PeerId, Secured)> {
        identified(self.acceptor.accept(buffered(socket)?).await?.into())
    }
}

fn buffered(socket: TcpStream) -> io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true).map(|()| BufReader::with_capacity(READ_BUFFER_BYTES, socket))
}

fn identified(mut secured: Secured) -> io::Result<(PeerId, Secured)> {
    match &mut secured {
        TlsStream::Client(it) => it.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER_BYTES)),
        TlsStream::Server(it) => it.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER_BYTES)),
    }
    let shown = secured.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let shown = shown.ok_or_else(|| io::Error::other("it has shown no certificate"))?;
    let other = certificate::parse(shown).map_err(io::Error::other)?.peer_id();
    Ok((other, secured))
}

/// Takes any libp2p certificate, from whoever holds its key.
#[derive(Debug)]
struct AnyIdentity;

impl ServerCertVerifier for AnyIdentity {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        further: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match (certificate::parse(shown), further) {
            (Ok(_), []) => Ok(ServerCertVerified::assertion()),
            _ => Err(CertificateError::BadEncoding.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("peers speak TLS 1.3".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let shown = certificate::parse(shown).map_err(|_| CertificateError::BadEncoding)?;
        let verified = shown.verify_signature(signed.scheme, message, signed.signature());
        verified.map_err(|_| CertificateError::BadSignature)?;
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256, SignatureScheme::ED25519]
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use tokio_rustls::rustls::CipherSuite;

    use super::*;

    async fn dialled(listening: Tls) -> io::Result<(PeerId, Secured)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let socket = TcpStream::connect(listener.local_addr()?).await?;
        tokio::spawn(async move { listening.accept(listener.accept().await?.0).await });
        Tls::new()?.dial(socket).await
    }

    #[tokio::test]
    async fn a_listener_is_known_by_its_identity_and_speaks_aes() {
        let listening = Tls::new().unwrap();
        let (me, (other, secured)) = (listening.me, dialled(listening).await.unwrap());
        let cipher = secured.get_ref().1.negotiated_cipher_suite().unwrap().suite();
        assert_eq!((other, cipher), (me, CipherSuite::TLS13_AES_128_GCM_SHA256));
    }

    #[tokio::test]
    async fn a_listener_that_shows_a_certificate_without_having_its_key_is_refused() {
        let [(shown, _), (_, key)] =
            [(); 2].map(|()| certificate::generate(&Keypair::generate_ed25519()).unwrap());
        let signer = aws_lc_rs::default_provider().key_provider.load_private_key(key).unwrap();
        let mut listening = Tls::new().unwrap();
        let mut config = (**listening.acceptor.config()).clone();
        config.cert_resolver =
            Arc::new(SingleCertAndKey::from(CertifiedKey::new(vec![shown], signer)));
        listening.acceptor = Arc::new(config).into();
        assert!(dialled(listening).await.unwrap_err().to_string().contains("BadSignature"));
    }
}
