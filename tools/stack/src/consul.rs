//! Gives each service's token its policy.

use std::time::Duration;

use anyhow::ensure;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) struct Admin {
    pub(crate) port: u16,
    pub(crate) token: String,
}

#[derive(Deserialize)]
struct Policy {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "Name")]
    name: String,
}

impl Admin {
    async fn call(&self, method: Method, path: &str, token: &str, body: Value) -> anyhow::Result<String> {
        pillion_tls::install_provider();
        let client =
            reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(Duration::from_secs(10)).build()?;
        let request = client.request(method, format!("http://127.0.0.1:{}/v1/acl/{path}", self.port));
        let response = request.header("X-Consul-Token", token).body(body.to_string()).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "Consul answered {status}: {text}");
        Ok(text)
    }

    /// Makes or updates the user's policy, and makes its token if Consul does not know it.
    pub(crate) async fn grant(&self, user: &str, secret: &str, rules: &str) -> anyhow::Result<()> {
        let name = format!("pillion-{user}");
        let policies: Vec<Policy> =
            serde_json::from_str(&self.call(Method::GET, "policies", &self.token, Value::Null).await?)?;
        let found = policies.iter().find(|policy| policy.name == name);
        let path = found.map_or("policy".into(), |policy| format!("policy/{}", policy.id));
        self.call(Method::PUT, &path, &self.token, json!({"Name": name, "Rules": rules})).await?;
        if self.call(Method::GET, "token/self", secret, Value::Null).await.is_err() {
            let token = json!({"SecretID": secret, "Description": name, "Policies": [{"Name": name}]});
            self.call(Method::PUT, "token", &self.token, token).await?;
        }
        Ok(())
    }
}
