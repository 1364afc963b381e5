//! `pillion image check`.

use anyhow::ensure;
use pillion_client::text::count;
use pillion_oci::RegistryArgs;
use pillion_schemas::Reason;
use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::image::{ImageSpec, Template, Verify, Version};
use pillion_sys::UsageError;
use serde_json::json;

use crate::output::{self, Format, Output, fault_json, note};

#[derive(clap::Subcommand)]
pub(crate) enum Image {
    /// Check that an image runs on a platform, or see what each platform would get from a list of Envoy versions
    #[command(
        after_help = "Examples:\n  pillion image check envoyproxy/envoy:v1.23.0 --platform linux/arm64\n  pillion image check 1.23.0,1.22.2"
    )]
    Check(Check),
}

#[derive(clap::Args)]
pub(crate) struct Check {
    /// An image, or the Envoy versions that a Consul supports
    #[arg(value_name = "REF|VERSIONS", required = true, value_delimiter = ',')]
    what: Vec<String>,
    /// It can be repeated
    #[arg(long, env = "PILLION_PLATFORM", value_delimiter = ',', default_value = "linux/amd64,linux/arm64")]
    platform: Vec<Platform>,
    /// With versions: the image's name, holding ${NOMAD_envoy_version} [default: Envoy's own on Docker Hub]
    #[arg(long, env = "PILLION_IMAGE", value_name = "TEMPLATE")]
    image: Option<Template>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    registries: RegistryArgs,
}

impl Check {
    fn spec(&self) -> Result<ImageSpec, UsageError> {
        let versions: Result<Vec<Version>, _> = self.what.iter().map(|text| text.trim().parse()).collect();
        let (image, versions) = match (versions, &self.what[..]) {
            (Ok(versions), _) => (self.image.clone(), Some(versions)),
            (Err(_), [image]) if self.image.is_none() => {
                (Some(image.parse::<Template>().map_err(|invalid| UsageError(invalid.to_string()))?), None)
            }
            (Err(invalid), _) => return Err(UsageError(format!("{invalid}; give one image, or only versions"))),
        };
        if image.as_ref().is_some_and(|image| image.has_variable() != versions.is_some()) {
            return Err(UsageError("a name that holds ${NOMAD_envoy_version} goes in --image, beside a list of versions; any other goes alone".into()));
        }
        Ok(ImageSpec { image, versions, verify: Verify::Require, ..ImageSpec::default() })
    }

    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let spec = self.spec()?;
        let on_platform = |platform: &Platform| ImageSpec { platform: Some(platform.clone()), ..spec.clone() };
        let specs = Vec::from_iter(self.platform.iter().map(on_platform));
        let answers = pillion_resolver::check(self.registries, &specs).await;

        let (mut rows, mut objects) = (vec![["PLATFORM", "VERDICT", "DETAIL"].map(String::from)], Vec::new());
        for (platform, answer) in self.platform.iter().zip(&answers) {
            let (verdict, detail, mut object) = match answer {
                Ok(result) => {
                    for skip in &result.skipped {
                        note(format_args!("{platform}: skipped {}: {}", skip.image, skip.message));
                    }
                    ("good", result.image.clone(), json!({"result": result}))
                }
                Err(fault) => {
                    note(format_args!("{platform}: hint: {}", fault.hint()));
                    let verdict = if fault.reason == Reason::RegistryUnreachable { "unknown" } else { "bad" };
                    (verdict, fault.to_string(), fault_json(fault))
                }
            };
            (object["platform"], object["verdict"]) = (platform.as_str().into(), verdict.into());
            rows.push([platform.to_string(), verdict.into(), detail]);
            objects.push(object);
        }
        let printed = match self.output.format {
            Format::Json => output::print_json(&objects),
            Format::Text => output::print(output::table(&rows)),
        };
        let failed = answers.iter().filter(|answer| answer.is_err()).count();
        ensure!(failed == 0, "no image was shown to run on {}", count(failed, "platform"));
        printed
    }
}
