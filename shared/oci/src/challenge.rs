//! Chooses how to log in, from what a registry offers in `WWW-Authenticate`.

/// After a syntax error, parsing starts again at no more than this many commas.
const MAX_RESTARTS: usize = 16;

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// Returns the best challenge in a `WWW-Authenticate` value that pillion can answer.
    pub fn parse(header: &str) -> Option<Self> {
        // The parser gives up at a bare token, as in `Negotiate YII=`, so it is started again behind that.
        let restarts = header.match_indices(',').take(MAX_RESTARTS).map(|(at, _)| header[at + 1..].trim_start());
        std::iter::once(header).chain(restarts).find_map(|rest| {
            Self::best(http_auth::ChallengeParser::new(rest).flatten().filter_map(|offer| Self::from_offer(&offer)))
        })
    }

    /// Bearer comes before Basic, since only Bearer can work without credentials.
    pub(crate) fn best(challenges: impl Iterator<Item = Self>) -> Option<Self> {
        challenges.min_by_key(|challenge| *challenge == Self::Basic)
    }

    fn from_offer(offer: &http_auth::ChallengeRef) -> Option<Self> {
        let parameter = |wanted: &str| {
            let (_, value) = offer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            Some(value.to_unescaped())
        };
        match offer.scheme.to_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer { realm: parameter("realm")?, service: parameter("service") }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenges_values_may_hold_commas_and_equals_signs() {
        let parsed =
            Challenge::parse(r#"bearer scope="repository:e:pull,push", Realm="https://a.test/t?x=1",service=hub"#);
        assert_eq!(
            parsed,
            Some(Challenge::Bearer { realm: "https://a.test/t?x=1".into(), service: Some("hub".into()) })
        );
        assert_eq!([Challenge::parse("Basic"), Challenge::parse("Bearer realm=\"x")], [Some(Challenge::Basic), None]);
    }

    #[test]
    fn a_scheme_that_pillion_does_not_speak_is_passed_over() {
        let parsed = Challenge::parse(r#"Negotiate, Bearer realm="https://a.test/t",service="""#);
        assert_eq!(parsed, Some(Challenge::Bearer { realm: "https://a.test/t".into(), service: Some("".into()) }));
        assert_eq!(Challenge::parse(r#"BASIC realm="Sonatype Nexus", charset="UTF-8""#), Some(Challenge::Basic));
    }

    #[test]
    fn bearer_is_found_wherever_it_stands() {
        for others in ["Negotiate YIIB/w==", "NTLM, Negotiate YII=", "Negotiate abc", r#"Basic realm="a, b""#] {
            for header in [format!(r#"{others}, Bearer realm="r""#), format!(r#"Bearer realm="r", {others}"#)] {
                assert_eq!(
                    Challenge::parse(&header),
                    Some(Challenge::Bearer { realm: "r".into(), service: None }),
                    "{header}"
                );
            }
        }
    }
}
