//! `pillion explain`.

use pillion_schemas::documents::Field;
use pillion_schemas::kinds::{self, AnyKind};
use pillion_schemas::{Reason, State, text};
use pillion_sys::UsageError;

use crate::output::{print, table};

const STATES: [(State, &str); 5] = [
    (State::Reconciling, "It is under way, or the service is retrying a fault that should pass."),
    (State::Ready, "The world was seen to match the spec. Its warnings name what else may stop it from working."),
    (State::Stalled, "Someone has to act, as the hint says. The service goes on retrying, so it heals once they do."),
    (State::Rejected, "The message is invalid. The last one that was accepted stays in force."),
    (State::Deleted, "The clean-up is finished."),
];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion explain TokenDenied
  pillion explain proxy")]
pub(crate) struct Explain {
    /// A reason code, such as TokenDenied; a kind, such as proxy; or a state. With none, reasons and kinds are listed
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
        if let Some((state, meaning)) = STATES.iter().find(|(state, _)| state.as_str().eq_ignore_ascii_case(&topic)) {
            return print(format_args!("{state}: {meaning}"));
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
