//! `pillion explain`.

use pillion_schemas::documents::Field;
use pillion_schemas::kinds::{self, AnyKind};
use pillion_schemas::{Reason, text};
use pillion_sys::UsageError;

use crate::output::{print, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion explain TokenDenied
  pillion explain proxy")]
pub(crate) struct Explain {
    /// A reason code, such as TokenDenied, or a kind, such as proxy. With none, all are listed
    topic: Option<String>,
}

impl Explain {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let Some(topic) = self.topic else {
            let kinds: Vec<_> =
                kinds::ALL.iter().map(|kind| [format!("  {}", kind.name), kind.summary.into()]).collect();
            let reasons: Vec<_> =
                Reason::ALL.iter().map(|reason| [format!("  {reason}"), format!("{}.", reason.cause())]).collect();
            return print(format_args!("Kinds\n{}\n\nReasons\n{}", table(&kinds), table(&reasons)));
        };
        if let Some(reason) = Reason::ALL.iter().find(|reason| reason.as_str().eq_ignore_ascii_case(&topic)) {
            return print(format_args!("{reason}\n\nCause: {}.\nFix:   {}.", reason.cause(), reason.fix()));
        }
        if let Ok(kind) = kinds::find(&topic.to_lowercase()) {
            return print(describe(kind));
        }
        let known = Reason::ALL.iter().map(|reason| reason.as_str()).chain(kinds::ALL.iter().map(|kind| kind.name));
        let offer = text::nearest(&topic, known)
            .map_or("`pillion explain` lists them".into(), |name| format!("did you mean `{name}`?"));
        Err(UsageError(format!("{} is neither a reason nor a kind; {offer}", text::quote(&topic))).into())
    }
}

fn describe(kind: &AnyKind) -> String {
    let fields = |fields: Vec<Field>| {
        let row = |field: Field| [format!("  {}{}", field.name, if field.required { "" } else { "?" }), field.meaning];
        table(&fields.into_iter().map(row).collect::<Vec<_>>())
    };
    let AnyKind { name, summary, scope, served_by, .. } = kind;
    let (spec, result, command) =
        (fields(kind.spec_fields()), fields(kind.result_fields()), served_by.replace("{scope}", "SCOPE"));
    format!(
        "{name}: {summary}\n\nScope:     the {scope}\nServed by: {command}\n\nspec (? marks an optional field)\n{spec}\n\nresult\n{result}"
    )
}
