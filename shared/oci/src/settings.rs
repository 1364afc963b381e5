//! The flags that say how to reach registries.

use std::path::PathBuf;

use pillion_schemas::kinds::Reference;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Registries")]
pub struct RegistryArgs {
    /// Check and answer with this mirror in place of a registry, which is then never contacted. It can be repeated
    #[arg(long, env = "PILLION_MIRROR", value_name = "REGISTRY=HOST[/PREFIX]", value_delimiter = ',', value_parser = mirror)]
    mirror: Vec<Mirror>,
    /// Speak HTTP to this registry, not HTTPS. It can be repeated
    #[arg(long, env = "PILLION_PLAIN_HTTP", value_name = "HOST", value_delimiter = ',', value_parser = Reference::parse_host)]
    pub(crate) plain_http: Vec<String>,
    /// CAs to trust beside the system's
    #[arg(long, env = "PILLION_REGISTRY_CA", value_name = "FILE")]
    pub(crate) registry_ca: Option<PathBuf>,
    /// Docker's config.json, or its directory, for credentials [default: ~/.docker]
    #[arg(long, env = "DOCKER_CONFIG", value_name = "PATH", value_parser = pillion_sys::optional_path)]
    pub(crate) docker_config: Option<PathBuf>,
}

#[derive(Clone)]
struct Mirror {
    of: String,
    host: String,
    /// The prefix is empty or ends with a slash.
    prefix: String,
}

fn mirror(text: &str) -> Result<Mirror, Box<dyn std::error::Error + Send + Sync>> {
    let (of, target) =
        text.split_once('=').ok_or("expected REGISTRY=HOST[/PREFIX], as in docker.io=hub.corp.test/proxy")?;
    let sample: Reference = format!("{}/x/x", target.trim_end_matches('/')).parse()?;
    if sample.host == Reference::DOCKER_HUB && !target.contains(Reference::DOCKER_HUB) {
        return Err("the mirror's host needs a dot or a port, or nodes would take it for a path on Docker Hub".into());
    }
    let prefix = sample.path.strip_suffix("x/x").unwrap_or_default().into();
    Ok(Mirror { of: Reference::parse_host(of)?, host: sample.host, prefix })
}

impl RegistryArgs {
    /// Returns where nodes get the image. A copy can differ from its original, so the copy is checked and named.
    pub fn mirrored(&self, image: Reference) -> Reference {
        match self.mirror.iter().find(|mirror| mirror.of == image.host) {
            Some(Mirror { host, prefix, .. }) => {
                Reference { host: host.clone(), path: format!("{prefix}{}", image.path), ..image }
            }
            None => image,
        }
    }
}
