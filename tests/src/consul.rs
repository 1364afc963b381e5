//! Looking at Consul, and meddling with it, behind the services' backs.

use std::net::SocketAddr;

use reqwest::Method;
use serde_json::{Value, json};

/// The status and the body.
pub async fn http(method: Method, url: &str, token: &str, body: String) -> reqwest::Result<(u16, String)> {
    pillion_tls::install_provider();
    let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().build()?;
    let response = client.request(method, url).header("X-Consul-Token", token).body(body).send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

pub struct ConsulApi {
    pub address: SocketAddr,
    pub token: String,
}

impl ConsulApi {
    /// The answer's JSON, or null for a 404. Any other failure fails the test.
    async fn call(&self, method: Method, path: &str, body: String) -> Value {
        let (status, body) =
            http(method, &format!("http://{}/v1/{path}", self.address), &self.token, body).await.unwrap();
        assert!(matches!(status, 200 | 404), "{path}: {status} {body}");
        serde_json::from_str(&body).unwrap_or_default()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, String::new()).await
    }

    pub async fn put(&self, path: &str, body: &Value) -> Value {
        self.call(Method::PUT, path, body.to_string()).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Value {
        self.call(Method::POST, path, body.to_string()).await
    }

    pub async fn delete(&self, path: &str) {
        self.call(Method::DELETE, path, String::new()).await;
    }

    /// Lets one service connect to another, in place of any intention between the two.
    pub async fn allow(&self, source: &str, destination: &str) {
        self.set_intention(source, destination, "allow").await;
    }

    /// Keeps one service from connecting to another, in place of any intention between the two.
    pub async fn deny(&self, source: &str, destination: &str) {
        self.set_intention(source, destination, "deny").await;
    }

    async fn set_intention(&self, source: &str, destination: &str, action: &str) {
        let intention = json!({"SourceName": source, "DestinationName": destination, "Action": action});
        let agent = self.get("agent/self").await;
        let numbers = agent["Config"]["Version"].as_str().unwrap().split('.').take(2);
        let version: Vec<u64> = numbers.map(|number| number.parse().unwrap()).collect();
        // Consul 1.9 began to write intentions by name, and deprecated their ids.
        if version >= vec![1, 9] {
            self.put(&format!("connect/intentions/exact?source={source}&destination={destination}"), &intention).await;
            return;
        }
        let all = self.get("connect/intentions").await;
        let is_same = |other: &&Value| other["SourceName"] == source && other["DestinationName"] == destination;
        match all.as_array().unwrap().iter().find(is_same) {
            Some(old) => self.put(&format!("connect/intentions/{}", old["ID"].as_str().unwrap()), &intention).await,
            None => self.post("connect/intentions", &intention).await,
        };
    }

    pub async fn service_ids(&self) -> Vec<String> {
        self.get("agent/services").await.as_object().unwrap().keys().cloned().collect()
    }

    pub async fn gateway_names(&self) -> Vec<String> {
        let entries = self.get("config/ingress-gateway").await;
        entries.as_array().unwrap().iter().map(|entry| entry["Name"].as_str().unwrap().to_owned()).collect()
    }
}
