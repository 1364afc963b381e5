//! Parses an agent's address as the `consul` and `nomad` commands do.

use std::path::PathBuf;

use pillion_tls::Product;
use reqwest::Url;

pub struct Address {
    pub url: Url,
    /// If there is a unix socket, the URL's host and port mean nothing.
    pub socket: Option<PathBuf>,
    /// Messages name the agent by this text.
    pub shown: String,
}

impl Address {
    /// An address with no scheme gets `default_scheme`. The error never quotes the text, which may hold a password.
    pub fn parse(product: Product, text: &str, default_scheme: &str) -> Result<Self, String> {
        let (variable, plain_form, default) = match product {
            Product::Consul => ("CONSUL_HTTP_ADDR", "HOST:PORT", "127.0.0.1:8500"),
            Product::Nomad => ("NOMAD_ADDR", "http://HOST:PORT", "127.0.0.1:4646"),
        };
        let text = if text.trim().is_empty() { default } else { text.trim() };
        let (url, socket) = match text.split_once("://") {
            Some(("unix", path)) => ("http://localhost".into(), Some(PathBuf::from(path))),
            Some(_) => (text.to_owned(), None),
            None => (format!("{default_scheme}://{text}"), None),
        };
        let url = match Url::parse(&url) {
            Ok(url) if matches!(url.scheme(), "http" | "https") && url.has_host() => url,
            _ => return Err(format!("{variable} must be {plain_form}, https://HOST:PORT or unix:///PATH")),
        };
        if url.password().is_some() || !url.username().is_empty() {
            return Err(format!("{variable} must hold no credentials; put them in {}", product.variable("HTTP_AUTH")));
        }
        let shown = if socket.is_some() { text.into() } else { url.authority().into() };
        Ok(Self { url, socket, shown })
    }

    /// Returns the host, without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.url.port_or_known_default().unwrap_or_default()
    }

    pub fn is_https(&self) -> bool {
        self.url.scheme() == "https"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_consul_reads_them() {
        let parse = |text, scheme| Address::parse(Product::Consul, text, scheme);
        let url = |text, scheme| parse(text, scheme).map(|address| address.url.to_string());
        assert_eq!(url("", "http").unwrap(), "http://127.0.0.1:8500/");
        assert_eq!(url("consul.test:8501", "https").unwrap(), "https://consul.test:8501/");
        assert_eq!(url("http://[::1]:8500", "https").unwrap(), "http://[::1]:8500/");
        assert_eq!(parse("unix:///run/c.sock", "http").unwrap().socket, Some("/run/c.sock".into()));
        assert!(url("ftp://a", "http").is_err());
        assert!(!url("http://me:hunter2@a", "http").unwrap_err().contains("hunter2"));
    }
}
